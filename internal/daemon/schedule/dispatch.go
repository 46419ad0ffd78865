package schedule

import (
	"cmp"
	"slices"
	"time"
)

// maxRewind is the largest step back of the clock after which slots are not run
// again. A larger one says that the clock had been wrong, and the new time counts.
const maxRewind = 3 * time.Hour

// settle advances a Record's Settled time to now. It moves back only by more than maxRewind.
func settle(settled, now time.Time) time.Time {
	if settled.Sub(now) > maxRewind {
		return now
	}
	return later(settled, now)
}

// Start picks up the runs that were under way, and from then on follows the
// clock. It must come before any other method.
func (s *Scheduler) Start(runner Runner, limits Limits) {
	s.mu.Lock()
	s.runner = runner
	for e := range s.entries {
		if e.record.newest().underWay() {
			s.resume(e)
		}
	}
	s.mu.Unlock()
	s.SetLimits(limits)
	s.working.Go(func() {
		for {
			select {
			case <-s.clock.Rings():
				s.mu.Lock()
				s.collect()
				s.mu.Unlock()
			case <-s.stopping:
				return
			}
		}
	})
}

// SetLimits replaces the operator's limits. Runs that are under way go on.
func (s *Scheduler) SetLimits(limits Limits) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.limits = limits
	for e := range s.entries {
		if limits.Off || e.next.IsZero() {
			s.plan(e)
		}
	}
	s.collect()
}

// Stop starts no further run. It does not end those under way: the caller does that, and
// wait returns once they have ended and are stored.
func (s *Scheduler) Stop() (wait func()) {
	s.mu.Lock()
	defer s.mu.Unlock()
	close(s.stopping)
	return s.working.Wait
}

// The callers of the methods below hold mu.

func (s *Scheduler) entries(yield func(*entry) bool) {
	for _, o := range s.owners {
		for _, e := range o.schedules {
			if !yield(e) {
				return
			}
		}
	}
}

// plan works out when e is next due, and has the alarm ring by then.
func (s *Scheduler) plan(e *entry) {
	s.dequeue(e)
	if e.hidden || !e.record.Enabled || e.active != nil || s.limits.Off {
		e.from, e.next = time.Time{}, time.Time{}
		return
	}
	e.from = e.record.Settled
	if now := s.clock.Now(); e.from.Sub(now) > maxRewind {
		e.from = now
	}
	e.next = e.times.next(e.from)
	if !e.next.IsZero() && (s.alarm.IsZero() || e.next.Before(s.alarm)) {
		s.alarm = e.next
		s.clock.SetAlarm(s.alarm)
	}
}

// collect queues what is due, and sets the alarm for the rest. A schedule has one
// place in the queue, however many of its slots have passed.
func (s *Scheduler) collect() {
	now := s.clock.Now()
	var due []*entry
	var alarm time.Time
	for e := range s.entries {
		// A clock that was far behind, as after a boot, may since have been put right.
		corrected := !e.next.IsZero() && e.from.Before(e.record.Settled) && e.record.Settled.Sub(now) <= maxRewind
		if corrected || e.from.Sub(now) > maxRewind {
			s.plan(e)
		}
		switch {
		case e.queued || e.next.IsZero():
		case !e.next.After(now):
			due = append(due, e)
		case alarm.IsZero() || e.next.Before(alarm):
			alarm = e.next
		}
	}
	slices.SortFunc(due, func(a, b *entry) int { return cmp.Or(a.next.Compare(b.next), cmp.Compare(a.key.Name, b.key.Name)) })
	for _, e := range due {
		if len(e.owner.due) == 0 {
			s.turns = append(s.turns, e.owner)
		}
		e.owner.due, e.queued = append(e.owner.due, e), true
	}
	s.alarm = alarm
	s.clock.SetAlarm(alarm)
	s.dispatch()
}

func (s *Scheduler) dequeue(e *entry) {
	if !e.queued {
		return
	}
	e.queued = false
	if e.owner.due = without(e.owner.due, e); len(e.owner.due) == 0 {
		s.turns = without(s.turns, e.owner)
	}
}

func without[T comparable](list []T, item T) []T {
	i := slices.Index(list, item)
	return slices.Delete(list, i, i+1)
}

// dispatch starts as many of the due runs as the limits allow. Owners take turns,
// so that one with thousands does not keep another's only one waiting.
func (s *Scheduler) dispatch() {
	for s.running < s.limits.Running && s.refusal() == nil {
		i := slices.IndexFunc(s.turns, func(o *owner) bool { return o.running < s.limits.RunningPerOwner })
		if i < 0 {
			return
		}
		o := s.turns[i]
		s.turns = append(slices.Delete(s.turns, i, i+1), o)
		s.fire(o.due[0], o.due[0].next)
	}
}
