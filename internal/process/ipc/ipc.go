// Package ipc carries bounded, typed messages and descriptors between the
// supervisor and its children. Root reads through it, so it trusts nothing
// about the peer: sizes, descriptor counts and field names are all checked.
//
// A message is JSON, or what a Packer makes, cut into packets. The first starts
// with a zero byte and the message's length in 24 bits, and each later one with
// a one and its offset. The kernel moves a packet whole or not at all, so a
// supervisor can take over the socket of one that was killed at any moment: it
// loses only the message that was on its way.
package ipc

import (
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	opening, continuing = 0, 1

	headerSize = 4
	maxPacket  = 64 << 10
	// MaxBytes is the largest message that a header can describe.
	MaxBytes = 1<<24 - 1
	// MaxFiles is the most descriptors that the kernel passes in one message.
	MaxFiles = 253
)

// ErrProtocol marks a peer that broke the framing, a limit or the message type.
// The connection is of no further use.
var ErrProtocol = errors.New("protocol violation")

// Limits bound what Recv accepts.
type Limits struct {
	Bytes int
	Files int
}

// A Packer is a message with an encoding of its own, for where JSON costs too much.
type Packer interface {
	// Pack appends the message to buf.
	Pack(buf []byte) []byte
}

// An Unpacker reads what a Packer made, and may keep body.
type Unpacker interface {
	Unpack(body []byte) error
}

// Conn is one end of a connection. Send is safe for concurrent use; Recv
// belongs to one goroutine.
type Conn struct {
	file   *os.File
	raw    syscall.RawConn
	limits Limits
	sendMu sync.Mutex
	// control is the buffer for control messages, which carry descriptors.
	control []byte
}

// Pair returns a connection and the descriptor of its other end.
func Pair(limits Limits) (*Conn, *os.File, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, nil, fmt.Errorf("socketpair: %w", err)
	}
	peer := os.NewFile(uintptr(fds[1]), "ipc")
	conn, err := FromFD(fds[0], limits)
	if err != nil {
		return nil, nil, errors.Join(err, peer.Close())
	}
	return conn, peer, nil
}

// FromFD returns a Conn on one end of a Pair, and takes ownership of fd.
func FromFD(fd int, limits Limits) (*Conn, error) {
	unix.CloseOnExec(fd)
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(fmt.Errorf("ipc descriptor %d: %w", fd, err), unix.Close(fd))
	}
	return FromFile(os.NewFile(uintptr(fd), "ipc"), limits)
}

// FromFile returns a Conn on a socket that Conn.File once returned, and takes ownership of file.
func FromFile(file *os.File, limits Limits) (*Conn, error) {
	raw, err := file.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &Conn{file: file, raw: raw, limits: limits}, nil
}

// File returns the connection's socket, for handing to a keeper. The Conn still owns it.
func (c *Conn) File() *os.File { return c.file }

// Close ends the connection and wakes a blocked Send or Recv.
func (c *Conn) Close() error { return c.file.Close() }

// Descriptor returns the socket's descriptor number, for polling, or -1 after Close. The caller
// must not close the connection while it uses the number.
func (c *Conn) Descriptor() (fd int) {
	fd = -1
	_ = c.raw.Control(func(held uintptr) { fd = int(held) }) // It fails only once closed.
	return fd
}

// SetReadDeadline bounds Recv. After a timeout the connection must be closed.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.file.SetReadDeadline(t) }

// SetWriteDeadline bounds Send. After a timeout the connection must be closed.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.file.SetWriteDeadline(t) }

// Send writes one message with copies of files, which the caller must still close.
func (c *Conn) Send(message any, files ...*os.File) error {
	frame := make([]byte, headerSize, 512)
	if packer, ok := message.(Packer); ok {
		frame = packer.Pack(frame)
	} else if body, err := json.Marshal(message); err == nil {
		frame = append(frame, body...)
	} else {
		return err
	}
	size := len(frame) - headerSize
	if size > MaxBytes {
		return fmt.Errorf("a message of %d bytes is over the limit of %d", size, MaxBytes)
	}

	c.sendMu.Lock()
	defer c.sendMu.Unlock()
	return withFDs(files, nil, func(fds []int) error {
		var rights []byte
		if len(fds) > 0 {
			rights = unix.UnixRights(fds...)
		}
		binary.BigEndian.PutUint32(frame, uint32(size))
		for offset := 0; ; rights = nil {
			packet := frame[offset:min(offset+maxPacket, len(frame))]
			if err := c.writePacket(packet, rights); err != nil {
				return err
			}
			if offset += len(packet) - headerSize; offset == size {
				return nil
			}
			// The next header replaces bytes that have been sent.
			binary.BigEndian.PutUint32(frame[offset:], continuing<<24|uint32(offset))
		}
	})
}

func (c *Conn) writePacket(packet, rights []byte) error {
	var sendErr error
	err := c.raw.Write(func(fd uintptr) bool {
		for sendErr = unix.EINTR; errors.Is(sendErr, unix.EINTR); {
			sendErr = unix.Sendmsg(int(fd), packet, rights, nil, unix.MSG_NOSIGNAL)
		}
		return !errors.Is(sendErr, unix.EAGAIN)
	})
	if err != nil {
		return err
	}
	return os.NewSyscallError("sendmsg", sendErr)
}

// withFDs calls fn with the descriptor numbers of files, appended to fds. It keeps the files open
// meanwhile, so that a concurrent Close cannot free a number for reuse.
func withFDs(files []*os.File, fds []int, fn func([]int) error) error {
	if len(files) == 0 {
		return fn(fds)
	}
	raw, err := files[0].SyscallConn()
	if err != nil {
		return err
	}
	var fnErr error
	err = raw.Control(func(fd uintptr) { fnErr = withFDs(files[1:], append(fds, int(fd)), fn) })
	return errors.Join(err, fnErr)
}

// CloseAll closes descriptors whose contents no longer matter. It skips nil.
func CloseAll(files []*os.File) {
	for _, f := range files {
		if f != nil {
			_ = f.Close()
		}
	}
}
