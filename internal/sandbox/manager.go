// Package sandbox is the life cycle of sandboxes: the steps that build one,
// their undo, and the commands that run in it. It runs in the supervisor, as
// root, and is the only package that knows all the mechanisms.
package sandbox

import (
	"cmp"
	"context"
	"crypto/rand"
	"encoding/hex"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/backend/native/idmap"
	"github.com/cordon/cordon/internal/backend/native/nsmount"
	"github.com/cordon/cordon/internal/backend/native/procfs"
	"github.com/cordon/cordon/internal/backend/native/rootfs"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/disk"
	"github.com/cordon/cordon/internal/sandbox/quota"
	"github.com/cordon/cordon/internal/sandbox/state"
	"github.com/cordon/cordon/internal/sandbox/tmpfs"
	"github.com/cordon/cordon/internal/seccomp"
)

// Manager holds every sandbox of one supervisor.
type Manager struct {
	log    *slog.Logger
	config atomic.Pointer[config.Config]
	// ownFilters counts the seccomp filters that this process passes on to its children.
	ownFilters uint64
	// returnGrace is how long an adopted sandbox, or command, waits for its client.
	returnGrace time.Duration
	// teardownTimeout is how long a caller waits for a sandbox's removal.
	teardownTimeout time.Duration
	// store and keeper are nil if the supervisor is transient.
	store    *state.Store
	keeper   *keeper.Keeper
	cgroups  *cgroup.Root
	filters  filters
	networks *egress.Workshop
	spares   *sparePool
	records  registry
	// namespaces tells a peer inside a sandbox from one outside.
	namespaces  namespaceSet
	commands    quota.Counter
	fileCalls   quota.Queue
	applies     quota.Queue
	descriptors quota.Counter
	anyEvent    events.Signal

	privateFiles tmpfs.Pools
	eraser       nsmount.Eraser

	// What outlives a sandbox, in the state directory.
	git     gitStore
	changes changeStore
	images  imageStore
	disks   disk.Pool

	// lives counts the goroutines that own a sandbox.
	lives sync.WaitGroup
	// reclaiming counts those that have only cgroups left to remove.
	reclaiming atomic.Int32

	rootMapMu sync.Mutex
	rootMap   *os.File
}

type filters struct{ init, reportingInit, guardInit, rootGuardInit, guard, command, gateway, files seccomp.Program }

// Options are a Manager's part of the supervisor's flags.
type Options struct {
	// Instance names the cgroups.
	Instance string
	StateDir string
	// Cgroup is the path of the group to hold the sandboxes, or empty for the supervisor's own.
	Cgroup string
	// Transient does without a keeper and records, so that sandboxes die with the supervisor.
	Transient bool
	// ReturnGrace and TeardownTimeout replace the constants of those names, unless they are 0.
	ReturnGrace, TeardownTimeout time.Duration
}

// NewManager prepares the host, and adopts or reaps each sandbox that an earlier
// supervisor of the same instance has left. If it fails, they run on as they were.
func NewManager(opts Options, cfg *config.Config, log *slog.Logger) (*Manager, error) {
	m := &Manager{log: log, returnGrace: cmp.Or(opts.ReturnGrace, ReturnGrace), teardownTimeout: cmp.Or(opts.TeardownTimeout, TeardownTimeout)}
	m.networks = egress.NewWorkshop()
	m.config.Store(cfg)
	m.privateFiles.Total, m.privateFiles.Log = func() uint64 { return uint64(m.Config().PerCaller.Memory) }, log
	m.countDescriptors()
	var errs [8]error
	m.filters.init, errs[0] = seccomp.Init()
	m.filters.command, errs[1] = seccomp.Command()
	m.filters.gateway, errs[2] = seccomp.Gateway()
	m.filters.files, errs[3] = seccomp.Files()
	m.filters.guardInit, errs[4] = seccomp.GuardInit()
	m.filters.guard, errs[5] = seccomp.Guard()
	m.filters.rootGuardInit, errs[6] = seccomp.RootGuardInit()
	m.filters.reportingInit, errs[7] = seccomp.ReportingInit()
	err := errors.Join(errs[:]...)
	if err != nil {
		return nil, fmt.Errorf("assemble the seccomp filters: %w", err)
	}
	own, err := procfs.ReadStatus("/proc/self")
	if err != nil {
		return nil, err
	}
	m.ownFilters = own.SeccompFilters
	found, err := m.open(opts)
	if err != nil {
		if m.cgroups != nil && len(m.keeper.Buckets()) == 0 {
			err = errors.Join(err, m.closeHost())
		}
		return nil, err
	}
	m.reconcile(found)
	m.tidyGit()
	if !opts.Transient {
		m.spares = newSparePool(m)
	}
	return m, nil
}

