package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/child/pid1"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/refusal"
)

// initPatience is how long init may take to answer for a command that is to be killed.
const initPatience = 30 * time.Second

// Why a command is killed. Any but the first is its result's message.
var (
	errTimedOut  = errors.New("it timed out")
	errKilled    = errors.New("it was killed on request")
	errAbandoned = errors.New("its caller has gone")
)

// watcher follows one command to its end.
type watcher struct {
	*Command
	// leaf is nil if the result was known before the adoption.
	leaf    *cgroup.Leaf
	adopted bool
}

// follow starts the goroutines that see the command out. release gives up its
// hold on the sandbox, which never waits for a slow reader.
func (w *watcher) follow(release func()) {
	var open []*os.File
	copied := make(chan struct{})
	go func() {
		defer close(copied)
		open = w.streams.Copy(func(err error) { w.kill(fmt.Errorf("its output could not be stored: %w", err)) })
	}()
	idle := w.sandbox.markBusy()
	go func() {
		w.watch()
		idle()
		// Usually the output is over by now. The caller then hears first, and one
		// entry records the result and that. Until it does, init has the status.
		quick := isClosed(copied)
		if quick {
			w.conclude(open)
		} else {
			w.mu.Lock()
			w.save()
			w.mu.Unlock()
		}
		if w.leaf != nil {
			w.process.Forget()
			w.sandbox.commands.leaves.giveBack(w.leaf)
		}
		release()
		if !quick {
			<-copied
			w.conclude(open)
		}
	}()
}

// watch returns once the result is known.
func (w *watcher) watch() {
	defer close(w.ended)
	defer w.kill(nil)
	if w.leaf == nil {
		close(w.started)
		w.streams.Finish()
		return
	}
	// Init may have reported its end already, and that report is to come first.
	if deadline := w.deadline(); deadline != 0 && len(w.process.Exited) == 0 {
		defer time.AfterFunc(deadline.Sub(pid1.Now()), func() { w.kill(errTimedOut) }).Stop()
	}
	result, ran := w.awaitStart()
	close(w.started)
	w.sandbox.commands.leaves.tend(w.sandbox.cgroup)
	if ran {
		w.recordOnce(events.CommandStarted, fmt.Sprintf("started %.200q", w.Argv[0]))
		result = w.awaitExit()
	}
	if result.WallTime == 0 {
		result.WallTime = pid1.Now().Sub(w.Began)
	}
	w.streams.Finish()
	w.measure(&result)

	summary := fmt.Sprintf("exit code %d", result.ExitCode)
	if result.Message != "" {
		summary += ": " + result.Message
	}
	w.recordOnce(events.CommandEnded, summary)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.Result = &result
}

// recordOnce leaves out an event that an earlier supervisor has recorded.
func (w *watcher) recordOnce(kind events.Type, message string) {
	if w.adopted {
		past, _ := w.sandbox.events.Since(0)
		if slices.ContainsFunc(past, func(e events.Event) bool {
			// A start may be among those that are no longer kept.
			return e.Type == kind && e.CommandID == w.id() || e.Type == events.Gap && kind == events.CommandStarted && e.Time.After(w.Started)
		}) {
			return
		}
	}
	w.record(kind, message)
}

// conclude follows the last byte of output. open are the outputs that a
// background job still holds.
func (w *watcher) conclude(open []*os.File) {
	if len(open) > 0 && w.init != nil {
		// It fails only if the sandbox is gone, and the writers with it.
		_ = w.init.Discard(open)
	}
	w.releaseQuota()
	w.mu.Lock()
	w.Drained = true
	w.mu.Unlock()
	w.sandbox.mu.Lock()
	w.sandbox.commands.retire(w.Command)
	w.sandbox.mu.Unlock()
	close(w.done)
	// The answer goes ahead of the clearing up.
	runtime.Gosched()

	w.mu.Lock()
	if !w.Dropped {
		w.save()
	}
	w.mu.Unlock()
	w.streams.Close()
}

// awaitStart returns a result only for a command that never ran.
func (w *watcher) awaitStart() (_ Result, ran bool) {
	stop, giveUp := w.running.Done(), (<-chan time.Time)(nil)
	for {
		select {
		case started := <-w.process.Started:
			if started.Err != nil {
				return Result{Outcome: StartFailed, ExitCode: started.Err.Code, Message: events.Escape(started.Err.Message)}, false
			}
			w.mu.Lock()
			w.PID = started.PID
			w.mu.Unlock()
			return Result{}, true
		case <-w.init.Lost():
			if len(w.process.Started) == 0 {
				return w.lost(), false
			}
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
	case exit := <-w.process.Exited:
		if exit.Status.Exited() || w.running.Err() == nil {
			return w.resultOf(exit)
		}
	case <-w.init.Lost():
		return w.lost()
	case <-w.running.Done():
	}
	// What init says from here on no longer matters.
	w.killTree()
	if cause := context.Cause(w.running); !errors.Is(cause, errTimedOut) {
		return killed(cause.Error())
	}
	return timedOut(w.Timeout)
}

func (w *watcher) resultOf(exit pid1.Exit) Result {
	// The time is init's word, which counts only within what is possible.
	at := min(max(exit.At, w.Began), pid1.Now())
	result := resultOf(exit.Status)
	if why := refusal.Explain(exit.Refused); why != "" && result.ExitCode != 0 {
		if result.Message != "" {
			result.Message += "; "
		}
		result.Message += why
	}
	if deadline := w.deadline(); deadline != 0 && at >= deadline && result.Signal == unix.SIGKILL {
		w.killTree()
		result = timedOut(w.Timeout)
	}
	result.WallTime = at.Sub(w.Began)
	return result
}

func (w *watcher) killTree() {
	ctx, cancel := context.WithTimeout(w.sandbox.life, undoTimeout)
	defer cancel()
	if err := w.leaf.Kill(ctx); err != nil && w.sandbox.life.Err() == nil {
		w.sandbox.manager.log.Error("cannot kill a command", "sandbox", w.sandbox.id, "command", w.id(), "error", err)
		w.init.Kill(fmt.Errorf("a command could not be killed: %w", err))
	}
}

func (w *watcher) lost() Result { return killed("the sandbox has ended: " + w.init.Err().Error()) }

// measure adds what the kernel and the gateway saw while the command ran.
func (w *watcher) measure(r *Result) {
	s := w.sandbox
	usage, usageErr := w.leaf.Usage()
	hits, hitsErr := s.cgroup.PidLimitHits()
	if err := errors.Join(usageErr, hitsErr); err != nil {
		s.manager.log.Error("cannot read a command's usage", "sandbox", s.id, "command", w.id(), "error", err)
	}
	r.Usage = Usage{Usage: usage, PidLimitHits: hits - min(hits, w.HitsBefore)}
	if usage.OOMKills > 0 && r.ExitCode != 0 && r.Outcome != TimedOut {
		r.Outcome = OutOfMemory
		r.Message = s.outOfMemory()
	}
	if r.Usage.PidLimitHits > 0 && !s.cgroup.ReachedPidLimit() {
		s.blamePidTotal(r)
	}
	s.network.Sync(s.life)
	r.Denials, r.Failures = s.events.Denials(w.RefusedBefore), s.events.Failures(w.RefusedBefore)
}
