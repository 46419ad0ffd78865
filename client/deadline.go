package client

import (
	"sync"
	"time"
)

// deadline is a time that can be moved while somebody waits for it. The zero
// value never passes.
type deadline struct {
	mu      sync.Mutex
	timer   *time.Timer
	expired bool
	ch      chan struct{}
}

// passed returns a channel that is closed when the deadline passes.
func (d *deadline) passed() <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.ch == nil {
		d.ch = make(chan struct{})
	}
	return d.ch
}

func (d *deadline) set(t time.Time) {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.timer != nil {
		d.timer.Stop()
		d.timer = nil
	}
	// An open channel is kept, since a waiter may hold it.
	if d.ch == nil || d.expired {
		d.ch, d.expired = make(chan struct{}), false
	}
	if t.IsZero() {
		return
	}
	wait := time.Until(t)
	if wait <= 0 {
		d.expire()
		return
	}
	var timer *time.Timer
	timer = time.AfterFunc(wait, func() {
		d.mu.Lock()
		defer d.mu.Unlock()
		if d.timer == timer {
			d.expire()
		}
	})
	d.timer = timer
}

func (d *deadline) expire() {
	d.expired = true
	close(d.ch)
}
