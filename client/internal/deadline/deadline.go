// Package deadline implements the read and write deadlines of a net.Conn that is built on
// channels. It needs no privilege.
package deadline

import (
	"sync"
	"time"
)

// Deadline is a time that can be moved while somebody waits for it. The zero
// value never passes.
type Deadline struct {
	mu      sync.Mutex
	timer   *time.Timer
	expired bool
	ch      chan struct{}
}

// Passed returns a channel that is closed when the deadline passes.
func (d *Deadline) Passed() <-chan struct{} {
	d.mu.Lock()
	defer d.mu.Unlock()
	if d.ch == nil {
		d.ch = make(chan struct{})
	}
	return d.ch
}

// Set moves the deadline to t. The zero time removes it.
func (d *Deadline) Set(t time.Time) {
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

func (d *Deadline) expire() {
	d.expired = true
	close(d.ch)
}
