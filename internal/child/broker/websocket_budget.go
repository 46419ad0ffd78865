package broker

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/cordon/cordon/internal/child/broker/usage"
)

// A conversation charges the replies on one WebSocket to an account, each with a reservation
// of its own. One goroutine calls prompt, and another read and endMessage.
type conversation struct {
	account *account
	// scanner has the reply that is being read, which is charged to current.
	scanner usage.Scanner
	current *reservation
	// begun counts the replies that the server has announced and not ended.
	begun int

	mu           sync.Mutex
	reservations []*reservation // of the replies that are awaited
	// unclaimed counts the bytes of the workload's messages that no reservation covers yet.
	// The next reservation takes them as its input.
	unclaimed int
	closed    bool
}

// prompt reserves tokens for a message from the workload, and returns once the message may
// be sent.
func (c *conversation) prompt(ctx context.Context, message []byte) error {
	p := promptIn(message)
	c.mu.Lock()
	c.unclaimed += len(message)
	// Treat a message of no known type, such as a piece of audio, as part of the prompt in
	// progress.
	continues := p.Output == 0 || !p.Typed && !p.Limited && len(c.reservations) > 0
	c.mu.Unlock()
	if continues {
		return nil
	}
	t, err := c.account.admit(ctx, p)
	if err == nil {
		c.add(t)
	}
	return err
}

func (c *conversation) add(t *reservation) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		t.close(unserved)
		return
	}
	t.sent(c.unclaimed, true)
	c.reservations, c.unclaimed = append(c.reservations, t), 0
}

// awaited returns how many replies have yet to end.
func (c *conversation) awaited() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.reservations)
}

// read scans part of a message from the server, and charges the tokens that it reports.
func (c *conversation) read(p []byte) {
	c.scanner.Scan(p)
	reading := c.scanner.Reading()
	if c.current == nil {
		c.mu.Lock()
		if len(c.reservations) > 0 {
			// Replies may end in any order, so use the smallest reservation and keep the larger ones.
			c.current = slices.MinFunc(c.reservations, func(a, b *reservation) int { return cmp.Compare(a.prompt.bound(), b.prompt.bound()) })
		}
		c.mu.Unlock()
	}
	if c.current == nil && reading.Tokens != (usage.Tokens{}) {
		c.current = c.account.reserveNow(prompt{})
		c.add(c.current)
	}
	if c.current != nil {
		c.current.read(reading)
	}
}

// endMessage reports whether the server's message has ended a reply.
func (c *conversation) endMessage() bool {
	reading := c.scanner.Reading()
	c.scanner.NextMessage()
	how := whole
	switch event := reading.Event; event {
	case "response.created", "interaction.created":
		// A server that listens to audio begins replies by itself.
		if c.begun++; c.begun > c.awaited() {
			p := prompt{Request: usage.Opaque(), estimated: true}
			p.Stream = true
			c.add(c.account.reserveNow(p))
		}
		return false
	case "response.completed", "response.done", "response.failed", "response.incomplete", "interaction.completed", "interaction.cancelled":
		c.begun = max(c.begun-1, 0)
	case "error":
		if c.begun >= c.awaited() {
			return false // the error is not about a waiting prompt
		}
		how = unserved
	default:
		// Gemini's Interactions repeat running totals. Any other figures end a reply.
		if reading.Tokens == (usage.Tokens{}) || strings.HasPrefix(event, "step.") || strings.HasPrefix(event, "interaction.") {
			if c.current == nil {
				c.scanner = usage.Scanner{}
			}
			return false
		}
	}
	if t := c.current; t != nil {
		c.mu.Lock()
		c.reservations = slices.DeleteFunc(c.reservations, func(other *reservation) bool { return other == t })
		c.mu.Unlock()
		t.close(how)
	}
	c.scanner, c.current = usage.Scanner{}, nil
	return true
}

// close ends the replies that are still awaited.
func (c *conversation) close() {
	c.mu.Lock()
	defer c.mu.Unlock()
	for _, t := range c.reservations {
		t.close(cutShort)
	}
	c.reservations, c.closed = nil, true
}
