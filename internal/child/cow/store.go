package cow

import (
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/held"
	"github.com/cordon/cordon/internal/sandbox/disk"
	records "github.com/cordon/cordon/internal/sandbox/state"
)

// What a set's directory holds. The three directories may be on a disk.
const (
	recordFile = records.WorkRecord
	baseFile   = "base.jsonl"
	shownFile  = "shown"
	upperDir   = "upper"
	workDir    = "work"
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
	UID       int       `json:"uid"`
	GID       int       `json:"gid"`
	Workspace string    `json:"workspace"`
	Directory Directory `json:"directory"`
	// Created precedes the first moment at which the sandbox could see a file.
	Created time.Time `json:"create_time"`
	// Held says that the set has the files that a guard has held, and no overlay.
	Held bool `json:"held,omitempty"`
	// Hold has the patterns that the operator and the spec have added to the obeyed files.
	Hold []string `json:"hold,omitempty"`
}

// Directory tells a directory from a later one at the same path. It has no
// device number, which a reboot may change.
type Directory struct {
	Inode uint64 `json:"inode"`
	// Birth is in nanoseconds since 1970, or 0 if the filesystem does not say.
	Birth int64 `json:"birth_ns,omitempty"`
}

// Identify returns the identity of an open directory.
func Identify(dir *os.File) (Directory, error) {
	var stat unix.Statx_t
	var filesystem unix.Statfs_t
	fd := int(dir.Fd())
	if err := errors.Join(unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_INO|unix.STATX_BTIME, &stat), unix.Fstatfs(fd, &filesystem)); err != nil {
		return Directory{}, err
	}
	// In a container's own overlay, a directory is born again when it is first written.
	if stat.Mask&unix.STATX_BTIME == 0 || filesystem.Type == unix.OVERLAYFS_SUPER_MAGIC {
		return Directory{Inode: stat.Ino}, nil
	}
	return Directory{Inode: stat.Ino, Birth: nanoseconds(stat.Btime)}, nil
}

// Set is one sandbox's changes. Its user runs one helper on it at a time.
type Set struct {
	Record
	dir string
}

// Create makes an empty set in dir, a work directory that has no record yet.
func Create(dir string, record Record) (*Set, error) {
	record.Version, record.Created = formatVersion, cmp.Or(record.Created, time.Now().UTC())
	s := &Set{Record: record, dir: dir}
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
		return nil, err
	}
	if err := os.WriteFile(s.path(baseFile), nil, 0o600); err != nil {
		return nil, err
	}
	return s, records.CommitWork(dir, record)
}

// Load reads the set in dir.
func Load(dir string) (*Set, error) {
	s := &Set{dir: dir}
	text, err := os.ReadFile(s.path(recordFile))
	if err == nil {
		err = json.Unmarshal(text, &s.Record)
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s: %w", recordFile, err)
	case s.Version < 1 || s.Version > formatVersion:
		return nil, fmt.Errorf("%s has version %d, and this supervisor knows only up to %d", recordFile, s.Version, formatVersion)
	case s.ID != filepath.Base(dir):
		return nil, fmt.Errorf("%s is that of %q", recordFile, s.ID)
	}
	return s, nil
}

// HeldTree has clone make a detached mount of the directory in which a guard stores its files.
func (s *Set) HeldTree(clone func(*os.File) (*os.File, error)) (*os.File, error) {
	return disk.Tree(s.dir, held.Dir, clone)
}

func (s *Set) path(name string) string { return filepath.Join(s.dir, name) }

// DropIfUntouched removes the layers of the set in dir if nothing was ever written
// to them, and reports whether they are gone. What is left of it needs no helper to remove.
func DropIfUntouched(dir string) bool {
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
