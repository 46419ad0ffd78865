// Package lifetime watches the conditions that end a sandbox: its age, its being idle,
// and the loss of the client that launched it. It needs no privilege.
package lifetime

import (
	"context"
	"fmt"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/lifeline"
)

// Watch is one sandbox's timers, and its tie to a client. Set the exported fields before the first call.
type Watch struct {
	spec.Lifetime
	// End asks for the sandbox to be torn down.
	End func(events.Reason, string)
	// SaveIdleSince is called with the time when the sandbox goes idle, and with the zero time when
	// it becomes busy. It is called only if there is an idle timeout.
	SaveIdleSince func(time.Time)

	mu           sync.Mutex
	maxAge, idle *time.Timer
	// busy counts running commands, file calls and forwarded connections.
	busy  int
	untie func() bool
	// awaitsClient is set from an adoption until the client is back.
	awaitsClient bool
	stopped      bool
}

// Start starts the timers. idleSince is what an earlier supervisor saved, if any did.
func (w *Watch) Start(created, idleSince time.Time) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.MaxAge > 0 {
		w.maxAge = time.AfterFunc(time.Until(created.Add(w.MaxAge)), func() {
			w.End(events.MaxAge, fmt.Sprintf("it reached its maximum age of %v", w.MaxAge))
		})
	}
	if w.IdleTimeout == 0 {
		return
	}
	// A new sandbox, or one that was busy when its supervisor died, counts as idle from now.
	if idleSince.IsZero() {
		idleSince = time.Now()
	}
	if w.busy == 0 {
		w.SaveIdleSince(idleSince)
	}
	w.idle = time.AfterFunc(time.Until(idleSince.Add(w.IdleTimeout)), func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.busy == 0 {
			w.End(events.Idle, fmt.Sprintf("it was idle for %v", w.IdleTimeout))
		}
	})
}

// MarkBusy keeps the sandbox from counting as idle until done is called.
func (w *Watch) MarkBusy() (done func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.busy++; w.busy == 1 && w.IdleTimeout > 0 {
		w.SaveIdleSince(time.Time{})
	}
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.busy--; w.busy == 0 && w.idle != nil {
			w.idle.Reset(w.IdleTimeout)
			w.SaveIdleSince(time.Now())
		}
	}
}

// Tie makes the sandbox end when the client's context ends, if EndsWithClient is set. It replaces
// any earlier tie, as a retried launch needs.
func (w *Watch) Tie(client context.Context) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.tie(client)
}

// Retie calls Tie if the sandbox is waiting for its client after AwaitClient, and otherwise does
// nothing.
func (w *Watch) Retie(client context.Context) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.awaitsClient {
		w.tie(client)
	}
}

func (w *Watch) tie(client context.Context) {
	if !w.EndsWithClient || w.stopped {
		return
	}
	if w.untie != nil {
		w.untie()
	}
	w.awaitsClient = false
	w.untie = context.AfterFunc(client, func() { w.End(events.ClientGone, "the client that launched it has gone") })
}

// AwaitClient ends an adopted sandbox that has EndsWithClient set, unless its client reconnects
// within grace. The wait lasts longer while the client has a lifeline open.
func (w *Watch) AwaitClient(lifelines *lifeline.Set, grace time.Duration) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if !w.EndsWithClient {
		return
	}
	w.awaitsClient = true
	w.untie = lifelines.AfterClientLeaves(lifeline.ForSandbox, grace, func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.awaitsClient {
			w.End(events.ClientGone, fmt.Sprintf("the client that launched it did not come back within %v of the supervisor's restart", grace))
		}
	})
}

// Stop cancels the timers and the tie. Call it when the sandbox has ended.
func (w *Watch) Stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	for _, timer := range []*time.Timer{w.maxAge, w.idle} {
		if timer != nil {
			timer.Stop()
		}
	}
	if w.untie != nil {
		w.untie()
	}
	w.maxAge, w.idle, w.untie, w.stopped = nil, nil, nil, true
}
