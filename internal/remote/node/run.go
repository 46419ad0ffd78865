package node

import (
	"context"
	"time"
)

const (
	// keysInterval is how soon a change of a key's ceiling reaches its running sandboxes.
	keysInterval = time.Second
	// roundInterval is how often the sandboxes are listed, and their usage sampled.
	roundInterval = 10 * time.Second
)

// Run keeps the cache, the samples of usage and the sandboxes' policies up to date, until ctx ends.
func (n *Node) Run(ctx context.Context) {
	tick := time.NewTicker(keysInterval)
	defer tick.Stop()
	var lastRound time.Time
	for {
		if time.Since(lastRound) >= roundInterval || n.Ready() != nil {
			lastRound = time.Now()
			sandboxes, err := n.list(ctx, "")
			if err != nil && ctx.Err() == nil {
				n.Log.Warn("cannot list the sandboxes", "error", err)
			}
			for _, sandbox := range sandboxes {
				if !sandbox.Paused() {
					sandbox.keepSample(ctx)
				}
			}
		}
		n.followKeys(ctx)
		select {
		case <-tick.C:
		case <-ctx.Done():
			return
		}
	}
}
