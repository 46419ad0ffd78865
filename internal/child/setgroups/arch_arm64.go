package setgroups

import "golang.org/x/sys/unix"

func stackPointer(r *unix.PtraceRegs) uint64 { return r.Sp }

func setArguments(r *unix.PtraceRegs, count, list uint64) { r.Regs[0], r.Regs[1] = count, list }

// restoreArguments leaves the first register alone if it has the call's result. It has not if the
// call is to restart once more.
func restoreArguments(r, before *unix.PtraceRegs) {
	if r.Regs[1] = before.Regs[1]; r.Pc == before.Pc {
		r.Regs[0] = before.Regs[0]
	}
}
