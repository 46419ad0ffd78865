package sandbox

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/command"
	"github.com/cordon/cordon/internal/sandbox/eventstore"
	"github.com/cordon/cordon/internal/sandbox/lifeline"
	"github.com/cordon/cordon/internal/sandbox/lifetime"
	"github.com/cordon/cordon/internal/sandbox/network"
	"github.com/cordon/cordon/internal/sandbox/record"
	"github.com/cordon/cordon/internal/sandbox/registry"
	"github.com/cordon/cordon/internal/sandbox/routes"
	"github.com/cordon/cordon/internal/sandbox/undo"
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
	Stopped
)

// IsOver reports whether a sandbox in this state will never run again.
func (s State) IsOver() bool { return s == Ended || s == Failed }

// Sandbox is one sandbox's record, from its launch until well after its end.
// One goroutine launches or adopts it, waits for its end, and tears it down.
type Sandbox struct {
	manager *Manager
	id      string
	owner   caller.Identity
	options LaunchOptions
	// restarted is zero in a sandbox's first run.
	created, restarted time.Time
	// adopted says that an earlier supervisor left it running, or ending.
	adopted bool

	log       *slog.Logger
	events    *events.Log
	commands  *command.Table
	lifelines *lifeline.Set
	lifetime  lifetime.Watch
	// settings replace those of spec, which stay as they were at the launch.
	settings        atomic.Pointer[spec.Settings]
	logins          routes.Logins
	secretVariables routes.Variables
	// bucket holds what the next supervisor needs in order to adopt the sandbox.
	bucket *keeper.Bucket

	// life is cancelled, with an *record.Ending, when the sandbox is to end.
	life   context.Context
	cancel context.CancelCauseFunc
	// started is closed when the launch has succeeded, or failed and been undone.
	started  chan struct{}
	teardown *undo.Progress
	// stopAsked has the reason for which a kept sandbox is to stop, once stopping is set.
	stopAsked chan *record.Ending
	stopping  atomic.Bool
	// commandEnded prompts the saving of a kept sandbox's counters.
	commandEnded chan struct{}
	// next is the run that has taken a stopped sandbox's place. nextMu guards it, and orders it with updates and the deletion.
	next   *Sandbox
	nextMu sync.Mutex

	// parts belong to the sandbox's goroutine, and between hold and its release to the holder too.
	parts
	holders sync.WaitGroup
	// freezeMu orders the freezing and thawing, operatorMu the reloads, and editMu callers' changes of policy. nextMu comes first.
	freezeMu, operatorMu, editMu sync.Mutex

	// mu guards the rest. Nothing is waited for under it.
	mu sync.Mutex
	// spec changes only before the launch has ended, and loses its variables' values at
	// the end. So a holder may read it without mu.
	spec      spec.Spec
	state     State
	status    record.Status
	runAs     *spec.User
	launchErr error
	// rules is the network once it is serving. It is kept for its last rules.
	rules network.Network
	// unconfined is set while the last isolation report found something wrong.
	unconfined bool
}

func newSandbox(m *Manager, id string, owner caller.Identity, sp spec.Spec, opts LaunchOptions) *Sandbox {
	s := &Sandbox{
		manager: m, id: id, owner: owner, spec: sp, options: opts, created: time.Now(), state: Starting,
		log: m.log.With("sandbox", id), events: events.NewLog(time.Now, &m.anyEvent), bucket: m.host.Keeper.Bucket(id),
		started:   make(chan struct{}),
		stopAsked: make(chan *record.Ending, 1), commandEnded: make(chan struct{}, 1),
	}
	s.options.Origin, s.teardown = Origin{}, undo.New(s.log)
	if previous := opts.Origin.previous; previous != nil {
		s.events, s.created, s.restarted = previous.events, previous.created, s.created
	} else if err := eventstore.Restore(s.events, s.bucket.Sub(record.EventsBucket)); err != nil {
		s.log.Warn("some of a sandbox's events are lost", "error", err)
	}
	s.life, s.cancel = context.WithCancelCause(context.Background())
	s.lifelines = lifeline.NewSet(s.life, s.bucket)
	s.settings.Store(new(sp.Settings()))
	s.lifetime = lifetime.Watch{Lifetime: sp.Lifetime, End: s.end, AtEndTime: s.reachEndTime, SaveIdleSince: func(since time.Time) {
		s.updateStatus(func(st *record.Status) { st.IdleSince = since })
	}}
	s.commands = command.NewTable(command.Config{
		SandboxID: id, Life: s.life, Bucket: s.bucket.Sub(record.CommandsBucket), Events: s.events, Log: s.log,
		Lifelines: s.lifelines, Meter: func(change int) bool { return m.quotas.MeterOutput(owner.UID, change) }, Admit: s.admitCommand,
	})
	return s
}

func (s *Sandbox) entry() registry.Entry[*Sandbox] {
	return registry.Entry[*Sandbox]{
		Sandbox: s, ID: s.id, Name: s.spec.Name, Owner: s.owner.UID, Created: s.created,
		RequestID: s.options.RequestID, Fingerprint: s.options.Fingerprint, Bucket: s.bucket, Forgotten: s.status.Forgotten,
	}
}

