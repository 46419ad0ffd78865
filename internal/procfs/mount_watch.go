package procfs

import (
	"os"

	"golang.org/x/sys/unix"
)

// MountWatch tells whether a process's mount table has changed, for far less than
// reading it costs. It holds one descriptor, and with it the mount namespace.
type MountWatch struct{ fd int }

// WatchMounts takes a process's /proc directory. The caller closes the result.
func WatchMounts(dir string) (*MountWatch, error) {
	// Not os.Open: the runtime's poller would use up the news of a change.
	fd, err := unix.Open(dir+"/mountinfo", unix.O_RDONLY|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, &os.PathError{Op: "open", Path: dir + "/mountinfo", Err: err}
	}
	return &MountWatch{fd}, nil
}

// Changed reports whether there may have been a change since it was last called.
func (w *MountWatch) Changed() bool {
	n, err := unix.Poll([]unix.PollFd{{Fd: int32(w.fd), Events: unix.POLLPRI}}, 0) //nolint:gosec // A descriptor is a C int.
	return n != 0 || err != nil
}

// Close must be called only once. It accepts nil.
func (w *MountWatch) Close() {
	if w != nil {
		_ = unix.Close(w.fd) // Nothing was written.
	}
}
