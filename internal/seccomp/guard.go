package seccomp

import (
	"slices"

	"golang.org/x/sys/unix"
)

// These send a call to the listener. The kernel ignores their data, which is the call's errno on a
// host that gives no listener.
const (
	notify          = unix.SECCOMP_RET_USER_NOTIF | action(unix.EPERM)
	notifyOrSucceed = unix.SECCOMP_RET_USER_NOTIF | action(0)
)

// GuardInit returns [ReportingInit] plus the calls that the guard needs, since the guard runs
// in init. [Command] takes those calls away again.
func GuardInit() (Program, error) { return withGuard(initPolicy()) }

// RootGuardInit is [RootInit] plus the calls that the guard needs.
func RootGuardInit() (Program, error) { return withGuard(rootInitPolicy()) }

func withGuard(p policy) (Program, error) {
	p.rules = append([]rule{{calls: calls{unix.SYS_FANOTIFY_MARK}, then: allow}}, p.rules...)
	return listening(p).assemble()
}

// Guard returns the filter that sends the guard each call that may change a file, or
// that asks whether one can be. It confines nothing: the guarded directories
// are mounted read-only, so that a call which it misses fails. It also sends the
// calls that [ReportingInit] does, since a sandbox has only one listener.
func Guard() (Program, error) { return reporting(guardPolicy()).assemble() }

// openWrites are the flags with which open needs a writable mount.
const openWrites = unix.O_WRONLY | unix.O_RDWR | unix.O_CREAT | unix.O_TRUNC

func guardPolicy() policy {
	return policy{otherwise: allow, rules: slices.Concat([]rule{
		{calls{unix.SYS_OPENAT}, when{arg(2).hasAny(openWrites), arg(2).hasNone(unix.O_PATH)}, notify},
		{calls{unix.SYS_FACCESSAT, unix.SYS_FACCESSAT2}, when{arg(2).hasAny(unix.W_OK)}, notify},
		{calls: calls{
			unix.SYS_MKDIRAT, unix.SYS_MKNODAT, unix.SYS_UNLINKAT, unix.SYS_RENAMEAT, unix.SYS_RENAMEAT2, unix.SYS_LINKAT, unix.SYS_SYMLINKAT,
			unix.SYS_TRUNCATE, unix.SYS_FCHMOD, unix.SYS_FCHMODAT, unix.SYS_FCHMODAT2, unix.SYS_FCHOWN, unix.SYS_FCHOWNAT, unix.SYS_UTIMENSAT,
			unix.SYS_SETXATTR, unix.SYS_LSETXATTR, unix.SYS_FSETXATTR, unix.SYS_REMOVEXATTR, unix.SYS_LREMOVEXATTR, unix.SYS_FREMOVEXATTR,
			unix.SYS_BIND,
		}, then: notify},
		// The guard would act for a process without its restrictions. This is
		// the answer of a kernel that was started without Landlock.
		{calls: calls{unix.SYS_LANDLOCK_CREATE_RULESET}, then: fail(unix.EOPNOTSUPP)},
		// Their callers fall back on the older calls.
		{calls: calls{unix.SYS_SETXATTRAT, unix.SYS_REMOVEXATTRAT}, then: fail(unix.ENOSYS)},
	}, groupRules(), archGuardRules())}
}
