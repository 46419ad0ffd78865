package listing

import "golang.org/x/sys/unix"

// resultOf returns the register that has the result of a system call.
func resultOf(registers *unix.PtraceRegs) *uint64 { return &registers.Rax }
