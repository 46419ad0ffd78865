package native

import (
	"context"
	"errors"
	"os"
	"slices"
	"sync"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/native/files"
	"github.com/cordon/cordon/internal/backend/native/initproc"
	"github.com/cordon/cordon/internal/backend/native/procfs"
	"github.com/cordon/cordon/internal/backend/native/tmpfs"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/filesmsg"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/reexec"
)

// instance is an init in its namespaces and cgroups. Its fields are set by the launch
// or the adoption, and then only read, until the teardown.
type instance struct {
	backend *Backend
	id      string
	sandbox backend.Sandbox
	// spare has what the launch has yet to take over of one. It may be nil.
	spare *spare
	saved
	// mounts is the mount table as init built it.
	mounts []procfs.Mount

	cgroup  *cgroup.Sandbox
	init    *initproc.Init
	network backend.Network
	booted  booted
	guard   guard
	leaves  leafPool
	// trusting lets one Trust run at a time.
	trusting sync.Mutex
	// earlyTrust delivers the helper for the first Trust. It may be nil.
	earlyTrust <-chan *reexec.Process
	// fences remembers, during the launch, which trees are closed to the block of ids.
	fences fences
	// uncount stops counting the private files against the owner's memory. It may be nil.
	uncount func()

	// alive ends with Kill.
	alive context.Context
	kill  context.CancelFunc
}

func newInstance(b *Backend, id string, from *spare) *instance {
	i := &instance{backend: b, id: id, spare: from}
	i.alive, i.kill = context.WithCancel(context.Background())
	return i
}

func (i *instance) ID() string            { return i.id }
func (i *instance) Lost() <-chan struct{} { return i.init.Lost() }
func (i *instance) Err() error            { return i.init.Err() }

func (i *instance) Freeze(ctx context.Context) error { return i.cgroup.Freeze(ctx) }
func (i *instance) Thaw(ctx context.Context) error   { return i.cgroup.Thaw(ctx) }

func (i *instance) Terminate(ctx context.Context) error { return i.cgroup.Terminate(ctx) }

func (i *instance) Usage() (backend.Usage, error) {
	usage, usageErr := i.cgroup.Usage()
	hits, hitsErr := i.cgroup.PidLimitHits()
	return backend.Usage{Usage: usage, PidLimitHits: hits}, errors.Join(usageErr, hitsErr)
}

func (i *instance) Dial(ctx context.Context, port uint16) (backend.Conn, error) {
	conn, err := i.network.DialLoopback(ctx, port)
	if err != nil {
		return nil, err
	}
	return conn, nil
}

func (i *instance) Tell(r initmsg.Refusal, done *os.File) { i.init.Tell(r, done) }

func (i *instance) HelperPlacement() (cgroup.Placement, error) { return i.cgroup.HelperPlacement() }

func (i *instance) GatewayPlacement(limits cgroup.Limits) (cgroup.Placement, error) {
	return i.cgroup.GatewayPlacement(limits)
}

// countPrivateFiles counts the sandbox's tmpfs mounts against its owner's memory, until Stop.
func (i *instance) countPrivateFiles() {
	var filesystems []*tmpfs.Filesystem
	for path, bytes := range i.Root.Tmpfs() {
		filesystems = append(filesystems, &tmpfs.Filesystem{Path: i.init.Proc("root") + path, Most: tmpfs.Size{Bytes: bytes, Files: rootplan.MaxFiles(bytes)}})
	}
	i.uncount = i.backend.privateFiles.Add(i.sandbox.Owner.UID, filesystems)
}

func (i *instance) Kill(why error) {
	if i.kill(); i.init != nil {
		i.init.Kill(why)
	}
}

func (i *instance) KillAll(ctx context.Context) error {
	if i.cgroup == nil {
		return nil
	}
	return i.cgroup.Kill(ctx)
}

func (i *instance) Stop(ctx context.Context) (err error) {
	if i.uncount != nil {
		i.uncount()
		i.uncount = nil
	}
	// The kernel lets init be reaped only after every other process in its namespace.
	if i.init != nil {
		err = i.init.Stop()
	} else {
		err = i.KillAll(ctx)
	}
	if err == nil {
		i.guard.stop()
	}
	return errors.Join(err, i.stopEarlyTrust())
}

func (i *instance) Release(ctx context.Context) error {
	if err := errors.Join(i.KillAll(ctx), i.spare.remove(ctx)); err != nil {
		return err
	}
	i.guard.release(i.sandbox.Bucket)
	if unused := i.booted.network; unused != nil {
		_ = unused.Close() // It is empty, unless the launch failed.
	}
	i.sandbox.Bucket.Sub(initBucket).Clear()
	if i.FirstID != 0 {
		i.backend.idBlocks.release(i.FirstID)
		i.FirstID = 0
	}
	// Ended commands keep the instance, and HeldTree would keep the config with the operator's secrets.
	i.sandbox.HeldTree, i.mounts, i.Root = nil, nil, rootplan.Plan{}
	return nil
}

func (i *instance) Destroy(ctx context.Context) error {
	if i.spare != nil {
		i.backend.spares.tendWithin(refillAfterEnd)
	}
	if i.cgroup == nil {
		return nil
	}
	return i.cgroup.Destroy(ctx)
}

func (i *instance) OpenFiles() backend.Files {
	setup := filesmsg.Setup{
		Init: i.init.Proc("."), User: i.Root.Account.User(), Filter: i.backend.filters.files,
		Guarded: slices.ContainsFunc(i.guard.Trees, func(t guardmsg.Tree) bool { return t.Guarded }),
	}
	setup.User.RealUID = account.InitID
	for n, m := range i.Root.Mounts {
		if m.Kind == rootplan.Staged {
			setup.StagingDirs = append(setup.StagingDirs, rootplan.StagingPath(n))
		}
	}
	fixed := len(i.guard.Hidden) == 0 && len(setup.StagingDirs) == 0 && !i.Root.Full &&
		!slices.ContainsFunc(i.guard.Trees, func(t guardmsg.Tree) bool { return t.Guarded || t.Workspace })
	return files.NewService(files.Target{Setup: setup, Cgroup: i.cgroup, Limits: i.sandbox.Spec.Limits, FirstID: i.FirstID, FixedMounts: fixed})
}
