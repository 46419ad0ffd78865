package pid1

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/program"
	"github.com/cordon/cordon/internal/child/setgroups"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/passwd"
)

// lookUpUser finds the user that a program names, or returns nil if it names none.
func (ns *userNamespace) lookUpUser(p *initmsg.Program) (*passwd.Identity, error) {
	id, err := program.LookUpUser(p, ns != nil)
	if id != nil && len(id.Groups) > setgroups.MaxGroups {
		return nil, fmt.Errorf("it has %d groups; at most %d", len(id.Groups), setgroups.MaxGroups)
	}
	return id, err
}

// becomeUser adds the calls by which a command goes from root to another user. It gives that user
// the command's pipes or terminal, so that it can open /dev/stderr.
func (ns *userNamespace) becomeUser(script *script, id *passwd.Identity, streams []*os.File) {
	if id == nil {
		return
	}
	const keep = ^uintptr(0)
	for fd, stream := range streams {
		var stat unix.Stat_t
		if unix.Fstat(int(stream.Fd()), &stat) == nil && int(stat.Uid) == ns.root.UID {
			script.add("give the user its streams", unix.SYS_FCHOWN, uintptr(fd), uintptr(id.UID), keep)
		}
	}
	script.add("setresgid", unix.SYS_SETRESGID, uintptr(id.GID), uintptr(id.GID), uintptr(id.GID))
	script.add("setresuid", unix.SYS_SETRESUID, uintptr(id.UID), uintptr(id.UID), uintptr(id.UID))
}

// signal sends a signal to a process group, whichever of the namespace's users its members are.
func (ns *userNamespace) signal(group int, sig unix.Signal) {
	script, err := newScript(0)
	if err != nil {
		return
	}
	defer script.free()
	ns.enter(script)
	setCapabilities(script, 1<<unix.CAP_KILL)
	script.add("kill", unix.SYS_KILL, uintptr(-group), uintptr(sig))
	script.add("exit", unix.SYS_EXIT_GROUP, 0)
	// Waiting for the child keeps signals in their order. SIGKILL does not depend on the fork: it goes through the cgroup.
	_, _ = script.fork(cloneArgs{flags: unix.CLONE_VFORK}, -1)
}
