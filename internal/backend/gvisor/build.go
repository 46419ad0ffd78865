package gvisor

import (
	"context"
	"errors"
	"math"
	"reflect"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/gvisor/guestproc"
	"github.com/cordon/cordon/internal/backend/native"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/spec"
)

// rootCapabilities are those of a command that is root. They are gVisor's, so all can be granted.
const rootCapabilities = 1<<(unix.CAP_CHECKPOINT_RESTORE+1) - 1

func (i *instance) Return() {
	if i.Guest != nil {
		i.backend.spares.put(i)
	}
}

func (i *instance) Start(sandbox backend.Sandbox, user backend.Account) (err error) {
	// Another user's spare has cgroups that belong to that user.
	if i.Guest != nil && !reflect.DeepEqual(user.User(), i.boot.kernel.User) {
		if err := i.remove(); err != nil {
			return err
		}
		i.enclose(i.backend.Backend.New(backend.Request{Spec: sandbox.Spec, ID: i.ID()}))
	}
	i.sandbox = sandbox
	// The enclosure comes first, since a teardown needs what it is told here.
	if err := i.outer.Start(sandbox, user); err != nil {
		return err
	}
	i.programs, err = openInstallation(i.backend.Config().GVisor.Runsc)
	return err
}

func (i *instance) Configure(plan *backend.Plan) error {
	defer i.closePrograms()
	if err := i.addGuestProgram(plan.Memory); err != nil {
		return err
	}
	if err := i.prepareCheckpoints(plan); err != nil {
		return err
	}
	if err := i.ensureKernel(i.kernelFor(plan), i.programs); err != nil {
		return err
	}
	enclosed := *plan
	enclosed.Mounts = slices.Concat(plan.Mounts, imageMount(plan))
	return i.outer.Configure(&enclosed)
}

func (i *instance) guestConfig() guestproc.Config {
	root, sp := i.outer.RootPlan(), i.sandbox.Spec
	host := root.Account.User()
	setup := guestmsg.Setup{
		Root: root, Mounts: native.ShownMounts(&root, sp), User: host, Hostname: root.Hostname, Listen: guestproc.Listeners(sp),
		Pids: uint64(sp.Limits.Pids), MemoryBytes: sp.Limits.MemoryBytes, CPUs: int(math.Ceil(sp.Limits.CPUs)),
	}
	if i.IDBlock() != 0 {
		setup.User, setup.Capabilities = account.User{}, rootCapabilities
		for _, gid := range host.GroupsInside() {
			setup.User.Groups = append(setup.User.Groups, int(gid))
		}
	}
	return guestproc.Config{Setup: setup, Workspace: sp.Workspace.Target, Notice: i.sandbox.Notice}
}

func (i *instance) Ready(ctx context.Context) error {
	defer i.boot.output.Close()
	if err := i.awaitBoot(ctx); err != nil {
		return err
	}
	if err := i.outer.Ready(ctx); err != nil {
		return err
	}
	if err := i.restore(ctx); err != nil {
		return err
	}
	if err := i.Guest.Configure(ctx, i.guestConfig()); err != nil {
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
