package cgroup

import (
	"context"
	"errors"
)

// Unclaimed is the group of an init whose sandbox has no owner yet.
type Unclaimed struct {
	root  *Root
	id    string
	group Group
}

// NewUnclaimed creates the group for a sandbox's init. It leaves nothing if it fails.
func (r *Root) NewUnclaimed(id string) (*Unclaimed, error) {
	if err := checkName("sandbox id", id); err != nil {
		return nil, err
	}
	u := &Unclaimed{r, id, r.group.Child(id)}
	if err := u.group.create(); err != nil {
		return nil, err
	}
	err := mkdir(initDir(u.group), 0o755)
	if err == nil {
		// Where swap is not accounted this bounds resident memory only, which is
		// no reason to refuse a launch.
		err = r.apply(u.group, Limits{MemoryBytes: initMemory, Pids: initPids})
	}
	if err != nil {
		return nil, errors.Join(err, u.group.remove())
	}
	return u, nil
}

func initDir(sandbox Group) string { return sandbox.Unified + "/init" }

// InitPlacement opens the descriptors that start init in its group.
func (u *Unclaimed) InitPlacement() (Placement, error) {
	return openPlacement(initDir(u.group), u.group.V1())
}

// Claim gives the group an owner, and returns its Sandbox. initUID is the effective uid of
// init on the host. The Sandbox can have no leaf until Limit has succeeded.
func (u *Unclaimed) Claim(owner Owner, initUID int) *Sandbox {
	return u.root.sandbox(owner, u.id, initUID)
}

// Destroy kills the processes of a group that was never claimed, and removes it.
func (u *Unclaimed) Destroy(ctx context.Context) error { return u.group.Destroy(ctx) }
