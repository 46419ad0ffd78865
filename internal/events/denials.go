package events

import (
	"cmp"
	"container/list"
	"slices"
)

// MaxDenials is how many distinct refusals a Log tallies. The one that has
// gone longest without a repeat makes way for a new one.
const MaxDenials = 256

type destination struct {
	host, protocol string
	port           uint16
	reason         Reason
}

func destinationOf(e Event) destination {
	return destination{host: e.Host, protocol: e.Protocol, port: e.Port, reason: e.Reason}
}

// denials tallies refusals exactly, however the log folds or forgets their events.
type denials struct {
	byDestination map[destination]*list.Element
	byRecency     list.List // of *tally
	created       uint64
}

type tally struct {
	// serial tells a tally from an evicted one for the same destination.
	serial uint64
	latest Event
}

func (d *denials) add(e Event) {
	key := destinationOf(e)
	if element := d.byDestination[key]; element != nil {
		t := element.Value.(*tally)
		e.Count += t.latest.Count
		t.latest = e
		d.byRecency.MoveToBack(element)
		return
	}
	if d.byDestination == nil {
		d.byDestination = map[destination]*list.Element{}
	}
	if d.byRecency.Len() == MaxDenials {
		oldest := d.byRecency.Remove(d.byRecency.Front()).(*tally)
		delete(d.byDestination, destinationOf(oldest.latest))
	}
	d.created++
	d.byDestination[key] = d.byRecency.PushBack(&tally{serial: d.created, latest: e})
}

// Mark is the state of the tallies at one moment. The zero Mark is the launch.
type Mark map[uint64]uint64

// Mark returns the present moment, for Denials.
func (l *Log) Mark() Mark {
	l.mu.Lock()
	defer l.mu.Unlock()
	mark := make(Mark, l.denials.byRecency.Len())
	for _, element := range l.denials.byDestination {
		t := element.Value.(*tally)
		mark[t.serial] = t.latest.Count
	}
	return mark
}

// Denials returns one event for each destination refused since a mark, with the
// number of refusals as its Count, in the order of their first refusal.
func (l *Log) Denials(since Mark) []Event {
	l.mu.Lock()
	defer l.mu.Unlock()
	var tallies []tally
	for _, element := range l.denials.byDestination {
		if t := *element.Value.(*tally); t.latest.Count > since[t.serial] {
			t.latest.Count -= since[t.serial]
			tallies = append(tallies, t)
		}
	}
	slices.SortFunc(tallies, func(a, b tally) int { return cmp.Compare(a.serial, b.serial) })
	refusals := make([]Event, len(tallies))
	for i, t := range tallies {
		refusals[i] = t.latest
	}
	return refusals
}
