package gvisor

import (
	"context"
	"errors"
	"math"
	"os"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/gvisor/guestproc"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/runscmsg"
	"github.com/cordon/cordon/internal/model/spec"
)

// stateBytes bounds runscmsg.StateDir, which has the OCI spec twice.
const stateBytes = 2 << 20

// rootCapabilities are those of a command that is root. They are gVisor's, so all can be granted.
const rootCapabilities = 1<<(unix.CAP_CHECKPOINT_RESTORE+1) - 1

// launch has the files that pass from one step of a launch to a later one.
type launch struct {
	programs installation
	// stream is the guest's end of its connection.
	stream *os.File
}

func (l *launch) close() {
	l.programs.close()
	_ = l.stream.Close() // It may be nil.
	*l = launch{}
}

func (i *instance) Start(sandbox backend.Sandbox, user backend.Account) (err error) {
	i.sandbox = sandbox
	// The enclosure comes first, since a teardown needs what it is told here.
	if err := i.outer.Start(sandbox, user); err != nil {
		return err
	}
	i.launch.programs, err = openInstallation(i.backend.Config().GVisor.Runsc)
	return err
}

func (i *instance) Configure(plan *backend.Plan) error {
	programs, err := i.programMounts(plan)
	if err != nil {
		return err
	}
	defer (&backend.Plan{Mounts: programs}).Close()
	state := backend.Mount{Mount: rootplan.Mount{Kind: rootplan.Tmpfs, Target: runscmsg.StateDir, Writable: true, Size: stateBytes, Field: spec.IsolationField}}
	enclosed := *plan
	enclosed.Mounts = slices.Concat(plan.Mounts, programs, []backend.Mount{state}, imageMount(plan))
	if err := i.outer.Configure(&enclosed); err != nil {
		return err
	}
	if err := i.startGuest(); err != nil {
		return err
	}
	return i.Guest.Configure(i.guestConfig())
}

// startGuest starts the host's side of the guest.
func (i *instance) startGuest() error {
	network, err := i.outer.NetworkNamespace()
	if err != nil {
		return err
	}
	defer network.Close()
	placement, err := i.outer.InitPlacement()
	if err != nil {
		return err
	}
	defer placement.Close()
	i.Guest, i.launch.stream, err = guestproc.Start(guestproc.Options{Network: network, Placement: placement})
	return err
}

func (i *instance) guestConfig() guestproc.Config {
	root, sp := i.outer.RootPlan(), i.sandbox.Spec
	host := root.Account.User()
	setup := guestmsg.Setup{
		Root: root, User: host, Hostname: root.Hostname, Listen: guestproc.Listeners(sp),
		Pids: uint64(sp.Limits.Pids), MemoryBytes: sp.Limits.MemoryBytes, CPUs: int(math.Ceil(sp.Limits.CPUs)),
	}
	if i.IDBlock() != 0 {
		setup.User, setup.Capabilities = account.User{}, rootCapabilities
		for _, gid := range host.GroupsInside() {
			setup.User.Groups = append(setup.User.Groups, int(gid))
		}
	}
	return guestproc.Config{Setup: setup, Host: host, Workspace: sp.Workspace.Target, Notice: i.sandbox.Notice}
}

func (i *instance) Ready(ctx context.Context) error {
	defer i.launch.close()
	if err := i.outer.Ready(ctx); err != nil {
		return err
	}
	if err := i.boot(ctx); err != nil {
		return err
	}
	// Or the stream would outlast a guest that has died.
	i.launch.close()
	if err := i.Guest.Ready(ctx); err != nil {
		return i.explain(err)
	}
	go i.watch()
	_, differences, err := i.readKernel()
	if err == nil && len(differences) > 0 {
		err = errors.New(differences[0])
	}
	if err != nil {
		return errdefs.New(errdefs.LaunchFailed, spec.IsolationField, "%w", err)
	}
	return nil
}
