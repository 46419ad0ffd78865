package control

import (
	"slices"
	"strconv"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
)

const (
	// batchInterval is the least time between two batches of reports.
	batchInterval = 50 * time.Millisecond
	// maxUndelivered bounds the different reports that are kept for the next
	// supervisor.
	maxUndelivered = 1024
)

// A Reporter tells the supervisor what happens. Reports that one supervisor has not
// confirmed, and those made while there is none, go to the next.
type Reporter struct {
	supervisor *Client
	wake       chan struct{}
	resume     chan struct{} // cuts the pause between batches short
	sending    sync.Mutex    // held from taking a batch until it is sent

	mu      sync.Mutex
	pending []gatewaymsg.Report
}

func newReporter(s *Client) *Reporter {
	return &Reporter{supervisor: s, wake: make(chan struct{}, 1), resume: make(chan struct{}, 1)}
}

// Record reports o, and returns once the supervisor has recorded it, or at once if
// there is no supervisor. Refusals and failures are recorded before the workload can
// see them, so that whoever asks why finds the event.
func (r *Reporter) Record(o gatewaymsg.Occurrence) {
	r.send() // send earlier reports first, to keep the order
	reports := Alone(o)
	if _, answered := r.supervisor.Try(gatewaymsg.Request{Op: gatewaymsg.OpReport, Reports: reports}, time.Time{}); !answered {
		r.add(reports[0], maxUndelivered)
	}
}

// Alone returns the reports of a request that is about o alone.
func Alone(o gatewaymsg.Occurrence) []gatewaymsg.Report {
	o.Detail, o.Method, o.Path = printable(o.Detail), printable(o.Method), printable(o.Path)
	return []gatewaymsg.Report{{Occurrence: o, Count: 1}}
}

// Queue adds o to the next batch, and never waits. Repeats are merged into a count. Once
// the batch is full, a new report loses its details and is counted by kind alone.
func (r *Reporter) Queue(o gatewaymsg.Occurrence) {
	const kinds = 16 // room for a merged report of every kind
	o.Detail, o.Method, o.Path = printable(o.Detail), printable(o.Method), printable(o.Path)
	room := gatewaymsg.MaxReports - kinds
	if r.supervisor.current.Load() == nil {
		room = maxUndelivered
	}
	r.add(gatewaymsg.Report{Occurrence: o, Count: 1}, room)
}

func (r *Reporter) add(report gatewaymsg.Report, room int) {
	r.mu.Lock()
	defer r.mu.Unlock()
	find := func() int {
		return slices.IndexFunc(r.pending, func(p gatewaymsg.Report) bool { return p.Occurrence == report.Occurrence })
	}
	i := find()
	if i < 0 && len(r.pending) >= room {
		report.Occurrence = gatewaymsg.Occurrence{Kind: report.Kind}
		i = find()
	}
	if i >= 0 {
		r.pending[i].Count += min(report.Count, ^r.pending[i].Count) // saturating addition
		return
	}
	r.pending = append(r.pending, report)
	signal(r.wake)
	if len(r.pending) == gatewaymsg.MaxReports/4 {
		signal(r.resume) // send early, so that details are lost only if the supervisor falls behind
	}
}

// takeBack keeps reports that were meant for a supervisor which has gone.
func (r *Reporter) takeBack(reports []gatewaymsg.Report) {
	for _, report := range reports {
		r.add(report, maxUndelivered)
	}
}

// Run sends queued reports, for the life of the process: the first after a quiet time
// at once, and later ones in batches.
func (r *Reporter) Run() {
	for range r.wake {
		if !r.send() {
			continue
		}
		select {
		case <-time.After(batchInterval):
		case <-r.resume:
		}
	}
}

// Flush sends the queued reports, and has the next one sent at once.
func (r *Reporter) Flush() {
	r.send()
	signal(r.resume)
}

func (r *Reporter) send() bool {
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
	for batch := range slices.Chunk(pending, gatewaymsg.MaxReports) {
		if to.post(gatewaymsg.Request{Op: gatewaymsg.OpReport, Reports: batch, Batched: true}) == nil {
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

// printable escapes all but printable ASCII, and cuts text to the protocol's limit.
func printable(text string) string {
	out := make([]byte, 0, min(len(text), gatewaymsg.MaxText))
	for i := 0; i < len(text) && len(out) < gatewaymsg.MaxText; i++ {
		if c := text[i]; ' ' <= c && c <= '~' {
			out = append(out, c)
		} else {
			out = append(out, `\x`+strconv.FormatUint(0x100|uint64(c), 16)[1:]...)
		}
	}
	return string(out[:min(len(out), gatewaymsg.MaxText)])
}
