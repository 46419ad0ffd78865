package harden

import (
	"fmt"
	"slices"
	"unsafe"

	"golang.org/x/sys/unix"
)

const allThreads = unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH

// Fprog returns the sock_fprog for an assembled seccomp program. The result points into filter.
func Fprog(filter []byte) (*unix.SockFprog, error) {
	count := len(filter) / unix.SizeofSockFilter
	if count == 0 || count > unix.BPF_MAXINSNS || len(filter)%unix.SizeofSockFilter != 0 {
		return nil, fmt.Errorf("%d bytes are not a seccomp program", len(filter))
	}
	return &unix.SockFprog{Len: uint16(count), Filter: (*unix.SockFilter)(unsafe.Pointer(&filter[0]))}, nil
}

func (c Confinement) installFilters() (err error) {
	if c.Listener != nil {
		*c.Listener, err = installWithListener(c.Filter)
	} else {
		_, err = install(c.Filter, allThreads)
	}
	if err == nil && c.ThreadFilter != nil {
		_, err = install(c.ThreadFilter, 0)
	}
	if err == nil && c.AfterFilter != nil {
		err = c.AfterFilter()
	}
	return err
}

// install loads a seccomp program. It returns the listener, if flags ask for one.
func install(filter []byte, flags uintptr) (int, error) {
	program, err := Fprog(filter)
	if err != nil {
		return 0, err
	}
	listener, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(program)))
	if errno != 0 {
		return 0, errno
	}
	return int(listener), nil
}

// installWithListener loads a program that sends notifications. If the kernel gives
// no listener, it loads a copy that gives each such call the errno in its action's data, and returns -1.
func installWithListener(filter []byte) (int, error) {
	listener, err := install(filter, allThreads|unix.SECCOMP_FILTER_FLAG_NEW_LISTENER|unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV)
	if err == nil {
		return listener, nil
	}
	filter = slices.Clone(filter)
	program, err := Fprog(filter)
	if err != nil {
		return -1, err
	}
	code := unsafe.Slice(program.Filter, program.Len)
	for i, instruction := range code {
		if instruction.Code == unix.BPF_RET|unix.BPF_K && instruction.K&unix.SECCOMP_RET_ACTION_FULL == unix.SECCOMP_RET_USER_NOTIF {
			code[i].K = unix.SECCOMP_RET_ERRNO | instruction.K&unix.SECCOMP_RET_DATA
		}
	}
	_, err = install(filter, allThreads)
	return -1, err
}
