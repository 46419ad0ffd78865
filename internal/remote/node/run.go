package node

import (
	"context"
	"time"

	"github.com/cordon/cordon/internal/remote/keys"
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

// followKeys fits each running sandbox to its key's ceiling, unless it has been fitted to that very ceiling.
func (n *Node) followKeys(ctx context.Context) {
	current := map[string]*keys.Key{}
	for _, key := range n.Keys.All() {
		current[key.ID] = key
	}
	var stale []*Sandbox
	n.mu.Lock()
	for _, known := range n.known {
		if !known.latest.Paused() && known.ceiling != ceilingOf(current[known.latest.Owner]) {
			stale = append(stale, known.latest)
		}
	}
	n.mu.Unlock()
	for _, sandbox := range stale {
		if ctx.Err() != nil {
			return
		}
		key := current[sandbox.Owner]
		_, err := n.change(ctx, sandbox, func(ctx context.Context, now *Sandbox) error {
			if now.Paused() {
				return nil // A resume fits it.
			}
			return fitCeiling(ctx, key, now)
		})
		if err != nil {
			n.Log.Warn("cannot fit a sandbox to its key's network ceiling", "sandbox", sandbox.ID, "error", err)
			continue
		}
		n.noteCeiling(sandbox, key)
	}
}

func (n *Node) noteCeiling(sandbox *Sandbox, key *keys.Key) {
	n.mu.Lock()
	defer n.mu.Unlock()
	sandbox.entry.ceiling = ceilingOf(key)
}

// ceilingOf names the ceiling of a key, which is nil if it has been removed.
func ceilingOf(key *keys.Key) string {
	if key == nil {
		return "removed"
	}
	return key.Network.String()
}
