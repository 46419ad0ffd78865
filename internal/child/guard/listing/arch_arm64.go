package listing

import "golang.org/x/sys/unix"

func resultOf(registers *unix.PtraceRegs) *uint64 { return &registers.Regs[0] }
