// Package tmpfs keeps the private files of one owner's sandboxes within the
// memory that the owner may use. The kernel cannot reclaim a tmpfs, so once its
// files fill a cgroup, every process there is killed, rm included. Each tmpfs has
// a size that suits its own sandbox; this package lowers those sizes while the
// files of all of them together near the owner's total, so that a write fails
// with ENOSPC first. It runs in the supervisor, as root.
package tmpfs

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// fileCost is about the most memory that an empty file takes: its inode, and its entry with a long name.
const fileCost = 1536

// Size is a tmpfs's limit or use, in bytes and in files.
type Size struct{ Bytes, Files uint64 }

func (s Size) memory() uint64 { return s.Bytes + s.Files*fileCost }

// Filesystem is a mounted tmpfs.
type Filesystem struct {
	// Path leads to the top of a mount of the filesystem.
	Path string
	// Most is the filesystem's full size, which applies while memory is not short.
	Most Size

	// id identifies the filesystem, since Path may lead to another after the sandbox has ended.
	id          unix.Fsid
	used, limit Size
}

var errReplaced = errors.New("it is no longer the sandbox's tmpfs")

// update records the filesystem's limits and use from a statfs.
func (f *Filesystem) update(stat *unix.Statfs_t) error {
	if stat.Type != unix.TMPFS_MAGIC || f.id != (unix.Fsid{}) && f.id != stat.Fsid {
		return errReplaced
	}
	block := uint64(stat.Bsize)
	f.id = stat.Fsid
	f.limit = Size{stat.Blocks * block, stat.Files}
	f.used = Size{(stat.Blocks - stat.Bfree) * block, stat.Files - stat.Ffree}
	return nil
}

func (f *Filesystem) measure() error {
	var stat unix.Statfs_t
	if err := unix.Statfs(f.Path, &stat); err != nil {
		return err
	}
	return f.update(&stat)
}

// resize sets the filesystem's limits, but no lower than its current use.
func (f *Filesystem) resize(to Size) error {
	top, err := unix.Open(f.Path, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	defer unix.Close(top)
	// The kernel refuses a size below what is in use, and use may grow after statfs. So retry with
	// more and more headroom.
	for ahead := uint64(0); ; ahead = max(2*ahead, 1<<18) {
		var stat unix.Statfs_t
		if err := errors.Join(unix.Fstatfs(top, &stat), f.update(&stat)); err != nil {
			return err
		}
		size := Size{max(to.Bytes, f.used.Bytes+ahead), max(to.Files, f.used.Files+ahead/fileCost)}
		if err = reconfigure(top, size); err == nil {
			f.limit = size
		}
		if !errors.Is(err, unix.EINVAL) || ahead > f.limit.Bytes {
			return err
		}
	}
}

func reconfigure(top int, size Size) error {
	config, err := unix.Fspick(top, "", unix.FSPICK_EMPTY_PATH|unix.FSPICK_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("fspick", err)
	}
	defer unix.Close(config)
	// Zero would mean no limit.
	for key, value := range map[string]uint64{"size": size.Bytes, "nr_inodes": size.Files} {
		if err := unix.FsconfigSetString(config, key, fmt.Sprint(max(value, 1))); err != nil {
			return fmt.Errorf("set %s: %w", key, err)
		}
	}
	return os.NewSyscallError("fsconfig", unix.FsconfigReconfigure(config))
}
