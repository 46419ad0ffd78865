package gvisor

import (
	"context"
	"errors"
	"fmt"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/gvisor/guestproc"
	"github.com/cordon/cordon/internal/backend/native"
	"github.com/cordon/cordon/internal/backend/native/initproc"
	"github.com/cordon/cordon/internal/cgroup"
)

// guestBucket is the part of a sandbox's bucket that the guest's handle fills.
const guestBucket = "guest"

// fromOutside is what an instance leaves to its enclosure.
type fromOutside interface {
	backend.Trees
	ID() string
	Connect(backend.Network) error
	Limit() error
	MayBeUnconfined() bool
	NewFiles(dir string, atLeast int) []string
	HelperPlacement() (cgroup.Placement, error)
	GatewayPlacement(cgroup.Limits) (cgroup.Placement, error)
	KillAll(context.Context) error
	Destroy(context.Context) error
}

// instance is gVisor in an enclosure. Its fields are set by the launch or the adoption, and then
// only read, until the teardown.
type instance struct {
	fromOutside
	// Guest runs the commands and serves the files. It is nil until Configure or Adopt.
	*guestproc.Guest
	backend *Backend
	// key is that of the launches that the instance is like. It is empty if those cannot use a spare.
	key     string
	outer   native.Enclosure
	sandbox backend.Sandbox
	// programs are open during the launch.
	programs    installation
	boot        boot
	runs        runs
	checkpoints checkpoints

	loseOnce sync.Once
	lost     chan struct{}
	err      error
}

func newInstance(b *Backend, outer backend.Instance) *instance {
	i := &instance{backend: b}
	i.enclose(outer)
	return i
}

// enclose gives the instance an enclosure in which nothing has begun.
func (i *instance) enclose(outer backend.Instance) {
	*i = instance{backend: i.backend, key: i.key, fromOutside: outer, outer: outer.(native.Enclosure), lost: make(chan struct{})} //nolint:forcetypeassert // Every native instance is one.
}

func (i *instance) Save() error {
	i.backend.spares.expect(i)
	return errors.Join(i.outer.Save(), i.Keep(i.sandbox.Bucket.Sub(guestBucket)))
}

func (i *instance) Adopt(ctx context.Context, network backend.Network) (err error) {
	if err := i.outer.Adopt(ctx, network); err != nil {
		return err
	}
	// runsc has ended long ago, and left the kernel behind.
	if _, err := i.outer.Recall(ctx, nil); errors.Is(err, unix.EPIPE) || errors.Is(err, unix.ECONNRESET) || errors.Is(err, initproc.ErrDied) {
		// An init that was killed lingers until gVisor's processes have gone.
		return backend.ErrDied
	} else if err != nil {
		return err
	}
	if i.Guest, err = guestproc.Adopt(i.sandbox.Bucket.Sub(guestBucket), i.guestConfig()); err != nil {
		return err
	}
	_, isPaused := i.loadPause()
	i.SetPaused(isPaused)
	i.adoptCheckpoints()
	go i.watch()
	return nil
}

// watch ends the instance once either of its parts has ended.
func (i *instance) watch() {
	i.ExplainDeath(func() error { return i.explain(backend.ErrDied) })
	select {
	case <-i.outer.Lost():
		i.Kill(i.outer.Err())
	case <-i.Guest.Lost():
		i.Kill(i.Guest.Err())
	}
}

// explain says why the guest has gone. The host's kernel sees gVisor's memory as a whole, and
// whichever of its processes it kills for a limit, gVisor ends.
func (i *instance) explain(cause error) error {
	switch usage, err := i.outer.Usage(); {
	case err == nil && usage.OOMKills > 0:
		return errors.New(i.outer.ExplainOOM())
	case err == nil && usage.PidLimitHits > 0:
		return errors.New("gVisor has ended, since the host refused it a thread: the sandbox went far past its limit of processes, or its owner's sandboxes have reached per_caller.pids")
	}
	return fmt.Errorf("gVisor has ended: %w", cause)
}

// Usage is the host's, but for the pids, of which the host sees only gVisor's threads.
func (i *instance) Usage() (backend.Usage, error) {
	usage, err := i.outer.Usage()
	if usage.Pids > 0 && i.Guest != nil {
		usage.Pids = i.Pids()
	}
	return usage, err
}

func (i *instance) OpenFiles() backend.Files { return i.Files(i.outer.OpenFiles()) }

func (i *instance) Lost() <-chan struct{} { return i.lost }

func (i *instance) Err() error {
	<-i.lost
	return i.err
}

func (i *instance) Kill(why error) {
	i.loseOnce.Do(func() {
		i.err = why
		close(i.lost)
	})
	if i.Guest != nil {
		i.Guest.Kill(why)
	}
	i.outer.Kill(why)
}

func (i *instance) Stop(ctx context.Context) error {
	i.Kill(errors.New("gVisor was stopped"))
	err := i.outer.Stop(ctx)
	if i.Guest != nil {
		err = errors.Join(err, i.Guest.Stop())
	}
	return err
}

func (i *instance) Release(ctx context.Context) error {
	i.closePrograms()
	_ = i.boot.output.Close() // It is closed already, unless the launch failed.
	if err := i.outer.Release(ctx); err != nil {
		return err
	}
	i.sandbox.Bucket.Sub(guestBucket).Clear()
	i.checkpoints.close()
	if i.sandbox.Bucket != nil {
		i.backend.spares.retry()
	}
	i.sandbox.HeldTree = nil // It would keep the config with the operator's secrets.
	return nil
}
