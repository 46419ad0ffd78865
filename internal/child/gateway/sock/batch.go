package sock

import (
	"io"
	"net"
	"sync"
	"time"
)

const (
	// bulkBytes is the size from which a read is taken for part of a transfer.
	bulkBytes = 4 << 10
	// batchBytes is the most that is read or written at once.
	batchBytes = 256 << 10
)

// Batcher makes connections for use beneath TLS, which reads and writes one record of 16 KiB
// at a time. The zero value is ready.
type Batcher struct{ buffers sync.Pool }

func (b *Batcher) get() *[batchBytes]byte {
	if buffer, ok := b.buffers.Get().(*[batchBytes]byte); ok {
		return buffer
	}
	return new([batchBytes]byte)
}

// Wrap returns a TCP connection that makes fewer system calls, and none that involves the scheduler. What
// is written is sent as soon as the writer has nothing else to do. Close drops what is unsent, so
// set a write deadline first, as package tls does: that waits for it. It waits past the deadline only if
// patient is set, for a peer that may take its time to read the end of a reply.
func (b *Batcher) Wrap(conn net.Conn, patient bool) (net.Conn, error) {
	socket, err := New(conn.(handle))
	return &batchConn{Conn: conn, socket: socket, batcher: b, patient: patient}, err
}

type batchConn struct {
	net.Conn
	socket  *Socket
	batcher *Batcher
	patient bool

	// input is not nil while reads are full. unread is the part of it that is yet to be returned.
	input  *[batchBytes]byte
	unread []byte

	writing sync.Mutex
	// pending is nil, or is a buffer that a goroutine is about to send.
	pending  []byte
	writeErr error
}

func (c *batchConn) Write(p []byte) (int, error) {
	c.writing.Lock()
	defer c.writing.Unlock()
	if c.pending == nil {
		c.pending = c.batcher.get()[:0]
		go c.flush()
	}
	for rest := p; len(rest) > 0 && c.writeErr == nil; {
		n := min(len(rest), batchBytes-len(c.pending))
		if c.pending, rest = append(c.pending, rest[:n]...), rest[n:]; len(rest) > 0 {
			c.send()
		}
	}
	if c.writeErr != nil {
		return 0, c.writeErr
	}
	return len(p), nil
}

// send writes what is pending. The caller holds writing.
func (c *batchConn) send() {
	if len(c.pending) > 0 && c.writeErr == nil {
		c.writeErr = c.socket.write(len(c.pending), func(fd, done int) (int, error) { return sysWrite(fd, c.pending[done:]) })
	}
	c.pending = c.pending[:0]
}

func (c *batchConn) flush() {
	c.writing.Lock()
	defer c.writing.Unlock()
	if c.send(); c.pending != nil {
		c.batcher.buffers.Put((*[batchBytes]byte)(c.pending[:batchBytes]))
		c.pending = nil
	}
}

func (c *batchConn) SetWriteDeadline(t time.Time) error {
	if !c.patient && time.Until(t) > 0 {
		_ = c.Conn.SetWriteDeadline(t) // its error is the next call's too
	}
	c.flush()
	return c.Conn.SetWriteDeadline(t)
}

func (c *batchConn) Read(p []byte) (n int, err error) {
	if c.input == nil {
		if n, err = c.receive(p); n == len(p) && n >= bulkBytes {
			c.input = c.batcher.get()
		}
		return n, err
	}
	if len(c.unread) == 0 {
		n, err = c.receive(c.input[:])
		c.unread = c.input[:n]
	}
	n = copy(p, c.unread)
	// A read that could have taken more has caught up with the sender.
	if c.unread = c.unread[n:]; len(c.unread) == 0 && n < len(p) {
		c.batcher.buffers.Put(c.input)
		c.input, c.unread = nil, nil
	}
	return n, err
}

// receive reads the socket once, and returns either bytes or an error.
func (c *batchConn) receive(p []byte) (int, error) {
	n, err := c.socket.ReadWith(func(fd int) (int, error) { return RawRead(fd, p) })
	if n == 0 && err == nil && len(p) > 0 {
		return 0, io.EOF
	}
	return n, err
}