func (m *Manager) open(opts Options) (found inheritance, err error) {
	if err := m.openHost(opts); err != nil {
		return found, err
	}
	dir := opts.StateDir
	if found, err = m.survey(); err != nil {
		return found, fmt.Errorf("%s: %w", dir, err)
	}
	// Before the stores, so that no lost workload is still writing to them. One
	// that is stuck in the kernel is no reason to strand the others.
	if err := m.cgroups.Sweep(found.isLive); err != nil {
		m.log.Error("cannot remove all that the last supervisor left; the next start tries again", "error", err)
	}
	if err := errors.Join(m.openWork(dir, found.isLive), m.openImageStore(dir)); err != nil {
		return found, fmt.Errorf("%s: %w", dir, err)
	}
	return found, nil
}

// Config returns the operator's policy as it stands.
func (m *Manager) Config() *config.Config { return m.config.Load() }

// CgroupLayout returns "v2" or "hybrid".
func (m *Manager) CgroupLayout() string { return m.cgroups.Layout() }

// Reload replaces the operator's policy, and applies its floor and deny list
// to the sandboxes that are running.
func (m *Manager) Reload(ctx context.Context, cfg *config.Config) {
	m.config.Store(cfg)
	m.spares.tendWithin(0)
	// Together, so that one caller's stalled gateways delay nobody else's rules.
	var applying sync.WaitGroup
	for _, s := range m.records.list(func(*Sandbox) bool { return true }) {
		applying.Go(func() { s.applyOperator(ctx) })
	}
	applying.Wait()
}

// IsInside reports whether a network namespace cookie is a sandbox's.
func (m *Manager) IsInside(netns uint64) bool { return m.namespaces.has(netns) }

// LaunchOptions say how a launch is to be carried out.
type LaunchOptions struct {
	// NoWait returns while the sandbox is still starting.
	NoWait bool
	// RequestID makes a launch repeatable; Fingerprint tells its requests apart.
	RequestID   string
	Fingerprint [32]byte
	// Client ends when the caller's connection closes.
	Client context.Context
}

// Launch builds a sandbox for owner, or fails and leaves nothing.
func (m *Manager) Launch(ctx context.Context, owner caller.Identity, sp spec.Spec, opts LaunchOptions) (*Sandbox, error) {
	cfg := m.Config()
	notices, err := admit(cfg, owner, &sp)
	if err != nil {
		return nil, err
	}
	id, ahead := newID(), m.spares.take(cfg, sp)
	if ahead != nil {
		id = ahead.id
	}
	fresh := newSandbox(m, id, owner, sp, notices, opts)
	s, err := m.records.add(fresh, cfg.PerCaller.Sandboxes, func() { m.lives.Go(func() { fresh.live(cfg, ahead) }) })
	m.spares.settle(ahead, s == fresh)
	if err != nil {
		return nil, err
	}
	s.bindClient(opts.Client)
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
		if s == fresh {
			m.records.forget(s)
		}
		return nil, err
	}
	return s, nil
}

