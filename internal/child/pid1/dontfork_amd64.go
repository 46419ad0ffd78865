//go:build !cgo

package pid1

import (
	"os"

	"golang.org/x/sys/unix"
)

// cloneAndRunAddress returns where the code of cloneAndRun begins.
func cloneAndRunAddress() uintptr

// excludeMemoryFromForks keeps all of init's present memory out of its children, except the code
// that they run. Copying the page tables, and then removing the copy, would take as long as a
// short command does.
func excludeMemoryFromForks() error {
	const everything = 1 << 56
	// The call fails for the gaps between mappings. A mapping that it misses is merely copied.
	_, _, _ = unix.RawSyscall(unix.SYS_MADVISE, 0, everything, unix.MADV_DONTFORK)
	page := uintptr(os.Getpagesize())
	// The code is short, but may cross into a second page.
	if _, _, errno := unix.RawSyscall(unix.SYS_MADVISE, cloneAndRunAddress()&^(page-1), 2*page, unix.MADV_DOFORK); errno != 0 {
		return os.NewSyscallError("madvise", errno)
	}
	return nil
}
