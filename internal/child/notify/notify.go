// Package notify is a seccomp listener: it receives the system calls that a filter sends to
// user space, and answers them. It runs in init, without privilege.
package notify

import (
	"unsafe"

	"golang.org/x/sys/unix"
)

// Listener is the descriptor of a seccomp listener.
type Listener int

// Call is a system call that waits for its answer: the kernel's struct seccomp_notif.
type Call struct {
	id     uint64
	TID, _ uint32
	Number int32
	_      uint32
	_      uint64
	Args   [6]uint64
}

// response is the kernel's struct seccomp_notif_resp.
type response struct {
	id    uint64
	value int64
	errno int32
	flags uint32
}

// addFD is the kernel's struct seccomp_notif_addfd.
type addFD struct {
	id                      uint64
	_, source, _, fileFlags uint32
}

// Install puts the calling thread and its future children under filter, and returns the listener.
func Install(filter *unix.SockFprog) (Listener, error) {
	// With the second flag, no signal interrupts a call that has been received.
	const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
	fd, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(filter)))
	if errno != 0 {
		return -1, errno
	}
	return Listener(fd), nil
}

// WakeSynchronously has the kernel switch between a caller and the listener's thread
// without the scheduler. Before Linux 6.6 it does nothing.
func (l Listener) WakeSynchronously() {
	_ = unix.IoctlSetInt(int(l), unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)
}

// Receive waits for a call. It fails with ENOENT if the caller was interrupted, and with EINTR
// if this thread was.
func (l Listener) Receive() (c Call, err error) {
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(l), unix.SECCOMP_IOCTL_NOTIF_RECV, uintptr(unsafe.Pointer(&c))); errno != 0 {
		return c, errno
	}
	return c, nil
}

// IsWaiting reports whether a call still waits for its answer.
func (l Listener) IsWaiting(c *Call) bool {
	_, err := l.ioctl(unix.SECCOMP_IOCTL_NOTIF_ID_VALID, unsafe.Pointer(&c.id))
	return err == nil
}

// Return ends a call with a result.
func (l Listener) Return(c *Call, value int) { l.send(response{id: c.id, value: int64(value)}) }

// Fail ends a call with an error.
func (l Listener) Fail(c *Call, errno unix.Errno) {
	l.send(response{id: c.id, errno: -int32(errno)}) //nolint:gosec // It is below 4096.
}

// Continue has the kernel make the call itself. The kernel reads the arguments again, and
// another thread may have changed them, so no check of them may be relied on.
func (l Listener) Continue(c *Call) {
	l.send(response{id: c.id, flags: unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE})
}

func (l Listener) send(r response) {
	_, _ = l.ioctl(unix.SECCOMP_IOCTL_NOTIF_SEND, unsafe.Pointer(&r)) // It fails only if the caller has been killed.
}

// AddFile gives the caller a copy of fd, and returns the copy's number. The call goes on
// waiting. Of openFlags only O_CLOEXEC counts.
func (l Listener) AddFile(c *Call, fd, openFlags int) (int, error) {
	// Pin both threads to this processor meanwhile. They wake each other, and the kernel would
	// move each to an idle processor: on a virtual machine that took 45 µs instead of 10.
	var cpu uint32
	var here unix.CPUSet
	_, _, _ = unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&cpu)), 0, 0)
	here.Set(int(cpu))
	for _, tid := range []int{0, int(c.TID)} {
		var before unix.CPUSet
		if unix.SchedGetaffinity(tid, &before) == nil && before.IsSet(int(cpu)) && unix.SchedSetaffinity(tid, &here) == nil {
			defer unix.SchedSetaffinity(tid, &before) //nolint:errcheck // It fails only if the thread has gone.
		}
	}
	add := addFD{id: c.id, source: uint32(fd), fileFlags: uint32(openFlags & unix.O_CLOEXEC)} //nolint:gosec // Neither is negative.
	return l.ioctl(unix.SECCOMP_IOCTL_NOTIF_ADDFD, unsafe.Pointer(&add))
}

// ioctl makes an ioctl on the listener, and retries on EINTR.
func (l Listener) ioctl(request uintptr, argument unsafe.Pointer) (int, error) {
	for {
		result, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(l), request, uintptr(argument))
		if errno == 0 {
			return int(result), nil
		} else if errno != unix.EINTR {
			return 0, errno
		}
	}
}
