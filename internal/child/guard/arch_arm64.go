package guard

import "golang.org/x/sys/unix"

func (c *call) dispatchOlder(int, [6]uint64) error { return unix.EPERM }

func resultOf(registers *unix.PtraceRegs) *uint64 { return &registers.Regs[0] }
