package sandbox

import (
	"context"
	"maps"
	"time"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/record"
)

// Update changes the sandbox's labels, annotations and lifetime, and returns its latest run.
func (s *Sandbox) Update(ctx context.Context, u spec.Update) (*Sandbox, error) {
	err := s.WaitStarted(ctx)
	if err == nil && (s.life.Err() != nil || s.stopping.Load()) {
		err = s.waitGone(ctx)
	}
	if err != nil {
		return nil, err
	}
	s.nextMu.Lock()
	defer s.nextMu.Unlock()
	if s.next != nil {
		return s.next.Update(ctx, u)
	} else if why := s.whyEnding(); why != nil && (why.Reason == events.TornDown || !s.Disk().IsKept()) {
		return nil, s.hasEnded()
	}
	info := s.Info()
	next, err := u.Apply(info.Spec.Settings())
	if err == nil && len(u.Metadata.Labels)+len(u.Metadata.Annotations) > 0 {
		err = s.checkGrowth()
	}
	if err == nil {
		err = s.Disk().SetSettings(next)
	}
	if err != nil {
		return nil, err
	}
	s.settings.Store(&next)
	s.logUnsaved(record.Updates.Save(s.bucket, next))
	s.bucket.Sync()
	s.lifetime.Replace(next.Lifetime)
	if !maps.Equal(next.Metadata.Labels, info.Spec.Labels) {
		// Only a sandbox that runs has this record, and only one that is lost needs it.
		_ = s.whileHeld(ctx, func() error { return s.manager.host.Records.Write(s.diskRecord()) })
	}
	return s, nil
}

// reachEndTime does what the lifetime says, if its end time has passed and still applies. The locks
// order it with Update and with a pause, so that neither can succeed and then be overruled.
func (s *Sandbox) reachEndTime() {
	_ = s.manager.Work(context.Background(), func(ctx context.Context) error { // A shutdown ends the sandbox anyway.
		const passed = "its end time passed"
		suspend := false
		// Once the locks are released, since it takes the disk's first.
		defer func() {
			if !suspend {
				return
			} else if err := s.suspend(ctx, events.EndTime, passed); err != nil {
				s.log.Warn("cannot save a sandbox's memory at its end time", "error", err)
				s.freezeMu.Lock()
				defer s.freezeMu.Unlock()
				if s.noticef("its memory could not be saved at its end time, so it is paused instead"); s.setPaused(ctx, true, events.EndTime) != nil {
					s.end(events.EndTime, passed)
				}
			}
		}()
		s.nextMu.Lock()
		defer s.nextMu.Unlock()
		s.freezeMu.Lock()
		defer s.freezeMu.Unlock()
		switch info := s.Info(); {
		case s.next != nil || !info.Spec.Lifetime.HasPassed(time.Now()):
		case info.State == Stopped && s.Disk().EndsWhileStopped(s.whyEnding().Reason):
			if err := s.deleteDisk(ctx, passed); err != nil {
				s.log.Error("cannot tear a sandbox down at its end time", "error", err)
			}
		case info.State != Running || s.stopping.Load():
		case info.Spec.Lifetime.EndAction == spec.EndByTeardown:
			s.end(events.TornDown, passed)
		case info.Spec.Lifetime.EndAction == spec.EndBySuspend:
			suspend = true
		case info.Spec.Lifetime.EndAction != spec.EndByPause || s.setPaused(ctx, true, events.EndTime) != nil:
			s.end(events.EndTime, passed)
		}
		return nil
	})
}
