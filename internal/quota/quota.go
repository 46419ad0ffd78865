// Package quota counts what each caller holds. It is pure.
package quota

import (
	"sync"

	"github.com/cordon/cordon/internal/errdefs"
)

// Counter counts one kind of thing by uid. The zero value is ready.
type Counter struct {
	mu   sync.Mutex
	held map[uint32]int
}

// Take counts one more for uid, unless it holds limit already. key names the
// quota under per_caller in the config. release may be called more than once.
func (c *Counter) Take(uid uint32, limit int, key string) (release func(), err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if c.held[uid] >= limit {
		return nil, errdefs.New(errdefs.QuotaExceeded, "",
			"uid %d is at its limit of %d %s; end some, or ask the operator to raise per_caller.%s", uid, limit, key, key)
	}
	if c.held == nil {
		c.held = map[uint32]int{}
	}
	c.held[uid]++
	return sync.OnceFunc(func() {
		c.mu.Lock()
		defer c.mu.Unlock()
		if c.held[uid]--; c.held[uid] == 0 {
			delete(c.held, uid)
		}
	}), nil
}
