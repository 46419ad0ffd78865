package events

import (
	"cmp"
	"container/list"
	"slices"
)

// MaxTallies is how many distinct refusals and failures a Log tallies. The one that has
// gone longest without a repeat makes way for a new one.
const MaxTallies = 256

// subject is what makes one event a repeat of another.
type subject struct {
	kind           Type
	host, protocol string
	port           uint16
	reason         Reason
	route, answer  string
}

func subjectOf(e Event) subject {
	s := subject{kind: e.Type, host: e.Host, protocol: e.Protocol, port: e.Port, reason: e.Reason, route: e.Route}
	if e.Type == RouteUsed {
		s.answer = e.Message
	} else if e.Type == Refused && e.Route == "" {
		s.answer = e.Method + e.Path
	} else if e.Type == Refused && e.Reason == RouteForbids && len(e.Advice) > 0 {
		s.answer = e.Message // each has a remedy of its own
	}
	return s
}

// tallies counts refusals and failures exactly, however the log folds or forgets their events.
type tallies struct {
	bySubject map[subject]*list.Element
	byRecency list.List // of *tally
	created   uint64
	touches   uint64
	store     Store
}

type tally struct {
	// serial tells a tally from an evicted one for the same destination.
	serial uint64
	latest Event
}

func (d *tallies) add(e Event) {
	key := subjectOf(e)
	if element := d.bySubject[key]; element != nil {
		t := element.Value.(*tally)
		e.Count += t.latest.Count
		t.latest = e
		d.byRecency.MoveToBack(element)
		d.save(t)
		return
	}
	if d.bySubject == nil {
		d.bySubject = map[subject]*list.Element{}
	}
	if d.byRecency.Len() == MaxTallies {
		oldest := d.byRecency.Remove(d.byRecency.Front()).(*tally)
		delete(d.bySubject, subjectOf(oldest.latest))
		d.store.DeleteTally(oldest.serial)
	}
	d.created++
	t := &tally{serial: d.created, latest: e}
	d.bySubject[key] = d.byRecency.PushBack(t)
	d.save(t)
}

// Mark is the state of the tallies at one moment. The zero Mark is the launch.
type Mark map[uint64]uint64

// Mark returns the present moment, for Denials and Failures.
func (l *Log) Mark() Mark {
	l.mu.Lock()
	defer l.mu.Unlock()
	mark := make(Mark, l.tallies.byRecency.Len())
	for _, element := range l.tallies.bySubject {
		t := element.Value.(*tally)
		mark[t.serial] = t.latest.Count
	}
	return mark
}

// Denials returns one event for each destination refused since a mark, with the
// number of refusals as its Count, in the order of their first refusal.
func (l *Log) Denials(since Mark) []Event { return l.tallied(since, Refused) }

// Failures is Denials for the upstreams and the broker that could not be reached.
func (l *Log) Failures(since Mark) []Event { return l.tallied(since, UpstreamFailed, BrokerFailed) }

func (l *Log) tallied(since Mark, kinds ...Type) []Event {
	l.mu.Lock()
	defer l.mu.Unlock()
	var found []tally
	for _, element := range l.tallies.bySubject {
		if t := *element.Value.(*tally); t.latest.Count > since[t.serial] && slices.Contains(kinds, t.latest.Type) {
			t.latest.Count -= since[t.serial]
			found = append(found, t)
		}
	}
	slices.SortFunc(found, func(a, b tally) int { return cmp.Compare(a.serial, b.serial) })
	events := make([]Event, len(found))
	for i, t := range found {
		events[i] = t.latest
	}
	return events
}
