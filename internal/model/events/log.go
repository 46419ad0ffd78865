package events

import (
	"strconv"
	"strings"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/model/clip"
)

const (
	// Capacity is how many events a Log keeps.
	Capacity = 1024
	// foldWindow is how long repeats of a traffic event are gathered into one.
	foldWindow = time.Second
	// maxDistinct is how many different traffic events a window reports by
	// host. The rest are counted by type and reason alone.
	maxDistinct = 128
	maxText     = 512
)

// Log is one sandbox's events. It is safe for concurrent use.
type Log struct {
	now func() time.Time
	// changed wakes this log's watchers, and anyChanged those of all logs.
	changed    Signal
	anyChanged *Signal

	mu      sync.Mutex
	store   Store
	ring    []Event
	last    Event
	closed  bool
	tallies tallies

	window *time.Timer
	// folded has an entry for each event seen in this window, whose Count is
	// the repeats not yet reported. order keeps them as they came.
	folded map[subject]*Event
	order  []*Event
}

// NewLog returns an empty log that raises anyChanged with each new event.
func NewLog(now func() time.Time, anyChanged *Signal) *Log {
	return &Log{now: now, anyChanged: anyChanged, store: noStore{}, tallies: tallies{store: noStore{}}}
}

// Record adds an event, or counts it towards a later one if it is part of a
// flood. An Ended event closes the log.
func (l *Log) Record(e Event) {
	e.Count = max(e.Count, 1)
	for _, text := range []*string{&e.Host, &e.Protocol, &e.Address, &e.Rule, &e.Message, &e.SuggestedRule, &e.SuggestedPrivate, &e.Method, &e.Path} {
		*text = Escape(*text)
	}
	l.mu.Lock()
	defer l.mu.Unlock()
	if l.closed {
		return
	}
	switch e.Type {
	case Refused, UpstreamFailed, BrokerFailed:
		l.tallies.add(e)
		l.fold(e)
	case Lookup, Connected, RouteUsed:
		l.fold(e)
	default:
		// Repeats from before a change must not be reported after it.
		l.endWindow()
		l.append(e)
		l.closed = e.Type == Ended
	}
}

func (l *Log) fold(e Event) {
	if l.window == nil {
		l.folded = map[subject]*Event{}
		l.window = time.AfterFunc(foldWindow, l.Flush)
	}
	key := subjectOf(e)
	if l.folded[key] == nil && len(l.folded) < maxDistinct {
		l.append(e)
		e.Count = 0
	} else if l.folded[key] == nil {
		e = Event{Type: e.Type, Reason: e.Reason, Count: e.Count, Message: "too many different hosts to list"}
		key = subjectOf(e)
	}
	if repeats := l.folded[key]; repeats != nil {
		repeats.Count += e.Count
		repeats.RouteTokens = e.RouteTokens
		return
	}
	l.folded[key], l.order = &e, append(l.order, &e)
}

// Flush reports the repeats that are waiting for the end of their window.
func (l *Log) Flush() {
	l.mu.Lock()
	defer l.mu.Unlock()
	l.endWindow()
}

func (l *Log) endWindow() {
	if l.window == nil {
		return
	}
	l.window.Stop()
	for _, repeats := range l.order {
		if repeats.Count > 0 {
			l.append(*repeats)
		}
	}
	l.window, l.folded, l.order = nil, nil, nil
}

func (l *Log) append(e Event) {
	e.Sequence = l.last.Sequence + 1
	// Without its monotonic reading, so that the comparison sees a step back.
	// A microsecond apart, since many clients hold no finer time.
	e.Time = l.now().Round(0)
	if earliest := l.last.Time.Add(time.Microsecond); e.Time.Before(earliest) {
		e.Time = earliest
	}
	if len(l.ring) < Capacity {
		l.ring = append(l.ring, e)
	} else {
		l.ring[(e.Sequence-1)%Capacity] = e
	}
	l.last = e
	l.store.SaveEvent((e.Sequence-1)%Capacity, e)
	l.changed.Raise()
	l.anyChanged.Raise()
}

// Since returns the events after a sequence number, led by a Gap if some of
// them are no longer kept, and whether the log has had its last event.
func (l *Log) Since(after uint64) (events []Event, closed bool) {
	l.mu.Lock()
	defer l.mu.Unlock()
	if forgotten := l.last.Sequence - uint64(len(l.ring)); after < forgotten {
		events = append(events, Event{
			Type:     Gap,
			Sequence: forgotten,
			Time:     l.ring[forgotten%Capacity].Time.Add(-time.Microsecond),
			Count:    forgotten - after,
			Message:  "earlier events are no longer kept",
		})
		after = forgotten
	}
	for ; after < l.last.Sequence; after++ {
		events = append(events, l.ring[after%Capacity])
	}
	return events, l.closed
}

// Last returns the latest event, or the zero Event if there is none.
func (l *Log) Last() Event {
	l.mu.Lock()
	defer l.mu.Unlock()
	return l.last
}

// Changed returns a channel that the next event closes. Take it before Since.
func (l *Log) Changed() <-chan struct{} { return l.changed.Next() }

// Escape makes text safe for a terminal or a log line: printable ASCII, and short.
func Escape(text string) string {
	if len(text) > maxText {
		text = clip.Head(text, maxText) + "..."
	}
	plain := func(r rune) bool { return r >= ' ' && r <= '~' }
	if !strings.ContainsFunc(text, func(r rune) bool { return !plain(r) }) {
		return text
	}
	var escaped strings.Builder
	for _, r := range text {
		if plain(r) {
			escaped.WriteRune(r)
		} else {
			escaped.WriteString(strings.Trim(strconv.QuoteRuneToASCII(r), "'"))
		}
	}
	return escaped.String()
}
