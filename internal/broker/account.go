package broker

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/cordon/cordon/internal/broker/usage"
	"github.com/cordon/cordon/internal/route"
)

const (
	// bytesPerToken is the vendors' rule of thumb for English text.
	bytesPerToken = 4
	// replyAllowance is how many tokens a request under way is expected to yield.
	replyAllowance = 16 << 10
)

// An account holds a route to its budget.
//
// What a request costs is known only at its end, so each one under way reserves a
// share of what is left, and one for which nothing is left waits for the others.
// Requests sent all at once thus overshoot little more than one after another would.
type account struct {
	usage *route.Usage

	mu       sync.Mutex // guards the rest, usage's tokens, and every tab
	limit    uint64
	reserved uint64
	changed  chan struct{}
}

func (a *account) open(u *route.Usage) {
	a.usage, a.changed = u, make(chan struct{})
	atomic.AddUint64(&u.EstimatedTokens, atomic.SwapUint64(&u.PendingTokens, 0))
}

func (a *account) setLimit(limit uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.limit = limit
	a.wake()
}

func (a *account) wake() {
	close(a.changed)
	a.changed = make(chan struct{})
}

func (a *account) used() uint64 {
	u := a.usage
	return atomic.LoadUint64(&u.InputTokens) + atomic.LoadUint64(&u.OutputTokens) + atomic.LoadUint64(&u.EstimatedTokens)
}

// check returns an error if the budget is spent.
func (a *account) check() error {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.checkLocked()
}

func (a *account) checkLocked() error {
	if used := a.used(); a.limit > 0 && used >= a.limit {
		return fmt.Errorf("the budget of %d tokens is spent (%d used)", a.limit, used)
	}
	return nil
}

// admit opens a tab for a request whose body has size bytes, or -1 if that is unknown.
func (a *account) admit(ctx context.Context, size int64) (*tab, error) {
	t := &tab{account: a}
	if size != 0 { // no model is prompted without a body
		t.reserved = replyAllowance + uint64(min(max(size, 0), 1<<40))/bytesPerToken
	}
	a.mu.Lock()
	defer a.mu.Unlock()
	for {
		if err := a.checkLocked(); err != nil {
			return nil, err
		}
		if a.limit == 0 || t.reserved == 0 || a.used()+a.reserved < a.limit {
			a.reserved += t.reserved
			return t, nil
		}
		changed := a.changed
		a.mu.Unlock()
		select {
		case <-changed:
		case <-ctx.Done():
		}
		a.mu.Lock()
		if ctx.Err() != nil {
			return nil, ctx.Err()
		}
	}
}

// A tab is one request's part of an account. Tokens are charged as they are read,
// before the workload gets the bytes that report them.
type tab struct {
	*account
	reserved  uint64
	sentBytes uint64
	reading   usage.Reading
	pending   uint64 // its share of usage.PendingTokens
	closed    bool
}

// An ending is how a request ended.
type ending uint8

const (
	whole    ending = iota
	cutShort        // the upstream may have done work that it had yet to report
	unserved        // it refused, or never had the request
)

func (t *tab) sent(n int) {
	atomic.AddUint64(&t.usage.TxBytes, uint64(n))
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sentBytes += uint64(n)
	t.reckon()
}

func (t *tab) received(n int) { atomic.AddUint64(&t.usage.RxBytes, uint64(n)) }

// read charges for what a reply has reported since the last call.
func (t *tab) read(now usage.Reading) {
	t.mu.Lock()
	defer t.mu.Unlock()
	atomic.AddUint64(&t.usage.InputTokens, now.Input-t.reading.Input)
	atomic.AddUint64(&t.usage.OutputTokens, now.Output-t.reading.Output)
	atomic.AddUint64(&t.usage.CachedInputTokens, now.Cached-t.reading.Cached)
	t.reading = now
	t.reckon()
}

// next begins another reply on the same connection.
func (t *tab) next() {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.sentBytes, t.reading = 0, usage.Reading{}
	t.reckon()
}

// reckon keeps the estimate where it outlives this process.
func (t *tab) reckon() {
	var estimate uint64
	if r := t.reading; t.limit > 0 && !t.closed {
		if r.Input == 0 {
			estimate = t.sentBytes / bytesPerToken
		}
		if !r.Final {
			estimate += max(r.TextBytes/bytesPerToken, r.Output) - r.Output
		}
	}
	atomic.AddUint64(&t.usage.PendingTokens, estimate-t.pending) // which wraps around to subtract
	t.pending = estimate
}

// close charges the estimate if the workload could have kept the figures away.
// Only the first call counts.
func (t *tab) close(how ending) {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.closed {
		return
	}
	if how == cutShort && t.sentBytes > 0 || how == whole && t.reading.Optional {
		atomic.AddUint64(&t.usage.EstimatedTokens, t.pending)
	}
	t.closed = true
	t.reckon()
	t.account.reserved -= t.reserved
	t.wake()
}
