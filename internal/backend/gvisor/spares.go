package gvisor

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"slices"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/runscmsg"
	"github.com/cordon/cordon/internal/model/spec"
)

const (
	// refillAfter keeps the booting of a spare out of the way of a launch and of its first command.
	refillAfter = 100 * time.Millisecond
	// demandLasts is how long after a launch another like it is expected.
	demandLasts = 10 * time.Minute
	// spareTimeout bounds the building of one spare, and its removal.
	spareTimeout = 2 * time.Minute
)

// A demand stands for recent launches that were alike. A kernel has its user, its limits and its
// cgroups from the start, so it can be booted ahead only for a caller who has launched before.
type demand struct {
	key      string
	launches int
	last     time.Time
	// failed says that a spare could not be built.
	failed bool
	// The rest describes the latest of them, and has nothing of its files, variables or secrets.
	sandbox backend.Sandbox
	account backend.Account
	kernel  runscmsg.Kernel
}

// keyOf returns the key of a launch. Launches with one key nearly always need the same kernel, which Configure checks.
func keyOf(r backend.Request) string {
	sp := r.Spec
	return fmt.Sprint(r.Owner, sp.Limits, sp.Image != nil && sp.Image.Root, r.Restores, sp.Workspace.Source, len(sp.Mounts), len(sp.Volumes), len(sp.Protect))
}

// spares keeps instances whose kernel has booted, and has run nothing but the guest. Each serves one
// sandbox at most. The keeper has no part of them, as it has none of a native spare. A nil pool has none.
type spares struct {
	backend *Backend
	stop    context.CancelFunc
	wake    chan struct{}
	tending sync.WaitGroup
	// changing is held while a spare is built or removed.
	changing sync.Mutex

	mu sync.Mutex
	// demands has the latest first, and ready the oldest.
	demands []demand
	ready   []*instance
}

func newSpares(b *Backend) *spares {
	ctx, stop := context.WithCancel(context.Background())
	p := &spares{backend: b, stop: stop, wake: make(chan struct{}, 1)}
	p.tending.Go(func() {
		for {
			var expired <-chan time.Time
			if first := p.tend(ctx); !first.IsZero() {
				expired = time.After(time.Until(first))
			}
			select {
			case <-p.wake:
			case <-expired:
			case <-ctx.Done():
				return
			}
		}
	})
	return p
}

