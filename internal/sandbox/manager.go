// Package sandbox is the life cycle of sandboxes: their launch, their adoption after a
// restart, and their teardown. It runs in the supervisor, as root. It ties together a back
// end, a network, and the packages beneath it, each of which keeps one kind of thing.
package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/gvisor"
	"github.com/cordon/cordon/internal/backend/native"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/admit"
	"github.com/cordon/cordon/internal/sandbox/host"
	"github.com/cordon/cordon/internal/sandbox/network"
	"github.com/cordon/cordon/internal/sandbox/quota"
	"github.com/cordon/cordon/internal/sandbox/registry"
	"github.com/cordon/cordon/internal/sandbox/routes"
	"github.com/cordon/cordon/internal/sandbox/stores"
)

// Manager holds every sandbox of one supervisor.
type Manager struct {
	log    *slog.Logger
	config atomic.Pointer[config.Config]
	// returnGrace is how long an adopted sandbox, or command, waits for its client.
	returnGrace time.Duration
	// teardownTimeout is how long a caller waits for a sandbox's removal.
	teardownTimeout time.Duration

	host     host.Host
	backend  backend.Backend
	networks network.Maker

	records registry.Registry[*Sandbox]
	// namespaces tells a peer inside a sandbox from one outside.
	namespaces network.Namespaces
	anyEvent   events.Signal

	quotas quota.Callers

	stores.Stores
	// transient says that the state directory ends with the supervisor.
	transient bool

	// open ends when a shutdown begins, which then waits for those who hold admitting to start what they are starting.
	open      context.Context
	shut      context.CancelCauseFunc
	admitting sync.RWMutex
	// running counts the goroutines that own a sandbox, and other work that a shutdown waits for.
	running sync.WaitGroup
	// destroying counts the sandboxes that have only cgroups left to remove.
	destroying atomic.Int32
}

// ReturnGrace is by default how long, from its adoption, what belongs to a client's
// connection waits for that client to come back. A lifeline extends the wait.
const ReturnGrace = time.Minute

// Options are a Manager's part of the supervisor's flags.
type Options struct {
	host.Options
	// ReturnGrace and TeardownTimeout replace the constants of those names, unless they are 0.
	ReturnGrace, TeardownTimeout time.Duration
}

// NewManager prepares the host, and adopts or removes each sandbox that an earlier
// supervisor of the same instance has left. If it fails, they run on as they were.
func NewManager(opts Options, cfg *config.Config, log *slog.Logger) (_ *Manager, err error) {
	m := newManager(opts, cfg, log)
	defer func() {
		if err != nil && m.host.Cgroups != nil && len(m.host.Keeper.Buckets()) == 0 {
			err = errors.Join(err, m.host.Close())
		}
	}()
	if err := m.host.Open(opts.Options); err != nil {
		return nil, err
	}
	builder := egress.NewBuilder()
	own, err := gvisor.New(native.Host{Log: log, Config: m.Config, Cgroups: m.host.Cgroups, Networks: builder, RootMap: &m.host.RootMap})
	if err != nil {
		return nil, err
	}
	m.backend, m.networks = own, network.NewMaker(builder)
	if err := m.takeOver(opts.StateDir, m.host.Cgroups.Sweep); err != nil {
		return nil, fmt.Errorf("%s: %w", opts.StateDir, err)
	}
	if !opts.Transient {
		own.KeepSpares()
	}
	return m, nil
}

func newManager(opts Options, cfg *config.Config, log *slog.Logger) *Manager {
	m := &Manager{log: log, transient: opts.Transient, returnGrace: cmp.Or(opts.ReturnGrace, ReturnGrace), teardownTimeout: cmp.Or(opts.TeardownTimeout, TeardownTimeout)}
	m.open, m.shut = context.WithCancelCause(context.Background())
	m.config.Store(cfg)
	limits := func() config.Quotas { return m.Config().PerCaller }
	m.host.Log, m.host.Limits, m.quotas.Limits = log, limits, limits
	return m
}

// Config returns the operator's policy as it stands.
func (m *Manager) Config() *config.Config { return m.config.Load() }

// Reload replaces the operator's policy, and applies it to the sandboxes that are running.
func (m *Manager) Reload(ctx context.Context, cfg *config.Config) {
	m.config.Store(cfg)
	m.backend.Reload()
	// Together, so that one caller's stalled gateways delay nobody else's rules.
	var applying sync.WaitGroup
	for _, s := range m.all() {
		applying.Go(func() { s.applyOperator(ctx) })
	}
	applying.Wait()
}

// IsInside reports whether a network namespace cookie is a sandbox's.
func (m *Manager) IsInside(netns uint64) bool { return m.namespaces.Has(netns) }

// LaunchOptions say how a launch is to be carried out.
type LaunchOptions struct {
	// NoWait returns while the sandbox is still starting.
	NoWait bool
	// RequestID makes a launch repeatable; Fingerprint tells its requests apart.
	RequestID   string
	Fingerprint [32]byte
	// Client ends when the caller's connection closes.
	Client context.Context
	Origin Origin
}

