package sock

import (
	"errors"
	"io"

	"golang.org/x/sys/unix"
)

// ErrWrite means that writing to the receiver failed, as opposed to reading from the sender.
var ErrWrite = errors.New("the receiver is gone")

// A Pump reads TCP streams, in buffers and pipes that they all share. The zero Pump is
// ready, and is safe for concurrent use.
type Pump struct {
	buffers bufferPool
	pipes   pipePool
}

// A Chunk is the Size bytes that one read returned. They are in Data, or in a pipe.
type Chunk struct {
	Data []byte
	pipe *pipe
	Size int
}

// Run reads from the socket and calls deliver with each chunk. It returns io.EOF after a
// clean end. unseen says how many more bytes need no inspection, and so may be spliced.
// Run holds a buffer or a pipe only while there are bytes in it.
func (p *Pump) Run(from *Socket, unseen func() int64, deliver func(Chunk) error) error {
	buffers, pipes := &p.buffers, &p.pipes
	for bulk := false; ; {
		var c Chunk
		var buffer *buffer
		size, err := from.ReadWith(func(fd int) (n int, err error) {
			if limit := unseen(); bulk && limit >= bufferSize {
				// Unless splice moves bytes or fails, fall back to read, which unlike splice gets past TCP
				// urgent data.
				if c.pipe, n, err = pipes.fill(fd, limit); n > 0 || err != nil && !errors.Is(err, unix.EAGAIN) {
					return n, err
				}
			}
			buffer = buffers.get()
			if n, err = RawRead(fd, buffer[:]); n <= 0 {
				buffers.put(buffer)
			}
			return n, err
		})
		switch {
		case err != nil:
			return err
		case size == 0 && from.endedCleanly():
			return io.EOF
		case size == 0:
			return unix.ECONNRESET
		}
		c.Size, bulk = size, size >= bufferSize
		if c.pipe != nil {
			err = deliver(c)
			pipes.put(c.pipe, err == nil)
		} else {
			c.Data = buffer[:size]
			err = deliver(c)
			buffers.put(buffer)
		}
		if err != nil {
			return err
		}
	}
}

// Send writes the chunk to a socket. Its only error is ErrWrite.
func (c Chunk) Send(to *Socket) error {
	err := to.write(c.Size, func(fd, done int) (int, error) {
		if c.pipe != nil {
			return c.pipe.drain(fd, c.Size-done)
		}
		return sysWrite(fd, c.Data[done:c.Size])
	})
	if err != nil {
		return ErrWrite
	}
	return nil
}

// Spliced reports whether the chunk's bytes are in a pipe, where they cannot be inspected.
func (c Chunk) Spliced() bool { return c.pipe != nil }
