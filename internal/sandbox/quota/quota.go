// Package quota counts what each caller holds. It is pure.
package quota

import (
	"sync"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// Counter counts one kind of thing by uid. The zero value is ready.
type Counter struct {
	mu   sync.Mutex
	held map[uint32]int
}

// Take counts one more for uid, unless it holds limit already. key names the
// quota under per_caller in the config. release may be called more than once.
func (c *Counter) Take(uid uint32, limit int, key string) (release func(), err error) {
	return c.TakeN(uid, 1, limit, key)
}

// TakeN is Take for n at once. Taking none always works.
func (c *Counter) TakeN(uid uint32, n, limit int, key string) (release func(), err error) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if n > 0 && n > limit-c.held[uid] {
		return nil, errdefs.New(errdefs.QuotaExceeded, "",
			"uid %d is at its limit of %d %s; end some, or ask the operator to raise per_caller.%s", uid, limit, key, key)
	}
	c.add(uid, n)
	return sync.OnceFunc(func() { c.Add(uid, -n) }), nil
}

// Add counts n more for uid, or fewer, whatever its limit, and returns the total.
func (c *Counter) Add(uid uint32, n int) int {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.add(uid, n)
}

func (c *Counter) add(uid uint32, n int) int {
	total := c.held[uid] + n
	if total == 0 {
		delete(c.held, uid)
		return 0
	}
	if c.held == nil {
		c.held = map[uint32]int{}
	}
	c.held[uid] = total
	return total
}
