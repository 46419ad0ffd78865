// Package fanotify makes the groups through which a sandbox's guard allows or denies opens and
// reads. It runs in the supervisor, as root, and reads no event.
package fanotify

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/idmap"
)

// NewGroup returns a group that has no marks yet.
func NewGroup() (*os.File, error) {
	const flags = unix.FAN_CLASS_CONTENT | unix.FAN_CLOEXEC | unix.FAN_REPORT_TID | unix.FAN_UNLIMITED_QUEUE | unix.FAN_UNLIMITED_MARKS
	fd := -1
	// The kernel allows a user 128 groups, root included, so the group is charged to an unused uid.
	err := idmap.AsNobodyElse(func() (err error) {
		fd, err = unix.FanotifyInit(flags, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_LARGEFILE|unix.O_CLOEXEC)
		return os.NewSyscallError("fanotify", err)
	})
	if err != nil {
		return nil, err
	}
	// Removing a mark that does not exist probes for permission events: a kernel that has them says ENOENT.
	if err := unix.FanotifyMark(fd, unix.FAN_MARK_REMOVE, unix.FAN_OPEN_PERM, unix.AT_FDCWD, "/"); !errors.Is(err, unix.ENOENT) {
		return nil, errors.Join(os.NewSyscallError("fanotify", err), unix.Close(fd))
	}
	return os.NewFile(uintptr(fd), "fanotify"), nil
}

// WatchReads returns a group that gets a permission event for each read on the mount of dir.
func WatchReads(dir *os.File) (*os.File, error) {
	group, err := NewGroup()
	if err != nil {
		return nil, err
	}
	if err := unix.FanotifyMark(int(group.Fd()), unix.FAN_MARK_ADD|unix.FAN_MARK_MOUNT, unix.FAN_ACCESS_PERM|unix.FAN_ONDIR, int(dir.Fd()), "."); err != nil {
		return nil, errors.Join(os.NewSyscallError("fanotify", err), group.Close())
	}
	return group, nil
}
