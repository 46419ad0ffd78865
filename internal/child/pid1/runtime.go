package pid1

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/runsc"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
)

// runtimeNamespaces are those that a command enters if it is gVisor's runsc. It keeps every capability
// in the user namespace, which maps only the workload's ids and owns only the network namespace.
type runtimeNamespaces struct {
	user, network *os.File
	// owner is init's real uid, which owns the user namespace, and uid is the workload's inside.
	owner, uid uintptr
	// leaveRoot is nil once init has given up root. Until then it adds what a child would otherwise inherit.
	leaveRoot func(*script)
}

// boot has runsc start gVisor's kernel, in a root of its own, and waits until that is done. It
// returns the function that builds the sandbox's root.
func (s *server) boot(setup *initmsg.Setup, files ipc.Files) (builder, error) {
	defer ipc.CloseAll(files)
	boot := setup.Boot
	root, err := runsc.EnterRoot(boot.Kernel, boot.Programs, files)
	if err != nil {
		return nil, fmt.Errorf("make runsc's root: %w", err)
	}
	if s.spawner, err = newSpawner(boot.Kernel.User.UID, setup.CommandFilter); err != nil {
		return nil, err
	}
	if s.spawner.runtime, err = keepRuntimeNamespaces(setup, files); err != nil {
		return nil, err
	}
	if err := s.runAsRoot(setup, files); err != nil {
		return nil, err
	}
	setName(initmsg.GVisorSpareName)
	build := func(next *initmsg.Setup, files ipc.Files) error {
		return root.Build(files.Get(next.Shown.HostMounts), next.Root, next.Shown.Mounts, files)
	}
	return build, s.conn.Send(initmsg.SetupReply{})
}

// runAsRoot runs a Boot's command. That is as confined as the commands that init starts after it has given up root.
func (s *server) runAsRoot(setup *initmsg.Setup, files ipc.Files) error {
	user, ns := setup.Boot.Kernel.User, s.spawner.runtime
	own, err := newSpawner(user.UID, setup.Filter)
	if err != nil {
		return err
	}
	// These belong to this thread, and do not hinder the building of a root.
	unix.Umask(0o022)
	if err := errors.Join(harden.LeaveKeyring(), unix.Setgroups(user.Groups), unix.Prctl(unix.PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)); err != nil {
		return fmt.Errorf("confine runsc: %w", err)
	}
	ns.leaveRoot = func(script *script) {
		script.add("setresgid", unix.SYS_SETRESGID, uintptr(user.GID), uintptr(user.GID), uintptr(user.GID))
		own.addFilter(script)
	}
	defer func() { ns.leaveRoot = nil }()
	command := initmsg.Program{Dir: "/", Env: []string{"PATH=" + runsc.Path}}
	for _, arg := range setup.Boot.Kernel.Boot() {
		command.Argv = append(command.Argv, []byte(arg))
	}
	var opened []*os.File
	for _, fd := range setup.Boot.Files {
		opened = append(opened, files.Get(fd))
	}
	child, failure := s.spawner.spawn(&command, opened)
	if failure == nil {
		failure = child.awaitExec()
	}
	if failure != nil {
		return failure
	}
	var status unix.WaitStatus
	for err = unix.EINTR; errors.Is(err, unix.EINTR); {
		_, err = unix.Wait4(child.pid, &status, 0, nil)
	}
	if err == nil && status != 0 {
		err = errors.New("runsc has failed")
	}
	return err
}

// keepRuntimeNamespaces copies the namespaces of a set-up's Boot.
func keepRuntimeNamespaces(setup *initmsg.Setup, files ipc.Files) (*runtimeNamespaces, error) {
	var err error
	keep := func(file *os.File) *os.File {
		fd, dupErr := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
		err = errors.Join(err, os.NewSyscallError("dup", dupErr))
		return os.NewFile(uintptr(fd), "namespace")
	}
	ns := &runtimeNamespaces{
		user: keep(files.Get(setup.Boot.UserNamespace)), network: keep(files.Get(setup.Boot.NetworkNamespace)),
		owner: uintptr(setup.RealUID),
	}
	if kernel := setup.Boot.Kernel; !kernel.Root {
		ns.uid = uintptr(kernel.User.UID)
	}
	return ns, err
}

// enter adds the calls by which a child of init enters the namespaces.
func (ns *runtimeNamespaces) enter(script *script) {
	if ns.leaveRoot != nil {
		ns.leaveRoot(script)
	}
	script.add("setresuid", unix.SYS_SETRESUID, ns.owner, ns.owner, ns.owner)
	script.add("enter the user namespace", unix.SYS_SETNS, ns.user.Fd(), unix.CLONE_NEWUSER)
	script.add("enter the network namespace", unix.SYS_SETNS, ns.network.Fd(), unix.CLONE_NEWNET)
	script.add("become the workload", unix.SYS_SETRESUID, ns.uid, ns.uid, ns.uid)
	script.add("refuse debuggers", unix.SYS_PRCTL, unix.PR_SET_DUMPABLE, 0)
	// Only ambient capabilities outlast the exec of a user that is not root. Every supported kernel has these.
	const last = unix.CAP_CHECKPOINT_RESTORE
	const low, high = 1<<32 - 1, 1<<(last-31) - 1
	script.add("capset", unix.SYS_CAPSET,
		pointerTo(script, unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}),
		pointerTo(script, [2]unix.CapUserData{{Effective: low, Permitted: low, Inheritable: low}, {Effective: high, Permitted: high, Inheritable: high}}))
	for capability := range uintptr(last + 1) {
		script.add("keep a capability", unix.SYS_PRCTL, unix.PR_CAP_AMBIENT, unix.PR_CAP_AMBIENT_RAISE, capability)
	}
}
