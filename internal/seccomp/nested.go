package seccomp

import (
	"slices"

	"golang.org/x/sys/unix"
)

// NestedInit is [GuardInit] for a sandbox whose commands may make namespaces. Nothing of the
// host's may be writable in such a sandbox.
func NestedInit() (Program, error) { return nestedInit(initPolicy()) }

// NestedRootInit is [NestedInit] for a sandbox whose commands are root.
func NestedRootInit() (Program, error) { return nestedInit(rootInitPolicy()) }

func nestedInit(p policy) (Program, error) {
	p.rules = append([]rule{{calls: calls{unix.SYS_FANOTIFY_MARK}, then: allow}}, p.rules...)
	return nested(listening(p)).assemble()
}

// NestedCommand is [Command] to go with [NestedInit].
func NestedCommand() (Program, error) { return nested(commandPolicy()).assemble() }

// NestedRootCommand is [RootCommand] to go with [NestedRootInit].
func NestedRootCommand() (Program, error) { return nested(rootCommandPolicy()).assemble() }

func nested(p policy) policy {
	p.rules = slices.Concat(nestedRules(), p.rules)
	return p
}

// nestedRules allow what a program needs to build a sandbox of its own. The kernel grants those
// calls only on namespaces that the workload has made. clone3 stays refused, since it can start
// a process in another cgroup.
func nestedRules() []rule {
	return []rule{
		{calls: calls{
			unix.SYS_CLONE, unix.SYS_UNSHARE, unix.SYS_SETNS, unix.SYS_CHROOT, unix.SYS_PIVOT_ROOT, unix.SYS_SETHOSTNAME, unix.SYS_SETDOMAINNAME,
			unix.SYS_MOUNT, unix.SYS_UMOUNT2, unix.SYS_MOUNT_SETATTR, unix.SYS_MOVE_MOUNT, unix.SYS_OPEN_TREE, unix.SYS_OPEN_TREE_ATTR,
			unix.SYS_FSOPEN, unix.SYS_FSCONFIG, unix.SYS_FSMOUNT, unix.SYS_FSPICK,
		}, then: allow},
		// Images have setuid files, and none can reach the host from here.
		{calls: append(calls{
			unix.SYS_FCHMOD, unix.SYS_FCHMODAT, unix.SYS_FCHMODAT2, unix.SYS_MKNODAT, unix.SYS_OPENAT, unix.SYS_OPENAT2,
		}, archModeCalls()...), then: allow},
		// Container runtimes do without a keyring only if the kernel seems to have none.
		{calls: calls{unix.SYS_KEYCTL}, then: fail(unix.ENOSYS)},
	}
}
