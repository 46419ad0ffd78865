package sandbox

import (
	"context"
	"time"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/sandbox/kept"
)

// SetPaused freezes or thaws the sandbox's commands. Repeating it does nothing.
func (s *Sandbox) SetPaused(ctx context.Context, paused bool) error {
	if err := s.WaitStarted(ctx); err != nil {
		return err
	}
	s.freezeMu.Lock()
	defer s.freezeMu.Unlock()
	return s.setPaused(ctx, paused, "")
}

// setPaused is SetPaused with the reason for its event. The caller holds freezeMu.
func (s *Sandbox) setPaused(ctx context.Context, paused bool, reason events.Reason) error {
	release, err := s.hold(ctx)
	if err != nil {
		return err
	}
	defer release()
	defer s.bucket.Sync()
	from, to, change, event := Paused, Running, s.instance.Thaw, events.Resumed
	if paused {
		from, to, change, event = Running, Paused, s.instance.Freeze, events.Paused
	}
	if s.currentState() != from {
		return nil
	} else if err := s.settings.Load().Lifetime.CheckNotPassed(time.Now(), s.id); err != nil && !paused {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	ctx, done := s.withLife(ctx)
	defer done()
	if err := change(ctx); err != nil {
		return err
	}
	s.logUnsaved(s.Disk().Update(func(r *kept.Record) { r.Paused = paused }))
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.state == from {
		s.state, s.status.Paused = to, paused
		s.saveStatus()
		s.events.Record(events.Event{Type: event, Reason: reason})
	}
	return nil
}

// whileFrozen runs do while none of the sandbox's commands can. The sandbox must be held.
func (s *Sandbox) whileFrozen(ctx context.Context, do func(context.Context) error) (err error) {
	s.freezeMu.Lock()
	defer s.freezeMu.Unlock()
	ctx, done := s.withLife(ctx)
	defer done()
	if s.currentState() != Running {
		return do(ctx)
	}
	defer func() {
		// Not the call's context: a caller who has gone must not leave it frozen.
		thawing, cancel := context.WithTimeout(context.Background(), stepTimeout)
		defer cancel()
		if thawErr := s.instance.Thaw(thawing); err == nil && s.life.Err() == nil {
			err = thawErr
		}
	}()
	freezing, cancel := context.WithTimeout(ctx, stepTimeout)
	defer cancel()
	if err := s.instance.Freeze(freezing); err != nil {
		return err
	}
	return do(ctx)
}

// Usage returns what the sandbox's commands have used, past ones included.
func (s *Sandbox) Usage(ctx context.Context) (usage backend.Usage, err error) {
	err = s.whileHeld(ctx, func() (err error) {
		usage, err = s.instance.Usage()
		return err
	})
	return usage, err
}
