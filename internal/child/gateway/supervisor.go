package gateway

import (
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/process/ipc"
)

// supervisor is the gateway's way to ask for things, of whichever supervisor is
// running. A request that one leaves unanswered is put to the next.
type supervisor struct {
	patience time.Duration
	reports  *reporter
	current  atomic.Pointer[session] // nil between two supervisors

	mu       sync.Mutex
	arrived  chan struct{}         // is closed when current is next set
	admitted map[policy.Target]int // the open connections that OpAsk let through
}

func newSupervisor(patience time.Duration) *supervisor {
	s := &supervisor{patience: patience, arrived: make(chan struct{}), admitted: map[policy.Target]int{}}
	s.reports = newReporter(s)
	return s
}

// begin turns all requests to a new session.
func (s *supervisor) begin(to *session) {
	// The lock keeps a release from overtaking the count that it is part of.
	s.mu.Lock()
	defer s.mu.Unlock()
	for t, count := range s.admitted {
		to.tell(Request{Op: OpReadmit, Target: t, Count: count})
	}
	s.current.Store(to)
	close(s.arrived)
	s.arrived = make(chan struct{})
}

func (s *supervisor) end(gone *session) {
	s.current.Store(nil)
	s.reports.takeBack(gone.end())
}

// await returns the session, or nil if there has been none by the deadline.
func (s *supervisor) await(deadline time.Time) *session {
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

// try reports false if no supervisor has answered and the deadline has passed.
// One that is running is waited for without a bound, as it always answers or ends.
func (s *supervisor) try(r Request, deadline time.Time) (answer, bool) {
	for to := s.await(deadline); to != nil; to = s.await(deadline) {
		if r.Op == OpAsk {
			r.Left = time.Until(deadline)
		}
		if a, ok := to.call(r); ok {
			return a, true
		}
	}
	return answer{}, false
}

// call is try for a connection. If the reply is not OK, an event says why.
func (s *supervisor) call(r Request) (Reply, []*os.File) {
	a, heard := s.try(r, time.Now().Add(s.patience))
	if !heard {
		s.giveUp(r)
	}
	return a.reply, a.files
}

func (s *supervisor) giveUp(r Request) {
	o := Occurrence{Kind: UpstreamFailed, Target: r.Target, Detail: "no supervisor was running"}
	if r.Op == OpBroker {
		o.Kind = BrokerFailed
	}
	s.reports.note(o)
}

// ask finds out whether a held connection may go on. If so, its end needs a release.
func (s *supervisor) ask(t policy.Target, timeout time.Duration) Reply {
	a, heard := s.try(Request{Op: OpAsk, Target: t}, time.Now().Add(timeout))
	if !heard {
		s.reports.record(Occurrence{Kind: RefusedUnanswered, Target: t})
	}
	return a.reply
}

func (s *supervisor) release(t policy.Target) {
	s.mu.Lock()
	if s.admitted[t]--; s.admitted[t] == 0 {
		delete(s.admitted, t)
	}
	to := s.current.Load()
	s.mu.Unlock()
	if to != nil {
		to.tell(Request{Op: OpRelease, Target: t})
	}
}

func (s *supervisor) deliver(from *session, reply Reply, files []*os.File) {
	o, ok := from.take(reply.ID)
	if !ok {
		ipc.CloseAll(files)
		return
	}
	// Here and not in ask, so that it is counted before the next session begins.
	if o.Op == OpAsk && reply.OK {
		s.mu.Lock()
		s.admitted[o.Target]++
		s.mu.Unlock()
	}
	o.answered <- answer{reply, files}
}

// socket makes a call whose reply carries one. If it returns nil, an event says why.
func (s *supervisor) socket(op Op, t policy.Target) *socket {
	reply, files := s.call(Request{Op: op, Target: t})
	if !reply.OK || len(files) != 1 {
		ipc.CloseAll(files)
		return nil
	}
	sock, err := pollable(files[0])
	if err != nil {
		return nil
	}
	return sock
}

// resolverFiles never waits for a supervisor: the files that came with the start
// stay in force until there is one.
func (s *supervisor) resolverFiles() (hosts, resolvConf *os.File, ok bool) {
	a, _ := s.try(Request{Op: OpResolverFiles}, time.Time{})
	if !a.reply.OK || len(a.files) != 2 {
		ipc.CloseAll(a.files)
		return nil, nil, false
	}
	return a.files[0], a.files[1], true
}
