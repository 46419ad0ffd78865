package pid1

import (
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/initmsg"
)

// script is the list of raw system calls that a forked child makes. The child is a copy of one
// thread of a Go program, and may not allocate, grow its stack or run a signal handler, so all of
// its work is prepared beforehand.
type script struct {
	calls []call
	names []string
	// memory is a mapping that holds all that the child reads, apart from its code.
	memory []byte
	used   int
}

type call struct {
	number uintptr
	args   [4]uintptr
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

// codeFailed is the exit code of a child in which a call fails.
const codeFailed = initmsg.CodeFailed //nolint:unused // On amd64 only the assembly reads it.

const wordSize = int(unsafe.Sizeof(uintptr(0)))

// newScript returns a script with room for the calls, their small arguments, and extra bytes. The
// caller must free it.
func newScript(extra int) (*script, error) {
	const enough = 16 << 10
	memory, err := unix.Mmap(-1, 0, enough+extra, unix.PROT_READ|unix.PROT_WRITE, unix.MAP_PRIVATE|unix.MAP_ANON)
	return &script{memory: memory}, os.NewSyscallError("mmap", err)
}

func (s *script) free() { _ = unix.Munmap(s.memory) } // It is a whole mapping, so this cannot fail.

func (s *script) add(name string, number uintptr, args ...uintptr) {
	c := call{number: number}
	copy(c.args[:], args)
	s.calls, s.names = append(s.calls, c), append(s.names, name)
}

// place copies values, which hold no Go pointer, into the script's memory, followed by a zero
// value. It returns the address of the first.
func place[T any](s *script, values ...T) *T {
	size := int(unsafe.Sizeof(*new(T))) * (len(values) + 1)
	first := (*T)(unsafe.Pointer(&s.memory[s.used:][:size][0]))
	copy(unsafe.Slice(first, len(values)), values)
	s.used += (size + wordSize - 1) &^ (wordSize - 1)
	return first
}

// pointerTo copies values into the script, and returns their address as a call's argument.
func pointerTo[T any](s *script, values ...T) uintptr {
	return uintptr(unsafe.Pointer(place(s, values...)))
}

// pointerToList is pointerTo for a list of C strings, such as argv.
func pointerToList[T string | []byte](s *script, texts []T) uintptr {
	list := make([]uintptr, len(texts))
	for i, text := range texts {
		list[i] = pointerTo(s, []byte(text)...)
	}
	return pointerTo(s, list...)
}

// sizeOfList is the most bytes that pointerToList takes, apart from the last zero.
func sizeOfList[T string | []byte](texts []T) (size int) {
	for _, text := range texts {
		size += len(text) + 2*wordSize
	}
	return size
}

// fork starts a child that makes the calls in order, of which the last is an exec
// or an exit. If one fails, the child writes a failure to the descriptor failures.
//
// The child does not share init's memory: one that the workload stops, or that is
// killed for lack of memory, must not take init with it.
func (s *script) fork(args cloneArgs, failures int) (pid int, err error) {
	// This keeps Go's handlers out of the child.
	args.flags |= unix.CLONE_CLEAR_SIGHAND
	args.exitSignal = uint64(unix.SIGCHLD)
	result := cloneAndRun(&args, place(s, s.calls...), len(s.calls), failures, place(s, failure{}))
	if result < 0 {
		return 0, syscall.Errno(-result)
	}
	return result, nil
}
