package pid1

import (
	"os"

	"golang.org/x/sys/unix"
)

// cloneAndRun returns the child's pid, or a negative error number. The child touches
// no memory but calls, what they point to, and report: not even a stack.
//
//go:noescape
func cloneAndRun(args *cloneArgs, calls *call, count, failures int, report *failure) int

// cloneAndRunAddress returns where its code begins.
func cloneAndRunAddress() uintptr

// travelLight keeps all of init's present memory out of its children, but for the
// code that they run. Copying the page tables, and then removing the copy, would
// take as long as a short command does.
func travelLight() error {
	const everything = 1 << 56
	// It reports the gaps between mappings. Whatever it misses is only copied.
	_, _, _ = unix.RawSyscall(unix.SYS_MADVISE, 0, everything, unix.MADV_DONTFORK)
	page := uintptr(os.Getpagesize())
	// The code is short, but may cross into a second page.
	if _, _, errno := unix.RawSyscall(unix.SYS_MADVISE, cloneAndRunAddress()&^(page-1), 2*page, unix.MADV_DOFORK); errno != 0 {
		return os.NewSyscallError("madvise", errno)
	}
	return nil
}
