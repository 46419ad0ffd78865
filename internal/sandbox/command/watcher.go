package command

import (
	"fmt"
	"os"
	"slices"
	"sync"

	"github.com/cordon/cordon/internal/model/events"
)

// watcher follows one command to its end.
type watcher struct {
	*Command
	lease   Lease
	adopted bool
}

// follow starts the goroutines that copy the command's output and wait for its result.
func (w *watcher) follow() {
	var open []*os.File
	copied := make(chan struct{})
	go func() {
		defer close(copied)
		open = w.streams.Copy(func(err error) { w.kill(fmt.Errorf("its output could not be stored: %w", err)) })
	}()
	go func() {
		w.awaitResult()
		// Usually the output is over by now. The caller then hears first, and a single
		// save records both facts. Until that save, the back end remembers the status.
		outputOver := isClosed(copied)
		if outputOver {
			w.conclude(open)
		} else {
			w.mu.Lock()
			w.saveOrLog()
			w.mu.Unlock()
		}
		if w.process != nil {
			w.table.Bucket.Sync()
			w.process.Release()
		}
		w.lease.Release()
		if !outputOver {
			<-copied
			w.conclude(open)
		}
	}()
}

// awaitResult returns once the command's result is known.
func (w *watcher) awaitResult() {
	defer close(w.ended)
	defer w.kill(nil)
	markStarted := sync.OnceFunc(func() { close(w.started) })
	if w.process == nil {
		markStarted()
		w.streams.Finish()
		return
	}
	exit, err := w.process.Wait(w.running, func(pid int) {
		w.mu.Lock()
		w.PID = pid
		w.mu.Unlock()
		markStarted()
		w.recordOnce(events.CommandStarted, fmt.Sprintf("started %.200q", w.Argv[0]))
	})
	markStarted()
	result := w.resultOf(exit, err)
	w.streams.Finish()

	usage, err := w.process.Usage()
	if err != nil {
		w.table.Log.Error("cannot read a command's usage", "command", w.id(), "error", err)
	}
	result.addUsage(usage)
	result.explain(w.lease.SyncGit())
	w.lease.FlushEvents()
	log := w.table.Events
	result.Denials, result.Failures = log.Denials(w.RefusedBefore), log.Failures(w.RefusedBefore)

	summary := fmt.Sprintf("exit code %d", result.ExitCode)
	if result.Message != "" {
		summary += ": " + result.Message
	}
	w.recordOnce(events.CommandEnded, summary)
	w.mu.Lock()
	defer w.mu.Unlock()
	w.Result, w.Annotation = &result, ""
}

// recordOnce records an event, unless an earlier supervisor has.
func (w *watcher) recordOnce(kind events.Type, message string) {
	if w.adopted {
		past, _ := w.table.Events.Since(0)
		if slices.ContainsFunc(past, func(e events.Event) bool {
			// A start may be among the events that are no longer kept.
			return e.Type == kind && e.CommandID == w.id() || e.Type == events.Gap && kind == events.CommandStarted && e.Time.After(w.Started)
		}) {
			return
		}
	}
	w.table.Events.Record(events.Event{Type: kind, CommandID: w.id(), Message: message})
}

// conclude follows the last byte of output. open are the outputs that a
// background job still holds.
func (w *watcher) conclude(open []*os.File) {
	if len(open) > 0 && w.lease.Runner != nil {
		w.lease.Runner.Discard(open)
	}
	w.lease.ReleaseQuota()
	w.mu.Lock()
	w.Drained = true
	w.mu.Unlock()
	w.table.mu.Lock()
	w.table.retire(w.Command)
	w.table.mu.Unlock()
	close(w.done)

	w.mu.Lock()
	if !w.Dropped {
		w.saveOrLog()
	}
	w.mu.Unlock()
	w.streams.Close()
}
