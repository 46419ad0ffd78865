package sandbox

import (
	"sync"
	"time"

	"github.com/cordon/cordon/internal/cgroup"
)

// burstGap is how long a sandbox expects another command. After that it holds
// no group but those in use.
const burstGap = time.Second

// leafStock takes the making and removing of cgroups out of the way of commands
// that follow one another: both happen while the one before is running. No leaf
// serves twice. It needs no hold, since a destroyed cgroup ignores its calls.
type leafStock struct {
	mu    sync.Mutex
	spare *cgroup.Leaf
	spent []*cgroup.Leaf
	// expiry is nil outside a burst.
	expiry  *time.Timer
	tending bool
}

func (k *leafStock) take(groups *cgroup.Sandbox) (*cgroup.Leaf, cgroup.Placement, error) {
	k.mu.Lock()
	leaf := k.spare
	k.spare = nil
	k.mu.Unlock()
	if leaf == nil {
		return groups.NewLeaf()
	}
	placement, err := leaf.Placement()
	if err != nil {
		leaf.Release()
	}
	return leaf, placement, err
}

// prime makes the first command's leaf while its request is on the way.
func (k *leafStock) prime(groups *cgroup.Sandbox) {
	k.mu.Lock()
	k.extend()
	k.mu.Unlock()
	k.tend(groups)
}

func (k *leafStock) giveBack(leaf *cgroup.Leaf) {
	k.mu.Lock()
	defer k.mu.Unlock()
	k.spent = append(k.spent, leaf)
	k.extend()
}

func (k *leafStock) extend() {
	if k.expiry == nil {
		k.expiry = time.AfterFunc(burstGap, k.clear)
	} else {
		k.expiry.Reset(burstGap)
	}
}

// tend is for a command that has reached its exec, or failed to. Any earlier, it would hold
// the kernel's cgroup lock against the fork.
func (k *leafStock) tend(groups *cgroup.Sandbox) {
	k.mu.Lock()
	defer k.mu.Unlock()
	if k.expiry == nil || k.tending {
		return
	}
	spent, wanted := k.spent, k.spare == nil
	k.spent, k.tending = nil, true
	go func() {
		var spare *cgroup.Leaf
		if wanted {
			// If it fails, so will the next command's own try, which says why.
			spare, _ = groups.SpareLeaf()
		}
		k.mu.Lock()
		if spare != nil {
			k.spare = spare
			k.extend()
		}
		k.tending = false
		k.mu.Unlock()
		for _, leaf := range spent {
			leaf.Release()
		}
	}()
}

func (k *leafStock) clear() {
	k.mu.Lock()
	leaves := k.spent
	if k.spare != nil {
		leaves = append(leaves, k.spare)
	}
	k.spare, k.spent, k.expiry = nil, nil, nil
	k.mu.Unlock()
	for _, leaf := range leaves {
		leaf.Release()
	}
}
