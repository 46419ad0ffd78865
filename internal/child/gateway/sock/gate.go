package sock

import (
	"errors"
	"sync"
	"sync/atomic"

	"golang.org/x/sys/unix"
)

var errShut = errors.New("the gate is shut")

// A Gate notices the reads of some sockets, and can stop them. What arrives then
// stays in the kernel, for this process or another. The zero Gate is open.
type Gate struct {
	// shut is held for reading during a read.
	shut sync.RWMutex
	used atomic.Bool
}

// WhileShut runs fn with no read in progress. It tells fn whether any has got something since the last call.
func (g *Gate) WhileShut(fn func(used bool)) {
	g.shut.Lock()
	defer g.shut.Unlock()
	fn(g.used.Swap(false))
}

func (g *Gate) read(s *Socket, call func(fd int) (int, error)) (int, error) {
	for {
		n, err := s.read(func(fd int) (int, error) {
			// To wait here would block the socket's Close.
			if !g.shut.TryRLock() {
				return 0, errShut
			}
			defer g.shut.RUnlock()
			n, err := call(fd)
			if !errors.Is(err, unix.EAGAIN) {
				g.used.Store(true)
			}
			return n, err
		})
		if !errors.Is(err, errShut) {
			return n, err
		}
		g.shut.RLock()
		g.shut.RUnlock() //nolint:staticcheck,gocritic // It only waits.
	}
}
