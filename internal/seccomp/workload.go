package seccomp

import (
	"math"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/refusal"
)

const (
	setID = refusal.SetID

	// openCreates are the flags that make open read its mode. O_TMPFILE
	// includes O_DIRECTORY, which alone creates nothing.
	openCreates = unix.O_CREAT | unix.O_TMPFILE&^unix.O_DIRECTORY

	// cloneNamespaces leaves out CLONE_NEWTIME: to clone, that bit is part of
	// the exit signal.
	cloneNamespaces = unix.CLONE_NEWCGROUP | unix.CLONE_NEWIPC | unix.CLONE_NEWNET | unix.CLONE_NEWNS |
		unix.CLONE_NEWPID | unix.CLONE_NEWUSER | unix.CLONE_NEWUTS

	// unshareHarmless are the flags of unshare that make no namespace.
	unshareHarmless = unix.CLONE_FILES | unix.CLONE_FS | unix.CLONE_SYSVSEM |
		unix.CLONE_VM | unix.CLONE_SIGHAND | unix.CLONE_THREAD
)

// From linux/personality.h.
const (
	perLinux32       = 0x0000008
	uname26          = 0x0020000
	addrNoRandomize  = 0x0040000
	queryPersonality = math.MaxUint32
)

// initPolicy leaves openat2 unlisted on purpose. Its mode is behind a pointer,
// where a filter cannot see it, and ENOSYS sends its callers to openat.
func initPolicy() policy {
	return policy{otherwise: fail(unix.ENOSYS), rules: slices.Concat(
		[]rule{
			{calls: ordinaryCalls(), then: allow},
			{calls: forbiddenCalls(), then: fail(unix.EPERM)},
			approvedChmod(allow),
		},
		processRules(), terminalRules(), modeRules(), socketRules(), archWorkloadRules(),
	)}
}

// commandPolicy answers ENOSYS because glibc falls back to clone on nothing else.
func commandPolicy() policy {
	return policy{otherwise: allow, rules: []rule{
		{calls: calls{unix.SYS_CLONE3, unix.SYS_OPENAT2}, then: fail(unix.ENOSYS)},
		{calls: calls{unix.SYS_FANOTIFY_MARK}, then: fail(unix.EPERM)},
		approvedChmod(fail(unix.EPERM)),
		// A newer listener would get the calls that are meant for init's, and could let them
		// run. The kernel gives this answer too, but not once a dying init has closed its own.
		{calls{unix.SYS_SECCOMP}, when{arg(0).is(unix.SECCOMP_SET_MODE_FILTER), arg(1).hasAny(unix.SECCOMP_FILTER_FLAG_NEW_LISTENER)}, fail(unix.EBUSY)},
	}}
}

// processRules refuse new namespaces. A user namespace would give the workload
// capabilities, and with them most of the kernel's attack surface.
func processRules() []rule {
	return []rule{
		{calls: calls{unix.SYS_CLONE3}, then: allow},

		// clone ignores the high half of its flags and has no free bit in the
		// low one. unshare has room to grow, so it gets a list of what is known.
		{calls{unix.SYS_CLONE}, when{arg(0).hasNone(cloneNamespaces)}, allow},
		{calls{unix.SYS_UNSHARE}, when{arg(0).hasOnly(unshareHarmless), argHigh(0).is(0)}, allow},

		// Debuggers and sanitizers turn address randomization off for their own
		// child. READ_IMPLIES_EXEC, MMAP_PAGE_ZERO and the like serve only exploits.
		{calls{unix.SYS_PERSONALITY}, when{arg(0).hasOnly(perLinux32 | uname26 | addrNoRandomize)}, allow},
		{calls{unix.SYS_PERSONALITY}, when{arg(0).is(queryPersonality)}, allow},

		{calls: calls{unix.SYS_CLONE, unix.SYS_UNSHARE, unix.SYS_PERSONALITY}, then: fail(unix.EPERM)},
	}
}

