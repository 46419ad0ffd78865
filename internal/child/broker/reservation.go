package broker

import (
	"sync/atomic"

	"github.com/cordon/cordon/internal/child/broker/usage"
)

// bytesPerToken is the vendors' rule of thumb for English text.
const bytesPerToken = 4

// A reservation is one request's share of an account: what it may yet cost, and what
// it has been charged. Tokens are charged as they are read, before the workload gets
// the bytes that report them.
type reservation struct {
	account *account
	prompt  prompt

	sentBytes uint64
	// delivered is set once the upstream has the whole request.
	delivered bool
	reading   usage.Reading
	// reserved and pending are its shares of account.reserved and usage.PendingTokens.
	reserved, pending uint64
	closed            bool
}

// An ending is how a request ended.
type ending uint8

const (
	whole    ending = iota
	cutShort        // the upstream may have done work that it had yet to report
	unserved        // the upstream refused the request, or never received it
)

// newReservation reserves what a request may cost. The caller holds a.mu.
func (a *account) newReservation(p prompt) *reservation {
	t := &reservation{account: a, prompt: p}
	t.update()
	return t
}

// sent notes n more bytes of the request, and whether they were its last.
func (t *reservation) sent(n int, last bool) {
	t.account.mu.Lock()
	defer t.account.mu.Unlock()
	t.sentBytes, t.delivered = t.sentBytes+uint64(n), last
	t.update()
}

// read charges for what a reply has reported since the last call.
func (t *reservation) read(now usage.Reading) {
	a, u := t.account, t.account.usage
	a.mu.Lock()
	defer a.mu.Unlock()
	before := t.reading.Tokens
	now.Tokens = now.Max(before)
	if earlier, ok := a.charged[t.prompt.fetches]; ok {
		// Charge a stored reply only once, and replace its estimate with its final token counts.
		before = before.Max(earlier.Tokens)
		now.Tokens = now.Max(before)
		if earlier.Tokens = now.Tokens; now.Final {
			defer atomic.AddUint64(&u.EstimatedTokens, -earlier.estimate)
			earlier.estimate = 0
		}
		a.charged[t.prompt.fetches] = earlier
	}
	atomic.AddUint64(&u.InputTokens, now.Input-before.Input)
	atomic.AddUint64(&u.OutputTokens, now.Output-before.Output)
	atomic.AddUint64(&u.CachedInputTokens, now.Cached-before.Cached)
	t.reading = now
	t.update()
}

// estimate returns the tokens that would go unreported if the reply ended in the given
// way.
func (t *reservation) estimate(how ending) (tokens uint64) {
	p, r := &t.prompt, &t.reading
	if how == unserved || !p.estimated {
		return 0
	}
	if r.Input == 0 {
		tokens = t.sentBytes / bytesPerToken
	}
	output := r.TextBytes / bytesPerToken
	switch {
	case r.Final && how == whole:
		return tokens
	case r.Final:
		return tokens + output
	case t.delivered && (p.Background || how == cutShort && !p.Stream && !r.Events):
		// Assume the full output: only a stream shows how far the model got, and only closing a
		// stream stops the model.
		output = max(output, p.Unseen)
	}
	return tokens + output - min(output, r.Output)
}

// remaining returns the most that the request may yet cost.
func (t *reservation) remaining() uint64 {
	p, r := &t.prompt, &t.reading
	tokens := p.Loop + p.Output - min(p.Output, r.Output)
	if r.Input == 0 {
		tokens += p.Input
	}
	return tokens
}

// update brings the account's reserved tokens up to date. It also writes the request's
// estimate to the meter, which outlives this process. The caller holds the account's
// mu.
func (t *reservation) update() {
	a := t.account
	var reserved, pending uint64
	if !t.closed {
		reserved, pending = t.remaining(), t.estimate(cutShort)
	}
	if reserved < t.reserved {
		a.wake()
	}
	// The unsigned differences wrap around, so adding them can subtract.
	a.reserved += reserved - t.reserved
	atomic.AddUint64(&a.usage.PendingTokens, pending-t.pending)
	t.reserved, t.pending = reserved, pending
}

// close charges an estimate of what the reply has not reported. Only the first call counts.
func (t *reservation) close(how ending) {
	a := t.account
	a.mu.Lock()
	defer a.mu.Unlock()
	if t.closed {
		return
	}
	estimate := t.estimate(how)
	atomic.AddUint64(&a.usage.EstimatedTokens, estimate)
	if id, r := t.reading.ID, t.reading.Tokens; id != "" && (estimate > 0 || r != usage.Tokens{}) {
		if _, known := a.charged[id]; !known {
			a.remember(id, charge{r, estimate})
		}
	}
	t.closed = true
	t.update()
}
