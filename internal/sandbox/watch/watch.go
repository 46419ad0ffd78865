// Package watch follows the events of sandboxes. It runs in the supervisor, and needs no privilege.
package watch

import (
	"context"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox"
)

// Request selects events.
type Request struct {
	// Sandbox is nil for every sandbox that Viewer may see.
	Sandbox *sandbox.Sandbox
	Viewer  caller.Identity
	// After is the last sequence seen, by sandbox id.
	After map[string]uint64
	// Follow waits for new events until it is closed, or until Sandbox has had
	// its last. If it is nil, only past events are sent.
	Follow <-chan struct{}
	// Name, unless empty, makes the watch go on where the last of that name had
	// got to, even under an earlier supervisor.
	Name string
}

// Event is an event with the sandbox that it belongs to.
type Event struct {
	events.Event
	SandboxID string
	Labels    map[string]string
}

// Run passes events to deliver. It reads each sandbox's log at deliver's
// pace, so a slow watcher gets a gap and holds nothing up.
func Run(ctx context.Context, m *sandbox.Manager, w Request, deliver func(Event) error) error {
	cursor := w.After
	for last := w.Follow == nil; ; {
		// Taken before reading, so that no event falls between the two.
		var changed <-chan struct{}
		var sandboxes []*sandbox.Sandbox
		if w.Sandbox != nil {
			changed, sandboxes = w.Sandbox.Events().Changed(), []*sandbox.Sandbox{w.Sandbox}
		} else {
			changed = m.AnyEvent()
			sandboxes = m.ListAll(w.Viewer)
		}
		next := make(map[string]uint64, len(sandboxes))
		for _, s := range sandboxes {
			if last {
				s.SyncEvents(ctx)
			}
			after, known := cursor[s.ID()]
			if !known && w.Name != "" {
				after = s.Cursor(w.Name)
			}
			batch, closed := s.Events().Since(after)
			if next[s.ID()] = after; len(batch) > 0 {
				// Or a successor could give these sequence numbers to other events.
				s.Sync()
			}
			for _, e := range batch {
				if err := deliver(Event{e, s.ID(), s.Labels()}); err != nil {
					return err
				}
				next[s.ID()] = e.Sequence
			}
			if len(batch) > 0 && w.Name != "" {
				s.SetCursor(w.Name, next[s.ID()])
			}
			last = last || closed && w.Sandbox != nil
		}
		if cursor = next; last {
			return nil
		}
		select {
		case <-changed:
		case <-w.Follow:
			last = true
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
