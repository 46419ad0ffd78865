package guard

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/trapped"
	"github.com/cordon/cordon/internal/child/notify"
)

// Listens reports whether Start takes the one seccomp listener that a sandbox can have. g may be nil.
func (g *Guard) Listens() bool { return g != nil && g.guardsWrites() }

// serveTraps answers the workload's calls for as long as init lives.
func (g *Guard) serveTraps() {
	g.listener.WakeSynchronously()
	c := g.newCall()
	for {
		trap, err := g.listener.Receive()
		if errors.Is(err, unix.ENOENT) || errors.Is(err, unix.EINTR) {
			continue
		} else if err != nil {
			fail(os.NewSyscallError("receive a system call", err))
		}
		if g.Forbids(int(trap.TID), int(trap.Number), trap.Args) {
			g.listener.Fail(&trap, unix.EPERM)
			continue
		}
		c.TID = int(trap.TID)
		g.mu.Lock()
		c.respond(&trap, c.emulate(int(trap.Number), trap.Args))
		c.finish()
		g.mu.Unlock()
	}
}

// respond ends a trapped call with the outcome of its emulation.
func (c *call) respond(trap *notify.Call, err error) {
	listener, result := c.guard.listener, 0
	if err == nil && c.opened != nil {
		result, err = listener.AddFile(trap, c.opened.fd, c.opened.flags)
		// Close the guard's copy before answering, or running a program just after writing it could fail with ETXTBSY.
		c.opened.close()
	}
	switch {
	case errors.Is(err, trapped.ErrPass):
		listener.Continue(trap)
	case err != nil:
		listener.Fail(trap, errnoOf(err))
	default:
		listener.Return(trap, result)
	}
}

// fail ends init, and with it the sandbox.
func fail(err error) {
	fmt.Fprintln(os.Stderr, "guard:", err)
	os.Exit(1)
}

func errnoOf(err error) unix.Errno {
	if errno, ok := errors.AsType[unix.Errno](err); ok {
		return errno
	}
	return unix.EIO
}
