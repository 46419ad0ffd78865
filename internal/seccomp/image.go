package seccomp

import (
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/refusal"
)

// Unpacker returns the filter of the helper that reads or pushes an image. Only one that
// talks to a registry gets the network.
func Unpacker(network bool) (Program, error) { return unpackerPolicy(network).assemble() }

func unpackerPolicy(network bool) policy {
	rules := []rule{{calls: calls{unix.SYS_FCHDIR, unix.SYS_FLISTXATTR, unix.SYS_FGETXATTR}, then: allow}}
	if network {
		rules = append(rules, rule{calls: calls{unix.SYS_BIND, unix.SYS_CONNECT}, then: allow})
		for _, r := range gatewayPolicy().rules {
			if slices.Contains(r.calls, unix.SYS_SOCKET) {
				rules = append(rules, r)
			}
		}
	}
	p := filesPolicy()
	p.rules = append(rules, p.rules...)
	return p
}

// LayerWriter returns the filter of the helper that writes a layer's files. Only one that has
// none of a real user's ids may set the setuid and setgid bits.
func LayerWriter(setID bool) (Program, error) {
	rules := []rule{
		{calls: calls{
			unix.SYS_FCHDIR, unix.SYS_UTIMENSAT, unix.SYS_SYNCFS, unix.SYS_FCHOWNAT,
			unix.SYS_FLISTXATTR, unix.SYS_FGETXATTR, unix.SYS_FSETXATTR,
		}, then: allow},
		{calls{unix.SYS_MKNODAT}, when{arg(2).is(unix.S_IFIFO, unix.S_IFCHR), arg(3).is(0)}, allow},
		{calls{unix.SYS_IOCTL}, when{arg(1).is(unix.FICLONE)}, allow},
	}
	if setID {
		rules = append(rules, rule{calls: calls{unix.SYS_FCHMOD, unix.SYS_FCHMODAT}, then: allow})
	}
	p := filesPolicy()
	p.rules = append(rules, p.rules...)
	return p.assemble()
}

// RootInit is [ReportingInit] for a sandbox whose commands enter a user namespace.
func RootInit() (Program, error) { return listening(rootInitPolicy()).assemble() }

// RootCommand is [Command] to go with [RootInit]. Together they refuse all that
// the ordinary two do.
func RootCommand() (Program, error) { return rootCommandPolicy().assemble() }

func rootInitPolicy() policy {
	p := initPolicy()
	p.rules = slices.Insert(p.rules, 0, rule{calls{unix.SYS_SETNS}, when{arg(1).is(unix.CLONE_NEWUSER)}, allow})
	p.rules = slices.Concat(groupRules(), p.rules)
	return p
}

// groupRules send setgroups to init, which sees to it that no group of the host's is dropped. That
// would open the files that are closed to the group.
func groupRules() []rule {
	return []rule{approvedSetgroups(allow), {calls: calls{unix.SYS_SETGROUPS}, then: notifyOrSucceed}}
}

// approvedSetgroups matches a setgroups that has the mark [refusal.Approved] above its count.
func approvedSetgroups(then action) rule {
	return rule{calls{unix.SYS_SETGROUPS}, when{argHigh(0).is(refusal.Approved)}, then}
}

func rootCommandPolicy() policy {
	p := commandPolicy()
	p.rules = append(p.rules,
		rule{calls: calls{unix.SYS_SETNS}, then: fail(unix.EPERM)},
		approvedSetgroups(fail(unix.EPERM)),
	)
	return p
}
