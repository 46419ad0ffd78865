package pid1

import (
	"fmt"
	"unsafe"

	"golang.org/x/sys/unix"
)

const sigsetSize = 8

// stopIgnoringSignals resets each ignored signal to its default. nohup or a shell's & may have
// made the supervisor ignore some, and commands would inherit that across exec.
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
