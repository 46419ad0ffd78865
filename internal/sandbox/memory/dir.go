package memory

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/cordon/cordon/internal/process/atomicfile"
)

// Each function here takes the directory of a disk or a snapshot.

// Exists reports whether a directory has a checkpoint.
func Exists(parent string) bool {
	_, err := os.Lstat(filepath.Join(parent, dirName, recordName))
	return err == nil
}

// Commit makes the checkpoint that Save has written count.
func Commit(parent string) error {
	return os.Rename(filepath.Join(parent, pendingName), filepath.Join(parent, dirName))
}

// Sync makes a directory's checkpoint durable, committed or not.
func Sync(parent string) (err error) {
	for _, name := range []string{pendingName, dirName} {
		dir := filepath.Join(parent, name)
		if _, missing := os.Lstat(dir); missing != nil {
			continue
		}
		for _, file := range append(files(dir), programName, imageName, ".") {
			err = errors.Join(err, atomicfile.SyncDir(filepath.Join(dir, file)))
		}
	}
	return err
}

// Abandon removes a checkpoint that was never committed.
func Abandon(parent string) error { return os.RemoveAll(filepath.Join(parent, pendingName)) }

// Remove durably removes a directory's checkpoint, if it has one.
func Remove(parent string) error {
	if !Exists(parent) {
		return nil
	}
	// In one step, so that a crash leaves all of it or none.
	if err := errors.Join(Abandon(parent), os.Rename(filepath.Join(parent, dirName), filepath.Join(parent, pendingName))); err != nil {
		return err
	}
	return errors.Join(atomicfile.SyncDir(parent), Abandon(parent))
}

// Share gives a directory hard links to another's checkpoint, if that has one.
func Share(from, to string) error {
	if !Exists(from) {
		return nil
	}
	from, to = filepath.Join(from, dirName), filepath.Join(to, dirName)
	err := errors.Join(os.MkdirAll(filepath.Join(to, imageName), 0o700), os.Chmod(filepath.Join(to, imageName), 0o755)) //nolint:gosec // The directories above it are closed.
	for _, name := range append(files(from), programName) {
		err = errors.Join(err, os.Link(filepath.Join(from, name), filepath.Join(to, name)))
	}
	return err
}

// Files returns the paths of a directory's checkpoint, committed or not, apart from its program, which is the supervisor's.
func Files(parent string) (paths []string) {
	for _, name := range []string{pendingName, dirName} {
		dir := filepath.Join(parent, name)
		if _, missing := os.Lstat(dir); missing != nil {
			continue
		}
		for _, file := range files(dir) {
			paths = append(paths, filepath.Join(dir, file))
		}
	}
	return paths
}

// Bytes returns the room that a directory's checkpoint takes.
func Bytes(parent string) int64 { return size(filepath.Join(parent, dirName)) }

// imageFiles lists a checkpoint's image, up to one more entry than it may have.
func imageFiles(dir string) ([]fs.DirEntry, error) {
	image, err := os.Open(filepath.Join(dir, imageName))
	if err != nil {
		return nil, err
	}
	defer image.Close()
	entries, err := image.ReadDir(maxImageFiles + 1)
	if errors.Is(err, io.EOF) {
		err = nil
	}
	return entries, err
}

// files returns the paths, in a checkpoint's own directory, of its record and its image.
func files(dir string) []string {
	names := []string{recordName}
	entries, _ := imageFiles(dir) // A restore then says what is missing.
	for _, entry := range entries {
		names = append(names, filepath.Join(imageName, entry.Name()))
	}
	return names
}

func size(dir string) (total int64) {
	for _, name := range files(dir) {
		var stat syscall.Stat_t
		if syscall.Lstat(filepath.Join(dir, name), &stat) == nil {
			total += stat.Blocks * 512
		}
	}
	return total
}
