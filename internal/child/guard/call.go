package guard

import (
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/trapped"
)

// call is a system call that the guard is making for a thread of the workload's, or for a
// file helper. It is reused for one call after another.
type call struct {
	trapped.Caller
	guard *Guard
	// opened is the descriptor that the call returns, if any.
	opened *opened
	// places are the paths that the call has resolved.
	places []*place
	// locked are the directories that the call has locked against other sandboxes' guards.
	locked []string
}

func (g *Guard) newCall() *call { return &call{Caller: trapped.Caller{Proc: g.proc}, guard: g} }

// opened is a file that was opened for the caller, with the flags that the caller gave.
type opened struct{ fd, flags int }

func (o *opened) close() {
	if o.fd >= 0 {
		_ = unix.Close(o.fd)
	}
	o.fd = -1
}

// finish releases what the call has opened and locked, so that c can serve the next call.
func (c *call) finish() {
	for _, p := range c.places {
		if p.override == nil {
			c.guard.journal.Note(p.path, p.dir, &p.host)
		}
	}
	c.guard.journal.EndCall(c.opened != nil)
	if c.opened != nil {
		c.opened.close()
	}
	c.EndCall()
	clear(c.places)
	c.opened, c.places, c.locked = nil, c.places[:0], nil
}

// takeUmask sets the guard's umask to the caller's. The guard cannot mask the mode itself, because
// a default ACL overrides the umask.
func (c *call) takeUmask() (err error) {
	mask := 0
	if c.TID != 0 {
		if mask, err = c.Status("Umask", 0, 8); err != nil {
			return err
		}
	}
	c.guard.setUmask(mask)
	return nil
}

func (g *Guard) setUmask(mask int) {
	if mask != g.umask {
		unix.Umask(mask)
		g.umask = mask
	}
}
