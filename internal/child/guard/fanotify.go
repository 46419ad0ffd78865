package guard

import (
	"encoding/binary"
	"errors"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// eventsAtOnce bounds the descriptors that one read of events brings.
const eventsAtOnce = 32

// event is an open or a read that waits for its answer.
type event struct {
	group *os.File
	// fd is the file, until the answer. tid is 0 for a thread outside the sandbox.
	fd, tid int
}

// takeGroup returns a copy of a group that is in the runtime's poller, so that waiting costs no thread.
func takeGroup(group *os.File) (*os.File, error) {
	fd, err := duplicate(group)
	if err != nil {
		return nil, err
	}
	_ = unix.SetNonblock(fd, true) // It cannot fail on a descriptor that was just made.
	return os.NewFile(uintptr(fd), "fanotify"), nil
}

// readEvents serves a fanotify group until it is closed.
func readEvents(group *os.File, handle func(event)) {
	events := make([]unix.FanotifyEventMetadata, eventsAtOnce)
	const size = int(unsafe.Sizeof(events[0]))
	for {
		n, err := group.Read(unsafe.Slice((*byte)(unsafe.Pointer(&events[0])), len(events)*size))
		if errors.Is(err, os.ErrClosed) {
			return
		}
		// After any other error, the kernel has refused what it was asking about.
		for _, e := range events[:n/size] {
			if e.Fd >= 0 {
				handle(event{group, int(e.Fd), int(e.Pid)})
			}
		}
	}
}

func (e event) answer(allow bool) {
	answer := uint32(unix.FAN_DENY)
	if allow {
		answer = unix.FAN_ALLOW
	}
	// It fails only if the process has been killed, or the group closed.
	_, _ = e.group.Write(binary.NativeEndian.AppendUint32(binary.NativeEndian.AppendUint32(nil, uint32(e.fd)), answer)) //nolint:gosec // It is a descriptor.
	_ = unix.Close(e.fd)
}

func mark(group *os.File, flags uint, events uint64, name string) error {
	raw, err := group.SyscallConn()
	if err != nil {
		return err
	}
	closed := raw.Control(func(fd uintptr) { err = unix.FanotifyMark(int(fd), flags, events, unix.AT_FDCWD, name) })
	return errors.Join(closed, err)
}

// ignoreFilesIn stops the events for a directory's files. The kernel drops the mark with
// the directory's inode. If it cannot be set, the guard is only asked again.
func ignoreFilesIn(group *os.File, dir string, events uint64) {
	const flags = unix.FAN_MARK_ADD | unix.FAN_MARK_IGNORE_SURV | unix.FAN_MARK_EVICTABLE | unix.FAN_MARK_ONLYDIR | unix.FAN_MARK_DONT_FOLLOW
	_ = mark(group, flags, events|unix.FAN_EVENT_ON_CHILD, dir)
}
