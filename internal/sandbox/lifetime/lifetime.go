// Package lifetime watches the conditions that end a sandbox: its age, its end time, its being idle,
// and the loss of the client that launched it. It needs no privilege.
package lifetime

import (
	"cmp"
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
	// Lifetime is changed only by Replace.
	spec.Lifetime
	// End asks for the sandbox to be torn down.
	End func(events.Reason, string)
	// SaveIdleSince is called with the time when the sandbox goes idle, and with the zero time when
	// it becomes busy. It is called only if there is an idle timeout.
	SaveIdleSince func(time.Time)
	// AtEndTime is called in a goroutine of its own once the end time has passed. It may be
	// called again, and for a time that has been replaced since.
	AtEndTime func()

	mu                    sync.Mutex
	maxAge, idle, endTime *time.Timer
	// created is zero until Start. idleSince is zero while the sandbox is busy.
	created, idleSince time.Time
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
	// A new sandbox, or one that was busy when its supervisor died, counts as idle from now.
	if w.created = created; w.busy == 0 {
		w.idleSince = cmp.Or(idleSince, time.Now())
	}
	w.setTimers()
}

// Replace puts another lifetime in force. Age and idleness count from where they did.
func (w *Watch) Replace(l spec.Lifetime) {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.Lifetime = l; w.stopped {
		w.setEndTimer()
	} else if !w.created.IsZero() {
		w.setTimers()
	}
}

// WatchEndTime goes on watching the end time after Stop, for a sandbox that is kept.
func (w *Watch) WatchEndTime() {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.setEndTimer()
}

func (w *Watch) setTimers() {
	w.stopTimers()
	if w.setEndTimer(); w.MaxAge > 0 {
		w.maxAge = time.AfterFunc(time.Until(w.created.Add(w.MaxAge)), func() {
			w.mu.Lock()
			defer w.mu.Unlock()
			if w.MaxAge > 0 && time.Since(w.created) >= w.MaxAge {
				w.End(events.MaxAge, fmt.Sprintf("it reached its maximum age of %v", w.MaxAge))
			} else if w.maxAge != nil {
				w.maxAge.Reset(time.Until(w.created.Add(w.MaxAge)))
			}
		})
	}
	if w.IdleTimeout == 0 {
		return
	}
	w.SaveIdleSince(w.idleSince)
	w.idle = time.AfterFunc(time.Until(w.idleSince.Add(w.IdleTimeout)), func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.busy > 0 || w.idle == nil {
			return
		} else if left := time.Until(w.idleSince.Add(w.IdleTimeout)); left > 0 {
			w.idle.Reset(left)
		} else {
			w.End(events.Idle, fmt.Sprintf("it was idle for %v", w.IdleTimeout))
		}
	})
}

// setEndTimer looks at the wall clock each minute, since a timer follows neither a step of that clock nor a suspension.
func (w *Watch) setEndTimer() {
	if w.endTime != nil {
		w.endTime.Stop()
	}
	if w.endTime = nil; w.EndTime.IsZero() {
		return
	}
	w.endTime = time.AfterFunc(min(time.Until(w.EndTime), time.Minute), func() {
		w.mu.Lock()
		passed := w.HasPassed(time.Now())
		if !passed && w.endTime != nil {
			w.setEndTimer()
		}
		w.mu.Unlock()
		if passed {
			w.AtEndTime()
		}
	})
}

func (w *Watch) stopTimers() {
	for _, timer := range []*time.Timer{w.maxAge, w.idle, w.endTime} {
		if timer != nil {
			timer.Stop()
		}
	}
	w.maxAge, w.idle, w.endTime = nil, nil, nil
}

// MarkBusy keeps the sandbox from counting as idle until done is called.
func (w *Watch) MarkBusy() (done func()) {
	w.mu.Lock()
	defer w.mu.Unlock()
	w.idleSince = time.Time{}
	if w.busy++; w.busy == 1 && w.IdleTimeout > 0 {
		w.SaveIdleSince(w.idleSince)
	}
	return func() {
		w.mu.Lock()
		defer w.mu.Unlock()
		if w.busy--; w.busy > 0 {
			return
		}
		if w.idleSince = time.Now(); w.idle != nil {
			w.idle.Reset(w.IdleTimeout)
			w.SaveIdleSince(w.idleSince)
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

// Stop cancels the timers and the tie. Call it when the sandbox has ended or stopped.
func (w *Watch) Stop() {
	w.mu.Lock()
	defer w.mu.Unlock()
	if w.stopTimers(); w.untie != nil {
		w.untie()
	}
	w.untie, w.stopped = nil, true
}
