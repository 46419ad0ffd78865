package native

import (
	"context"
	"maps"
	"slices"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/backend/native/hostwatch"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/spec"
)

const (
	// A spare is replaced refillAfter after the launch that took it, or refillAfterEnd after its sandbox's end, which keeps the
	// building out of the way of a short run, and after refillAtLatest in any case. The last one is replaced at once.
	refillAfter    = 200 * time.Millisecond
	refillAfterEnd = 3 * time.Millisecond
	refillAtLatest = 500 * time.Millisecond
	// recheckAfter spaces out the reading of a mount table that keeps changing.
	recheckAfter = time.Second
	// retryAfter is how long a kind that could not be built is left alone.
	retryAfter = time.Minute
	// buildTimeout bounds the building of one spare, and removeTimeout its removal.
	buildTimeout  = 2 * time.Minute
	removeTimeout = 30 * time.Second
	// firstFill is how long the API waits for the first spares.
	firstFill = 2 * time.Second
)

// sparePool keeps the config's number of spares with a network, and as many
// without. A nil pool has none.
type sparePool struct {
	backend *Backend
	host    *hostwatch.Host
	wake    chan struct{}
	stop    context.CancelFunc
	tending sync.WaitGroup
	// These belong to tend. unfit says that the host allows no spares.
	unfit  bool
	failed map[spareKind]time.Time

	mu     sync.Mutex
	closed bool
	ready  []*spare // oldest first
	// alarm raises wake at due, unless that is zero.
	alarm *time.Timer
	due   time.Time
}

func newSparePool(b *Backend) *sparePool {
	host, err := hostwatch.Open()
	if err != nil {
		b.Log.Warn("launches will be slower, since no spares can be kept", "error", err)
		return nil
	}
	ctx, stop := context.WithCancel(context.Background())
	p := &sparePool{backend: b, host: host, wake: make(chan struct{}, 1), stop: stop, failed: map[spareKind]time.Time{}}
	filled := make(chan struct{})
	p.tending.Go(func() {
		p.tend(ctx)
		close(filled)
		for {
			select {
			case <-p.wake:
				p.tend(ctx)
			case <-ctx.Done():
				return
			}
		}
	})
	// A spare would keep a filesystem in use after the operator has unmounted it.
	go host.Follow(func() { p.tendWithin(recheckAfter) })
	select {
	case <-filled:
	case <-time.After(firstFill):
	}
	return p
}

// take returns a spare for a spec, or nil.
func (p *sparePool) take(sp *spec.Spec) *spare {
	if p == nil || sp.FullFilesystem || sp.OutOfGuardsReach() || sp.Image != nil {
		return nil
	}
	cfg := p.backend.Config()
	if cfg.Spares == 0 {
		return nil
	}
	delay := time.Duration(0)
	defer func() { p.tendWithin(delay) }()
	// Outside the lock, since a filesystem may hang.
	sources, err := p.host.Sources()
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.closed || err != nil {
		return nil
	}
	kind := spareKind{egress.TopologyOf(sp.Network.Request.Mode, cfg.Network.StandInRange), sources}
	fits := func(s *spare) bool { return s.kind == kind && s.init.Alive() }
	i := slices.IndexFunc(p.ready, fits)
	if i < 0 {
		return nil
	}
	s := p.ready[i]
	if p.ready = slices.Delete(p.ready, i, i+1); slices.ContainsFunc(p.ready, fits) {
		delay = refillAtLatest
	}
	return s
}

// put adds a spare that no launch has touched. It accepts nil.
func (p *sparePool) put(s *spare) {
	if s == nil {
		return
	}
	p.mu.Lock()
	closed := p.closed
	if !closed {
		p.ready = append(p.ready, s)
	}
	p.mu.Unlock()
	if closed {
		p.discard(s)
	}
}

// tendWithin has the pool brought up to date after d at the latest.
func (p *sparePool) tendWithin(d time.Duration) {
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	due := time.Now().Add(d)
	if p.closed || !p.due.IsZero() && p.due.Before(due) {
		return
	}
	if p.due = due; p.alarm != nil {
		p.alarm.Stop()
	}
	p.alarm = time.AfterFunc(d, func() {
		p.mu.Lock()
		defer p.mu.Unlock()
		p.due = time.Time{}
		select {
		case p.wake <- struct{}{}:
		default:
		}
	})
}

// tend removes the spares that are of no use, and builds those that are missing.
func (p *sparePool) tend(ctx context.Context) {
	for ctx.Err() == nil {
		useless, missing := p.review()
		for _, s := range useless {
			p.discard(s)
		}
		i := slices.IndexFunc(missing, func(kind spareKind) bool { return time.Since(p.failed[kind]) > retryAfter })
		if i < 0 {
			return
		}
		if !p.build(ctx, missing[i]) {
			p.tendWithin(recheckAfter)
			return
		}
	}
}

// build reports false if the host's mounts changed meanwhile. The spare could then
// have one that has come and gone, which its kind does not show.
func (p *sparePool) build(ctx context.Context, kind spareKind) (steady bool) {
	building, cancel := context.WithTimeout(ctx, buildTimeout)
	defer cancel()
	before := p.host.Changes()
	if now, _ := p.host.Sources(); now != kind.sources {
		return false
	}
	s, err := p.backend.newSpare(building, kind)
	switch steady = p.host.Changes() == before; {
	case err == nil && steady:
		p.put(s)
	case err == nil:
		p.discard(s)
	case ctx.Err() == nil:
		p.backend.Log.Warn("cannot build a spare; launches will build their own parts", "error", err)
		maps.DeleteFunc(p.failed, func(_ spareKind, when time.Time) bool { return time.Since(when) > retryAfter })
		p.failed[kind] = time.Now()
	}
	return steady
}

func (p *sparePool) review() (useless []*spare, missing []spareKind) {
	cfg := p.backend.Config()
	sources, err := p.host.Sources()
	p.mu.Lock()
	defer p.mu.Unlock()
	var kinds []spareKind
	wanted := map[spareKind]int{}
	if err == nil {
		for _, mode := range []policy.Mode{policy.Allowlist, policy.None} {
			kind := spareKind{egress.TopologyOf(mode, cfg.Network.StandInRange), sources}
			kinds, wanted[kind] = append(kinds, kind), cfg.Spares
		}
	} else if !p.unfit && cfg.Spares > 0 {
		p.backend.Log.Info("no spares are kept; launches will build their own parts", "why", err)
	}
	p.unfit = err != nil
	p.ready = slices.DeleteFunc(p.ready, func(s *spare) bool {
		if wanted[s.kind] > 0 && s.init.Alive() {
			wanted[s.kind]--
			return false
		}
		useless = append(useless, s)
		return true
	})
	return useless, slices.DeleteFunc(kinds, func(kind spareKind) bool { return wanted[kind] == 0 })
}

func (p *sparePool) discard(s *spare) {
	if err := s.remove(context.Background()); err != nil {
		p.backend.Log.Error("cannot remove a spare; the next start will", "error", err)
	}
}

// close removes every spare.
func (p *sparePool) close() {
	if p == nil {
		return
	}
	p.mu.Lock()
	p.closed = true
	p.mu.Unlock()
	p.stop()
	p.tending.Wait()
	var removing sync.WaitGroup
	for _, s := range p.ready {
		removing.Go(func() { p.discard(s) })
	}
	removing.Wait()
	_ = p.host.Close() // Nothing was written.
}
