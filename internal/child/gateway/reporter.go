package gateway

import (
	"slices"
	"strconv"
	"sync"
	"time"
)

const (
	// foldInterval is the least time between two batches of reports.
	foldInterval = 50 * time.Millisecond
	// maxUnheard bounds the different reports that are kept for the next supervisor.
	maxUnheard = 1024
)

// A reporter tells the supervisor what happens. What one supervisor has not
// confirmed, and what happens while there is none, goes to the next.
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

// record returns once the supervisor has the event, or at once if there is no
// supervisor. A refusal or a failure goes this way before the workload can see
// it, so that whoever asks why finds it.
func (r *reporter) record(o Occurrence) {
	r.send() // what led up to it comes first
	o.Detail = printable(o.Detail)
	if _, heard := r.supervisor.try(Request{Op: OpReport, Reports: []Report{{o, 1}}}, time.Time{}); !heard {
		r.add(Report{o, 1}, maxUnheard)
	}
}

// note never waits. Repeats are folded into a count, and so are the hosts of a
// flood that would overfill a batch.
func (r *reporter) note(o Occurrence) {
	const kinds = 16 // room for a folded report of every kind
	o.Detail = printable(o.Detail)
	room := MaxReports - kinds
	if r.supervisor.current.Load() == nil {
		room = maxUnheard
	}
	r.add(Report{o, 1}, room)
}

func (r *reporter) add(report Report, room int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	find := func() int {
		return slices.IndexFunc(r.pending, func(p Report) bool { return p.Occurrence == report.Occurrence })
	}
	i := find()
	if i < 0 && len(r.pending) >= room {
		report.Occurrence = Occurrence{Kind: report.Kind}
		i = find()
	}
	if i >= 0 {
		r.pending[i].Count += min(report.Count, ^r.pending[i].Count) // it stops at its maximum
		return
	}
	r.pending = append(r.pending, report)
	signal(r.wake)
	if len(r.pending) == MaxReports/4 {
		signal(r.rested) // so that hosts are lost only if the supervisor falls behind
	}
}

// takeBack keeps reports that were meant for a supervisor which has gone.
func (r *reporter) takeBack(reports []Report) {
	for _, report := range reports {
		r.add(report, maxUnheard)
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
	to := r.supervisor.current.Load()
	if to == nil {
		return false
	}
	r.mu.Lock()
	pending := r.pending
	r.pending = nil
	r.mu.Unlock()
	for batch := range slices.Chunk(pending, MaxReports) {
		if to.post(Request{Op: OpReport, Reports: batch, Folding: true}) == nil {
			r.takeBack(batch)
		}
	}
	return len(pending) > 0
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
