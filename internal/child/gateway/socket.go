package gateway

import (
	"errors"
	"io"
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

// A socket is driven by system calls, because package net hides what a relay
// needs to see, and would hold a buffer or a pipe for each idle connection.
type socket struct {
	handle
	raw   syscall.RawConn
	reads uint // the poller lets one reader in at a time

	// The kernel reports a reset once, to whichever call comes first. If that is
	// a write, the reader sees a clean end, and has to look here.
	writing  sync.Mutex
	wasReset bool
}

// newSocket takes h over, even if it fails.
func newSocket(h handle) (*socket, error) {
	raw, err := h.SyscallConn()
	if err != nil {
		return nil, errors.Join(err, h.Close())
	}
	return &socket{handle: h, raw: raw}, nil
}

// pollable takes over a received socket that may be in blocking mode.
func pollable(file *os.File) (*socket, error) {
	defer file.Close()
	fd, err := unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := unix.SetNonblock(fd, true); err != nil {
		return nil, errors.Join(err, unix.Close(fd))
	}
	return newSocket(os.NewFile(uintptr(fd), "socket"))
}

// close returns once the descriptor is closed. It may be repeated.
func (s *socket) close() { _ = s.Close() }

// tune runs calls that fail only on a socket that is closed, reset, or not TCP,
// none of which needs them.
func (s *socket) tune(fn func(fd int) error) {
	_ = s.raw.Control(func(fd uintptr) { _ = fn(int(fd)) })
}

// resetOnClose is on for as long as a stream is incomplete, so that even the
// gateway's death cannot pass for a clean end.
func (s *socket) resetOnClose(on bool) {
	var linger unix.Linger
	if on {
		linger.Onoff = 1
	}
	s.tune(func(fd int) error { return sysSetOption(fd, unix.SOL_SOCKET, unix.SO_LINGER, linger) })
}

func (s *socket) closeWrite() { s.tune(sysCloseWrite) }

// read calls a non-blocking read until it no longer would block.
func (s *socket) read(call func(fd int) (int, error)) (n int, err error) {
	pollErr := s.raw.Read(func(fd uintptr) bool {
		if s.reads++; s.reads%heedEvery == 0 {
			heedScheduler()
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
func (s *socket) write(size int, call func(fd, done int) (int, error)) (err error) {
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

// endedCleanly tells what a read of no bytes meant.
func (s *socket) endedCleanly() bool {
	s.writing.Lock()
	defer s.writing.Unlock()
	return !s.wasReset
}

// unsent reports whether the kernel has bytes that it has yet to send, and may.
func (s *socket) unsent() (waiting bool) {
	s.tune(func(fd int) error {
		info, err := unix.GetsockoptTCPInfo(fd, unix.SOL_TCP, unix.TCP_INFO)
		waiting = err == nil && info.State != unix.BPF_TCP_CLOSE && info.Notsent_bytes > 0
		return err
	})
	return waiting
}

// finished reports whether a TCP connection is over, with all of it acknowledged.
func (s *socket) finished() bool {
	over := true
	s.tune(func(fd int) error {
		info, err := unix.GetsockoptTCPInfo(fd, unix.SOL_TCP, unix.TCP_INFO)
		over = err != nil || info.State == unix.BPF_TCP_CLOSE
		return err
	})
	return over
}

// awaitFailure waits on a socket whose peer has finished sending, until the peer
// is gone altogether or the socket is closed. Keep-alive probes find a peer that
// has closed for good, which a server that never answers would not.
func (s *socket) awaitFailure() {
	const idleSeconds = 75 // past the minute for which a closed peer's kernel still answers
	s.keepAlive(idleSeconds)
	// The error is left for the other direction's writer to find.
	_ = s.raw.Read(func(fd uintptr) bool { return sysFailed(int(fd)) })
}

// accept returns the next connection, or nil once the listener is closed.
func (s *socket) accept() *socket {
	for {
		var acceptErr error
		fd, err := s.read(func(fd int) (conn int, err error) {
			conn, acceptErr = sysAccept(fd)
			return conn, acceptErr
		})
		switch {
		case err == nil:
			if conn, err := newSocket(os.NewFile(uintptr(fd), "socket")); err == nil {
				return conn
			}
		case acceptErr == nil || errors.Is(acceptErr, unix.EAGAIN):
			return nil
		case !errors.Is(err, unix.ECONNABORTED):
			time.Sleep(acceptRetry)
		}
	}
}

// localAddr is, for a diverted connection, where the workload was going.
func (s *socket) localAddr() (addr netip.AddrPort) {
	s.tune(func(fd int) error {
		// Package unix would ask for the protocol too.
		sa, err := syscall.Getsockname(fd)
		switch sa := sa.(type) {
		case *syscall.SockaddrInet4:
			addr = addrPort(&unix.SockaddrInet4{Addr: sa.Addr, Port: sa.Port})
		case *syscall.SockaddrInet6:
			addr = addrPort(&unix.SockaddrInet6{Addr: sa.Addr, Port: sa.Port})
		}
		return err
	})
	return addr
}

func addrPort(sa unix.Sockaddr) netip.AddrPort {
	switch sa := sa.(type) {
	case *unix.SockaddrInet4:
		return netip.AddrPortFrom(netip.AddrFrom4(sa.Addr), uint16(sa.Port))
	case *unix.SockaddrInet6:
		return netip.AddrPortFrom(netip.AddrFrom16(sa.Addr).Unmap(), uint16(sa.Port))
	}
	return netip.AddrPort{}
}
