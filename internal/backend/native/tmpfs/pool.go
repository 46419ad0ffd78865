package tmpfs

import (
	"errors"
	"io/fs"
	"log/slog"
	"os"
	"runtime"
	"sync"
	"time"
)

const (
	// These estimate the fastest possible writes: one CPU fills a tmpfs at under 4 GB/s, and more
	// than four CPUs add little.
	bytesPerSecond = 4 << 30
	maxWriters     = 4
	// minPause and maxPause bound the time between two rounds of rebalance. The time is short
	// while writers could soon pass the budget, and maxPause while they cannot.
	minPause, maxPause = 2 * time.Millisecond, time.Second
)

// Pools has a pool of memory for each owner. Its methods are safe for concurrent use.
type Pools struct {
	// Total returns the memory that all of one owner's commands may use.
	Total func() uint64
	Log   *slog.Logger

	mu      sync.Mutex
	byOwner map[uint32]*pool
}

// pool is one owner's filesystems.
type pool struct {
	*Pools
	// holders counts the sandboxes that use the pool. Pools.mu protects it.
	holders int

	mu      sync.Mutex
	members map[*Filesystem]struct{}
	// maxMemory is the memory that the members would take if all were full.
	maxMemory uint64
	// next is the timer of the next round. It is nil while the members fit even when full.
	next *time.Timer
	// lowered says that the last round has lowered limits.
	lowered bool
}

// Add counts a sandbox's filesystems against its owner, until remove is called.
func (ps *Pools) Add(owner uint32, filesystems []*Filesystem) (remove func()) {
	p := ps.hold(owner)
	p.mu.Lock()
	defer p.mu.Unlock()
	for _, f := range filesystems {
		p.members[f] = struct{}{}
		p.maxMemory += f.Most.memory()
		// An earlier supervisor may have lowered the filesystem's limit.
		p.lowered = f.measure() == nil && f.limit.Bytes < pages(f.Most.Bytes) || p.lowered
	}
	p.changed()
	return func() {
		defer ps.release(owner)
		p.mu.Lock()
		defer p.mu.Unlock()
		for _, f := range filesystems {
			delete(p.members, f)
			p.maxMemory -= f.Most.memory()
		}
		p.changed()
	}
}

func (ps *Pools) hold(owner uint32) *pool {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if ps.byOwner == nil {
		ps.byOwner = map[uint32]*pool{}
	}
	if ps.byOwner[owner] == nil {
		ps.byOwner[owner] = &pool{Pools: ps, members: map[*Filesystem]struct{}{}}
	}
	ps.byOwner[owner].holders++
	return ps.byOwner[owner]
}

func (ps *Pools) release(owner uint32) {
	ps.mu.Lock()
	defer ps.mu.Unlock()
	if ps.byOwner[owner].holders--; ps.byOwner[owner].holders == 0 {
		delete(ps.byOwner, owner)
	}
}

// changed rebalances after the members have changed, unless a round is already due soon enough.
// The caller holds mu.
func (p *pool) changed() {
	if p.next == nil || p.lowered || len(p.members) == 0 {
		p.rebalance()
	}
}

// rebalance measures the filesystems, sets their limits, and plans its next round.
// The caller holds mu.
//
// The budget for files is five eighths of the total. While half of the budget is free, each
// filesystem has its full size, up to the budget. After that each may grow by what is still free,
// and its size is at least an equal share of the margin, a further sixteenth. All are offered the
// same free space, so the next round is timed to come before writers could overrun the margin.
func (p *pool) rebalance() {
	if p.next != nil {
		p.next.Stop()
		p.next = nil
	}
	total := p.Total()
	budget, margin := total/8*5, total/16
	if len(p.members) == 0 || p.maxMemory <= budget+margin && !p.lowered {
		return
	}
	free := budget
	for f := range p.members {
		p.logFailure(f, f.measure())
		free -= min(free, f.used.memory())
	}
	p.lowered = free < budget/2
	// Round the offer down, so that a small change does not resize every filesystem.
	offer, least := free-free%max(margin/16, 1), margin/uint64(len(p.members))
	var room uint64
	for f := range p.members {
		want := Size{min(f.Most.Bytes, budget), f.Most.Files}
		if p.lowered {
			want.Bytes = min(want.Bytes, max(f.used.Bytes+offer, least))
			want.Files = min(want.Files, max(f.used.Files+offer/fileCost, least/8/fileCost))
		}
		if want.Bytes = pages(want.Bytes); want != f.limit {
			p.logFailure(f, f.resize(want))
		}
		room += f.limit.memory() - min(f.limit.memory(), f.used.memory())
	}
	pause := maxPause
	if room > free+margin+margin/4 || !p.lowered {
		rate := float64(bytesPerSecond * min(runtime.NumCPU(), maxWriters))
		pause = max(time.Duration(float64(free+margin)/rate*float64(time.Second)), minPause)
	}
	p.next = time.AfterFunc(pause, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.rebalance()
	})
}

// logFailure logs a failure, unless the sandbox has ended and is about to be removed.
func (p *pool) logFailure(f *Filesystem, err error) {
	if err != nil && !errors.Is(err, fs.ErrNotExist) && !errors.Is(err, errReplaced) {
		p.Log.Warn("cannot bound a sandbox's private files", "path", f.Path, "error", err)
	}
}

// pages rounds up to whole pages, as the kernel does with a size.
func pages(bytes uint64) uint64 {
	page := uint64(os.Getpagesize())
	return (bytes + page - 1) / page * page
}
