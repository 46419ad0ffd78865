package sock

import (
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

const (
	// bufferSize is the size of a copy buffer. After a read this large, a stream tries splice.
	bufferSize = 32 << 10

	// Keep few pipes. They count against a per-user limit that the workload shares, past which
	// all the user's new pipes are tiny. A stream that gets no pipe is copied.
	maxPipes = 4
	pipeSize = 1 << 20
	pipeIdle = 250 * time.Millisecond
)

type buffer [bufferSize]byte

type bufferPool struct{ pool sync.Pool }

func (p *bufferPool) get() *buffer {
	if b, ok := p.pool.Get().(*buffer); ok {
		return b
	}
	return new(buffer)
}

func (p *bufferPool) put(b *buffer) { p.pool.Put(b) }

type pipe struct{ r, w int }

func (p *pipe) drain(fd, size int) (int, error) { return sysSplice(p.r, fd, size) }

func (p *pipe) close() { _, _ = unix.Close(p.r), unix.Close(p.w) }

// A pipePool lends empty pipes, and closes them soon after their last use.
type pipePool struct {
	mu      sync.Mutex
	idle    []*pipe
	open    int
	used    bool // since the last sweep
	sweeper *time.Timer
}

// fill splices up to limit bytes from a socket into a pipe, and returns the pipe if it got
// any. If no pipe is available, it returns nil, 0, nil.
func (p *pipePool) fill(fd int, limit int64) (*pipe, int, error) {
	lent := p.get()
	if lent == nil {
		return nil, 0, nil
	}
	n, err := sysSplice(fd, lent.w, int(min(limit, pipeSize)))
	if n <= 0 {
		p.put(lent, true)
		return nil, 0, err
	}
	return lent, n, nil
}

func (p *pipePool) get() *pipe {
	p.mu.Lock()
	defer p.mu.Unlock()
	if last := len(p.idle) - 1; last >= 0 {
		lent := p.idle[last]
		p.idle = p.idle[:last]
		return lent
	}
	var fds [2]int
	if p.open == maxPipes || unix.Pipe2(fds[:], unix.O_CLOEXEC|unix.O_NONBLOCK) != nil {
		return nil
	}
	p.open++
	_, _ = unix.FcntlInt(uintptr(fds[0]), unix.F_SETPIPE_SZ, pipeSize) // a small pipe is only slower
	return &pipe{fds[0], fds[1]}
}

func (p *pipePool) put(lent *pipe, empty bool) {
	p.mu.Lock()
	defer p.mu.Unlock()
	if !empty {
		lent.close()
		p.open--
		return
	}
	p.idle, p.used = append(p.idle, lent), true
	if p.sweeper == nil {
		p.sweeper = time.AfterFunc(pipeIdle, p.sweep)
	}
}

func (p *pipePool) sweep() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.used {
		p.used = false
		p.sweeper.Reset(pipeIdle)
		return
	}
	for _, idle := range p.idle {
		idle.close()
	}
	p.open -= len(p.idle)
	p.idle, p.sweeper = nil, nil
}

// closeDelay is how long a Closer gathers sockets.
const closeDelay = 10 * time.Millisecond

// A Closer closes the sockets of finished connections in batches. A Close after an idle
// period wakes the runtime's monitor thread, which adds a sixth to a connection's cost.
type Closer struct {
	mu      sync.Mutex
	sockets []*Socket
}

// Later closes sockets with the next batch.
func (c *Closer) Later(sockets []*Socket) {
	c.mu.Lock()
	defer c.mu.Unlock()
	if len(c.sockets) == 0 {
		time.AfterFunc(closeDelay, c.closeAll)
	}
	c.sockets = append(c.sockets, sockets...)
}

func (c *Closer) closeAll() {
	c.mu.Lock()
	sockets := c.sockets
	c.sockets = nil
	c.mu.Unlock()
	for _, s := range sockets {
		s.Close()
	}
}
