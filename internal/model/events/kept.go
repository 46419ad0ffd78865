package events

import (
	"cmp"
	"container/list"
	"slices"
	"strconv"

	"github.com/cordon/cordon/internal/process/keeper"
)

// A log's bucket has an entry for each place in its ring, and one for each tally.
// Only the repeats that await the end of their window are in neither.
const (
	eventPrefix = "event/"
	tallyPrefix = "tally/"
)

type keptTally struct {
	Serial uint64 `json:"serial"`
	// Touched orders the tallies by recency.
	Touched uint64 `json:"touched"`
	Latest  Event  `json:"latest"`
}

// Keep continues the log that an earlier supervisor kept on bucket, if any, and
// keeps it there from now on. It comes before the first Record. After an error
// the log works, but lacks what could not be read.
func (l *Log) Keep(bucket *keeper.Bucket) error {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.bucket, l.tallies.bucket = bucket, bucket
	ring, ringErr := getAll[Event](bucket, eventPrefix)
	tallied, talliesErr := getAll[keptTally](bucket, tallyPrefix)

	for _, e := range ring {
		if e.Sequence > l.last.Sequence {
			l.last = e
		}
	}
	l.closed = l.last.Type == Ended
	if len(ring) > 0 {
		l.ring = make([]Event, min(l.last.Sequence, Capacity))
	}
	for _, e := range ring {
		if e.Sequence > 0 {
			l.ring[(e.Sequence-1)%Capacity] = e
		}
	}

	d := &l.tallies
	d.bySubject = map[subject]*list.Element{}
	slices.SortFunc(tallied, func(a, b keptTally) int { return cmp.Compare(a.Touched, b.Touched) })
	for _, t := range tallied {
		d.bySubject[subjectOf(t.Latest)] = d.byRecency.PushBack(&tally{serial: t.Serial, latest: t.Latest})
		d.created, d.touches = max(d.created, t.Serial), t.Touched
	}
	return cmp.Or(ringErr, talliesErr)
}

func getAll[T any](bucket *keeper.Bucket, prefix string) (values []T, first error) {
	for _, name := range bucket.Names(prefix) {
		var value T
		if _, err := bucket.Get(name, &value); err != nil {
			first = cmp.Or(first, err)
		} else {
			values = append(values, value)
		}
	}
	return values, first
}

// Last returns the latest event, or the zero Event if there is none.
func (l *Log) Last() Event {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.last
}

func (l *Log) keep(e Event) {
	_ = l.bucket.Put(eventPrefix+strconv.FormatUint((e.Sequence-1)%Capacity, 10), e) // It has no file to fail on.
}

func (t *tally) name() string { return tallyPrefix + strconv.FormatUint(t.serial, 10) }

func (d *tallies) keep(t *tally) {
	d.touches++
	_ = d.bucket.Put(t.name(), keptTally{Serial: t.serial, Touched: d.touches, Latest: t.latest}) // It has no file to fail on.
}
