package native

import (
	"context"
	"errors"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/native/initproc"
	"github.com/cordon/cordon/internal/backend/native/procfs"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/keeper"
)

// initBucket is the part of a sandbox's bucket that init's handle fills.
const initBucket = "init"

var record = keeper.Record[saved]{Name: backend.RecordName, Version: 1}

// saved is what the next supervisor needs of an instance, beside init and the guard.
type saved struct {
	Root rootplan.Plan `json:"root"`
	// Mounts is instance.mounts, and is filled only while it is saved or loaded.
	Mounts []savedMount `json:"mounts"`
	// InheritedFilters is Backend.ownFilters of the supervisor that started init.
	InheritedFilters uint64 `json:"inherited_filters,omitempty"`
	// BuiltAt is backend.Plan.Time.
	BuiltAt int64 `json:"plan_time,omitempty"`
	// FirstID starts the block of host ids that the sandbox has if its commands are root.
	FirstID int `json:"first_id,omitempty"`
	// HasUsers says that init can run a command as another user, which one of an earlier release cannot.
	HasUsers bool `json:"has_users,omitempty"`
	// UserNamespace is what the kernel said of such a command. The maps cannot change.
	UserNamespace procfs.UserNamespace `json:"witnessed,omitzero"`
}

// savedMount is a mount whose target need not be text.
type savedMount struct {
	Target     []byte `json:"target"`
	Filesystem string `json:"filesystem"`
	Writable   bool   `json:"writable,omitempty"`
}

func (i *instance) Save() error {
	bucket, saved := i.sandbox.Bucket, i.saved
	for _, m := range i.mounts {
		saved.Mounts = append(saved.Mounts, savedMount{[]byte(m.Target), m.Filesystem, m.Writable})
	}
	if err := errors.Join(i.guard.save(bucket), i.init.Keep(bucket.Sub(initBucket)), record.Save(bucket, saved)); err != nil {
		return err
	}
	i.countPrivateFiles()
	if i.spare != nil {
		i.backend.spares.tendWithin(refillAfter)
	}
	return nil
}

// Restore implements backend.Backend.
func (b *Backend) Restore(id string, sandbox backend.Sandbox) (_ backend.Instance, err error) {
	i := newInstance(b, id, nil)
	i.sandbox = sandbox
	// A launch that was cut short has saved nothing.
	if i.saved, _, err = record.Load(sandbox.Bucket); errors.Is(err, keeper.ErrNotFound) {
		err = nil
	}
	for _, m := range i.Mounts {
		i.mounts = append(i.mounts, procfs.Mount{Target: string(m.Target), Filesystem: m.Filesystem, Writable: m.Writable})
	}
	i.Mounts = nil
	if i.FirstID != 0 {
		b.idBlocks.mark(i.FirstID)
	}
	i.cgroup = b.Cgroups.AdoptSandbox(sandbox.Owner, id, i.leafOwner())
	return i, errors.Join(err, i.guard.load(sandbox.Bucket))
}

func (i *instance) Adopt(ctx context.Context, network backend.Network) (err error) {
	// The calls that they served have died with their supervisor.
	if err := i.cgroup.KillHelpers(ctx); err != nil {
		return err
	}
	i.init, err = initproc.Adopt(i.sandbox.Bucket.Sub(initBucket))
	if errors.Is(err, initproc.ErrDied) || errors.Is(err, keeper.ErrNotFound) {
		return backend.ErrDied
	} else if err != nil {
		return err
	}
	i.network = network
	i.countPrivateFiles()
	return i.resumeGuard()
}
