package pid1

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/initmsg"
)

// userNamespace is the user namespace in which a sandbox's commands are root.
type userNamespace struct {
	fd uintptr
	// owner is init's real uid, which owns the namespace. A child of init can enter only
	// under that uid, and no process of the caller's can ever take it.
	owner          uintptr
	lastCapability uintptr
}

func keepUserNamespace(file *os.File, owner int) (*userNamespace, error) {
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("dup", err)
	}
	ns := &userNamespace{fd: uintptr(fd), owner: uintptr(owner)}
	for unix.Prctl(unix.PR_CAPBSET_READ, ns.lastCapability+1, 0, 0, 0) == nil {
		ns.lastCapability++
	}
	return ns, nil
}

// becomeWorkload adds the calls by which a child of init takes a command's ids.
func (s spawner) becomeWorkload(script *script) {
	ns := s.userns
	if ns == nil {
		script.add("setresuid", unix.SYS_SETRESUID, s.uid, s.uid, s.uid)
		return
	}
	script.add("setresuid", unix.SYS_SETRESUID, ns.owner, ns.owner, ns.owner)
	// Entering grants every capability there, and refills the bounding set.
	script.add("enter the user namespace", unix.SYS_SETNS, ns.fd, unix.CLONE_NEWUSER)
	for capability := range ns.lastCapability + 1 {
		if uint64(initmsg.RootCapabilities)>>capability&1 == 0 {
			script.add("shrink the bounding set", unix.SYS_PRCTL, unix.PR_CAPBSET_DROP, capability)
		}
	}
	script.add("become root", unix.SYS_SETRESUID, 0, 0, 0)
	// A change of uid resets the dumpable flag to fs.suid_dumpable. Clear it before capset lets
	// the workload trace the child, which still has init's descriptors.
	script.add("refuse debuggers", unix.SYS_PRCTL, unix.PR_SET_DUMPABLE, 0)
	script.add("capset", unix.SYS_CAPSET,
		pointerTo(script, unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}),
		pointerTo(script, [2]unix.CapUserData{{Effective: initmsg.RootCapabilities, Permitted: initmsg.RootCapabilities}}))
}

// probe returns the pid of a child that took a command's credentials and exited. Until the child
// is reaped, the supervisor can read those credentials in /proc.
func (s spawner) probe() (int, error) {
	script, err := newScript(0)
	if err != nil {
		return 0, err
	}
	defer script.free()
	s.becomeWorkload(script)
	script.add("exit", unix.SYS_EXIT_GROUP, 0)
	var pipe [2]int
	if err := unix.Pipe2(pipe[:], unix.O_CLOEXEC); err != nil {
		return 0, os.NewSyscallError("pipe", err)
	}
	r, w := pipe[0], pipe[1]
	pid, err := script.fork(cloneArgs{}, w)
	_ = unix.Close(w)
	if err != nil {
		return 0, errors.Join(fmt.Errorf("fork: %w", err), unix.Close(r))
	}
	// Wait for the child to exit, without reaping it: only then are its credentials final.
	defer unix.Waitid(unix.P_PID, pid, nil, unix.WEXITED|unix.WNOWAIT, nil) //nolint:errcheck // The supervisor notices if it is gone.
	if failure := (&child{failures: r, steps: script.names}).awaitExec(); failure != nil {
		return 0, failure
	}
	return pid, nil
}
