package sandbox

import (
	"context"
	"fmt"
	"time"

	"github.com/cordon/cordon/internal/model/events"
)

// ReturnGrace is by default how long, from its adoption, what belongs to a client's
// connection waits for that client to come back. A lifeline extends the wait.
const ReturnGrace = time.Minute

// bindClient ties the sandbox to a connection, if the spec asks for that. A
// retried launch moves the tie to the connection of the retry.
func (s *Sandbox) bindClient(client context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.tieTo(client)
}

// Reclaim ties an adopted sandbox that is waiting for its client to a connection
// of its owner's. Any other sandbox keeps the tie that it has.
func (s *Sandbox) Reclaim(client context.Context) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.lifetime.awaitsClient {
		s.tieTo(client)
	}
}

func (s *Sandbox) tieTo(client context.Context) {
	if !s.spec.Lifetime.EndsWithClient || s.state >= Ending {
		return
	}
	if s.lifetime.unbindClient != nil {
		s.lifetime.unbindClient()
	}
	s.lifetime.awaitsClient = false
	s.lifetime.unbindClient = context.AfterFunc(client, func() { s.end(events.ClientGone, "the client that launched it has gone") })
}

// awaitClient stands in for the connection that an earlier supervisor had.
func (s *Sandbox) awaitClient() {
	s.mu.Lock()
	defer s.mu.Unlock()
	if !s.spec.Lifetime.EndsWithClient {
		return
	}
	s.lifetime.awaitsClient = true
	s.lifetime.unbindClient = s.afterClientLeaves(ForSandbox, s.manager.returnGrace, func() {
		s.mu.Lock()
		defer s.mu.Unlock()
		if s.lifetime.awaitsClient {
			s.end(events.ClientGone, fmt.Sprintf("the client that launched it did not come back within %v of the supervisor's restart", s.manager.returnGrace))
		}
	})
}
