package sandbox

import (
	"fmt"
	"time"

	"github.com/cordon/cordon/internal/events"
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
		s.lifetime.idle = time.AfterFunc(timeout, func() {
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
	s.lifetime.busy++
	return func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.lifetime.busy--; s.lifetime.busy == 0 && s.lifetime.idle != nil {
			s.lifetime.idle.Reset(s.spec.Lifetime.IdleTimeout)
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
