package quota

import (
	"context"
	"errors"
	"slices"
	"sync"
	"sync/atomic"
	"time"
)

// ErrStalled is Wait's error when every call in progress has been blocked on its client for
// Request.Patience.
var ErrStalled = errors.New("every call in progress is waiting for its client")

// Queue limits how many calls each uid has in progress. Further ones wait, in the
// order of their arrival. The zero value is ready.
//
// A client may need a second call in order to finish its first, as when it pipes
// a read into a write. So calls have kinds, and one of each kind may be in
// progress whatever the limit.
type Queue struct {
	mu    sync.Mutex
	byUID map[uint32]*uidCalls
}

// uidCalls holds one uid's calls, in the order of their arrival.
type uidCalls struct{ running, waiting []*Slot }

// Request asks for a Slot.
type Request struct {
	UID   uint32
	Kind  int
	Limit int
	// Patience, unless 0, is how long all the calls in progress may be blocked
	// on their clients before the wait fails with [ErrStalled].
	Patience time.Duration
}

// Slot is one call's place among those in progress.
type Slot struct {
	queue    *Queue
	request  Request
	admitted chan struct{}
	// blocked is when the call began to wait for its client, or nil.
	blocked atomic.Pointer[time.Time]
}

// Wait returns a slot once it is the request's turn. The caller must release it.
func (q *Queue) Wait(ctx context.Context, request Request) (*Slot, error) {
	slot := &Slot{queue: q, request: request, admitted: make(chan struct{})}
	q.change(request.UID, func(l *uidCalls) { l.waiting = append(l.waiting, slot) })
	var check <-chan time.Time
	for left := request.Patience; ; {
		if left > 0 {
			check = time.After(left)
		}
		select {
		case <-slot.admitted:
			return slot, nil
		case <-ctx.Done():
			slot.Release()
			return nil, ctx.Err()
		case <-check:
		}
		q.change(request.UID, func(l *uidCalls) { left = request.Patience - l.stalledFor() })
		if left <= 0 {
			slot.Release()
			return nil, ErrStalled
		}
	}
}

// Release gives the slot to the next waiting call. It may be called more than once.
func (s *Slot) Release() {
	this := func(other *Slot) bool { return other == s }
	s.queue.change(s.request.UID, func(l *uidCalls) {
		l.running, l.waiting = slices.DeleteFunc(l.running, this), slices.DeleteFunc(l.waiting, this)
	})
}

// Blocked marks the call as waiting for its client, until done.
func (s *Slot) Blocked() (done func()) {
	s.blocked.Store(new(time.Now()))
	return func() { s.blocked.Store(nil) }
}

// change runs fn on a uid's calls, and then admits every call that has room.
func (q *Queue) change(uid uint32, fn func(*uidCalls)) {
	q.mu.Lock()
	defer q.mu.Unlock()
	if q.byUID == nil {
		q.byUID = map[uint32]*uidCalls{}
	}
	if q.byUID[uid] == nil {
		q.byUID[uid] = &uidCalls{}
	}
	l := q.byUID[uid]
	fn(l)
	l.admit()
	if len(l.running) == 0 {
		delete(q.byUID, uid)
	}
}

func (l *uidCalls) admit() {
	if len(l.waiting) == 0 {
		return
	}
	// The newest request knows the limit best, since a reload can change it.
	limit, hasKind := l.waiting[len(l.waiting)-1].request.Limit, map[int]bool{}
	for _, slot := range l.running {
		hasKind[slot.request.Kind] = true
	}
	l.waiting = slices.DeleteFunc(l.waiting, func(slot *Slot) bool {
		if len(l.running) >= limit && hasKind[slot.request.Kind] {
			return false
		}
		l.running, hasKind[slot.request.Kind] = append(l.running, slot), true
		close(slot.admitted)
		return true
	})
}

// stalledFor returns how long every call in progress has been blocked on its client.
func (l *uidCalls) stalledFor() (shortest time.Duration) {
	for i, slot := range l.running {
		since := slot.blocked.Load()
		if since == nil {
			return 0
		}
		if blocked := time.Since(*since); i == 0 || blocked < shortest {
			shortest = blocked
		}
	}
	return shortest
}
