package guard

import (
	"errors"
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/trapped"
	"github.com/cordon/cordon/internal/child/notify"
)

// Listens reports whether the guard's filter has the one seccomp listener that a sandbox can have. g may be nil.
func (g *Guard) Listens() bool { return g != nil && g.guardsWrites() }

// Answer makes a trapped call and ends it. It returns false, and leaves the call waiting, if the call
// concerns no guarded tree. Its thread must be in the guard's mount namespace, and able to trace the workload.
func (g *Guard) Answer(listener notify.Listener, trap *notify.Call) bool {
	g.mu.Lock()
	defer g.mu.Unlock()
	c := g.trapCall
	c.TID = int(trap.TID)
	defer c.finish()
	result, err := 0, c.emulate(int(trap.Number), trap.Args)
	if err == nil && c.opened != nil {
		result, err = listener.AddFile(trap, c.opened.fd, c.opened.flags)
		// Close the guard's copy before answering, or running a program just after writing it could fail with ETXTBSY.
		c.opened.close()
	}
	switch {
	case errors.Is(err, trapped.ErrPass):
		return false
	case err != nil:
		listener.Fail(trap, errnoOf(err))
	default:
		listener.Return(trap, result)
	}
	return true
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
