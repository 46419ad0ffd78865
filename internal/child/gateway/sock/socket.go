// Package sock has the gateway's sockets, and copies streams between them with as few
// system calls and buffers as it can. It knows no policy, and runs without privilege.
package sock

import (
	"errors"
	"io"
	"net"
	"net/netip"
	"os"
	"sync"
	"syscall"
	"time"

	"golang.org/x/sys/unix"
)

// acceptRetry is the pause after an accept has failed for lack of a resource.
const acceptRetry = 50 * time.Millisecond

// A handle is a descriptor in the runtime's poller: an *os.File or a net.Conn.
type handle interface {
	syscall.Conn
	io.ReadWriteCloser
	SetDeadline(time.Time) error
	SetReadDeadline(time.Time) error
	SetWriteDeadline(time.Time) error
}

// A Socket is a non-blocking socket, driven by system calls. Package net hides errors
// that a relay needs to see, and would hold a buffer or a pipe for each idle
// connection.
type Socket struct {
	handle
	// Gate, unless nil, can hold reads back. It is set before the first.
	Gate *Gate

	raw   syscall.RawConn
	reads uint // counts reads for notifyEvery; the poller admits one reader at a time

	// wasReset records a reset that a write saw, and writing guards it. The kernel reports a
	// reset only to the first call, so the reader would otherwise see a clean end.
	writing  sync.Mutex
	wasReset bool
}

// New wraps a file or a connection. It takes h over, even if it fails.
func New(h handle) (*Socket, error) {
	raw, err := h.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, h.Close())
	}
	return &Socket{handle: h, raw: raw}, nil
}

// FromReceived takes over a socket from another process, which may be in blocking
// mode.
func FromReceived(file *os.File) (*Socket, error) {
	defer file.Close()
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return New(os.NewFile(uintptr(fd), "socket"))
}

// Close returns once the descriptor is closed. It may be repeated.
func (s *Socket) Close() { _ = s.handle.Close() }

// Tune calls fn with the descriptor, and ignores fn's error. Use it for calls whose
// failure does not matter, such as setting an option on a socket that is closed, reset or
// not TCP.
func (s *Socket) Tune(fn func(fd int) error) {
	_ = s.raw.Control(func(fd uintptr) { _ = fn(int(fd)) })
}

// ResetOnClose sets whether closing the socket resets the connection. The relay keeps
// it on until a stream is complete, so that even the gateway's death cannot pass for a
// clean end.
func (s *Socket) ResetOnClose(on bool) {
	var linger unix.Linger
	if on {
		linger.Onoff = 1
	}
	s.Tune(func(fd int) error { return sysSetOption(fd, unix.SOL_SOCKET, unix.SO_LINGER, linger) })
}

// CloseWrite sends a half-close.
func (s *Socket) CloseWrite() { s.Tune(sysCloseWrite) }

// ReadWith calls a non-blocking read until it no longer would block.
func (s *Socket) ReadWith(call func(fd int) (int, error)) (int, error) {
	if s.Gate != nil {
		return s.Gate.read(s, call)
	}
	return s.read(call)
}

func (s *Socket) read(call func(fd int) (int, error)) (n int, err error) {
	pollErr := s.raw.Read(func(fd uintptr) bool {
		if s.reads++; s.reads%notifyEvery == 0 {
			notifyScheduler()
		}
		n, err = call(int(fd))
		return !errors.Is(err, unix.EAGAIN)
	})
	if pollErr != nil {
		return 0, pollErr
	}
	return max(n, 0), err
}

// write calls a non-blocking write until it has taken size bytes.
func (s *Socket) write(size int, call func(fd, done int) (int, error)) (err error) {
	done := 0
	pollErr := s.raw.Write(func(fd uintptr) bool {
		s.writing.Lock()
		defer s.writing.Unlock()
		for err = nil; done < size && err == nil; {
			var n int
			n, err = call(int(fd), done)
			done += max(n, 0)
		}
		s.wasReset = s.wasReset || err != nil && !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EPIPE)
		return !errors.Is(err, unix.EAGAIN)
	})
	if pollErr != nil {
		return pollErr
	}
	return err
}

