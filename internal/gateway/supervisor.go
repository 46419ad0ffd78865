package gateway

import (
	"os"
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/ipc"
	"github.com/cordon/cordon/internal/policy"
)

// foldInterval is the least time between two batches of reports.
const foldInterval = 50 * time.Millisecond

// supervisor is the gateway's way to ask for things. Its methods wait without a
// bound, because the process ends as soon as the connection does.
type supervisor struct {
	conn  *ipc.Conn
	slots chan struct{} // one for each call in progress

	mu      sync.Mutex
	lastID  uint64
	waiting map[uint64]chan<- answer
}

type answer struct {
	reply Reply
	files []*os.File
}

func newSupervisor(conn *ipc.Conn) *supervisor {
	return &supervisor{conn: conn, slots: make(chan struct{}, MaxCalls), waiting: map[uint64]chan<- answer{}}
}

// tell sends a request that has no reply.
func (s *supervisor) tell(r Request) {
	if s.conn.Send(r) != nil {
		_ = s.conn.Close() // which the main loop notices
	}
}

func (s *supervisor) call(r Request) (Reply, []*os.File) {
	// An ask lasts long, and has a bound of its own in the supervisor.
	if r.Op != OpAsk {
		s.slots <- struct{}{}
		defer func() { <-s.slots }()
	}
	answered := make(chan answer, 1)
	s.mu.Lock()
	s.lastID++
	r.ID = s.lastID
	s.waiting[r.ID] = answered
	s.mu.Unlock()
	s.tell(r)
	a := <-answered
	return a.reply, a.files
}

func (s *supervisor) deliver(reply Reply, files []*os.File) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if answered, ok := s.waiting[reply.ID]; ok {
		delete(s.waiting, reply.ID)
		answered <- answer{reply, files}
	}
}

// socket makes a call whose reply carries one. If it returns nil, the supervisor
// has recorded why.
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

func (s *supervisor) resolverFiles() (hosts, resolvConf *os.File, ok bool) {
	reply, files := s.call(Request{Op: OpResolverFiles})
	if !reply.OK || len(files) != 2 {
		ipc.CloseAll(files)
		return nil, nil, false
	}
	return files[0], files[1], true
}

// A reporter tells the supervisor what happens.
type reporter struct {
	supervisor *supervisor
	wake       chan struct{}
	rested     chan struct{} // cuts the pause between batches short
	sending    sync.Mutex    // held from taking a batch until it is sent

	mu      sync.Mutex
	pending []Report
}

func newReporter(s *supervisor) *reporter {
	return &reporter{supervisor: s, wake: make(chan struct{}, 1), rested: make(chan struct{}, 1)}
}

// record returns once the supervisor has the event. A refusal or a failure goes
// this way before the workload can see it, so that whoever asks why finds it.
func (r *reporter) record(o Occurrence) {
	r.send() // what led up to it comes first
	o.Detail = printable(o.Detail)
	r.supervisor.call(Request{Op: OpReport, Reports: []Report{{o, 1}}})
}

// note never waits. Repeats are folded into a count, and so are the hosts of a
// flood that would overfill a batch.
func (r *reporter) note(o Occurrence) {
	const kinds = 16 // room for a folded report of every kind
	o.Detail = printable(o.Detail)
	r.mu.Lock()
	defer r.mu.Unlock()
	find := func() int { return slices.IndexFunc(r.pending, func(p Report) bool { return p.Occurrence == o }) }
	i := find()
	if i < 0 && len(r.pending) >= MaxReports-kinds {
		o = Occurrence{Kind: o.Kind}
		i = find()
	}
	if i >= 0 {
		r.pending[i].Count++
		return
	}
	r.pending = append(r.pending, Report{o, 1})
	signal(r.wake)
	if len(r.pending) == MaxReports/4 {
		signal(r.rested) // so that hosts are lost only if the supervisor falls behind
	}
}

// run sends the first note after a quiet time at once, and later ones in batches.
func (r *reporter) run() {
	for range r.wake {
		if !r.send() {
			continue
		}
		select {
		case <-time.After(foldInterval):
		case <-r.rested:
		}
	}
}

// flush sends what is pending, and has the next note sent at once.
func (r *reporter) flush() {
	r.send()
	signal(r.rested)
}

func (r *reporter) send() bool {
	r.sending.Lock()
	defer r.sending.Unlock()
	r.mu.Lock()
	batch := r.pending
	r.pending = nil
	r.mu.Unlock()
	if len(batch) > 0 {
		r.supervisor.tell(Request{Op: OpReport, Reports: batch})
	}
	return len(batch) > 0
}

func signal(c chan<- struct{}) {
	select {
	case c <- struct{}{}:
	default:
	}
}

// printable fits text to the protocol, which JSON would not carry other bytes through.
func printable(text string) string {
	out := make([]byte, 0, min(len(text), MaxText))
	for i := 0; i < len(text) && len(out) < MaxText; i++ {
		if c := text[i]; ' ' <= c && c <= '~' {
			out = append(out, c)
		} else {
			out = append(out, `\x`+strconv.FormatUint(0x100|uint64(c), 16)[1:]...)
		}
	}
	return string(out[:min(len(out), MaxText)])
}
