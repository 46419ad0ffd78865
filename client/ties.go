package client

import (
	"context"
	"errors"
	"sync"

	"google.golang.org/grpc/connectivity"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// ties are the sandboxes that end with a client. A restart of the supervisor
// cuts its connection, so the client claims them again on the next one.
type ties struct {
	// ids has each one's lifeline.
	ids   sync.Map
	watch sync.Once
}

// tie notes a sandbox whose launch began after so many connections.
func (c *Client) tie(ctx context.Context, id string, connections uint64) {
	if c.patience <= 0 {
		return
	}
	c.renewLifeline(id)
	seen := c.connections.Load()
	c.ties.watch.Do(func() { go c.keepTies(seen) })
	if seen > max(connections, 1) {
		c.reclaim(ctx, id)
	}
}

// keepTies keeps the client connected, whether or not it has a call to make,
// until Close.
func (c *Client) keepTies(seen uint64) {
	for ctx := context.Background(); ; {
		state, latest := c.conn.GetState(), c.connections.Load()
		switch {
		case state == connectivity.Shutdown:
			return
		case state == connectivity.Idle:
			c.conn.Connect()
		case state == connectivity.Ready && latest != seen:
			seen = latest
			for id := range c.ties.ids.Range {
				c.reclaim(ctx, id.(string))
			}
			continue
		}
		c.conn.WaitForStateChange(ctx, state)
	}
}

// reclaim is best effort. If it fails, the sandbox ends and its next call says why.
func (c *Client) reclaim(ctx context.Context, id string) {
	resp, err := c.rpc.Get(ctx, &cordonv1.GetRequest{Sandbox: id, Reclaim: true})
	if resp.GetSandbox().GetEndTime() != nil || errors.Is(c.translate(ctx, err), ErrSandboxNotFound) {
		c.ties.ids.Delete(id)
	} else if err == nil {
		c.renewLifeline(id)
	}
}

// renewLifeline opens one for a tied sandbox, unless it has one. The supervisor
// hangs up when the sandbox ends.
func (c *Client) renewLifeline(id string) {
	if l, ok := c.ties.ids.Load(id); !ok || l.(*lifeline).ended() {
		c.ties.ids.Store(id, c.openLifeline(c.open, id, "sandbox"))
	}
}
