package sandbox

import (
	"context"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/record"
)

// ListAll is List with the sandboxes of which only the events are left.
func (m *Manager) ListAll(viewer caller.Identity) []*Sandbox { return m.records.List(viewer, true) }

// AnyEvent returns a channel that the next event of any sandbox closes.
func (m *Manager) AnyEvent() <-chan struct{} { return m.anyEvent.Next() }

// ID returns the sandbox's id.
func (s *Sandbox) ID() string { return s.id }

// Labels returns the sandbox's labels, which are not to be changed.
func (s *Sandbox) Labels() map[string]string { return s.settings.Load().Metadata.Labels }

// Events returns the sandbox's log.
func (s *Sandbox) Events() *events.Log { return s.events }

// Sync waits until the next supervisor would know all that has happened.
func (s *Sandbox) Sync() { s.bucket.Sync() }

// Cursor returns the last sequence that SetCursor was given for a watch, under any supervisor, or 0.
func (s *Sandbox) Cursor(watch string) (sequence uint64) {
	_, _ = s.bucket.Get(record.CursorEntries+watch, &sequence)
	return sequence
}

// SetCursor records how far a watch has got.
func (s *Sandbox) SetCursor(watch string, sequence uint64) {
	s.logUnsaved(s.bucket.Put(record.CursorEntries+watch, sequence))
}

// SyncEvents brings into the log whatever has happened but is not there yet.
func (s *Sandbox) SyncEvents(ctx context.Context) {
	if s.hasStarted() {
		_ = s.whileHeld(ctx, func() error { s.network.Sync(ctx); return nil }) // One that has ended has no more.
	}
	s.events.Flush()
}
