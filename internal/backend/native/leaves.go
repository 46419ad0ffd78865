package native

import (
	"sync"
	"time"

	"github.com/cordon/cordon/internal/cgroup"
)

// burstGap is how long a sandbox expects another command. After that it holds
// no group but those in use.
const burstGap = time.Second

// leafPool takes the making and removing of cgroups out of the way of commands
// that follow one another: both happen while the one before is running. No leaf
// serves twice. A destroyed cgroup ignores its calls.
type leafPool struct {
	mu    sync.Mutex
	spare *cgroup.Leaf
	spent []*cgroup.Leaf
	// expiry is nil outside a burst.
	expiry  *time.Timer
	tending bool
}

func (p *leafPool) take(groups *cgroup.Sandbox) (*cgroup.Leaf, cgroup.Placement, error) {
	p.mu.Lock()
	leaf := p.spare
	p.spare = nil
	p.mu.Unlock()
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
func (p *leafPool) prime(groups *cgroup.Sandbox) {
	p.mu.Lock()
	p.extend()
	p.mu.Unlock()
	p.tend(groups)
}

func (p *leafPool) giveBack(leaf *cgroup.Leaf) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.spent = append(p.spent, leaf)
	p.extend()
}

func (p *leafPool) extend() {
	if p.expiry == nil {
		p.expiry = time.AfterFunc(burstGap, p.clear)
	} else {
		p.expiry.Reset(burstGap)
	}
}

// tend makes the next leaf and removes the spent ones, in the background. Call it once a command
// has reached its exec, or failed to: any earlier, it would hold the kernel's cgroup lock against the fork.
func (p *leafPool) tend(groups *cgroup.Sandbox) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.expiry == nil || p.tending {
		return
	}
	spent, wanted := p.spent, p.spare == nil
	p.spent, p.tending = nil, true
	go func() {
		var spare *cgroup.Leaf
		if wanted {
			// If it fails, so will the next command's own try, which says why.
			spare, _ = groups.SpareLeaf()
		}
		p.mu.Lock()
		if spare != nil {
			p.spare = spare
			p.extend()
		}
		p.tending = false
		p.mu.Unlock()
		for _, leaf := range spent {
			leaf.Release()
		}
	}()
}

func (p *leafPool) clear() {
	p.mu.Lock()
	leaves := p.spent
	if p.spare != nil {
		leaves = append(leaves, p.spare)
	}
	p.spare, p.spent, p.expiry = nil, nil, nil
	p.mu.Unlock()
	for _, leaf := range leaves {
		leaf.Release()
	}
}
