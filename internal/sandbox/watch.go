package sandbox

import (
	"context"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/record"
)

// Watch selects events.
type Watch struct {
	// Sandbox is nil for every sandbox that Viewer may see.
	Sandbox *Sandbox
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

// Watch passes events to deliver. It reads each sandbox's log at deliver's
// pace, so a slow watcher gets a gap and holds nothing up.
func (m *Manager) Watch(ctx context.Context, w Watch, deliver func(Event) error) error {
	cursor := w.After
	for last := w.Follow == nil; ; {
		// Taken before reading, so that no event falls between the two.
		var changed <-chan struct{}
		var sandboxes []*Sandbox
		if w.Sandbox != nil {
			changed, sandboxes = w.Sandbox.events.Changed(), []*Sandbox{w.Sandbox}
		} else {
			changed = m.anyEvent.Next()
			sandboxes = m.records.List(w.Viewer, true)
		}
		next := make(map[string]uint64, len(sandboxes))
		for _, s := range sandboxes {
			if last {
				s.SyncEvents(ctx)
			}
			after, known := cursor[s.id]
			if !known && w.Name != "" {
				_, _ = s.bucket.Get(record.CursorEntries+w.Name, &after) // With none, it starts at the beginning.
			}
			batch, closed := s.events.Since(after)
			if next[s.id] = after; len(batch) > 0 {
				// Or a successor could give these sequence numbers to other events.
				s.bucket.Sync()
			}
			for _, e := range batch {
				if err := deliver(Event{e, s.id, s.spec.Labels}); err != nil {
					return err
				}
				next[s.id] = e.Sequence
			}
			if len(batch) > 0 && w.Name != "" {
				s.logUnsaved(s.bucket.Put(record.CursorEntries+w.Name, next[s.id]))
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

// SyncEvents brings into the log whatever has happened but is not there yet.
func (s *Sandbox) SyncEvents(ctx context.Context) {
	if s.hasStarted() {
		_ = s.whileHeld(ctx, func() error { s.network.Sync(ctx); return nil }) // One that has ended has no more.
	}
	s.events.Flush()
}