// take returns a spare for a key, or nil.
func (p *spares) take(key string) *instance {
	if p == nil {
		return nil
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	at := slices.IndexFunc(p.ready, func(i *instance) bool { return i.key == key && i.Alive() })
	if at < 0 {
		return nil
	}
	spare := p.ready[at]
	p.ready = slices.Delete(p.ready, at, at+1)
	return spare
}

func (p *spares) put(spare *instance) {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.ready = append(p.ready, spare)
}

// expect has spares kept for launches like that of an instance.
func (p *spares) expect(i *instance) {
	if p == nil || i.key == "" {
		return
	}
	sp := &spec.Spec{Isolation: spec.GVisor, Limits: i.sandbox.Spec.Limits}
	if i.boot.kernel.Root {
		sp.Image = &spec.Image{Root: true}
	}
	account := i.outer.RootPlan().Account
	d := demand{
		key: i.key, launches: 1, last: time.Now(), kernel: i.boot.kernel,
		sandbox: backend.Sandbox{Owner: i.sandbox.Owner, Spec: sp, Log: p.backend.Log}, account: backend.Account{UID: account.UID, Groups: account.Groups},
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if at := slices.IndexFunc(p.demands, func(earlier demand) bool { return earlier.key == d.key }); at >= 0 {
		d.launches += p.demands[at].launches
		p.demands = slices.Delete(p.demands, at, at+1)
	}
	p.demands = slices.Insert(p.demands, 0, d)
	p.tendSoon()
}

// retry is called when a sandbox has ended, which may have left room for a spare that could not be built.
func (p *spares) retry() {
	if p == nil {
		return
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	for n := range p.demands {
		if p.demands[n].failed {
			p.demands[n].failed = false
			p.tendSoon()
		}
	}
}

func (p *spares) tendSoon() {
	time.AfterFunc(refillAfter, func() {
		select {
		case p.wake <- struct{}{}:
		default:
		}
	})
}

// tend removes the spares that are of no use, and builds those that are missing. It returns when the first demand expires.
func (p *spares) tend(ctx context.Context) (expiry time.Time) {
	for more := true; more && ctx.Err() == nil; {
		p.changing.Lock()
		useless, missing, first := p.review()
		p.discard(useless...)
		if expiry, more = first, missing != nil; more {
			p.build(ctx, missing)
		}
		p.changing.Unlock()
	}
	return expiry
}

// review shares out twice the config's number of spares among the latest demands, and forgets the others.
func (p *spares) review() (useless []*instance, missing *demand, expiry time.Time) {
	cfg := p.backend.Config()
	each := *cmp.Or(cfg.GVisor.Spares, &cfg.Spares)
	p.mu.Lock()
	defer p.mu.Unlock()
	room, wanted := 2*each, map[string]int{}
	p.demands = slices.DeleteFunc(p.demands, func(d demand) bool {
		if room == 0 || time.Since(d.last) >= demandLasts {
			return true
		}
		wanted[d.key] = min(d.launches, each, room)
		room, expiry = room-wanted[d.key], d.last.Add(demandLasts)
		return false
	})
	p.ready = slices.DeleteFunc(p.ready, func(i *instance) bool {
		if wanted[i.key] > 0 && i.Alive() {
			wanted[i.key]--
			return false
		}
		useless = append(useless, i)
		return true
	})
	if at := slices.IndexFunc(p.demands, func(d demand) bool { return wanted[d.key] > 0 && !d.failed }); at >= 0 {
		missing = new(p.demands[at])
	}
	return useless, missing, expiry
}

// build adds a spare. If it cannot, the demand waits for a retry, or for the next such launch.
func (p *spares) build(ctx context.Context, d *demand) {
	building, cancel := context.WithTimeout(ctx, spareTimeout)
	defer cancel()
	i := newInstance(p.backend, p.backend.Backend.New(backend.Request{Spec: d.sandbox.Spec}))
	i.key = d.key
	err := i.bootAhead(building, d)
	if err == nil {
		p.put(i)
		return
	}
	if p.discard(i); ctx.Err() == nil {
		p.backend.Log.Info("cannot boot a kernel ahead of a launch", "uid", d.sandbox.Owner.UID, "error", err)
	}
	p.mu.Lock()
	defer p.mu.Unlock()
	if at := slices.IndexFunc(p.demands, func(other demand) bool { return other.key == d.key }); at >= 0 {
		p.demands[at].failed = true
	}
}

func (i *instance) bootAhead(ctx context.Context, d *demand) error {
	if err := i.Start(d.sandbox, d.account); err != nil {
		return err
	}
	defer i.closePrograms()
	if err := i.addGuestProgram(nil); err != nil {
		return err
	}
	if err := i.ensureKernel(d.kernel, i.programs); err != nil {
		return err
	}
	if err := i.awaitBoot(ctx); err != nil || d.kernel.Restores {
		return err
	}
	return i.Prepare(ctx)
}

func (p *spares) discard(spares ...*instance) {
	var removing sync.WaitGroup
	for _, i := range spares {
		removing.Go(func() {
			if err := i.remove(); err != nil {
				p.backend.Log.Error("cannot remove a spare; the next start will", "error", err)
			}
		})
	}
	removing.Wait()
}

// remove is the teardown of a spare.
func (i *instance) remove() error {
	ctx, cancel := context.WithTimeout(context.Background(), spareTimeout)
	defer cancel()
	return errors.Join(i.Stop(ctx), i.Release(ctx), i.Destroy(ctx))
}

// clear removes every spare, and forgets the launches so far.
func (p *spares) clear() {
	if p == nil {
		return
	}
	p.changing.Lock()
	defer p.changing.Unlock()
	p.mu.Lock()
	ready := p.ready
	p.ready, p.demands = nil, nil
	p.mu.Unlock()
	p.discard(ready...)
}

func (p *spares) close() {
	if p != nil {
		p.stop()
		p.tending.Wait()
		p.clear()
	}
}
