package sandbox

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/keeper"
)

// State is where a sandbox is in its life.
type State int

// The states, numbered as in the API.
const (
	Starting State = iota + 1
	Running
	Paused
	Ending
	Ended
	Failed
)

// Sandbox is one sandbox's record, from its launch until well after its end.
// One goroutine, live, builds it and takes it down.
type Sandbox struct {
	manager *Manager
	id      string
	owner   caller.Identity
	spec    spec.Spec
	options LaunchOptions
	created time.Time
	events  *events.Log
	// bucket holds what the next supervisor needs in order to adopt the sandbox.
	bucket *keeper.Bucket
	// reclaimed says that an earlier supervisor left it running, or ending.
	reclaimed bool

	// life is cancelled, with an *ending, when the sandbox is to end.
	life   context.Context
	cancel context.CancelCauseFunc
	// started is closed when the launch has succeeded, or failed and been undone.
	started chan struct{}
	// changed is raised after each attempt to take the sandbox down.
	changed events.Signal
	retry   chan struct{}
	// undoing names the step that a teardown is at.
	undoing atomic.Pointer[string]

	// The registry's lock guards these two.
	releaseQuota func()
	forgotten    bool
	// parts belong to live, and between hold and its release to the holder too.
	parts
	holders   sync.WaitGroup
	lifelines lifelineSet
	// freezeMu orders Pause and Resume, and operatorMu the reloads.
	freezeMu, operatorMu sync.Mutex

	// mu may be held while the keeper is waited for.
	mu sync.Mutex
	// infoMu never is, so that listings do not wait. The next fields, and spec,
	// are read under either lock, and changed under both, by setInfo.
	infoMu     sync.RWMutex
	state      State
	notices    []string
	runAs      *spec.User
	rules      *egress.Network // once it is serving; kept for its last rules
	undoErr    error
	endTime    time.Time
	endMessage string

	// mu alone guards the rest.
	launchErr error
	final     egress.Counters
	// suspect is set while the last isolation report was not SANDBOXED.
	suspect  bool
	commands commandTable
	lifetime lifetime
}

// ending is why a sandbox ends.
type ending struct {
	reason  events.Reason
	message string
}

func (e *ending) Error() string { return e.message }

func newSandbox(m *Manager, id string, owner caller.Identity, sp spec.Spec, notices []string, opts LaunchOptions) *Sandbox {
	s := &Sandbox{
		manager: m, id: id, bucket: m.keeper.Bucket(id), owner: owner, spec: sp, options: opts, created: time.Now(),
		events:  events.NewLog(time.Now, &m.anyEvent),
		started: make(chan struct{}), retry: make(chan struct{}, 1),
		state: Starting, notices: notices,
	}
	s.takeSecrets()
	s.life, s.cancel = context.WithCancelCause(context.Background())
	if err := restoreLog(s.events, s.bucket.Sub(eventsBucket)); err != nil {
		m.log.Warn("some of a sandbox's events are lost", "sandbox", id, "error", err)
	}
	return s
}

func (s *Sandbox) visibleTo(viewer caller.Identity) bool {
	return viewer.Admin || viewer.UID == s.owner.UID
}

// Info is a sandbox's record at one moment.
type Info struct {
	ID       string
	OwnerUID uint32
	State    State
	// Spec holds the values of variables, which must not be shown.
	Spec       spec.Spec
	Created    time.Time
	Ended      time.Time
	EndMessage string
	Notices    []string
}

// Info returns the sandbox's record.
func (s *Sandbox) Info() Info {
	s.infoMu.RLock()
	defer s.infoMu.RUnlock()
	info := Info{
		ID: s.id, OwnerUID: s.owner.UID, State: s.state, Spec: s.spec,
		Created: s.created, Ended: s.endTime, EndMessage: s.endMessage, Notices: slices.Clone(s.notices),
	}
	if s.runAs != nil {
		info.Spec.User = s.runAs
	}
	return info
}

// setInfo runs a function that changes what Info returns. The caller holds mu.
func (s *Sandbox) setInfo(change func()) {
	s.infoMu.Lock()
	defer s.infoMu.Unlock()
	change()
}

func (s *Sandbox) notice(text string) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.setInfo(func() { s.notices = append(s.notices, text) })
	// Those of a launch are kept with its parts.
	if s.state != Starting {
		s.keep(noticesEntry, s.notices)
	}
}

// WaitStarted waits until the launch has succeeded or failed.
func (s *Sandbox) WaitStarted(ctx context.Context) error {
	select {
	case <-s.started:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *Sandbox) launchError() error {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.launchErr
}

// hold waits out the launch, and then keeps the sandbox's parts from being
// removed until release. Their processes can still be killed.
func (s *Sandbox) hold(ctx context.Context) (release func(), err error) {
	if err := s.WaitStarted(ctx); err != nil {
		return nil, err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	switch {
	case s.launchErr != nil:
		return nil, s.notRunning("failed to launch: " + s.launchErr.Error())
	case s.life.Err() != nil:
		return nil, s.hasEnded()
	}
	s.holders.Add(1)
	return s.holders.Done, nil
}

// bound returns a context that also ends with the sandbox, for work under a hold.
func (s *Sandbox) bound(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancel(ctx)
	unbind := context.AfterFunc(s.life, cancel)
	return ctx, func() {
		unbind()
		cancel()
	}
}

func (s *Sandbox) notRunning(why string) error {
	return errdefs.New(errdefs.SandboxNotRunning, "", "sandbox %s %s", s.id, why)
}

func (s *Sandbox) hasEnded() error { return s.notRunning("has ended: " + s.endingOf().message) }

// end asks for the sandbox to be taken down. The first reason stands.
func (s *Sandbox) end(reason events.Reason, message string) {
	s.cancel(&ending{reason, message})
}

// endingOf returns why the sandbox's life was cancelled.
func (s *Sandbox) endingOf() *ending {
	e, _ := errors.AsType[*ending](context.Cause(s.life))
	return e
}
