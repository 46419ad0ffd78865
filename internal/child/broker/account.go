package broker

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"

	"github.com/cordon/cordon/internal/child/broker/usage"
	"github.com/cordon/cordon/internal/model/route"
)

// maxRemembered bounds the entries of account.charged.
const maxRemembered = 4096

// An account counts a route's tokens and enforces its budget.
//
// A request's cost is known only at its end, so each request in progress reserves the most
// that it may yet cost. A new request is admitted while spent plus reserved tokens are
// under the limit, and otherwise waits. All but the last request admitted therefore fit in
// the budget.
type account struct {
	usage *route.Usage

	mu       sync.Mutex // guards the rest, usage's tokens, and every reservation
	limit    uint64
	reserved uint64
	// changed is closed when the limit changes or less is reserved. It is nil while nobody waits.
	changed chan struct{}
	// charged maps the id of a recent reply to its charge, so that fetching the reply again is
	// free.
	charged map[string]charge
}

type charge struct {
	usage.Tokens
	estimate uint64
}

// open initializes the account from the usage that earlier gateways left. Requests that
// were in progress when a gateway died are charged their pending estimates.
func (a *account) open(u *route.Usage) {
	a.usage, a.charged = u, map[string]charge{}
	atomic.AddUint64(&u.EstimatedTokens, atomic.SwapUint64(&u.PendingTokens, 0))
}

func (a *account) setLimit(limit uint64) {
	a.mu.Lock()
	defer a.mu.Unlock()
	a.limit = limit
	a.wake()
}

func (a *account) hasBudget() bool {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.limit > 0
}

func (a *account) wake() {
	if a.changed != nil {
		close(a.changed)
		a.changed = nil
	}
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

// admit reserves tokens for a request. It waits until the requests in progress leave room,
// and fails if the budget is spent.
func (a *account) admit(ctx context.Context, p prompt) (*reservation, error) {
	a.mu.Lock()
	defer a.mu.Unlock()
	for {
		if err := a.checkLocked(); err != nil {
			return nil, err
		}
		if a.limit == 0 || p.Output == 0 || a.used()+a.reserved < a.limit {
			return a.newReservation(p), nil
		}
		if a.changed == nil {
			a.changed = make(chan struct{})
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

// reserveNow reserves tokens without waiting, for a reply that the upstream has already begun.
func (a *account) reserveNow(p prompt) *reservation {
	a.mu.Lock()
	defer a.mu.Unlock()
	return a.newReservation(p)
}

// remember notes what a reply was charged. The caller holds mu.
func (a *account) remember(id string, c charge) {
	if len(a.charged) == maxRemembered {
		clear(a.charged)
	}
	a.charged[id] = c
}
