package mux

import (
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

var buffers = sync.Pool{New: func() any { return new([MaxPayload]byte) }}

// ReadOnce waits until a non-blocking file has data, and passes one read of it to use, which must not keep it.
// It holds no buffer while it waits.
func ReadOnce(file *os.File, use func([]byte) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	var buffer *[MaxPayload]byte
	var n int
	if waitErr := raw.Read(func(fd uintptr) bool {
		buffer, _ = buffers.Get().(*[MaxPayload]byte)
		for n, err = unix.Read(int(fd), buffer[:]); errors.Is(err, unix.EINTR); {
			n, err = unix.Read(int(fd), buffer[:])
		}
		if errors.Is(err, unix.EAGAIN) {
			buffers.Put(buffer)
			return false
		}
		return true
	}); waitErr != nil {
		return waitErr
	}
	defer buffers.Put(buffer)
	switch {
	case err != nil:
		return err
	case n == 0:
		return io.EOF
	}
	return use(buffer[:n])
}

// From sends what a non-blocking file has, a frame for each read, and at its end calls End.
func (c *Channel) From(file *os.File) (err error) {
	for err == nil {
		err = ReadOnce(file, func(p []byte) error {
			_, err := c.Write(p)
			return err
		})
	}
	if !errors.Is(err, io.EOF) {
		return err
	}
	c.End()
	return nil
}

// To writes each frame to file, until the peer's End.
func (c *Channel) To(file io.Writer) error {
	for {
		frame, err := c.Receive()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			_, err = file.Write(frame)
		}
		if err != nil {
			return err
		}
	}
}

// Join copies between the channel and a non-blocking socket, keeping packets whole, until both directions are
// over. It closes the channel, and reports whether the peer's data came to its End.
func (c *Channel) Join(socket *os.File) (ended bool) {
	sent := make(chan struct{})
	go func() {
		defer close(sent)
		if err := c.From(socket); err != nil && !errors.Is(err, ErrClosed) {
			c.Close()
		}
	}()
	err := c.To(socket)
	if err == nil {
		_ = Control(socket, func(fd int) error { return unix.Shutdown(fd, unix.SHUT_WR) }) // It fails if the other end is gone.
	}
	// A server may answer and close without reading everything, so a failed write waits for the answer too.
	select {
	case <-sent:
	case <-c.done:
	}
	c.Close()
	_ = socket.SetReadDeadline(time.Now())
	<-sent
	return !errors.Is(err, ErrClosed)
}

// Control calls fn with the descriptor of a file, and leaves the file non-blocking.
func Control(file *os.File, fn func(fd int) error) error {
	raw, err := file.SyscallConn()
	if err != nil {
		return err
	}
	if closed := raw.Control(func(fd uintptr) { err = fn(int(fd)) }); closed != nil {
		return closed
	}
	return err
}

// Connect returns a non-blocking socket that is connected to an address.
func Connect(family, kind int, address unix.Sockaddr, timeout time.Duration) (*os.File, error) {
	fd, err := unix.Socket(family, kind|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if kind == unix.SOCK_STREAM {
		SendAtOnce(fd)
	}
	err = unix.Connect(fd, address)
	socket := os.NewFile(uintptr(fd), "socket")
	if errors.Is(err, unix.EINPROGRESS) || errors.Is(err, unix.EINTR) {
		err = awaitConnection(socket, timeout)
	}
	if err != nil {
		_ = socket.Close()
		return nil, err
	}
	return socket, nil
}

func awaitConnection(socket *os.File, timeout time.Duration) error {
	raw, err := socket.SyscallConn()
	if err != nil {
		return err
	}
	_ = socket.SetWriteDeadline(time.Now().Add(timeout))
	if waitErr := raw.Write(func(fd uintptr) bool {
		if n, _ := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLOUT}}, 0); n <= 0 { //nolint:gosec // A descriptor is a C int.
			return false
		}
		var code int
		if code, err = unix.GetsockoptInt(int(fd), unix.SOL_SOCKET, unix.SO_ERROR); code != 0 {
			err = unix.Errno(code)
		}
		return true
	}); waitErr != nil {
		return waitErr
	}
	return errors.Join(err, socket.SetWriteDeadline(time.Time{}))
}

// SendAtOnce keeps a TCP socket from delaying small writes. Other sockets are unchanged.
func SendAtOnce(fd int) { _ = unix.SetsockoptInt(fd, unix.IPPROTO_TCP, unix.TCP_NODELAY, 1) }

// Hangup closes a connection, with a reset unless it has ended in order.
func Hangup(socket *os.File, inOrder bool) {
	if !inOrder {
		// Without it, the connection is only closed.
		_ = Control(socket, func(fd int) error {
			return unix.SetsockoptLinger(fd, unix.SOL_SOCKET, unix.SO_LINGER, &unix.Linger{Onoff: 1})
		})
	}
	_ = socket.Close()
}
