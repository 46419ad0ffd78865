package cow

import (
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"time"

	"golang.org/x/sys/unix"
)

// What a set's directory holds.
const (
	recordFile = "record.json"
	baseFile   = "base.jsonl"
	upperDir   = "upper"
	workDir    = "work"
	// lowerDir stays empty: the workspace is mounted on it only where the overlay is made.
	lowerDir = "lower"
)

// formatVersion covers the record, the base and the options of the overlay.
const formatVersion = 1

// ErrNoRecord marks a directory whose making or removal was cut short. It holds
// nothing that anybody wants.
var ErrNoRecord = errors.New("there is no record")

// Record describes a set. It is written once.
type Record struct {
	Version int `json:"version"`
	// ID and Name are the sandbox's.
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

// Create makes an empty set in dir, which must not exist. If it fails, [Remove]
// clears what is left.
func Create(dir string, record Record) (*Set, error) {
	record.Version, record.Created = formatVersion, time.Now().UTC()
	s := &Set{Record: record, dir: dir}
	for _, name := range []string{"", upperDir, workDir, lowerDir} {
		if err := os.Mkdir(s.path(name), 0o700); err != nil {
			return nil, err
		}
	}
	text, err := json.Marshal(record)
	if err != nil {
		return nil, err
	}
	pending := s.path(recordFile + ".new")
	if err := errors.Join(os.WriteFile(s.path(baseFile), nil, 0o600), os.WriteFile(pending, append(text, '\n'), 0o600), flush(pending)); err != nil {
		return nil, err
	}
	// Durable before there is anything to lose: a set without a record is removed.
	if err := os.Rename(pending, s.path(recordFile)); err != nil {
		return nil, err
	}
	return s, flush(dir)
}

func flush(path string) error {
	file, err := os.Open(path)
	if err != nil {
		return err
	}
	return errors.Join(file.Sync(), file.Close())
}

// Load reads the set in dir.
func Load(dir string) (*Set, error) {
	s := &Set{dir: dir}
	text, err := os.ReadFile(s.path(recordFile))
	if errors.Is(err, fs.ErrNotExist) {
		return nil, ErrNoRecord
	}
	if err == nil {
		err = json.Unmarshal(text, &s.Record)
	}
	switch {
	case err != nil:
		return nil, fmt.Errorf("%s: %w", recordFile, err)
	case s.Version != formatVersion:
		return nil, fmt.Errorf("%s has version %d, and this supervisor knows only %d", recordFile, s.Version, formatVersion)
	case s.ID != filepath.Base(dir):
		return nil, fmt.Errorf("%s is that of %q", recordFile, s.ID)
	}
	return s, nil
}

func (s *Set) path(name string) string { return filepath.Join(s.dir, name) }

// DropIfUntouched removes the upper layer if nothing was ever written to it, and
// reports whether it is gone. Such a set is good only for [Remove].
func (s *Set) DropIfUntouched() bool {
	err := unix.Rmdir(s.path(upperDir))
	return err == nil || errors.Is(err, unix.ENOENT)
}

// Forget is the moment at which the set in dir ceases to exist.
func Forget(dir string) error {
	if err := unix.Unlink(filepath.Join(dir, recordFile)); !errors.Is(err, unix.ENOENT) {
		return os.NewSyscallError("remove the record", err)
	}
	return nil
}

// Remove deletes the set in dir, which no workload may be using.
func Remove(ctx context.Context, dir string, by Remover) error {
	if err := Forget(dir); err != nil {
		return err
	}
	// This is all there is to an untouched set, which then needs no helper.
	for _, name := range []string{baseFile, lowerDir, upperDir, workDir + "/work", workDir} {
		_ = os.Remove(filepath.Join(dir, name))
	}
	return RemoveTree(ctx, dir, by)
}
