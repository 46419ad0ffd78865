// Package harden lets a child of the supervisor give up root permanently. It runs as root, in the
// child. Init imports it, so it imports only the standard library and x/sys.
package harden

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/account"
)

// Confinement describes a process after Confine.
type Confinement struct {
	User  account.User
	Umask int
	// Root, unless nil, moves the process into its root directory. It runs while the
	// process is still root, and only in pid 1 of a namespace. See EmptyRoot.
	Root func() error
	// Filter is the seccomp program of every thread.
	Filter []byte
	// ThreadFilter, if any, is a second program for the calling thread and its children.
	ThreadFilter []byte
	// Listener, unless nil, receives the descriptor to which Filter sends its
	// notifications. Where the kernel gives none it receives -1, and the calls
	// that would have been sent fail with EPERM.
	Listener *int
	// AfterFilter, unless nil, runs as the last step that may install a filter.
	AfterFilter func() error
	// AllowSetuid leaves no_new_privs off, for the sake of children that enter a user namespace. The
	// filters are then installed before the change of ids, and must allow it.
	AllowSetuid bool
	// OOMKillAllowed says that the process has called AllowOOMKill already.
	OOMKillAllowed bool
	// Keep, unless 0, are capabilities that the calling thread keeps. It is only for a child that was
	// started in a user namespace that does not map the host's root, with these and SetupCapabilities.
	Keep uint64
}

// SetupCapabilities are those that Confine uses and then gives up.
const SetupCapabilities = 1<<unix.CAP_SETUID | 1<<unix.CAP_SETGID | 1<<unix.CAP_SETPCAP | 1<<unix.CAP_SYS_ADMIN

// Confine makes the whole process c.User, inside c.Root and under c.Filter, with no
// capabilities but c.Keep, no way to gain any, and closed to debuggers.
//
// The bounding set, the inheritable set and the session keyring belong to a thread,
// so the caller must be locked to the thread that will start any child.
func Confine(c Confinement) error {
	if c.User.UID == 0 {
		return errors.New("refusing to stay uid 0")
	}
	if !c.OOMKillAllowed {
		if err := AllowOOMKill(); err != nil {
			return fmt.Errorf("allow the OOM killer: %w", err)
		}
	}
	if c.Keep != 0 {
		if err := becomeNamespaceRoot(); err != nil {
			return err
		}
	}
	unix.Umask(c.Umask)
	if c.Root != nil {
		// A child that was started by hand, in the host's namespaces, would otherwise replace the
		// host's root.
		if os.Getpid() != 1 {
			return errors.New("not started by a supervisor")
		}
		if err := c.Root(); err != nil {
			return err
		}
		unix.Umask(c.Umask) // Root may have changed it.
	}
	return c.dropPrivileges()
}

// becomeNamespaceRoot takes the ids 0 of the process's user namespace. Leaving them later takes every
// capability from the other threads, and leaves this one its permitted set.
func becomeNamespaceRoot() error {
	if os.Getuid() == 0 {
		return errors.New("refusing to keep root's capabilities")
	}
	return run([]step{
		{"setresgid", func() error { return syscall.Setresgid(0, 0, 0) }},
		{"setresuid", func() error { return syscall.Setresuid(0, 0, 0) }},
		{"keep capabilities", func() error { return unix.Prctl(unix.PR_SET_KEEPCAPS, 1, 0, 0, 0) }},
	})
}

func (c Confinement) dropPrivileges() error {
	id := c.User
	if id.RealUID == 0 {
		id.RealUID = id.UID
	}
	// The order matters: the first steps need the capabilities that the change
	// of uid takes away, that change resets the dumpable flag, and the filter
	// may forbid all of the others.
	prepare := []step{
		{"leave root's keyring", LeaveKeyring},
		{"empty the bounding set", EmptyBoundingSet},
		{"setgroups", func() error { return syscall.Setgroups(id.Groups) }},
	}
	become := []step{
		{"setresgid", func() error { return syscall.Setresgid(id.GID, id.GID, id.GID) }},
		{"setresuid", func() error { return syscall.Setresuid(id.RealUID, id.UID, id.RealUID) }},
		{"refuse debuggers", func() error { return unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0) }},
		{"clear capabilities", c.clearCapabilities},
	}
	filter := step{"install the seccomp filter", c.installFilters}
	if c.AllowSetuid {
		// Without no_new_privs, a filter takes CAP_SYS_ADMIN.
		return run(slices.Concat(prepare, []step{filter}, become))
	}
	noNewPrivs := step{"set no_new_privs", func() error { return unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) }}
	return run(slices.Concat(prepare, become, []step{noNewPrivs, filter}))
}

type step struct {
	name string
	do   func() error
}

// run takes the steps in order, and names the first that fails.
func run(steps []step) error {
	for _, step := range steps {
		if err := step.do(); err != nil {
			return fmt.Errorf("%s: %w", step.name, err)
		}
	}
	return nil
}

// AllowOOMKill gives up an exemption from the OOM killer inherited from the supervisor, under which
// a memory limit would stall instead of ending anything. Confine calls it, but a process can call
// it earlier, while it still has /proc.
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

// LeaveKeyring joins an empty session keyring. Seccomp refuses keyctl, but network
// filesystems take their credentials from the session keyring. Confine calls it.
func LeaveKeyring() error {
	_, err := unix.KeyctlInt(unix.KEYCTL_JOIN_SESSION_KEYRING, 0, 0, 0, 0)
	if errors.Is(err, unix.ENOSYS) || errors.Is(err, unix.EPERM) {
		// No keyrings in this kernel, or a container runtime took them away.
		return nil
	}
	return err
}

// EmptyBoundingSet drops every capability from the calling thread's bounding set. Confine calls it,
// but a thread can call it earlier: root keeps its capabilities until its next exec.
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

func (c Confinement) clearCapabilities() error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	if low, high := uint32(c.Keep), uint32(c.Keep>>32); c.Keep != 0 {
		kept := [2]unix.CapUserData{{Effective: low, Permitted: low}, {Effective: high, Permitted: high}}
		return unix.Capset(&header, &kept[0])
	}
	var held, none [2]unix.CapUserData
	if err := unix.Capget(&header, &held[0]); err != nil {
		return err
	}
	// If this thread has kept capabilities, so have the other threads, and capset cannot clear
	// theirs.
	if held[0].Permitted|held[1].Permitted != 0 {
		return errors.New("capabilities survived the change of uid; start the supervisor without securebits")
	}
	return unix.Capset(&header, &none[0])
}
