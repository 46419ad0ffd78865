// Package held describes how a change set stores the files that the guard has held
// back from the host. The guard writes them, and the helper that reviews changes
// reads them. It needs no privilege.
//
// Beneath Upper are the workload's files, and a 0:0 device for each deletion. At
// the same path beneath Origins is a symbolic link whose text is a [Record].
package held

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// Dir is the one directory of a set that the guard is given. Upper and Origins lie in it.
const (
	Dir     = "held"
	Upper   = "upper"
	Origins = "origins"
)

// DeletedDir is the mode bit of a directory beneath Upper that was deleted with its files.
const DeletedDir = unix.S_ISVTX

// StubTime is the modification time, in seconds, that marks a stub. It is even and
// after 1980, so that every filesystem can store it.
const StubTime = 470_617_202

// IsStub reports whether a file is an empty one that the guard has made on the host,
// in order to mount a held file on it.
func IsStub(stat *unix.Statx_t) bool {
	return stat.Mode&unix.S_IFMT == unix.S_IFREG && stat.Size == 0 && stat.Mtime.Sec == StubTime
}

// OpenStub makes a stub unless the name exists, and marks it as in use until the file is closed.
// It may return the file along with an error.
func OpenStub(dir int, name string) (*os.File, error) {
	flags := unix.O_RDONLY | unix.O_NOFOLLOW | unix.O_NONBLOCK | unix.O_CLOEXEC
	fd, err := unix.Openat(dir, name, flags|unix.O_CREAT|unix.O_EXCL, 0o444)
	if err == nil {
		marked := []unix.Timespec{{Sec: StubTime}, {Sec: StubTime}}
		err = errors.Join(unix.UtimesNanoAt(fd, "", marked, unix.AT_EMPTY_PATH), unix.Fchmod(fd, 0o644))
	} else if errors.Is(err, unix.EEXIST) {
		fd, err = unix.Openat(dir, name, flags, 0)
	}
	if fd < 0 {
		return nil, err
	}
	_ = unix.Flock(fd, unix.LOCK_SH|unix.LOCK_NB) // If it is being removed, the guard makes another.
	return os.NewFile(uintptr(fd), "stub"), err
}

// RemoveStub removes a stub, and reports whether it has. It leaves a stub that is in use:
// each guard that uses one holds a shared lock on it.
func RemoveStub(dir int, name string) bool {
	fd, err := unix.Openat(dir, name, unix.O_RDONLY|unix.O_NOFOLLOW|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return false
	}
	defer unix.Close(fd)
	var stat unix.Statx_t
	return !errors.Is(unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB), unix.EWOULDBLOCK) &&
		unix.Statx(dir, name, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BASIC_STATS, &stat) == nil && IsStub(&stat) && unix.Unlinkat(dir, name, 0) == nil
}

// Origin identifies the host's file that a held one replaces.
type Origin string

// Nothing is the origin of a file that the host did not have.
const Nothing Origin = "none"

// OriginOf describes a file, or no file if its mode is 0. It leaves out the
// ctime, which also moves when the file is renamed or gets another name.
func OriginOf(stat *unix.Statx_t) Origin {
	if stat.Mode == 0 || IsStub(stat) {
		return Nothing
	}
	return Origin(fmt.Sprintf("%d %o %d %d.%09d", stat.Ino, stat.Mode, stat.Size, stat.Mtime.Sec, stat.Mtime.Nsec))
}