// terminalRules refuse the requests that type into a terminal, for a shell
// outside to read, and TIOCSETD, which loads line-discipline modules.
func terminalRules() []rule {
	return []rule{
		{calls{unix.SYS_IOCTL}, when{arg(1).is(unix.TIOCSTI, unix.TIOCLINUX, unix.TIOCSETD)}, fail(unix.EPERM)},
		{calls: calls{unix.SYS_IOCTL}, then: allow},
	}
}

// modeRules refuse to make setuid and setgid files. The workspace outlives the
// sandbox, and such a file would hand the caller's identity to any user of the
// host who can run it.
//
// A filter cannot tell what a path or descriptor names. So in a sandbox these calls
// go to init first, which makes those that are harmless: see [reporting].
func modeRules() []rule {
	return []rule{
		{calls{unix.SYS_FCHMOD}, when{arg(1).hasAny(setID)}, fail(unix.EPERM)},
		{calls{unix.SYS_FCHMODAT, unix.SYS_FCHMODAT2, unix.SYS_MKNODAT}, when{arg(2).hasAny(setID)}, fail(unix.EPERM)},
		// When nothing is created, the mode's register may hold anything.
		{calls{unix.SYS_OPENAT}, when{arg(2).hasAny(openCreates), arg(3).hasAny(setID)}, fail(unix.EPERM)},
		{calls: calls{unix.SYS_FCHMOD, unix.SYS_FCHMODAT, unix.SYS_FCHMODAT2, unix.SYS_MKNODAT, unix.SYS_OPENAT}, then: allow},
	}
}

// approvedChmod matches a chmod that has the mark [refusal.Approved].
func approvedChmod(then action) rule {
	return rule{calls{unix.SYS_FCHMODAT}, when{arg(2).masked(refusal.ApprovedMask).is(refusal.Approved)}, then}
}

// socketRules allow only what a network namespace contains, which AF_VSOCK for
// one does not, and keep the workload from loading a protocol's module by asking
// for it. socketpair loads modules as readily as socket.
func socketRules() []rule {
	socket := calls{unix.SYS_SOCKET}
	return []rule{
		{calls{unix.SYS_SOCKET, unix.SYS_SOCKETPAIR}, when{arg(0).is(unix.AF_UNIX)}, allow},
		{calls: calls{unix.SYS_SOCKETPAIR}, then: fail(unix.EAFNOSUPPORT)},

		// ROUTE lists interfaces for getifaddrs. SOCK_DIAG lists the namespace's
		// own sockets for ss, and loads helpers only for protocols already present.
		{socket, when{arg(0).is(unix.AF_NETLINK), arg(2).is(unix.NETLINK_ROUTE, unix.NETLINK_SOCK_DIAG)}, allow},
		{socket, when{arg(0).is(unix.AF_NETLINK)}, fail(unix.EPROTONOSUPPORT)},
		{socket, when{arg(0).isNot(unix.AF_INET, unix.AF_INET6)}, fail(unix.EAFNOSUPPORT)},

		// The type matters even with protocol 0: SOCK_SEQPACKET then means SCTP.
		{socket, when{socketType().is(unix.SOCK_STREAM), arg(2).is(0, unix.IPPROTO_TCP)}, allow},
		{socket, when{socketType().is(unix.SOCK_DGRAM), arg(2).is(0, unix.IPPROTO_UDP, unix.IPPROTO_ICMP, unix.IPPROTO_ICMPV6)}, allow},
		{socket, when{socketType().is(unix.SOCK_RAW)}, fail(unix.EPERM)},
		// Go's listeners try MPTCP first, and take this error to mean TCP from then on.
		{calls: socket, then: fail(unix.EPROTONOSUPPORT)},
	}
}

// socketType is the second argument of socket, without its flags.
func socketType() operand { return arg(1).masked(^uint32(unix.SOCK_CLOEXEC | unix.SOCK_NONBLOCK)) }
