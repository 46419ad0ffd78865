// Package fanevents reads and answers the permission events of fanotify groups that the
// supervisor has made for the guard. It runs in init, as the workload's user.
package fanevents

import (
	"encoding/binary"
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// eventsAtOnce bounds the descriptors that one read of events brings.
const eventsAtOnce = 32

// Event is an open or a read that waits for its answer.
type Event struct {
	Group *os.File
	// FD is the file, and is open until Answer. TID is 0 for a thread outside the sandbox.
	FD, TID int
}

// TakeGroup returns a copy of group that is in the runtime's poller, so that waiting for events
// costs no thread.
func TakeGroup(group *os.File) (*os.File, error) {
	fd, err := unix.FcntlInt(group.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	_ = unix.SetNonblock(fd, true) // It cannot fail on a descriptor that was just made.
	return os.NewFile(uintptr(fd), "fanotify"), nil
}

// Serve calls handle with each of a group's events, until the group is closed.
func Serve(group *os.File, handle func(Event)) {
	events := make([]unix.FanotifyEventMetadata, eventsAtOnce)
	const size = int(unsafe.Sizeof(events[0]))
	for {
		n, err := group.Read(unsafe.Slice((*byte)(unsafe.Pointer(&events[0])), len(events)*size))
		if errors.Is(err, os.ErrClosed) {
			return
		}
		// Any other error can be ignored: the kernel has denied the access that it could not report.
		for _, e := range events[:n/size] {
			if e.Fd >= 0 {
				handle(Event{group, int(e.Fd), int(e.Pid)})
			}
		}
	}
}

// Answer lets the open or read go ahead, or fails it, and closes FD.
func (e Event) Answer(allow bool) {
	answer := uint32(unix.FAN_DENY)
	if allow {
		answer = unix.FAN_ALLOW
	}
	// It fails only if the process has been killed, or the group closed.
	_, _ = e.Group.Write(binary.NativeEndian.AppendUint32(binary.NativeEndian.AppendUint32(nil, uint32(e.FD)), answer)) //nolint:gosec // It is a descriptor.
	_ = unix.Close(e.FD)
}

// Mark is fanotify_mark on a path.
func Mark(group *os.File, flags uint, events uint64, name string) error {
	raw, err := group.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) { err = unix.FanotifyMark(int(fd), flags, events, unix.AT_FDCWD, name) })
	return errors.Join(closed, err)
}

// IgnoreFilesIn stops the events for a directory's files. The kernel drops the mark when it
// evicts the directory's inode. If the mark cannot be set, the events merely keep coming.
func IgnoreFilesIn(group *os.File, dir string, events uint64) {
	const flags = unix.FAN_MARK_ADD | unix.FAN_MARK_IGNORE_SURV | unix.FAN_MARK_EVICTABLE | unix.FAN_MARK_ONLYDIR | unix.FAN_MARK_DONT_FOLLOW
	_ = Mark(group, flags, events|unix.FAN_EVENT_ON_CHILD, dir)
}
