package client

import (
	"context"
	"errors"
	"fmt"
	"sync"
	"sync/atomic"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// ErrIsolationUnknown is why an [Executor] refuses commands: nothing can be
// promised about where they would run.
var ErrIsolationUnknown = errors.New("refusing to run a command whose isolation is unknown")

// RunKey names one run of an agent.
type RunKey struct {
	// Run is unique among all runs.
	Run string
	// Conversation is optional, and shared by the runs that follow each other in it.
	Conversation string
}

// Runs records where each run of an agent executes its commands: in a sandbox,
// or on the host if that was asked for. No failure ever leads to the host.
//
// The zero value is ready, and safe for concurrent use.
type Runs struct {
	mu    sync.Mutex
	byRun map[string]*binding
	// newest holds the latest run of each conversation.
	newest map[string]*binding
}

// binding records where one run executes. The host needs the explicit flag, so that a zero
// value never means the host.
type binding struct {
	key      RunKey
	sandbox  *Sandbox
	host     bool
	released atomic.Bool
}

// Bind binds a run to a sandbox, which may still be starting, and makes it the
// newest run of its conversation. A run that is bound already is [ErrAlreadyExists].
func (r *Runs) Bind(key RunKey, sandbox *Sandbox) error {
	if sandbox == nil {
		return invalid("sandbox", "is required; only BindHost binds a run to the host")
	}
	return r.bind(&binding{key: key, sandbox: sandbox})
}

// BindHost is like Bind, but the run's commands are not confined at all. They
// are children of this process and inherit its environment.
func (r *Runs) BindHost(key RunKey) error {
	return r.bind(&binding{key: key, host: true})
}

func (r *Runs) bind(b *binding) error {
	if b.key.Run == "" {
		return invalid("run", "an id is required")
	}
	r.mu.Lock()
	defer r.mu.Unlock()
	if r.byRun[b.key.Run] != nil {
		return fmt.Errorf("run %q: %w", b.key.Run, ErrAlreadyExists)
	}
	if r.byRun == nil {
		r.byRun, r.newest = map[string]*binding{}, map[string]*binding{}
	}
	r.byRun[b.key.Run] = b
	if b.key.Conversation != "" {
		r.newest[b.key.Conversation] = b
	}
	return nil
}

// Release forgets the run with the given id, whose executors then refuse new
// commands. It leaves alone the sandbox, running commands, and any newer run in
// the conversation.
func (r *Runs) Release(run string) {
	r.mu.Lock()
	defer r.mu.Unlock()
	b := r.byRun[run]
	if b == nil {
		return
	}
	b.released.Store(true)
	delete(r.byRun, run)
	// An older run does not take over: it may be less confined than this one.
	if r.newest[b.key.Conversation] == b {
		delete(r.newest, b.key.Conversation)
	}
}

func (r *Runs) find(key RunKey) *binding {
	r.mu.Lock()
	defer r.mu.Unlock()
	if key.Run == "" {
		return r.newest[key.Conversation]
	}
	if b := r.byRun[key.Run]; b != nil && (key.Conversation == "" || key.Conversation == b.key.Conversation) {
		return b
	}
	return nil
}

// Lookup returns a run's executor and the report that describes it. Neither is
// ever nil, and they cannot disagree: with SANDBOXED, commands run in the
// sandbox reported on; with NONE, on the host; with UNKNOWN, they are refused.
//
// A key with only a conversation means its newest run. If the sandbox is still
// starting, Lookup waits for it as long as ctx allows.
func (r *Runs) Lookup(ctx context.Context, key RunKey) (*Executor, *cordonv1.Isolation) {
	b := r.find(key)
	switch {
	case b == nil:
		return refusingExecutor(unknown(cordonv1.IsolationReason_ISOLATION_REASON_NO_SUCH_SANDBOX,
			fmt.Sprintf("nothing is bound for run %q in conversation %q", key.Run, key.Conversation)))
	case b.host:
		return &Executor{checkedPlace{binding: b, place: host{}}},
			&cordonv1.Isolation{Status: cordonv1.IsolationStatus_ISOLATION_STATUS_NONE, Message: "the run is bound to the host"}
	}
	report := settledIsolation(ctx, b.sandbox)
	switch report.GetStatus() {
	case cordonv1.IsolationStatus_ISOLATION_STATUS_SANDBOXED:
		// A name may pass to another sandbox, but an id never does.
		return &Executor{checkedPlace{binding: b, place: b.sandbox.client.Sandbox(report.GetSandboxId())}}, report
	case cordonv1.IsolationStatus_ISOLATION_STATUS_UNKNOWN:
		return refusingExecutor(report)
	default:
		return refusingExecutor(unknown(cordonv1.IsolationReason_ISOLATION_REASON_READ_BACK_FAILED,
			fmt.Sprintf("the supervisor reported %v", report.GetStatus())))
	}
}

// settledIsolation returns a sandbox's isolation, after waiting for its launch. It drops
// errors, because the report of a failed call or launch says UNKNOWN.
func settledIsolation(ctx context.Context, sandbox *Sandbox) *cordonv1.Isolation {
	report, _ := sandbox.Isolation(ctx)
	if report.GetReason() != cordonv1.IsolationReason_ISOLATION_REASON_STARTING {
		return report
	}
	if _, _ = sandbox.WaitLaunched(ctx); ctx.Err() == nil {
		report, _ = sandbox.Isolation(ctx)
	}
	return report
}

func refusingExecutor(report *cordonv1.Isolation) (*Executor, *cordonv1.Isolation) {
	return &Executor{checkedPlace{reason: report.GetMessage()}}, report
}

// Executor runs the commands of one run, where [Runs.Lookup] reported that it would.
type Executor struct {
	checkedPlace checkedPlace
}

// Command prepares to run a program. If the run's isolation is unknown or the
// run has been released, starting it fails with [ErrIsolationUnknown]. On the
// host, a command can have no terminal and cannot be detached.
func (e *Executor) Command(ctx context.Context, name string, args ...string) *Cmd {
	return newCmd(ctx, e.checkedPlace, name, args)
}

// checkedPlace passes commands on to a place until its binding is released. The zero value
// refuses all.
type checkedPlace struct {
	binding *binding
	place   place
	reason  string
}

func (g checkedPlace) admit() error {
	switch {
	case g.place == nil:
		return fmt.Errorf("%w: %s", ErrIsolationUnknown, g.reason)
	case g.binding.released.Load():
		return fmt.Errorf("%w: run %q has been released", ErrIsolationUnknown, g.binding.key.Run)
	default:
		return nil
	}
}

func (g checkedPlace) start(ctx context.Context, c *Cmd, command *cordonv1.Command) (process, error) {
	if err := g.admit(); err != nil {
		return nil, err
	}
	return g.place.start(ctx, c, command)
}

func (g checkedPlace) detach(ctx context.Context, command *cordonv1.Command, openStdin bool) (*cordonv1.CommandInfo, error) {
	if err := g.admit(); err != nil {
		return nil, err
	}
	return g.place.detach(ctx, command, openStdin)
}