// endedCleanly reports whether a read of no bytes meant a half-close, and not a reset.
func (s *Socket) endedCleanly() bool {
	s.writing.Lock()
	defer s.writing.Unlock()
	return !s.wasReset
}

// HasUnsent reports whether the connection is open and has bytes that the kernel has
// yet to send.
func (s *Socket) HasUnsent() (waiting bool) {
	s.Tune(func(fd int) error {
		info, err := unix.GetsockoptTCPInfo(fd, unix.SOL_TCP, unix.TCP_INFO)
		waiting = err == nil && info.State != unix.BPF_TCP_CLOSE && info.Notsent_bytes > 0
		return err
	})
	return waiting
}

// Finished reports whether a TCP connection is over, with all of it acknowledged.
func (s *Socket) Finished() bool {
	over := true
	s.Tune(func(fd int) error {
		info, err := unix.GetsockoptTCPInfo(fd, unix.SOL_TCP, unix.TCP_INFO)
		over = err != nil || info.State == unix.BPF_TCP_CLOSE
		return err
	})
	return over
}

// AwaitFailure waits on a socket whose peer has half-closed, until the peer is gone
// altogether or the socket is closed. It uses keep-alive probes, because no data may ever
// be sent that would reveal a fully closed peer.
func (s *Socket) AwaitFailure() {
	const idleSeconds = 75 // longer than the minute for which a closed peer's kernel still answers
	s.keepAlive(idleSeconds)
	// The error is left for the other direction's writer to find.
	_ = s.raw.Read(func(fd uintptr) bool { return sysFailed(int(fd)) })
}

// SendTo sends a packet from a raw socket, or loses it.
func (s *Socket) SendTo(packet []byte, to netip.Addr) {
	s.Tune(func(fd int) error { return sysSendTo(fd, packet, to) })
}

// Accept returns the next connection, or nil once the listener is closed. from is the peer's
// address, if it has an IP address.
func (s *Socket) Accept() (_ *Socket, from netip.AddrPort) {
	for {
		var acceptErr error
		fd, err := s.ReadWith(func(fd int) (conn int, err error) {
			conn, from, acceptErr = sysAccept(fd)
			return conn, acceptErr
		})
		switch {
		case err == nil:
			if conn, err := New(os.NewFile(uintptr(fd), "socket")); err == nil {
				return conn, from
			}
		case acceptErr == nil || errors.Is(acceptErr, unix.EAGAIN):
			return nil, from
		case !errors.Is(err, unix.ECONNABORTED):
			time.Sleep(acceptRetry)
		}
	}
}

// LocalAddr returns the socket's own address. For a diverted connection, that is the
// address that the workload dialled.
func (s *Socket) LocalAddr() (addr netip.AddrPort) {
	s.Tune(func(fd int) error {
		// Use package syscall: unix.Getsockname makes a second system call, for the protocol.
		sa, err := syscall.Getsockname(fd)
		switch sa := sa.(type) {
		case *syscall.SockaddrInet4:
			addr = AddrPort(&unix.SockaddrInet4{Addr: sa.Addr, Port: sa.Port})
		case *syscall.SockaddrInet6:
			addr = AddrPort(&unix.SockaddrInet6{Addr: sa.Addr, Port: sa.Port})
		}
		return err
	})
	return addr
}

// AddrPort converts an IP socket address, and unmaps IPv4.
func AddrPort(sa unix.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(sa.Addr).Unmap(), uint16(sa.Port))
	}
	return netip.AddrPort{}
}

// AsConn converts the socket to a net.Conn, which takes it over.
func (s *Socket) AsConn() (net.Conn, error) {
	file, ok := s.handle.(*os.File)
	if !ok {
		return s.handle.(net.Conn), nil
	}
	defer file.Close()
	return net.FileConn(file)
}

// DupConn returns a net.Conn on a copy of the descriptor of an accepted socket.
func (s *Socket) DupConn() (net.Conn, error) { return net.FileConn(s.handle.(*os.File)) }