// Launch builds a sandbox for owner, or fails and leaves nothing.
func (m *Manager) Launch(ctx context.Context, owner caller.Identity, sp spec.Spec, opts LaunchOptions) (*Sandbox, error) {
	s, isNew, err := m.start(owner, sp, opts)
	if err != nil {
		return nil, err
	}
	s.lifetime.Tie(opts.Client)
	if opts.NoWait {
		return s, nil
	}
	if err := s.WaitStarted(ctx); err != nil {
		if opts.RequestID == "" {
			// Nobody will ever learn its id.
			s.end(events.ClientGone, "the launch was cancelled")
		}
		return nil, err
	}
	if err := s.launchError(); err != nil {
		if isNew {
			s.forget()
		}
		return nil, err
	}
	return s, nil
}

// start admits a spec and starts its sandbox's goroutine, unless an earlier try of the same request has.
func (m *Manager) start(owner caller.Identity, sp spec.Spec, opts LaunchOptions) (_ *Sandbox, isNew bool, _ error) {
	cfg, origin, id := m.Config(), opts.Origin, ""
	var err error
	if origin.previous != nil {
		id = origin.previous.id
	} else if origin.Snapshot == nil {
		origin.Snapshot, err = m.Kept.Resolve(owner.UID, &sp)
	}
	if err == nil {
		err = origin.loadMemory(&sp, opts.Origin.Snapshot != nil)
	}
	if err != nil {
		return nil, false, err
	}
	notices, err := admit.Check(cfg, owner, &sp)
	if err != nil {
		return nil, false, err
	}
	secrets := routes.TakeSecrets(&sp)
	origin.Record.Begin(&sp)
	m.admitting.RLock()
	defer m.admitting.RUnlock()
	instance := m.backend.New(backend.Request{Owner: owner.UID, Spec: &sp, ID: id, Restores: origin.memory != nil})
	fresh := newSandbox(m, instance.ID(), owner, sp, opts)
	fresh.instance, fresh.status.Notices = instance, notices
	s, err := m.records.Add(fresh.entry(), cfg.PerCaller.Sandboxes, func() { m.running.Go(func() { fresh.run(cfg, secrets, origin) }) })
	if s != fresh {
		instance.Return()
	}
	return s, s == fresh, err
}

// Work runs do, which needs no sandbox. A shutdown ends its context, and waits for it.
func (m *Manager) Work(ctx context.Context, do func(context.Context) error) error {
	m.admitting.RLock()
	err := context.Cause(m.open)
	if err == nil {
		m.running.Add(1)
		defer m.running.Done()
	}
	m.admitting.RUnlock()
	if err != nil {
		return err
	}
	ctx, cancel := context.WithCancelCause(ctx)
	defer cancel(nil)
	defer context.AfterFunc(m.open, func() { cancel(context.Cause(m.open)) })()
	return do(ctx)
}

// Discard tears a sandbox down and keeps only its events.
func (m *Manager) Discard(ctx context.Context, s *Sandbox) error {
	defer s.forget()
	return s.Teardown(ctx)
}

// Find returns the sandbox that ref names among those that viewer may see.
// Another caller's sandbox is reported exactly as one that does not exist.
func (m *Manager) Find(viewer caller.Identity, ref string) (*Sandbox, error) {
	s, err := m.records.Find(viewer, ref)
	if err == nil && s.adopted {
		// Until then it would seem to have no commands. Adoptions have timeouts.
		<-s.started
	}
	return s, err
}

// List returns the sandboxes that viewer may see, ended ones too, oldest first.
func (m *Manager) List(viewer caller.Identity) []*Sandbox {
	return m.records.List(viewer, false)
}

func (m *Manager) all() []*Sandbox { return m.ListAll(caller.Identity{Admin: true}) }

// CgroupLayout returns "v2" or "hybrid".
func (m *Manager) CgroupLayout() string { return m.host.Cgroups.Layout() }

// TotalUsage returns the time and memory of every sandbox together.
func (m *Manager) TotalUsage() (cgroup.Usage, error) { return m.host.Cgroups.Usage() }

// TakeDescriptors counts n descriptors that are about to be opened for uid.
func (m *Manager) TakeDescriptors(uid uint32, n int) (release func(), err error) {
	return m.quotas.TakeDescriptors(uid, n)
}

// Shutdown refuses further launches and ends every sandbox.
func (m *Manager) Shutdown(ctx context.Context) error {
	if err := m.endAll(ctx); err != nil {
		return err
	}
	return m.host.Close()
}

func (m *Manager) endAll(ctx context.Context) error {
	m.shut(errdefs.New(errdefs.ShuttingDown, "", "the supervisor is shutting down"))
	m.records.Close()
	for _, s := range m.all() {
		s.end(events.Shutdown, "the supervisor was stopped")
	}
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		m.admitting.Lock()
		m.backend.Close()
		m.admitting.Unlock()
		m.running.Wait()
	}()
	select {
	case <-ended:
		m.Commits.Close()
		return nil
	case <-ctx.Done():
		return errors.New("some sandboxes did not end in time; the next start removes them")
	}
}
