package volume

import (
	"cmp"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/idmap"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/disk"
)

// Sandbox is a sandbox as a user of the volumes in its spec.
type Sandbox struct {
	Store  *Store
	ID     string
	Owner  uint32
	Spec   *spec.Spec
	Notice Notice
}

type user struct {
	// name is the sandbox's, or else its id.
	name string
	// warned says that the sandbox has been told that the volume is nearly full.
	warned bool
	// needsLocks says that the sandbox may write, and relies on other writers' seeing its locks.
	needsLocks bool
	// ownKernel says that it runs under gVisor, which passes no lock to the host.
	ownKernel bool
}

// each runs fn for all of the sandbox's volumes at once, with each locked, and returns the first error.
func (b Sandbox) each(fn func(index int, v *volume) error) error {
	errs := make([]error, len(b.Spec.Volumes))
	var running sync.WaitGroup
	for i, m := range b.Spec.Volumes {
		running.Go(func() {
			v := b.Store.lock(Key{b.Owner, m.Name})
			defer b.Store.unlock(v)
			errs[i] = fn(i, v)
		})
	}
	running.Wait()
	return cmp.Or(errs...)
}

func (b Sandbox) userOf(m spec.VolumeMount) *user {
	return &user{name: cmp.Or(b.Spec.Name, b.ID), needsLocks: !m.ReadOnly && !m.Nolock, ownKernel: b.Spec.Isolation == spec.GVisor}
}

// checkLocks refuses a further user if it and a present one could each overwrite what the other has locked.
func (v *volume) checkLocks(further *user) error {
	for _, present := range v.users {
		if present.needsLocks && further.needsLocks && (present.ownKernel || further.ownKernel) {
			return errdefs.New(errdefs.VolumeInUse, "", "the sandbox %s can write to the volume %s, and gVisor shares no file locks between sandboxes, so a second writer could corrupt it; "+
				"wait for that sandbox, mount the volume read-only, or if no file has two writers use %w", present.name, v.Name, advice.Field(spec.NolockField, ""))
		}
	}
	return nil
}

// AddMounts makes the volumes that do not exist yet, and adds each to a plan. Call Release even if it fails.
func (b Sandbox) AddMounts(p *backend.Plan, trees backend.Trees) error {
	if b.Store.host.Transient && len(b.Spec.Volumes) > 0 {
		return errdefs.New(errdefs.HostUnsupported, "spec.volumes", "a standalone supervisor keeps nothing after its run; use one that is installed, or a writable host directory in %w", advice.Field("mounts", ""))
	}
	mounts, owners := make([]backend.Mount, len(b.Spec.Volumes)), make([]idmap.IDs, len(b.Spec.Volumes))
	err := b.each(func(i int, v *volume) (err error) {
		m := b.Spec.Volumes[i]
		if err := b.acquire(v, m, p.Account.User()); err != nil {
			return err
		}
		owners[i] = idmap.IDs{UID: v.UID, GID: v.GID}
		mounts[i].Mount = rootplan.Mount{Kind: rootplan.Grant, Target: m.Target, Writable: !m.ReadOnly, Field: spec.VolumeField(i) + ".target"}
		mounts[i].File, err = v.tree(!m.ReadOnly)
		return err
	})
	p.Mounts = append(p.Mounts, mounts...)
	for i := 0; err == nil && i < len(mounts); i++ {
		err = trees.MapStored(owners[i], mounts[i].File)
	}
	return err
}

func (b Sandbox) acquire(v *volume, m spec.VolumeMount, workload account.User) (err error) {
	isFirst, self := len(v.users) == 0, b.userOf(m)
	if err := v.checkLocks(self); err != nil {
		return err
	}
	// The sandbox joins first, so that Release undoes whatever is done here.
	v.users[b.ID] = self
	if v.isNew = v.Version == 0; v.isNew {
		if err = b.Store.create(v, m, workload, b.Notice); err != nil {
			b.Store.warn(v, b.Store.remove(v))
		}
	} else if isFirst {
		if err = b.Store.open(v, m.SizeBytes, b.Notice); err != nil {
			b.leave(v, false)
		}
	} else if err = v.unreadable; err == nil {
		// The mount is missing only if Hold could not make it.
		err = v.remount()
	}
	if err != nil {
		return err
	}
	switch size, asked := v.info().Size, fit(m.SizeBytes); {
	case asked > size:
		b.Notice("the volume %s keeps its size of %s, since it cannot grow while it is in use", v.Name, disk.FormatSize(size))
	case asked != 0 && asked < size:
		b.Notice("the volume %s keeps its size of %s, since a volume cannot shrink", v.Name, disk.FormatSize(size))
	}
	b.noteUse(v)
	return cmp.Or(v.makeFiles(), v.update(m))
}

// noteUse records the time, and tells the sandbox once if the volume is nearly full.
func (b Sandbox) noteUse(v *volume) {
	_ = os.Chtimes(filepath.Join(v.dir, recordName), time.Time{}, time.Now()) // The time is only shown.
	if stat, ok := v.statfs(); ok && !v.users[b.ID].warned && disk.Withheld(v.mount) == 0 && (stat.Bavail < stat.Blocks/20 || stat.Ffree < stat.Files/20) {
		v.users[b.ID].warned = true
		b.Notice("the volume %s is full, or nearly; delete files in it, or enlarge it from %s with %w", v.Name, disk.FormatSize(v.info().Size), advice.Call("ResizeVolume", ""))
	}
}

// Hold counts a sandbox that an earlier supervisor launched as a user of its volumes.
func (b Sandbox) Hold() {
	_ = b.each(func(i int, v *volume) error {
		// A shrunk image is one that the sandbox had not opened yet, or had closed already.
		if v.Version == 0 || disk.IsShrunk(v.dir) {
			return nil
		}
		if v.users[b.ID] = b.userOf(b.Spec.Volumes[i]); v.unreadable == nil {
			b.Store.warn(v, v.remount())
		}
		v.inUse = v.MountPoints
		return nil
	})
}

// Release ends the sandbox's use of its volumes, once none of its processes is left. If its
// launch has failed, the volumes that the launch made are removed.
func (b Sandbox) Release(launchFailed bool) {
	_ = b.each(func(_ int, v *volume) error {
		if v.users[b.ID] != nil {
			b.noteUse(v)
			b.leave(v, launchFailed && v.isNew)
		}
		return nil
	})
}

func (b Sandbox) leave(v *volume, remove bool) {
	if delete(v.users, b.ID); remove {
		b.Store.warn(v, b.Store.remove(v))
	} else if len(v.users) == 0 && v.unreadable == nil {
		err := v.close()
		if err == nil && !disk.HasImage(v.dir) {
			err = disk.SyncFilesystem(v.dir)
		}
		if b.Store.warn(v, err); err != nil {
			b.Notice("the latest writes to the volume %s may not have reached the disk: %v", v.Name, err)
		}
	}
}
