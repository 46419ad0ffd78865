// Package ipc carries bounded, typed messages and descriptors between the
// supervisor and its children. Root reads through it, so it trusts nothing
// about the peer: sizes, descriptor counts and field names are all checked.
//
// A frame is a zero byte, a 24-bit length and that many bytes of JSON.
package ipc

import (
	"bytes"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

const (
	headerSize = 4
	// MaxBytes is the largest message that a frame can hold.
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

// Conn is one end of a connection. Send is safe for concurrent use; Recv
// belongs to one goroutine.
type Conn struct {
	file   *os.File
	raw    syscall.RawConn
	limits Limits
	sendMu sync.Mutex
}

// Pair returns a connection and the descriptor of its other end.
func Pair(limits Limits) (*Conn, *os.File, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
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

// FromFD takes ownership of a connected stream socket.
func FromFD(fd int, limits Limits) (*Conn, error) {
	unix.CloseOnExec(fd)
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(fmt.Errorf("ipc descriptor %d: %w", fd, err), unix.Close(fd))
	}
	file := os.NewFile(uintptr(fd), "ipc")
	raw, err := file.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, file.Close())
	}
	return &Conn{file: file, raw: raw, limits: limits}, nil
}

// Close ends the connection and wakes a blocked Send or Recv.
func (c *Conn) Close() error { return c.file.Close() }

// SetReadDeadline bounds Recv. After a timeout the connection must be closed.
func (c *Conn) SetReadDeadline(t time.Time) error { return c.file.SetReadDeadline(t) }

// SetWriteDeadline bounds Send. After a timeout the connection must be closed.
func (c *Conn) SetWriteDeadline(t time.Time) error { return c.file.SetWriteDeadline(t) }

// Send writes one message with copies of files, which stay the caller's to close.
func (c *Conn) Send(message any, files ...*os.File) error {
	body, err := json.Marshal(message)
	if err != nil {
		return err
	}
	if len(body) > MaxBytes {
		return fmt.Errorf("a message of %d bytes is over the limit of %d", len(body), MaxBytes)
	}
	frame := binary.BigEndian.AppendUint32(make([]byte, 0, headerSize+len(body)), uint32(len(body)))
	frame = append(frame, body...)

	c.sendMu.Lock()
	defer c.sendMu.Unlock()
	return withFDs(files, nil, func(fds []int) error {
		var rights []byte
		if len(fds) > 0 {
			rights = unix.UnixRights(fds...)
		}
		var sendErr error
		err := c.raw.Write(func(fd uintptr) bool {
			for len(frame) > 0 {
				n, err := unix.SendmsgN(int(fd), frame, rights, nil, unix.MSG_NOSIGNAL)
				switch {
				case err == nil:
					frame, rights = frame[n:], nil
				case errors.Is(err, unix.EAGAIN):
					return false
				case !errors.Is(err, unix.EINTR):
					sendErr = os.NewSyscallError("sendmsg", err)
					return true
				}
			}
			return true
		})
		return errors.Join(err, sendErr)
	})
}

// withFDs pins every file while fn runs, so that a concurrent Close cannot
// make a number stand for somebody else's descriptor.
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

// Recv reads one message into the value that message points to, and returns
// the descriptors that came with it. It returns io.EOF once the peer is gone.
func (c *Conn) Recv(message any) ([]*os.File, error) {
	var files []*os.File
	if err := c.recv(message, &files); err != nil {
		CloseAll(files)
		return nil, err
	}
	return files, nil
}

func (c *Conn) recv(message any, files *[]*os.File) error {
	var header [headerSize]byte
	if err := c.fill(header[:], files); err != nil {
		return err
	}
	if header[0] != 0 {
		return fmt.Errorf("%w: the peer wrote %q", ErrProtocol, append(header[:], c.lastWords()...))
	}
	size := int(binary.BigEndian.Uint32(header[:]))
	if size > c.limits.Bytes {
		return fmt.Errorf("%w: a message of %d bytes, over the limit of %d", ErrProtocol, size, c.limits.Bytes)
	}
	body := make([]byte, size)
	if err := c.fill(body, files); err != nil {
		return err
	}
	decoder := json.NewDecoder(bytes.NewReader(body))
	decoder.DisallowUnknownFields()
	if err := decoder.Decode(message); err != nil {
		return fmt.Errorf("%w: %q", ErrProtocol, err.Error())
	}
	return nil
}

// lastWords collects text that is not a frame. A child's stderr is this
// socket, so this is how its crash report reaches the log.
func (c *Conn) lastWords() []byte {
	text := make([]byte, 4096)
	if c.file.SetReadDeadline(time.Now().Add(100*time.Millisecond)) != nil {
		return nil
	}
	n, _ := io.ReadFull(c.file, text)
	return text[:n]
}

func (c *Conn) fill(buf []byte, files *[]*os.File) error {
	// With no room for descriptors the kernel discards them and sets MSG_CTRUNC.
	var control []byte
	if c.limits.Files > 0 {
		control = make([]byte, unix.CmsgSpace(4*c.limits.Files))
	}
	for len(buf) > 0 {
		var n, controlLen, flags int
		var recvErr error
		if err := c.raw.Read(func(fd uintptr) bool {
			n, controlLen, flags, _, recvErr = unix.Recvmsg(int(fd), buf, control, unix.MSG_CMSG_CLOEXEC)
			return !errors.Is(recvErr, unix.EAGAIN)
		}); err != nil {
			return err
		}
		switch {
		case errors.Is(recvErr, unix.EINTR):
			continue
		case errors.Is(recvErr, unix.ECONNRESET), recvErr == nil && n == 0:
			return io.EOF
		case recvErr != nil:
			return os.NewSyscallError("recvmsg", recvErr)
		}
		if err := appendRights(files, control[:controlLen]); err != nil {
			return err
		}
		if flags&unix.MSG_CTRUNC != 0 || len(*files) > c.limits.Files {
			return fmt.Errorf("%w: more than %d descriptors, or no room for them", ErrProtocol, c.limits.Files)
		}
		buf = buf[n:]
	}
	return nil
}

func appendRights(files *[]*os.File, control []byte) error {
	messages, err := unix.ParseSocketControlMessage(control)
	if err != nil {
		return err
	}
	for i := range messages {
		fds, err := unix.ParseUnixRights(&messages[i])
		if err != nil {
			return err
		}
		for _, fd := range fds {
			*files = append(*files, os.NewFile(uintptr(fd), "received"))
		}
	}
	return nil
}

// CloseAll closes descriptors whose contents no longer matter. It skips nil.
func CloseAll(files []*os.File) {
	for _, f := range files {
		if f != nil {
			_ = f.Close()
		}
	}
}