// forget leaves nothing of an ended sandbox but its events.
func (s *Sandbox) forget() {
	if s.manager.records.Forget(s.id) {
		s.updateStatus(func(st *record.Status) { st.Forgotten = true })
		s.bucket.Sync()
	}
}

// Reattach ties an adopted sandbox that is waiting for its client to a connection of its owner's.
func (s *Sandbox) Reattach(client context.Context) { s.lifetime.Retie(client) }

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
	// Advice is the advice in EndMessage and Notices.
	Advice []advice.Advice
}

// Info returns the sandbox's record.
func (s *Sandbox) Info() Info {
	stored, isStored := s.Disk().Record()
	s.mu.Lock()
	defer s.mu.Unlock()
	info := Info{ID: s.id, OwnerUID: s.owner.UID, State: s.state, Spec: s.spec, Created: s.created, Notices: slices.Clone(s.status.Notices)}
	info.Advice = slices.Clone(s.status.Advice)
	info.Spec.SetSettings(*s.settings.Load())
	if s.state >= Ending {
		info.EndMessage, info.Advice = s.why().Message, append(info.Advice, s.why().Advice...)
	}
	if s.state >= Ended {
		info.Ended = s.status.Ended
	}
	if s.state == Stopped && isStored {
		info.Spec = stored.Spec
	} else if s.runAs != nil {
		info.Spec.User = s.runAs
	}
	return info
}

func (s *Sandbox) currentState() State {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.state
}

// notice adds to what the owner is told with the sandbox's record. It leaves out repeats, and empty texts.
func (s *Sandbox) notice(notices ...advice.Message) {
	for _, n := range notices {
		s.mu.Lock()
		if n.Text != "" && !slices.Contains(s.status.Notices, n.Text) {
			s.status.Notices, s.status.Advice = append(s.status.Notices, n.Text), append(s.status.Advice, n.Advice...)
			s.saveStatus()
		}
		s.mu.Unlock()
	}
}

func (s *Sandbox) noticef(format string, args ...any) { s.notice(advice.Sprintf(format, args...)) }

// WaitStarted waits until the launch has succeeded or failed.
func (s *Sandbox) WaitStarted(ctx context.Context) error {
	select {
	case <-s.started:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (s *Sandbox) hasStarted() bool {
	select {
	case <-s.started:
		return true
	default:
		return false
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
	case s.launchErr != nil && s.state != Stopped:
		return nil, s.notRunning("failed to launch: %w", s.launchErr)
	case s.life.Err() != nil:
		return nil, s.hasEnded()
	}
	s.holders.Add(1)
	return s.holders.Done, nil
}

// whileHeld runs do under a hold.
func (s *Sandbox) whileHeld(ctx context.Context, do func() error) error {
	release, err := s.hold(ctx)
	if err != nil {
		return err
	}
	defer release()
	return do()
}

// MarkBusy keeps the sandbox from counting as idle, for the next supervisor too, until done is called.
func (s *Sandbox) MarkBusy() (done func()) {
	if s.settings.Load().Lifetime.IdleTimeout > 0 {
		defer s.bucket.Sync()
	}
	return s.markBusy()
}

// markBusy also gives a shared disk the room of one that is in use.
func (s *Sandbox) markBusy() (done func()) {
	idle, unused := s.lifetime.MarkBusy(), s.Disk().Use()
	return func() { unused(); idle() }
}

// withLife returns a context that also ends with the sandbox.
func (s *Sandbox) withLife(ctx context.Context) (context.Context, func()) {
	ctx, cancel := context.WithCancel(ctx)
	unbind := context.AfterFunc(s.life, cancel)
	return ctx, func() {
		unbind()
		cancel()
	}
}

func (s *Sandbox) notRunning(format string, args ...any) error {
	return errdefs.New(errdefs.SandboxNotRunning, "", "sandbox %s %w", s.id, advice.Sprintf(format, args...))
}

func (s *Sandbox) hasEnded() error {
	if why := s.whyEnding(); why.Reason != events.TornDown && s.Disk().IsKept() {
		return s.notRunning("is stopped: %w; start it with %w", why, advice.Call("StartSandbox", cmp.Or(s.spec.Name, s.id)))
	} else if s.spec.Keep {
		return s.notRunning("has ended: %s", tornDown)
	}
	return s.notRunning("has ended: %w", s.whyEnding())
}

// end asks for the sandbox to be torn down, or stopped if it is kept. The first reason stands.
func (s *Sandbox) end(reason events.Reason, message string) {
	why := &record.Ending{Reason: reason, Message: message}
	orderly := []events.Reason{events.StopAsked, events.Idle, events.MaxAge, events.EndTime, events.ClientGone, events.Shutdown}
	if !s.spec.Keep || !s.hasStarted() || !slices.Contains(orderly, reason) {
		s.cancel(why)
	} else if !s.stopping.Swap(true) {
		s.stopAsked <- why
	}
}

// why is whyEnding, or the teardown of a sandbox that had stopped. The caller holds mu.
func (s *Sandbox) why() *record.Ending { return cmp.Or(s.status.Ending, s.whyEnding()) }

// whyEnding returns the reason that end was given, or nil.
func (s *Sandbox) whyEnding() *record.Ending {
	e, _ := errors.AsType[*record.Ending](context.Cause(s.life))
	return e
}
