package gvisor

import (
	"context"
	"errors"
	"os"
	"reflect"
	"slices"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/gvisor/guestproc"
	"github.com/cordon/cordon/internal/backend/native"
	"github.com/cordon/cordon/internal/model/runscmsg"
)

// boot is a kernel that has begun to boot.
type boot struct {
	kernel runscmsg.Kernel
	// programs is the identity of its programs.
	programs string
	// output has what runsc and the guest have printed. It is closed after the launch.
	output *os.File
}

// kernelFor returns the kernel that a plan needs.
func (i *instance) kernelFor(plan *backend.Plan) runscmsg.Kernel {
	root, sp := i.outer.PlanRoot(plan), i.sandbox.Spec
	isSocket := func(m backend.Mount) bool {
		info, err := m.File.Stat() // Most kinds have no file.
		return err == nil && info.Mode()&os.ModeSocket != 0
	}
	return runscmsg.Kernel{
		User: plan.Account.User(), Root: i.IDBlock() != 0, MemoryBytes: sp.Limits.MemoryBytes, Restores: plan.Memory != nil,
		Views: runscmsg.CountViews(native.ShownMounts(&root, sp)), CopyOnWrite: sp.Workspace.CopyOnWrite, HostSockets: slices.ContainsFunc(plan.Mounts, isSocket),
	}
}

// ensureKernel boots a kernel, unless the instance is a spare that has the same. It does not wait: see awaitBoot.
func (i *instance) ensureKernel(kernel runscmsg.Kernel, programs installation) (err error) {
	identity, err := programs.identity()
	if err != nil {
		return err
	}
	if i.Guest != nil {
		if identity == i.boot.programs && reflect.DeepEqual(kernel, i.boot.kernel) && i.Alive() {
			return nil
		}
		if err := errors.Join(i.Guest.Stop(), i.boot.output.Close(), i.outer.Reboot()); err != nil {
			return err
		}
	}
	i.boot = boot{kernel: kernel, programs: identity}
	if i.boot.output, err = newOutput(); err != nil {
		return err
	}
	mounts, err := programs.mounts()
	if err != nil {
		return err
	}
	defer (&backend.Plan{Mounts: mounts}).Close()
	bridge, guest, err := guestproc.NewStream()
	if err != nil {
		return err
	}
	defer bridge.Close()
	// The guest's end goes at once, or the stream would outlast a guest that has died.
	if err := errors.Join(i.outer.Boot(kernel, mounts, guest, i.boot.output), guest.Close()); err != nil {
		return err
	}
	return i.startBridge(bridge)
}

// startBridge starts the host's side of the guest.
func (i *instance) startBridge(stream *os.File) error {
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
	guest, err := guestproc.Start(guestproc.Options{Stream: stream, User: i.boot.kernel.User, Network: network, Placement: placement})
	if err == nil {
		i.Guest = guest
	}
	return err
}

// awaitBoot waits until runsc has booted the kernel.
func (i *instance) awaitBoot(ctx context.Context) error {
	err := i.outer.Booted(ctx)
	if err == nil || ctx.Err() != nil {
		return err
	}
	return i.failure(err.Error(), i.boot.output)
}
