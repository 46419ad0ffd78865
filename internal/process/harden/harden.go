// Package harden is how a child of the supervisor gives up root for good.
// It starts as root and imports only the standard library and x/sys.
package harden

import (
	"errors"
	"fmt"
	"os"
	"strconv"
	"strings"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"
)

// Identity is who a process becomes.
type Identity struct {
	UID    int
	GID    int
	Groups []int
	// RealUID, if not zero, becomes the real and saved uid. Processes of UID
	// can then neither signal this one nor change its resource limits.
	RealUID int
}

// Drop makes the whole process id, with no capabilities, no way to gain any,
// closed to debuggers, and under the seccomp program filter.
//
// The bounding set, the inheritable set and the session keyring belong to a
// thread, so the caller must be locked to the thread that will start any child.
func Drop(id Identity, filter []byte) error {
	return drop(id, func() error {
		_, err := install(filter, 0)
		return err
	})
}

func drop(id Identity, installFilter func() error) error {
	if id.UID == 0 {
		return errors.New("refusing to stay uid 0")
	}
	realUID := id.RealUID
	if realUID == 0 {
		realUID = id.UID
	}
	// The order matters: the first steps need the capabilities that the change
	// of uid takes away, that change resets the dumpable flag, and the filter
	// may forbid all of the others.
	for _, step := range []struct {
		name string
		do   func() error
	}{
		{"leave root's keyring", leaveKeyring},
		{"empty the bounding set", EmptyBoundingSet},
		{"setgroups", func() error { return syscall.Setgroups(id.Groups) }},
		{"setresgid", func() error { return syscall.Setresgid(id.GID, id.GID, id.GID) }},
		{"setresuid", func() error { return syscall.Setresuid(realUID, id.UID, realUID) }},
		{"refuse debuggers", func() error { return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) }},
		{"clear capabilities", clearCapabilities},
		{"set no_new_privs", func() error { return unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) }},
		{"install the seccomp filter", installFilter},
	} {
		if err := step.do(); err != nil {
			return fmt.Errorf("%s: %w", step.name, err)
		}
	}
	return nil
}

// AllowOOMKill gives up an exemption from the OOM killer inherited from the
// supervisor, under which a memory limit would stall instead of ending anything.
// It needs /proc, and comes before Drop.
func AllowOOMKill() error {
	const path = "/proc/self/oom_score_adj"
	text, err := os.ReadFile(path)
	if err != nil {
		return err
	}
	if score, err := strconv.Atoi(strings.TrimSpace(string(text))); err != nil || score >= 0 {
		return err
	}
	return os.WriteFile(path, []byte("0"), 0)
}

// leaveKeyring matters even though seccomp refuses keyctl: network
// filesystems take their credentials from the session keyring.
func leaveKeyring() error {
	_, err := unix.KeyctlInt(unix.KEYCTL_JOIN_SESSION_KEYRING, 0, 0, 0, 0)
	if errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EPERM) {
		// No keyrings in this kernel, or a container runtime took them away.
		return nil
	}
	return err
}

// EmptyBoundingSet is a step of Drop that its thread can take ahead, since it
// costs a process that is root nothing until its next exec.
func EmptyBoundingSet() error {
	for capability := uintptr(0); ; capability++ {
		held, err := unix.PrctlRetInt(unix.PR_CAPBSET_READ, capability, 0, 0, 0)
		if errors.Is(err, unix.EINVAL) {
			return nil // past the last one that this kernel knows
		}
		if err == nil && held != 0 {
			err = unix.Prctl(unix.PR_CAPBSET_DROP, capability, 0, 0, 0)
		}
		if err != nil {
			return err
		}
	}
}

func clearCapabilities() error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var held, none [2]unix.CapUserData
	if err := unix.Capget(&header, &held[0]); err != nil {
		return err
	}
	// What this thread kept, the others kept too, and capset cannot reach them.
	if held[0].Permitted|held[1].Permitted != 0 {
		return errors.New("capabilities survived the change of uid; start the supervisor without securebits")
	}
	return unix.Capset(&header, &none[0])
}

// Fprog views an assembled seccomp program as the kernel takes it.
func Fprog(filter []byte) (*unix.SockFprog, error) {
	count := len(filter) / unix.SizeofSockFilter
	if count == 0 || count > unix.BPF_MAXINSNS || len(filter)%unix.SizeofSockFilter != 0 {
		return nil, fmt.Errorf("%d bytes are not a seccomp program", len(filter))
	}
	return &unix.SockFprog{Len: uint16(count), Filter: (*unix.SockFilter)(unsafe.Pointer(&filter[0]))}, nil
}

// install puts every thread under filter. It returns the listener, if flags ask for one.
func install(filter []byte, flags uintptr) (int, error) {
	program, err := Fprog(filter)
	if err != nil {
		return 0, err
	}
	flags |= unix.SECCOMP_FILTER_FLAG_TSYNC | unix.SECCOMP_FILTER_FLAG_TSYNC_ESRCH
	listener, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(program)))
	if errno != 0 {
		return 0, errno
	}
	return int(listener), nil
}
