package sandbox

import (
	"context"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/events"
)

// Outcome is how a command ended.
type Outcome int

// The outcomes, numbered as in the API.
const (
	Exited Outcome = iota + 1
	Signaled
	TimedOut
	OutOfMemory
	StartFailed
)

const (
	codeTimedOut = 124
	codeSignaled = 128
	// initPatience is how long init may take to answer for a command that is to be killed.
	initPatience = 30 * time.Second
)

// Result is how a command ended.
type Result struct {
	Outcome  Outcome
	ExitCode int
	Signal   unix.Signal
	Message  string
	WallTime time.Duration
	Usage    Usage
	Denials  []events.Event
	Failures []events.Event
}

// Usage is what a command or a sandbox has used.
type Usage struct {
	cgroup.Usage
	PidLimitHits uint64
}

var (
	errTimedOut = errors.New("it timed out")
	errKilled   = errors.New("it was killed on request")
)

// watcher follows one command to its end. It holds the sandbox meanwhile.
type watcher struct {
	*Command
	leaf          *cgroup.Leaf
	hitsBefore    uint64
	refusedBefore events.Mark
}

func (w *watcher) watch(timeout time.Duration) {
	defer w.kill(nil)
	if timeout > 0 {
		defer time.AfterFunc(timeout, func() { w.kill(errTimedOut) }).Stop()
	}
	failure := w.awaitStart()
	close(w.started)
	if failure != nil {
		w.result = *failure
	} else {
		w.record(events.CommandStarted, fmt.Sprintf("started %.200q", w.info.Argv[0]))
		w.result = w.awaitExit()
	}
	if w.result.Outcome == TimedOut {
		w.result.Message = fmt.Sprintf("timed out after %v", timeout)
	}
	w.result.WallTime = time.Since(w.info.Started)
	w.streams.Finish()
	w.measure()
	w.leaf.Release()

	summary := fmt.Sprintf("exit code %d", w.result.ExitCode)
	if w.result.Message != "" {
		summary += ": " + w.result.Message
	}
	w.record(events.CommandEnded, summary)
	close(w.ended)
}

// awaitStart returns nil once the command runs, or else its result.
func (w *watcher) awaitStart() *Result {
	stop, giveUp := w.running.Done(), (<-chan time.Time)(nil)
	for {
		select {
		case started := <-w.process.Started:
			if started.Err != nil {
				return &Result{Outcome: StartFailed, ExitCode: started.Err.Code, Message: events.Escape(started.Err.Message)}
			}
			w.info.PID = started.PID
			return nil
		case <-w.init.Lost():
			return new(w.lost())
		case <-stop:
			// This ends a child that is stuck before its exec. One that init has
			// yet to fork is killed once it is reported, or else with init.
			w.killTree()
			stop, giveUp = nil, time.After(initPatience)
		case <-giveUp:
			w.init.Kill(errors.New("init stopped answering"))
		}
	}
}

func (w *watcher) awaitExit() Result {
	select {
	case status := <-w.process.Exited:
		if w.running.Err() == nil || status.Exited() {
			return resultOf(status)
		}
	case <-w.init.Lost():
		return w.lost()
	case <-w.running.Done():
	}
	// What init says from here on no longer matters.
	w.killTree()
	switch cause := context.Cause(w.running); {
	case errors.Is(cause, errTimedOut):
		return Result{Outcome: TimedOut, ExitCode: codeTimedOut, Signal: unix.SIGKILL}
	case errors.Is(cause, errKilled):
		return killed(cause.Error())
	}
	return killed("its caller has gone")
}

func (w *watcher) killTree() {
	ctx, cancel := context.WithTimeout(w.sandbox.life, undoTimeout)
	defer cancel()
	if err := w.leaf.Kill(ctx); err != nil && w.sandbox.life.Err() == nil {
		w.sandbox.manager.log.Error("cannot kill a command", "sandbox", w.sandbox.id, "command", w.info.ID, "error", err)
		w.init.Kill(fmt.Errorf("a command could not be killed: %w", err))
	}
}

func (w *watcher) lost() Result { return killed("the sandbox has ended: " + w.init.Err().Error()) }

func killed(message string) Result {
	return Result{Outcome: Signaled, ExitCode: codeSignaled + int(unix.SIGKILL), Signal: unix.SIGKILL, Message: events.Escape(message)}
}

func resultOf(status unix.WaitStatus) Result {
	if status.Exited() {
		return Result{Outcome: Exited, ExitCode: status.ExitStatus()}
	}
	sig := unix.Signal(status & 0x7f)
	return Result{Outcome: Signaled, ExitCode: codeSignaled + int(sig), Signal: sig, Message: "signal: " + sig.String()}
}

// measure adds what the kernel and the gateway saw while the command ran.
func (w *watcher) measure() {
	s, r := w.sandbox, &w.result
	usage, usageErr := w.leaf.Usage()
	hits, hitsErr := s.cgroup.PidLimitHits()
	if err := errors.Join(usageErr, hitsErr); err != nil {
		s.manager.log.Error("cannot read a command's usage", "sandbox", s.id, "command", w.info.ID, "error", err)
	}
	r.Usage = Usage{Usage: usage, PidLimitHits: hits - min(hits, w.hitsBefore)}
	if usage.OOMKills > 0 && r.ExitCode != 0 && r.Outcome != TimedOut {
		r.Outcome = OutOfMemory
		r.Message = s.outOfMemory()
	}
	s.network.Sync(s.life)
	r.Denials, r.Failures = s.events.Denials(w.refusedBefore), s.events.Failures(w.refusedBefore)
}
