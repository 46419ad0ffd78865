package client

import (
	"context"
	"errors"
	"sync"

	"google.golang.org/grpc/connectivity"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// ownedSandboxes are the sandboxes that end with this client. A restart of the supervisor
// cuts the connection, so the client claims them again on the next one.
type ownedSandboxes struct {
	// ids maps each sandbox's id to its *lifeline.
	ids   sync.Map
	watch sync.Once
}

// own records a sandbox that ends with this client. connections is the count from before
// its launch, which shows whether the connection has been replaced since.
func (c *Client) own(ctx context.Context, id string, connections uint64) {
	if c.reconnectWait <= 0 {
		return
	}
	c.renewLifeline(id)
	seen := c.connections.Load()
	c.owned.watch.Do(func() { go c.keepOwned(seen) })
	if seen > max(connections, 1) {
		c.renewOwnership(ctx, id)
	}
}

// keepOwned keeps the client connected until Close, and claims its sandboxes again after
// each reconnection. seen is the count of connections so far.
func (c *Client) keepOwned(seen uint64) {
	for ctx := context.Background(); ; {
		state, latest := c.conn.GetState(), c.connections.Load()
		switch {
		case state == connectivity.Shutdown:
			return
		case state == connectivity.Idle:
			c.conn.Connect()
		case state == connectivity.Ready && latest != seen:
			seen = latest
			for id := range c.owned.ids.Range {
				c.renewOwnership(ctx, id.(string))
			}
			continue
		}
		c.conn.WaitForStateChange(ctx, state)
	}
}

// renewOwnership tells the supervisor that a sandbox belongs to the present connection. If
// that fails the sandbox ends, and its next call says why.
func (c *Client) renewOwnership(ctx context.Context, id string) {
	resp, err := c.rpc.Get(ctx, &cordonv1.GetRequest{Sandbox: id, Reclaim: true})
	if resp.GetSandbox().GetEndTime() != nil || errors.Is(c.translate(ctx, err), ErrSandboxNotFound) {
		c.owned.ids.Delete(id)
	} else if err == nil {
		c.renewLifeline(id)
	}
}

// renewLifeline opens a lifeline for an owned sandbox, unless one is open. The supervisor
// closes it when the sandbox ends.
func (c *Client) renewLifeline(id string) {
	if l, ok := c.owned.ids.Load(id); !ok || l.(*lifeline).ended() {
		c.owned.ids.Store(id, c.openLifeline(c.open, id, "sandbox"))
	}
}
