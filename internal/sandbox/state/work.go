package state

import (
	"encoding/json"
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/cordon/cordon/internal/process/atomicfile"
)

// A work directory holds a sandbox's commits or changes. Only [Abandoned] says
// that one may be deleted: a record that is merely missing proves nothing.
const (
	// WorkRecord names the file that records the work's owner and destination.
	WorkRecord = "record.json"
	// abandonedMark names a file that exists before the record is written, and after it is removed.
	abandonedMark = "abandoned"
)

// BeginWork makes a work directory, which counts as abandoned until [CommitWork].
func BeginWork(dir string) error {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return err
	}
	return os.WriteFile(filepath.Join(dir, abandonedMark), nil, 0o600)
}

// CommitWork writes a work directory's record. When it returns, the record and
// the path to it will outlast a power failure.
func CommitWork(dir string, record any) error {
	text, err := json.Marshal(record)
	if err != nil {
		return err
	}
	// The mark becomes the record, so that one rename does all.
	mark := filepath.Join(dir, abandonedMark)
	file, err := os.OpenFile(mark, os.O_WRONLY|os.O_TRUNC, 0)
	if err != nil {
		return err
	}
	_, err = file.Write(append(text, '\n'))
	if err = errors.Join(err, file.Sync(), file.Close()); err == nil {
		err = os.Rename(mark, filepath.Join(dir, WorkRecord))
	}
	// The deepest work directory is STATE/git/UID/ID, and each of those entries may be new.
	const levels = 4
	for i := 0; i < levels && err == nil; i++ {
		err = atomicfile.SyncDir(dir)
		dir = filepath.Dir(dir)
	}
	return err
}

// CommitAgain replaces the record of a work directory, durably.
func CommitAgain(dir string, record any) error {
	text, err := json.Marshal(record)
	if err != nil {
		return err
	}
	return atomicfile.Write(filepath.Join(dir, WorkRecord), append(text, '\n'))
}

// RecoverWork renames record.json.new to record.json. The first release could leave
// a committed record under that name, if a power failure undid its rename.
func RecoverWork(dir string) error {
	name := filepath.Join(dir, WorkRecord)
	if text, _ := os.ReadFile(name + pendingSuffix); !json.Valid(text) || exists(name) || Abandoned(dir) {
		return nil
	}
	return os.Rename(name+pendingSuffix, name)
}

// Abandoned reports whether the making or the removal of a work directory was cut short.
func Abandoned(dir string) bool {
	_, err := os.Lstat(filepath.Join(dir, abandonedMark))
	return err == nil && !exists(filepath.Join(dir, WorkRecord))
}

// exists reports whether path exists, or cannot be examined.
func exists(path string) bool {
	_, err := os.Lstat(path)
	return !errors.Is(err, fs.ErrNotExist)
}

// Abandon marks a work directory for deletion, by renaming its record. It needs no free space.
func Abandon(dir string) error {
	err := os.Rename(filepath.Join(dir, WorkRecord), filepath.Join(dir, abandonedMark))
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// RemoveWork deletes a work directory, by passing each of its entries to remove.
func RemoveWork(dir string, remove func(path string) error) error {
	if err := Abandon(dir); err != nil {
		return err
	}
	entries, err := os.ReadDir(dir)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	for _, entry := range entries {
		// The mark goes last, so that the next start finishes a removal that is cut short.
		if err == nil && entry.Name() != abandonedMark {
			err = remove(filepath.Join(dir, entry.Name()))
		}
	}
	if err != nil {
		return err
	}
	return errors.Join(remove(filepath.Join(dir, abandonedMark)), os.Remove(dir))
}
