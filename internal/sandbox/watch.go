package sandbox

import (
	"context"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/caller"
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
			sandboxes = m.records.list(func(s *Sandbox) bool { return s.visibleTo(w.Viewer) })
		}
		next := make(map[string]uint64, len(sandboxes))
		for _, s := range sandboxes {
			if last {
				s.SyncEvents(ctx)
			}
			after, known := cursor[s.id]
			if !known && w.Name != "" {
				s.kept(cursorEntry+w.Name, &after)
			}
			batch, closed := s.events.Since(after)
			next[s.id] = after
			for _, e := range batch {
				if err := deliver(Event{e, s.id, s.spec.Labels}); err != nil {
					return err
				}
				next[s.id] = e.Sequence
			}
			if len(batch) > 0 && w.Name != "" {
				s.keep(cursorEntry+w.Name, next[s.id])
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
	if isClosed(s.started) {
		if release, err := s.hold(ctx); err == nil {
			defer release()
			s.network.Sync(ctx)
		}
	}
	s.events.Flush()
}
