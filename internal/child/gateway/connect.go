package gateway

import (
	"context"
	"errors"
	"net/netip"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// keepAliveSeconds is the silence before an upstream is probed, and between probes.
const keepAliveSeconds = 15

// connect opens a TCP connection that is reset if it is closed unfinished. It
// takes half the system calls of package net, and no timer unless it has to wait.
func connect(ctx context.Context, to netip.AddrPort, deadline time.Time) (*socket, error) {
	family := unix.AF_INET6
	if to.Addr().Is4() {
		family = unix.AF_INET
	}
	fd, err := unix.Socket(family, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	if err := sysConnect(fd, to); err != nil && !errors.Is(err, unix.EINPROGRESS) {
		_ = unix.Close(fd) // the first error says more
		return nil, err
	}
	s, err := newSocket(os.NewFile(uintptr(fd), "socket"))
	if err != nil {
		return nil, err
	}
	s.prepareStream()
	s.keepAlive(keepAliveSeconds)
	err = s.awaitConnection(ctx, to, deadline)
	// With nothing listening, the kernel may pick that very port and connect it to itself.
	if err == nil && to.Addr().IsLoopback() && s.localAddr() == to {
		err = unix.ECONNREFUSED
	}
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

// awaitConnection asks by connecting again, which reports how the first attempt stands.
func (s *socket) awaitConnection(ctx context.Context, to netip.AddrPort, deadline time.Time) (err error) {
	settled := func(fd uintptr) bool {
		if err = sysConnect(int(fd), to); errors.Is(err, unix.EISCONN) {
			err = nil
		}
		return !errors.Is(err, unix.EALREADY)
	}
	// A server on this machine has answered already.
	done := false
	if pollErr := s.raw.Control(func(fd uintptr) { done = settled(fd) }); pollErr != nil || done {
		return errors.Join(pollErr, err)
	}
	defer context.AfterFunc(ctx, s.close)()
	if pollErr := errors.Join(s.SetWriteDeadline(deadline), s.raw.Write(settled)); errors.Is(pollErr, os.ErrDeadlineExceeded) {
		return os.ErrDeadlineExceeded
	} else if pollErr != nil {
		return pollErr
	}
	return errors.Join(err, s.SetWriteDeadline(time.Time{}))
}

// prepareStream sets the options of both sides of a relay.
func (s *socket) prepareStream() {
	s.resetOnClose(true)
	s.tune(func(fd int) error { return sysSetOption(fd, unix.SOL_TCP, unix.TCP_NODELAY, int32(1)) })
}

// keepAlive has the kernel find out when the peer of a silent connection is gone.
func (s *socket) keepAlive(idleSeconds int32) {
	s.tune(func(fd int) error {
		return errors.Join(
			sysSetOption(fd, unix.SOL_TCP, unix.TCP_KEEPIDLE, idleSeconds),
			sysSetOption(fd, unix.SOL_TCP, unix.TCP_KEEPINTVL, int32(keepAliveSeconds)),
			sysSetOption(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, int32(1)))
	})
}
