package sandbox

import (
	"fmt"
	"time"

	"github.com/cordon/cordon/internal/model/events"
)

// lifetime watches the conditions that end a sandbox. Sandbox.mu guards it.
type lifetime struct {
	maxAge, idle *time.Timer
	// busy counts running commands and forwarded connections.
	busy         int
	unbindClient func() bool
	// awaitsClient is set from an adoption until the client is back.
	awaitsClient bool
}

func (s *Sandbox) startLifetime() {
	if age := s.spec.Lifetime.MaxAge; age > 0 {
		s.lifetime.maxAge = time.AfterFunc(time.Until(s.created.Add(age)), func() {
			s.end(events.MaxAge, fmt.Sprintf("it reached its maximum age of %v", age))
		})
	}
	if timeout := s.spec.Lifetime.IdleTimeout; timeout > 0 {
		// One that was busy when its supervisor died counts from now.
		var since time.Time
		if s.kept(idleEntry, &since); since.IsZero() {
			since = time.Now()
		}
		if s.lifetime.busy == 0 {
			s.keep(idleEntry, since)
		}
		s.lifetime.idle = time.AfterFunc(time.Until(since.Add(timeout)), func() {
			s.mu.Lock()
			defer s.mu.Unlock()
			if s.lifetime.busy == 0 {
				s.end(events.Idle, fmt.Sprintf("it was idle for %v", timeout))
			}
		})
	}
}

// markBusy keeps the sandbox from counting as idle until done is called.
func (s *Sandbox) markBusy() (done func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lifetime.busy++; s.lifetime.busy == 1 && s.spec.Lifetime.IdleTimeout > 0 {
		s.keep(idleEntry, time.Time{})
	}
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.lifetime.busy--; s.lifetime.busy == 0 && s.lifetime.idle != nil {
			s.lifetime.idle.Reset(s.spec.Lifetime.IdleTimeout)
			s.keep(idleEntry, time.Now())
		}
	}
}

func (l *lifetime) stop() {
	for _, timer := range []*time.Timer{l.maxAge, l.idle} {
		if timer != nil {
			timer.Stop()
		}
	}
	if l.unbindClient != nil {
		l.unbindClient()
	}
	l.maxAge, l.idle, l.unbindClient = nil, nil, nil
}
