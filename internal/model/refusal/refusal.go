// Package refusal lists the forbidden system calls that a user is told about, and
// says what to do about each. It is pure.
//
// The seccomp filters send exactly these calls to init, which fails them with EPERM
// and notes their names. It makes those with a setuid or setgid bit itself, where that is safe. Calls that libraries try before they fall back on another,
// such as io_uring_setup and keyctl, are left out: they explain no failure.
package refusal

import (
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/advice"
)

// Call is a system call, which is refused if all of When hold.
type Call struct {
	Number uint32
	Name   string
	When   []Bits
	remedy string
}

// Bits holds if the low half of the argument Arg has any bit of Mask.
type Bits struct{ Arg, Mask uint32 }

// List is a list of calls, no two with the same number.
type List []Call

const (
	namespaces = "a sandbox makes or enters namespaces only with %w, so launch it with that, or turn off the program's own sandbox"
	mounts     = "a sandbox cannot change its mounts or its root, so launch it with %w, %w or %w instead, or with %w for a program that builds a sandbox of its own"
	setIDs     = "a file can get the setuid bit only in the sandbox's own directories, and there only by chmod, so leave the bit out (as with cp without -a or -p), or set it on the host"
	tracing    = "a sandbox cannot use perf events or BPF, so use a tool that needs neither (such as strace, gdb or valgrind), or run this one outside"
	host       = "a sandbox cannot administer the host, so do that outside"
)

// SetID are the setuid and setgid bits of a mode.
const SetID = unix.S_ISUID | unix.S_ISGID

// Approved marks the mode of an fchmodat that init or a helper has checked, in bits that the kernel
// ignores. Their filters let it have the SetID bits. In the high half of its count, it marks a setgroups
// of init's in the same way. A command's filter refuses the mark.
const Approved = 0x5e1d << 16

// ApprovedMask covers the bits of Approved.
const ApprovedMask = 0xffff << 16

const (
	creates       = unix.O_CREAT | unix.O_TMPFILE&^unix.O_DIRECTORY
	newNamespaces = unix.CLONE_NEWCGROUP | unix.CLONE_NEWIPC | unix.CLONE_NEWNET | unix.CLONE_NEWNS |
		unix.CLONE_NEWPID | unix.CLONE_NEWUSER | unix.CLONE_NEWUTS
)

// Calls returns the list for this architecture.
func Calls() List {
	return append(List{
		{unix.SYS_CLONE, "clone", []Bits{{0, newNamespaces}}, namespaces},
		{unix.SYS_UNSHARE, "unshare", []Bits{{0, newNamespaces | unix.CLONE_NEWTIME}}, namespaces},
		// A command that is root enters its user namespace under the same filters.
		{unix.SYS_SETNS, "setns", []Bits{{1, ^uint32(unix.CLONE_NEWUSER)}}, namespaces},

		{unix.SYS_MOUNT, "mount", nil, mounts},
		{unix.SYS_UMOUNT2, "umount2", nil, mounts},
		{unix.SYS_FSOPEN, "fsopen", nil, mounts},
		{unix.SYS_FSPICK, "fspick", nil, mounts},
		{unix.SYS_OPEN_TREE, "open_tree", nil, mounts},
		{unix.SYS_MOVE_MOUNT, "move_mount", nil, mounts},
		{unix.SYS_MOUNT_SETATTR, "mount_setattr", nil, mounts},
		{unix.SYS_CHROOT, "chroot", nil, mounts},
		{unix.SYS_PIVOT_ROOT, "pivot_root", nil, mounts},

		{unix.SYS_FCHMOD, "fchmod", []Bits{{1, SetID}}, setIDs},
		{unix.SYS_FCHMODAT, "fchmodat", []Bits{{2, SetID}}, setIDs},
		{unix.SYS_FCHMODAT2, "fchmodat2", []Bits{{2, SetID}}, setIDs},
		{unix.SYS_MKNODAT, "mknodat", []Bits{{2, SetID}}, setIDs},
		{unix.SYS_OPENAT, "openat", []Bits{{2, creates}, {3, SetID}}, setIDs},

		{unix.SYS_PERF_EVENT_OPEN, "perf_event_open", nil, tracing},
		{unix.SYS_BPF, "bpf", nil, tracing},

		{unix.SYS_INIT_MODULE, "init_module", nil, host},
		{unix.SYS_FINIT_MODULE, "finit_module", nil, host},
		{unix.SYS_DELETE_MODULE, "delete_module", nil, host},
		{unix.SYS_REBOOT, "reboot", nil, host},
		{unix.SYS_SWAPON, "swapon", nil, host},
		{unix.SYS_SWAPOFF, "swapoff", nil, host},
		{unix.SYS_SYSLOG, "syslog", nil, host},
		{unix.SYS_SETTIMEOFDAY, "settimeofday", nil, host},
		{unix.SYS_CLOCK_SETTIME, "clock_settime", nil, host},
		{unix.SYS_SETHOSTNAME, "sethostname", nil, host},
		{unix.SYS_SETDOMAINNAME, "setdomainname", nil, host},
	}, archCalls()...)
}

// Match returns the name of a call that is on the list with these arguments, or "".
func (l List) Match(number int, args [6]uint64) string {
	for _, c := range l {
		if int(c.Number) == number && !slices.ContainsFunc(c.When, func(b Bits) bool { return args[b.Arg]&uint64(b.Mask) == 0 }) {
			return c.Name
		}
	}
	return ""
}

// Explain says which calls were refused and what to do, or returns an empty message. It
// repeats no name that is not on the list, so names may come from a process that is not trusted.
func Explain(names []string) (why advice.Message) {
	if len(names) == 0 {
		return why
	}
	var parts []string
	refused := map[string][]string{}
	for _, c := range Calls() {
		if !slices.Contains(names, c.Name) {
			continue
		}
		if refused[c.remedy] == nil {
			parts = append(parts, c.remedy)
		}
		refused[c.remedy] = append(refused[c.remedy], c.Name)
	}
	var fields []any
	for i, remedy := range parts {
		switch remedy {
		case namespaces:
			fields = append(fields, advice.Field("nested", ""))
		case mounts:
			fields = append(fields, advice.Field("mounts", ""), advice.Field("tmpfs", ""), advice.Field("image", ""), advice.Field("nested", ""))
		}
		parts[i] = "the system call filter refused " + strings.Join(refused[remedy], ", ") + ": " + remedy
	}
	return advice.Sprintf(strings.Join(parts, "; "), fields...)
}
