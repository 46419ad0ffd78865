package events

import (
	"cmp"
	"container/list"
	"slices"
)

// A Store keeps a copy of a log, from which Restore can continue it. Only the
// repeats that await the end of their window are left out. Its methods are called
// under the log's lock, and must not wait.
type Store interface {
	// SaveEvent replaces the event in a slot, of which there are Capacity.
	SaveEvent(slot uint64, e Event)
	SaveTally(SavedTally)
	DeleteTally(serial uint64)
}

// SavedTally is the count of one refusal or failure. It is a stored format.
type SavedTally struct {
	Serial uint64 `json:"serial"`
	// Touched orders the tallies by recency.
	Touched uint64 `json:"touched"`
	Latest  Event  `json:"latest"`
}

// Restore continues a log from what store holds, which may be nothing, and keeps
// it there from now on. It comes before the first Record.
func (l *Log) Restore(store Store, ring []Event, tallied []SavedTally) {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.store, l.tallies.store = store, store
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
	slices.SortFunc(tallied, func(a, b SavedTally) int { return cmp.Compare(a.Touched, b.Touched) })
	for _, t := range tallied {
		d.bySubject[subjectOf(t.Latest)] = d.byRecency.PushBack(&tally{serial: t.Serial, latest: t.Latest})
		d.created, d.touches = max(d.created, t.Serial), t.Touched
	}
}

// noStore is the Store of a log that is not kept.
type noStore struct{}

func (noStore) SaveEvent(uint64, Event) {}
func (noStore) SaveTally(SavedTally)    {}
func (noStore) DeleteTally(uint64)      {}

func (d *tallies) save(t *tally) {
	d.touches++
	d.store.SaveTally(SavedTally{Serial: t.serial, Touched: d.touches, Latest: t.latest})
}
