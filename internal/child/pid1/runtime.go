package pid1

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

// runtimeNamespaces are those that a command enters if it is gVisor's runsc. It keeps every capability
// in the user namespace, which maps only the workload's ids and owns only the network namespace.
type runtimeNamespaces struct {
	user, network *os.File
	// owner is init's real uid, which owns the user namespace, and uid is the workload's inside.
	owner, uid uintptr
}

// keepRuntimeNamespaces returns nil unless the set-up has a Runtime.
func keepRuntimeNamespaces(setup *initmsg.Setup, files ipc.Files) (*runtimeNamespaces, error) {
	if setup.Runtime == nil {
		return nil, nil //nolint:nilnil // Most sandboxes have none.
	}
	var err error
	keep := func(file *os.File) *os.File {
		fd, dupErr := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
		err = errors.Join(err, os.NewSyscallError("dup", dupErr))
		return os.NewFile(uintptr(fd), "namespace")
	}
	ns := &runtimeNamespaces{
		user: keep(files.Get(setup.Runtime.UserNamespace)), network: keep(files.Get(setup.Runtime.NetworkNamespace)),
		owner: uintptr(setup.RealUID), uid: uintptr(setup.Runtime.UID),
	}
	return ns, err
}

// enter adds the calls by which a child of init enters the namespaces.
func (ns *runtimeNamespaces) enter(script *script) {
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
