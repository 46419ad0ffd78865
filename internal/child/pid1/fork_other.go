//go:build !amd64

package pid1

import (
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// cloneAndRun forks a child that makes count system calls, and writes report to the descriptor
// failures if one fails. It returns the child's pid, or a negative error number.
//
//go:nosplit
//go:norace
//go:nocheckptr
func cloneAndRun(args *cloneArgs, calls *call, count, failures int, report *failure) int {
	pid, _, errno := syscall.RawSyscall6(unix.SYS_CLONE3, uintptr(unsafe.Pointer(args)), unsafe.Sizeof(*args), 0, 0, 0, 0)
	if errno != 0 {
		return -int(errno)
	}
	if pid != 0 {
		return int(pid)
	}
	for ; report.call < count; report.call++ {
		c := (*call)(unsafe.Add(unsafe.Pointer(calls), uintptr(report.call)*unsafe.Sizeof(*calls)))
		if _, _, report.errno = syscall.RawSyscall6(c.number, c.args[0], c.args[1], c.args[2], c.args[3], 0, 0); report.errno != 0 {
			_, _, _ = syscall.RawSyscall6(unix.SYS_WRITE, uintptr(failures), uintptr(unsafe.Pointer(report)), unsafe.Sizeof(*report), 0, 0, 0)
			break
		}
	}
	for {
		_, _, _ = syscall.RawSyscall6(unix.SYS_EXIT_GROUP, codeFailed, 0, 0, 0, 0, 0)
	}
}
