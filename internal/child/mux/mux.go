// Package mux carries many channels over the one socket between a gVisor sandbox's guest and its
// bridge. It runs without the host's root, and the bridge's end trusts nothing of the guest's.
//
// A packet is a frame: a kind, a channel's number and a payload. Each channel has its own window, so
// one that is not read holds up no other. Only the bridge opens channels, numbered upwards from
// the control channel, 0.
//
// A bridge begins with a hello. A guest that gets a second one has been restored from a checkpoint: it
// ends the old session and begins another. The bridge drops all frames before the guest's own hello.
package mux

import (
	"encoding/binary"
	"errors"
	"fmt"
	"os"
	"sync"
)

// The kinds of frame.
const (
	hello = iota + 1
	data
	// credit widens the sender's window by the number in its payload.
	credit
	// end follows a channel's last data in one direction, and reset says that its sender has closed the channel.
	end
	reset
)

const (
	headerSize = 9
	// MaxPayload is the most that a frame holds.
	MaxPayload = 64 << 10
	// Window is the most that a channel has on its way in one direction.
	Window = 256 << 10
	// frameCost is charged to the window for each frame, which bounds the number of small ones.
	frameCost = 64
)

var (
	// ErrClosed is the error of a channel that either side has closed, or whose session is over.
	ErrClosed   = errors.New("the channel is closed")
	errProtocol = errors.New("a malformed frame")
)

// link is the socket, which outlasts a guest's sessions.
type link struct {
	socket *os.File
	// writing guards frame, and is held while a session ends, so that none of its frames follows the next hello.
	writing sync.Mutex
	frame   []byte
}

// Session is the channels between one bridge and a guest.
type Session struct {
	*link
	// accepts is set at the guest's end.
	accepts bool
	over    bool

	mu       sync.Mutex
	channels map[uint64]*Channel
	// next is the first number that no channel has had.
	next uint64
	// stopped is over, for those who hold mu.
	stopped bool
}

func begin(l *link, accepts bool) (*Session, error) {
	s := &Session{link: l, accepts: accepts, channels: map[uint64]*Channel{}}
	s.Open()
	return s, s.write(hello, 0, nil)
}

// Dial begins the bridge's session on a non-blocking socket. The caller must call Run.
func Dial(socket *os.File) (*Session, error) { return begin(&link{socket: socket}, false) }

// Run receives the frames of a session that Dial began, until the socket fails or the guest breaks the protocol.
func (s *Session) Run() error {
	defer s.stop()
	greeted := false
	return s.receive(func(kind byte, id uint64, payload []byte) error {
		if !greeted {
			greeted = kind == hello
			return nil
		}
		return s.deliver(kind, id, payload)
	})
}

// Accept is the guest's end. It passes each session to begun, which must not block, and returns when the socket fails.
func Accept(socket *os.File, begun func(*Session)) error {
	l := &link{socket: socket}
	var s *Session
	defer func() { s.stop() }()
	return l.receive(func(kind byte, id uint64, payload []byte) (err error) {
		if kind != hello && s != nil {
			return s.deliver(kind, id, payload)
		}
		s.stop()
		if s, err = begin(l, true); err == nil {
			begun(s)
		}
		return err
	})
}

func (l *link) receive(handle func(kind byte, id uint64, payload []byte) error) error {
	frame := make([]byte, headerSize+MaxPayload+1)
	for {
		n, err := l.socket.Read(frame)
		switch {
		case err != nil:
			return err
		case n < headerSize || n == len(frame):
			return errProtocol
		}
		if err := handle(frame[0], binary.BigEndian.Uint64(frame[1:]), frame[headerSize:n]); err != nil {
			return err
		}
	}
}

func (s *Session) write(kind byte, id uint64, payload []byte) error {
	s.writing.Lock()
	defer s.writing.Unlock()
	if s.over {
		return ErrClosed
	}
	s.frame = append(binary.BigEndian.AppendUint64(append(s.frame[:0], kind), id), payload...)
	if _, err := s.socket.Write(s.frame); err != nil {
		return fmt.Errorf("%w: %w", ErrClosed, err)
	}
	return nil
}

func (s *Session) deliver(kind byte, id uint64, payload []byte) error {
	if kind < data || kind > reset {
		return errProtocol
	}
	if c := s.Channel(id); c != nil {
		return c.deliver(kind, payload)
	}
	return nil // It has been closed here.
}

// stop ends the session, which may be nil.
func (s *Session) stop() {
	if s == nil {
		return
	}
	s.mu.Lock()
	s.stopped = true
	for _, c := range s.channels {
		c.hangUp()
	}
	s.mu.Unlock()
	if s.accepts {
		s.writing.Lock()
		defer s.writing.Unlock()
		s.over = true
	}
}

// Open returns a new channel, for the bridge to name in a request. Both sides must close it.
func (s *Session) Open() *Channel {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.add()
}

// add makes the next channel. The caller holds mu.
func (s *Session) add() *Channel {
	c := &Channel{session: s, ID: s.next, credit: Window, room: Window, done: make(chan struct{})}
	c.changed.L = &c.mu
	if s.channels[c.ID] = c; s.stopped {
		c.hangUp()
	}
	s.next++
	return c
}

// Channel returns the channel with a number, or nil if it has been closed here.
func (s *Session) Channel(id uint64) *Channel {
	s.mu.Lock()
	defer s.mu.Unlock()
	// A channel's frames can overtake the request that names it.
	for s.accepts && s.next <= id {
		s.add()
	}
	return s.channels[id]
}
