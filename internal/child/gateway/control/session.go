package control

import (
	"errors"
	"maps"
	"os"
	"slices"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

// A Session is the connection to one supervisor, and ends with it.
type Session struct {
	conn  *ipc.Conn
	slots chan struct{} // a semaphore that bounds the calls in progress

	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]outstanding // nil once the session has ended
}

// An outstanding request awaits its reply. Its channel is closed if none will come.
type outstanding struct {
	gatewaymsg.Request
	answered chan Answer
}

// An Answer is a reply with its descriptors.
type Answer struct {
	Reply gatewaymsg.Reply
	Files []*os.File
}

// Accept waits on the control socket for a supervisor.
func Accept(control *ipc.Conn) (*Session, error) {
	files, err := control.Recv(new(gatewaymsg.Greeting))
	if err != nil {
		return nil, err
	}
	defer ipc.CloseAll(files)
	if len(files) != 1 {
		return nil, errors.New("a greeting came without its socket")
	}
	fd, err := unix.FcntlInt(files[0].Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("dup", err)
	}
	conn, err := ipc.FromFD(fd, ipc.Limits{Bytes: ipc.MaxBytes, Files: ipc.MaxFiles})
	if err != nil {
		return nil, err
	}
	return &Session{conn: conn, slots: make(chan struct{}, gatewaymsg.MaxCalls), waiting: map[uint64]outstanding{}}, nil
}

// Recv reads the supervisor's next order. It returns io.EOF once the supervisor is gone.
func (s *Session) Recv(order *gatewaymsg.Order) (ipc.Files, error) { return s.conn.Recv(order) }

// Send sends a request, and awaits no reply.
func (s *Session) Send(r gatewaymsg.Request) {
	// Keep the connection open if the supervisor has gone: it may have left orders to read.
	if err := s.conn.Send(r); err != nil && !errors.Is(err, unix.EPIPE) && !errors.Is(err, unix.ECONNRESET) {
		_ = s.conn.Close() // which the main loop notices
	}
}

// post sends a request that has a reply. It returns nil if the session has ended.
func (s *Session) post(r gatewaymsg.Request) <-chan Answer {
	answered := make(chan Answer, 1)
	s.mu.Lock()
	if s.waiting == nil {
		s.mu.Unlock()
		return nil
	}
	s.lastID++
	r.ID = s.lastID
	s.waiting[r.ID] = outstanding{r, answered}
	s.mu.Unlock()
	s.Send(r)
	return answered
}

// call sends a request and waits for its reply. It reports false if the session ends
// first.
func (s *Session) call(r gatewaymsg.Request) (a Answer, ok bool) {
	// An ask takes no slot: it can last long, and the supervisor limits asks separately.
	if r.Op != gatewaymsg.OpAsk {
		s.slots <- struct{}{}
		defer func() { <-s.slots }()
	}
	if answered := s.post(r); answered != nil {
		a, ok = <-answered
	}
	return a, ok
}

// take removes the request that a reply is for.
func (s *Session) take(id uint64) (outstanding, bool) {
	s.mu.Lock()
	defer s.mu.Unlock()
	o, ok := s.waiting[id]
	delete(s.waiting, id)
	return o, ok
}

// end fails the calls in progress, and returns the reports that nobody is
// waiting on and that may not have been recorded.
func (s *Session) end() (undelivered []gatewaymsg.Report) {
	_ = s.conn.Close() // a writer may have closed it
	s.mu.Lock()
	defer s.mu.Unlock()
	for _, id := range slices.Sorted(maps.Keys(s.waiting)) {
		o := s.waiting[id]
		if close(o.answered); o.Batched {
			undelivered = append(undelivered, o.Reports...)
		}
	}
	s.waiting = nil
	return undelivered
}
