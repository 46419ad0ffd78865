// Package control is the gateway's side of its connection to the supervisor: requests,
// their replies, and reports of what happens. It runs in the gateway, without privilege.
package control

import (
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/process/ipc"
)

// A Client sends requests to whichever supervisor is running. A request that one
// supervisor leaves unanswered is sent to the next. It is safe for concurrent use.
type Client struct {
	timeout time.Duration
	Reports *Reporter
	current atomic.Pointer[Session] // nil between two supervisors

	mu       sync.Mutex
	arrived  chan struct{}         // is closed when current is next set
	admitted map[policy.Target]int // the open connections that OpAsk let through
}

// NewClient returns a client with no session. Call waits up to timeout for one.
func NewClient(timeout time.Duration) *Client {
	s := &Client{timeout: timeout, arrived: make(chan struct{}), admitted: map[policy.Target]int{}}
	s.Reports = newReporter(s)
	return s
}

// Begin sends all later requests to a new session, after telling it which approved
// connections are still open.
func (s *Client) Begin(to *Session) {
	// Hold the lock so that an OpRelease cannot arrive before the OpReadmit that counts its
	// connection.
	s.mu.Lock()
	defer s.mu.Unlock()
	for t, count := range s.admitted {
		to.Send(gatewaymsg.Request{Op: gatewaymsg.OpReadmit, Target: t, Count: count})
	}
	s.current.Store(to)
	close(s.arrived)
	s.arrived = make(chan struct{})
}

// End closes the session of a supervisor that has gone, and keeps its unconfirmed
// reports for the next.
func (s *Client) End(gone *Session) {
	s.current.Store(nil)
	s.Reports.takeBack(gone.end())
}

// await returns the session, or nil if there has been none by the deadline.
func (s *Client) await(deadline time.Time) *Session {
	for {
		s.mu.Lock()
		to, arrived := s.current.Load(), s.arrived
		s.mu.Unlock()
		if to != nil || !time.Now().Before(deadline) {
			return to
		}
		select {
		case <-arrived:
		case <-time.After(time.Until(deadline)):
		}
	}
}

// Try sends a request and returns its answer. It reports false if there was no supervisor
// by the deadline. The deadline does not apply to a running supervisor, which always
// answers or exits.
func (s *Client) Try(r gatewaymsg.Request, deadline time.Time) (Answer, bool) {
	for to := s.await(deadline); to != nil; to = s.await(deadline) {
		if r.Op == gatewaymsg.OpAsk {
			r.Left = time.Until(deadline)
		}
		if a, ok := to.call(r); ok {
			return a, true
		}
	}
	return Answer{}, false
}

// Call is Try with the client's timeout. If the reply is not OK, an event says why.
func (s *Client) Call(r gatewaymsg.Request) (gatewaymsg.Reply, []*os.File) {
	a, answered := s.Try(r, time.Now().Add(s.timeout))
	if !answered {
		s.ReportTimeout(r)
	}
	return a.Reply, a.Files
}

// ReportTimeout reports that a request failed for lack of a supervisor.
func (s *Client) ReportTimeout(r gatewaymsg.Request) {
	o := gatewaymsg.Occurrence{Kind: gatewaymsg.UpstreamFailed, Target: r.Target, Detail: "no supervisor was running"}
	if r.Op == gatewaymsg.OpBroker {
		o.Kind = gatewaymsg.BrokerFailed
	}
	s.Reports.Queue(o)
}

// Ask asks the supervisor whether a held connection may proceed. If the reply is OK, call
// Release when the connection ends.
func (s *Client) Ask(t policy.Target, timeout time.Duration) gatewaymsg.Reply {
	a, answered := s.Try(gatewaymsg.Request{Op: gatewaymsg.OpAsk, Target: t}, time.Now().Add(timeout))
	if !answered {
		s.Reports.Record(gatewaymsg.Occurrence{Kind: gatewaymsg.RefusedUnanswered, Target: t})
	}
	return a.Reply
}

// Release tells the supervisor that a connection which Ask admitted has ended.
func (s *Client) Release(t policy.Target) {
	s.mu.Lock()
	if s.admitted[t]--; s.admitted[t] == 0 {
		delete(s.admitted, t)
	}
	to := s.current.Load()
	s.mu.Unlock()
	if to != nil {
		to.Send(gatewaymsg.Request{Op: gatewaymsg.OpRelease, Target: t})
	}
}

// Deliver passes a reply, and its files, to the call that awaits it.
func (s *Client) Deliver(from *Session, reply gatewaymsg.Reply, files []*os.File) {
	o, ok := from.take(reply.ID)
	if !ok {
		ipc.CloseAll(files)
		return
	}
	// The connection is counted here, not in Ask, so that this happens before the next session begins.
	if o.Op == gatewaymsg.OpAsk && reply.OK {
		s.mu.Lock()
		s.admitted[o.Target]++
		s.mu.Unlock()
	}
	o.answered <- Answer{reply, files}
}

// ResolverFiles asks for the host's hosts file and resolv.conf. It fails at once if
// there is no supervisor.
func (s *Client) ResolverFiles() (hosts, resolvConf *os.File, ok bool) {
	a, _ := s.Try(gatewaymsg.Request{Op: gatewaymsg.OpResolverFiles}, time.Time{})
	if !a.Reply.OK || len(a.Files) != 2 {
		ipc.CloseAll(a.Files)
		return nil, nil, false
	}
	return a.Files[0], a.Files[1], true
}
