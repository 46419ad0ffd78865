package access

import (
	"context"
	"sync"

	"golang.org/x/sync/semaphore"
)

// Counter counts what each of many holders has. A holder's limit must be the same in every
// call. The zero value is ready.
type Counter struct {
	mu      sync.Mutex
	holders map[string]*holder
}

type holder struct {
	*semaphore.Weighted
	// users counts those who hold or wait. Counter.mu guards it.
	users int
}

// Take counts one more for name, unless it has limit already.
func (c *Counter) Take(name string, limit int64) (release func(), ok bool) {
	return c.acquire(name, limit, func(h *holder) bool { return h.TryAcquire(1) })
}

// Wait is Take, but waits for its turn until ctx ends.
func (c *Counter) Wait(ctx context.Context, name string, limit int64) (release func(), _ error) {
	release, ok := c.acquire(name, limit, func(h *holder) bool { return h.Acquire(ctx, 1) == nil })
	if !ok {
		return nil, ctx.Err()
	}
	return release, nil
}

func (c *Counter) acquire(name string, limit int64, acquire func(*holder) bool) (release func(), ok bool) {
	c.mu.Lock()
	if c.holders == nil {
		c.holders = map[string]*holder{}
	}
	if c.holders[name] == nil {
		c.holders[name] = &holder{Weighted: semaphore.NewWeighted(limit)}
	}
	h := c.holders[name]
	h.users++
	c.mu.Unlock()
	leave := func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if h.users--; h.users == 0 {
			delete(c.holders, name)
		}
	}
	if !acquire(h) {
		leave()
		return nil, false
	}
	return func() {
		h.Release(1)
		leave()
	}, true
}
