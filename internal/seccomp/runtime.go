package seccomp

import (
	"slices"

	"golang.org/x/sys/unix"
)

// RuntimeInit is the filter of an init whose only commands are gVisor's runsc, which adds far
// stricter filters of its own. It has no listener: a process tree has one at most, and gVisor needs it.
func RuntimeInit() (Program, error) {
	p := nested(initPolicy())
	p.rules = slices.Insert(p.rules, 0, rule{calls{unix.SYS_SOCKET}, when{arg(0).is(unix.AF_PACKET)}, allow})
	return p.assemble()
}

// RuntimeCommand is [Command] to go with [RuntimeInit].
func RuntimeCommand() (Program, error) {
	return policy{otherwise: allow, rules: []rule{
		{calls: calls{unix.SYS_CLONE3}, then: fail(unix.ENOSYS)},
		// runsc gives its own processes the ids of the first one inside, which is root. They have the
		// workload's already, and are to keep those, so these calls succeed and do nothing.
		{calls{unix.SYS_SETUID, unix.SYS_SETGID}, when{arg(0).is(0)}, fail(0)},
	}}.assemble()
}
