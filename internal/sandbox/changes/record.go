package changes

import (
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/changesmsg"
	"github.com/cordon/cordon/internal/model/held"
	"github.com/cordon/cordon/internal/sandbox/disk"
	"github.com/cordon/cordon/internal/sandbox/state"
)

// What a set's directory holds. The three directories may be on a disk.
const (
	baseFile  = "base.jsonl"
	shownFile = "shown"
	upperDir  = "upper"
	workDir   = "work"
	// lowerDir stays empty: the workspace is mounted on it only where the overlay is made.
	lowerDir = "lower"
)

// formatVersion covers the record, the base and the options of the overlay.
// Version 1 differs only in that its layers are never on a disk, and it is never Held.
const formatVersion = 2

// Record describes a set. It is written once.
type Record struct {
	Version int `json:"version"`
	// ID and Name are the sandbox's. The ID of a mount's held files ends in the mount's number.
	ID       string `json:"id"`
	Name     string `json:"name,omitempty"`
	OwnerUID uint32 `json:"owner_uid"`
	// UID and GID are the workload's.
	UID       int                  `json:"uid"`
	GID       int                  `json:"gid"`
	Workspace string               `json:"workspace"`
	Directory changesmsg.Directory `json:"directory"`
	// Created precedes the first moment at which the sandbox could see a file.
	Created time.Time `json:"create_time"`
	// Held says that the set has the files that a guard has held, and no overlay.
	Held bool `json:"held,omitempty"`
	// Hold has the patterns that the operator and the spec have added to the obeyed files.
	Hold []string `json:"hold,omitempty"`
	// Masked has the paths at which the sandbox saw a mask in place of the host's file.
	Masked [][]byte `json:"masked,omitempty"`
}

// Identify returns the identity of an open directory.
func Identify(dir *os.File) (changesmsg.Directory, error) {
	var stat unix.Statx_t
	var filesystem unix.Statfs_t
	fd := int(dir.Fd())
	if err := errors.Join(unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_INO|unix.STATX_BTIME, &stat), unix.Fstatfs(fd, &filesystem)); err != nil {
		return changesmsg.Directory{}, err
	}
	// In a container's own overlay, a directory's birth time changes when it is first written.
	if stat.Mask&unix.STATX_BTIME == 0 || filesystem.Type == unix.OVERLAYFS_SUPER_MAGIC {
		return changesmsg.Directory{Inode: stat.Ino}, nil
	}
	return changesmsg.Directory{Inode: stat.Ino, Birth: stat.Btime.Sec*1e9 + int64(stat.Btime.Nsec)}, nil
}

// writeSet makes an empty set in dir, a work directory that has no record yet.
func writeSet(dir string, record Record) error {
	layers := []string{upperDir, workDir, lowerDir}
	if record.Held {
		layers = []string{held.Dir, held.Dir + "/" + held.Upper, held.Dir + "/" + held.Origins}
	}
	if err := disk.With(dir, func(files string) (err error) {
		for _, name := range layers {
			if err = errors.Join(err, os.Mkdir(filepath.Join(files, name), 0o700)); record.Held {
				err = errors.Join(err, os.Chown(filepath.Join(files, name), record.UID, record.GID))
			}
		}
		return err
	}); err != nil {
		return err
	}
	if err := os.WriteFile(filepath.Join(dir, baseFile), nil, 0o600); err != nil {
		return err
	}
	return state.CommitWork(dir, record)
}

// readRecord reads the record of the set in dir.
func readRecord(dir string) (record Record, err error) {
	text, err := os.ReadFile(filepath.Join(dir, state.WorkRecord))
	if err == nil {
		err = json.Unmarshal(text, &record)
	}
	switch {
	case err != nil:
		err = fmt.Errorf("%s: %w", state.WorkRecord, err)
	case record.Version < 1 || record.Version > formatVersion:
		err = fmt.Errorf("%s has version %d, and this supervisor knows only up to %d", state.WorkRecord, record.Version, formatVersion)
	case record.ID != filepath.Base(dir):
		err = fmt.Errorf("%s is that of %q", state.WorkRecord, record.ID)
	}
	return record, err
}

// Kept returns the ids of the sets in a state directory which no supervisor is using.
func Kept(stateDir string) (ids []string) {
	records, _ := fs.Glob(os.DirFS(stateDir), storeDir+"/*/"+state.WorkRecord) // It fails only for a bad pattern.
	for _, record := range records {
		ids = append(ids, filepath.Base(filepath.Dir(record)))
	}
	return ids
}

// dropIfUntouched removes the layers of the set in dir if nothing was ever written
// to them, and reports whether they are gone. The rest can be removed without a helper.
func dropIfUntouched(dir string) bool {
	err := disk.With(dir, func(files string) error {
		if _, err := os.Lstat(filepath.Join(files, held.Dir)); err == nil {
			return unix.ENOTEMPTY
		}
		if err := unix.Rmdir(filepath.Join(files, upperDir)); err != nil && !errors.Is(err, unix.ENOENT) {
			return err
		}
		for _, name := range []string{lowerDir, workDir + "/work", workDir} {
			_ = unix.Rmdir(filepath.Join(files, name))
		}
		return nil
	})
	return err == nil
}