// admit checks all that can be checked without a system call, and completes sp.
func admit(cfg *config.Config, owner caller.Identity, sp *spec.Spec) ([]string, error) {
	notices, err := sp.Normalize()
	if err != nil {
		return nil, err
	}
	if err := checkUser(owner, sp.User); err != nil {
		return nil, err
	}
	if sp.FullFilesystem && cfg.SharedRoots != nil {
		return nil, errdefs.New(errdefs.PolicyConflict, "spec.filesystem", "full is not available: the operator shares only %q", cfg.SharedRoots)
	}
	op := cfg.Network.Operator(owner.UID, owner.GIDs())
	rules, err := policy.New(op, sp.Network.Request)
	if err == nil {
		err = rules.CheckStandIns(cfg.Network.StandInRange)
	}
	if err == nil && sp.Broker != "" {
		err = op.CheckBroker(sp.Broker)
	}
	if err != nil {
		return nil, policyError(err)
	}
	if err := admitRoutes(cfg, owner, sp); err != nil {
		return nil, err
	}
	sp.Limits = sp.Limits.Or(cfg.Defaults.Limits())
	return notices, nil
}

func policyError(err error) error {
	refusal, ok := errors.AsType[*policy.Error](err)
	if !ok {
		return err
	}
	reason, field := errdefs.InvalidArgument, "spec.network."+string(refusal.Field)
	if refusal.Forbidden {
		reason = errdefs.PolicyConflict
	} else if refusal.TooMany {
		reason = errdefs.QuotaExceeded
	}
	if refusal.Field == policy.FieldBroker {
		field = spec.BrokerField
	} else if refusal.Index >= 0 {
		field += fmt.Sprintf("[%d]", refusal.Index)
	}
	return errdefs.New(reason, field, "%s", refusal.Message)
}

// Discard tears a sandbox down and keeps only its events.
func (m *Manager) Discard(ctx context.Context, s *Sandbox) error {
	defer m.records.forget(s)
	return s.Teardown(ctx)
}

// Find returns the sandbox that ref names among those that viewer may see.
// Another caller's sandbox is reported exactly as one that does not exist.
func (m *Manager) Find(viewer caller.Identity, ref string) (*Sandbox, error) {
	s, err := m.records.find(viewer, ref)
	if err == nil && s.reclaimed {
		// Until then it would seem to have no commands. Adoptions have timeouts.
		<-s.started
	}
	return s, err
}

// List returns the sandboxes that viewer may see, ended ones too, oldest first.
func (m *Manager) List(viewer caller.Identity) []*Sandbox {
	return m.records.list(func(s *Sandbox) bool { return s.visibleTo(viewer) && !s.forgotten })
}

// Shutdown refuses further launches and ends every sandbox.
func (m *Manager) Shutdown(ctx context.Context) error {
	m.stopPulls()
	for _, s := range m.records.close() {
		s.end(events.Shutdown, "the supervisor was stopped")
	}
	ended := make(chan struct{})
	go func() {
		m.spares.close()
		m.lives.Wait()
		close(ended)
	}()
	select {
	case <-ended:
	case <-ctx.Done():
		return errors.New("some sandboxes did not end in time; the next start removes them")
	}
	m.git.close()
	if m.rootMap != nil {
		_ = m.rootMap.Close()
	}
	return m.closeHost()
}

// mapRoot gives root's files in a detached mount to the reserved id.
func (m *Manager) mapRoot(tree *os.File) error {
	userns, err := m.rootMapping()
	if err != nil {
		return err
	}
	return rootfs.MapIDs(tree, userns)
}

// rootMapping returns the user namespace that maps root to the reserved id.
func (m *Manager) rootMapping() (_ *os.File, err error) {
	m.rootMapMu.Lock()
	defer m.rootMapMu.Unlock()
	if m.rootMap == nil {
		m.rootMap, err = idmap.RootAs(WorkloadID)
	}
	return m.rootMap, err
}

func newID() string {
	var id [8]byte
	_, _ = rand.Read(id[:]) // documented never to fail
	return hex.EncodeToString(id[:])
}

// namespaceSet holds the network namespace cookies of sandboxes.
type namespaceSet struct{ cookies sync.Map }

func (n *namespaceSet) add(cookie uint64) { n.cookies.Store(cookie, nil) }

// retire drops a cookie only after a delay: a connection that the workload
// made, with a request already written, may still be waiting to be accepted.
func (n *namespaceSet) retire(cookie uint64) {
	time.AfterFunc(5*time.Minute, func() { n.cookies.Delete(cookie) })
}

func (n *namespaceSet) has(cookie uint64) bool {
	_, ok := n.cookies.Load(cookie)
	return ok
}
