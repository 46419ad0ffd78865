package broker

import (
	"cmp"
	"context"
	"slices"
	"strings"
	"sync"

	"github.com/cordon/cordon/internal/child/broker/usage"
)

// A conversation charges the replies on one WebSocket to an account, each with a tab
// of its own. One goroutine calls prompt, and another read and endMessage.
type conversation struct {
	account *account
	// scanner has the reply that is being read, which is charged to current.
	scanner usage.Scanner
	current *tab
	// begun counts the replies that the server has announced and not ended.
	begun int

	mu   sync.Mutex
	tabs []*tab // of the replies that are awaited
	// unclaimed counts the bytes of the messages that the next reply will have read.
	unclaimed int
	closed    bool
}

// prompt returns once the workload's message may be sent.
func (c *conversation) prompt(ctx context.Context, message []byte) error {
	p := promptIn(message)
	c.mu.Lock()
	c.unclaimed += len(message)
	// A message of no known type, such as a piece of audio, is taken for a part of the
	// prompt that is under way.
	continues := p.Output == 0 || !p.Typed && !p.Limited && len(c.tabs) > 0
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

func (c *conversation) add(t *tab) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.closed {
		t.close(unserved)
		return
	}
	t.sent(c.unclaimed, true)
	c.tabs, c.unclaimed = append(c.tabs, t), 0
}

// awaited returns how many replies have yet to end.
func (c *conversation) awaited() int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return len(c.tabs)
}

// read takes a part of one of the server's messages.
func (c *conversation) read(p []byte) {
	c.scanner.Scan(p)
	reading := c.scanner.Reading()
	if c.current == nil {
		c.mu.Lock()
		if len(c.tabs) > 0 {
			// Replies may end in any order, so the larger reservations are kept longest.
			c.current = slices.MinFunc(c.tabs, func(a, b *tab) int { return cmp.Compare(a.prompt.bound(), b.prompt.bound()) })
		}
		c.mu.Unlock()
	}
	if c.current == nil && reading.Tokens != (usage.Tokens{}) {
		c.current = c.account.force(prompt{})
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
			c.add(c.account.force(p))
		}
		return false
	case "response.completed", "response.done", "response.failed", "response.incomplete", "interaction.completed", "interaction.cancelled":
		c.begun = max(c.begun-1, 0)
	case "error":
		if c.begun >= c.awaited() {
			return false // it refuses something other than a prompt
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
		c.tabs = slices.DeleteFunc(c.tabs, func(other *tab) bool { return other == t })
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
	for _, t := range c.tabs {
		t.close(cutShort)
	}
	c.tabs, c.closed = nil, true
}
