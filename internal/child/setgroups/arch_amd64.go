package setgroups

import "golang.org/x/sys/unix"

func stackPointer(r *unix.PtraceRegs) uint64 { return r.Rsp }

func setArguments(r *unix.PtraceRegs, count, list uint64) { r.Rdi, r.Rsi = count, list }

func restoreArguments(r, before *unix.PtraceRegs) { r.Rdi, r.Rsi = before.Rdi, before.Rsi }
