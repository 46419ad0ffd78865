package pid1

import (
	"fmt"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// A forked child is a copy of one thread of a Go program. It may not allocate,
// grow its stack or run a signal handler, so all that it does is worked out
// beforehand, as a list of raw system calls.
type script struct {
	calls []call
	names []string
	// held keeps what the calls point to on the heap, where nothing moves.
	held []any
}

type call struct {
	number uintptr
	args   [4]uintptr
}

// reset keeps the room, since each page that init writes to is one more to copy.
func (s *script) reset() {
	clear(s.held)
	s.calls, s.held, s.names = s.calls[:0], s.held[:0], make([]string, 0, len(s.names))
}

func (s *script) add(name string, number uintptr, args ...uintptr) {
	c := call{number: number}
	copy(c.args[:], args)
	s.calls, s.names = append(s.calls, c), append(s.names, name)
}

// pin returns the address of *p, which stays valid for as long as s does.
func pin[T any](s *script, p *T) uintptr {
	s.held = append(s.held, p)
	return uintptr(unsafe.Pointer(p))
}

// failure is what a child writes when one of its calls fails.
type failure struct {
	call  int
	errno syscall.Errno
}

// cloneArgs is the kernel's struct clone_args.
type cloneArgs struct {
	flags      uint64
	_          [3]uint64 // pidfd, child_tid, parent_tid
	exitSignal uint64
	_          [5]uint64 // stack, stack_size, tls, set_tid, set_tid_size
	cgroup     uint64
}

// fork starts a child that makes calls in order, of which the last is an exec.
// args must have CLONE_CLEAR_SIGHAND, which keeps Go's handlers out of the
// child, and not CLONE_VM: a child that the workload stops must not stop init.
//
//go:nosplit
//go:norace
//go:nocheckptr
func fork(args *cloneArgs, calls []call, failures uintptr) (uintptr, syscall.Errno) {
	pid, _, errno := syscall.RawSyscall6(unix.SYS_CLONE3, uintptr(unsafe.Pointer(args)), unsafe.Sizeof(*args), 0, 0, 0, 0)
	if errno != 0 || pid != 0 {
		return pid, errno
	}
	var f failure
	for i := range calls {
		c := &calls[i]
		if _, _, f.errno = syscall.RawSyscall6(c.number, c.args[0], c.args[1], c.args[2], c.args[3], 0, 0); f.errno != 0 {
			f.call = i
			break
		}
	}
	_, _, _ = syscall.RawSyscall6(unix.SYS_WRITE, failures, uintptr(unsafe.Pointer(&f)), unsafe.Sizeof(f), 0, 0, 0)
	for {
		_, _, _ = syscall.RawSyscall6(unix.SYS_EXIT_GROUP, CodeFailed, 0, 0, 0, 0, 0)
	}
}

const sigsetSize = 8

// stopIgnoringSignals undoes what nohup or a shell's & did to the supervisor.
// An ignored signal stays ignored across exec, so commands would inherit it.
func stopIgnoringSignals() error {
	// The kernel's struct sigaction on amd64 and arm64.
	type sigaction struct{ handler, flags, restorer, mask uint64 }
	const ignore = 1
	for sig := uintptr(1); sig <= 8*sigsetSize; sig++ {
		var current, byDefault sigaction
		_, _, errno := unix.RawSyscall6(unix.SYS_RT_SIGACTION, sig, 0, uintptr(unsafe.Pointer(&current)), sigsetSize, 0, 0)
		if errno == 0 && current.handler == ignore {
			_, _, errno = unix.RawSyscall6(unix.SYS_RT_SIGACTION, sig, uintptr(unsafe.Pointer(&byDefault)), 0, sigsetSize, 0, 0)
		}
		if errno != 0 {
			return fmt.Errorf("sigaction %d: %w", sig, errno)
		}
	}
	return nil
}
