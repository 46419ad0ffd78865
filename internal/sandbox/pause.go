package sandbox

import (
	"context"
	"errors"

	"github.com/cordon/cordon/internal/model/events"
)

// SetPaused freezes or thaws the sandbox's commands. Repeating it does nothing.
func (s *Sandbox) SetPaused(ctx context.Context, paused bool) error {
	release, err := s.hold(ctx)
	if err != nil {
		return err
	}
	defer release()
	defer s.bucket.Sync()
	s.freezeMu.Lock()
	defer s.freezeMu.Unlock()

	from, to, change, event := Paused, Running, s.cgroup.Thaw, events.Resumed
	if paused {
		from, to, change, event = Running, Paused, s.cgroup.Freeze, events.Paused
	}
	if s.Info().State != from {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, undoTimeout)
	defer cancel()
	ctx, done := s.bound(ctx)
	defer done()
	if err := change(ctx); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state == from {
		if s.setInfo(func() { s.state = to }); paused {
			s.keep(pausedEntry, nil)
		} else {
			s.bucket.Delete(pausedEntry)
		}
		s.events.Record(events.Event{Type: event})
	}
	return nil
}

// Usage returns what the sandbox's commands have used, past ones included.
func (s *Sandbox) Usage(ctx context.Context) (Usage, error) {
	release, err := s.hold(ctx)
	if err != nil {
		return Usage{}, err
	}
	defer release()
	usage, usageErr := s.cgroup.Usage()
	hits, hitsErr := s.cgroup.PidLimitHits()
	return Usage{Usage: usage, PidLimitHits: hits}, errors.Join(usageErr, hitsErr)
}
