package mux

import (
	"bytes"
	"encoding/binary"
	"io"
	"slices"
	"sync"
)

// A Channel carries frames both ways, in order. It has one reader and one writer at a time.
type Channel struct {
	ID      uint64
	session *Session

	mu      sync.Mutex
	changed sync.Cond
	queue   [][]byte
	// credit is what may yet be sent, and room what the peer may. owed has been read, and not yet credited.
	credit, room, owed int
	// arrived counts the bytes of all frames so far.
	arrived uint64
	// ended says that the peer has sent all its data, hungUp that nothing more can be sent, and closed that Close was called.
	ended, hungUp, closed bool
	done                  chan struct{}

	// unread is the rest of a frame, for Read.
	unread []byte
}

func (c *Channel) deliver(kind byte, payload []byte) error {
	if kind == reset {
		c.hangUp()
		return nil
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	defer c.changed.Broadcast()
	switch {
	case kind == end:
		c.ended = true
	case kind == credit && len(payload) == 4:
		c.credit = min(c.credit+int(binary.BigEndian.Uint32(payload)), Window)
	case kind == data && !c.ended && len(payload) > 0 && len(payload)+frameCost <= c.room:
		c.queue, c.room = append(c.queue, bytes.Clone(payload)), c.room-len(payload)-frameCost
		c.arrived += uint64(len(payload))
	default:
		return errProtocol
	}
	return nil
}

func (c *Channel) hangUp() {
	c.mu.Lock()
	defer c.mu.Unlock()
	if !c.hungUp {
		c.hungUp = true
		close(c.done)
		c.changed.Broadcast()
	}
}

// Done is closed once nothing more can be sent. Frames that have arrived can still be received.
func (c *Channel) Done() <-chan struct{} { return c.done }

// Arrived returns how many bytes the peer has sent, whether or not they have been received.
func (c *Channel) Arrived() uint64 {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.arrived
}

// Receive returns the next frame. After the last it returns io.EOF if the peer called End, and otherwise ErrClosed.
func (c *Channel) Receive() ([]byte, error) {
	// The frame before this one has been dealt with by now.
	c.mu.Lock()
	if owed := c.owed; owed >= Window/4 && !c.hungUp {
		c.owed, c.room = 0, c.room+owed
		c.mu.Unlock()
		_ = c.session.write(credit, c.ID, binary.BigEndian.AppendUint32(nil, uint32(owed))) // A failure ends the session.
		c.mu.Lock()
	}
	defer c.mu.Unlock()
	for len(c.queue) == 0 && !c.ended && !c.hungUp {
		c.changed.Wait()
	}
	switch {
	case c.closed:
	case len(c.queue) > 0:
		frame := c.queue[0]
		c.queue[0], c.queue, c.owed = nil, c.queue[1:], c.owed+len(frame)+frameCost
		return frame, nil
	case c.ended:
		return nil, io.EOF
	}
	return nil, ErrClosed
}

// Read implements io.Reader, for a channel whose frames have no meaning of their own.
func (c *Channel) Read(p []byte) (n int, err error) {
	if len(c.unread) == 0 {
		c.unread, err = c.Receive()
	}
	n = copy(p, c.unread)
	c.unread = c.unread[n:]
	return n, err
}

// Write sends p, in one frame if it has no more than MaxPayload bytes. It waits for the peer to make room.
func (c *Channel) Write(p []byte) (n int, _ error) {
	for frame := range slices.Chunk(p, MaxPayload) {
		if !c.spend(len(frame) + frameCost) {
			return n, ErrClosed
		}
		if err := c.session.write(data, c.ID, frame); err != nil {
			return n, err
		}
		n += len(frame)
	}
	return n, nil
}

func (c *Channel) spend(cost int) bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	for c.credit < cost && !c.hungUp {
		c.changed.Wait()
	}
	c.credit -= cost
	return !c.hungUp
}

// End tells the peer that all data has been sent.
func (c *Channel) End() {
	_ = c.session.write(end, c.ID, nil) // A failure ends the session.
}

// Close frees the channel, which may be nil. The peer can still receive what has been sent.
func (c *Channel) Close() {
	if c == nil {
		return
	}
	c.mu.Lock()
	tell := !c.hungUp
	c.closed, c.queue = true, nil
	c.mu.Unlock()
	c.hangUp()
	c.session.mu.Lock()
	delete(c.session.channels, c.ID)
	c.session.mu.Unlock()
	if tell {
		_ = c.session.write(reset, c.ID, nil) // A failure ends the session.
	}
}
