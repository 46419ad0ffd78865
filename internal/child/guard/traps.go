package guard

import (
	"errors"
	"fmt"
	"os"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The structs of linux/seccomp.h.
type (
	notification struct {
		id     uint64
		tid, _ uint32
		number int32
		_      uint32
		_      uint64
		args   [6]uint64
	}
	response struct {
		id    uint64
		value int64
		errno int32
		flags uint32
	}
	addition struct {
		id                      uint64
		_, source, _, fileFlags uint32
	}
)

// serveTraps answers the workload's calls for as long as init lives.
func (g *Guard) serveTraps() {
	listener := g.listener
	// From Linux 6.6 on, this hands the processor back and forth without the scheduler.
	_ = unix.IoctlSetInt(listener, unix.SECCOMP_IOCTL_NOTIF_SET_FLAGS, unix.SECCOMP_USER_NOTIF_FD_SYNC_WAKE_UP)

	c := &call{guard: g}
	for {
		var n notification
		if _, err := ioctl(listener, unix.SECCOMP_IOCTL_NOTIF_RECV, &n); errors.Is(err, unix.ENOENT) {
			continue
		} else if err != nil {
			fail(os.NewSyscallError("receive a system call", err))
		}
		if g.refuse(&n) {
			continue
		}
		c.id, c.tid = n.id, int(n.tid)
		g.mu.Lock()
		c.respond(c.carryOut(int(n.number), n.args))
		c.finish()
		g.mu.Unlock()
	}
}

// fail ends init, and with it the sandbox.
func fail(err error) {
	fmt.Fprintln(os.Stderr, "guard:", err)
	os.Exit(1)
}

func ioctl[T any](fd int, request uintptr, argument *T) (int, error) {
	for {
		result, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), request, uintptr(unsafe.Pointer(argument)))
		if errno == 0 {
			return int(result), nil
		} else if errno != unix.EINTR {
			return 0, errno
		}
	}
}

// respond ends the call. That fails only if the caller has been killed.
func (c *call) respond(err error) {
	r := response{id: c.id}
	if err == nil && c.opened != nil {
		var fd int
		fd, err = c.handOver()
		r.value = int64(fd)
	}
	if errors.Is(err, errPass) {
		r.flags = unix.SECCOMP_USER_NOTIF_FLAG_CONTINUE
	} else if err != nil {
		r.errno = -int32(errnoOf(err)) //nolint:gosec // It is below 4096.
	}
	_, _ = ioctl(c.guard.listener, unix.SECCOMP_IOCTL_NOTIF_SEND, &r)
}

// handOver gives the caller the file that was opened for it. The guard's own descriptor
// is closed before the call ends, or a program could not be run right after it is written.
func (c *call) handOver() (int, error) {
	defer c.opened.close()
	// The two threads wake each other, and the kernel would send each to an idle
	// processor. On a virtual machine that took 45 µs, against 10 for staying on this one.
	var cpu uint32
	var here unix.CPUSet
	_, _, _ = unix.RawSyscall(unix.SYS_GETCPU, uintptr(unsafe.Pointer(&cpu)), 0, 0)
	here.Set(int(cpu))
	for _, tid := range []int{0, c.tid} {
		var before unix.CPUSet
		if unix.SchedGetaffinity(tid, &before) == nil && before.IsSet(int(cpu)) && unix.SchedSetaffinity(tid, &here) == nil {
			defer unix.SchedSetaffinity(tid, &before) //nolint:errcheck // It fails only if the thread has gone.
		}
	}
	add := addition{id: c.id, source: uint32(c.opened.fd), fileFlags: uint32(c.opened.flags & unix.O_CLOEXEC)} //nolint:gosec // Neither is negative.
	return ioctl(c.guard.listener, unix.SECCOMP_IOCTL_NOTIF_ADDFD, &add)
}

func errnoOf(err error) unix.Errno {
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return errno
	}
	return unix.EIO
}
