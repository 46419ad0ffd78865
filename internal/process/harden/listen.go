package harden

import (
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

// DropAndListen is Drop for a filter that sends calls to a listener, whose descriptor it
// returns. Where the kernel gives none, it returns -1, and those calls fail with EPERM.
func DropAndListen(id Identity, filter []byte) (listener int, err error) {
	err = drop(id, func() (err error) {
		if listener, err = install(filter, unix.SECCOMP_FILTER_FLAG_NEW_LISTENER|unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV); err == nil {
			return nil
		}
		listener, filter = -1, slices.Clone(filter)
		program, err := Fprog(filter)
		if err != nil {
			return err
		}
		code := unsafe.Slice(program.Filter, program.Len)
		for i, instruction := range code {
			if instruction.Code == unix.BPF_RET|unix.BPF_K && instruction.K == unix.SECCOMP_RET_USER_NOTIF {
				code[i].K = unix.SECCOMP_RET_ERRNO | uint32(unix.EPERM)
			}
		}
		_, err = install(filter, 0)
		return err
	})
	return listener, err
}
