package sock

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// keepAliveSeconds is the silence before an upstream is probed, and between probes.
const keepAliveSeconds = 15

// connect opens a TCP connection that is reset if it is closed unfinished. It
// takes half the system calls of package net, and no timer unless it has to wait.
func connect(ctx context.Context, to netip.AddrPort, deadline time.Time) (*Socket, error) {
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
	s, err := New(os.NewFile(uintptr(fd), "socket"))
	if err != nil {
		return nil, err
	}
	s.PrepareStream()
	s.keepAlive(keepAliveSeconds)
	err = s.awaitConnection(ctx, to, deadline)
	// Detect a self-connect: if nothing listens, the kernel may pick the destination port as
	// the source port.
	if err == nil && to.Addr().IsLoopback() && s.LocalAddr() == to {
		err = unix.ECONNREFUSED
	}
	if err != nil {
		s.Close()
		return nil, err
	}
	return s, nil
}

// awaitConnection waits for a connect in progress. It learns the outcome by calling
// connect again.
func (s *Socket) awaitConnection(ctx context.Context, to netip.AddrPort, deadline time.Time) (err error) {
	settled := func(fd uintptr) bool {
		if err = sysConnect(int(fd), to); errors.Is(err, unix.EISCONN) {
			err = nil
		}
		return !errors.Is(err, unix.EALREADY)
	}
	// Check once before waiting: a server on this machine has already answered.
	done := false
	if pollErr := s.raw.Control(func(fd uintptr) { done = settled(fd) }); pollErr != nil || done {
		return errors.Join(pollErr, err)
	}
	defer context.AfterFunc(ctx, s.Close)()
	if pollErr := errors.Join(s.SetWriteDeadline(deadline), s.raw.Write(settled)); errors.Is(pollErr, os.ErrDeadlineExceeded) {
		return os.ErrDeadlineExceeded
	} else if pollErr != nil {
		return pollErr
	}
	return errors.Join(err, s.SetWriteDeadline(time.Time{}))
}

// PrepareStream sets the options that each socket of a relay needs: reset on close, and
// TCP_NODELAY.
func (s *Socket) PrepareStream() {
	s.ResetOnClose(true)
	s.Tune(func(fd int) error { return sysSetOption(fd, unix.SOL_TCP, unix.TCP_NODELAY, int32(1)) })
}

// keepAlive has the kernel find out when the peer of a silent connection is gone.
func (s *Socket) keepAlive(idleSeconds int32) {
	s.Tune(func(fd int) error {
		return errors.Join(
			sysSetOption(fd, unix.SOL_TCP, unix.TCP_KEEPIDLE, idleSeconds),
			sysSetOption(fd, unix.SOL_TCP, unix.TCP_KEEPINTVL, int32(keepAliveSeconds)),
			sysSetOption(fd, unix.SOL_SOCKET, unix.SO_KEEPALIVE, int32(1)))
	})
}

// attemptDelay is the head start of each address over the next (RFC 8305).
const attemptDelay = 250 * time.Millisecond

// DialFirst returns the first connection that succeeds. Each address is tried
// once the one before it has failed or had its head start. After a failure, the
// address is the one that the error is about.
func DialFirst(ctx context.Context, addrs []netip.Addr, port uint16, deadline time.Time) (*Socket, netip.Addr, error) {
	type outcome struct {
		conn *Socket
		addr netip.Addr
		err  error
	}
	if len(addrs) == 1 {
		conn, err := connect(ctx, netip.AddrPortFrom(addrs[0], port), deadline)
		return conn, addrs[0], err
	}
	ctx, cancel := context.WithCancel(ctx)
	attempt := func(addr netip.Addr) outcome {
		conn, err := connect(ctx, netip.AddrPortFrom(addr, port), deadline)
		return outcome{conn, addr, err}
	}

	outcomes := make(chan outcome, len(addrs))
	var attempts sync.WaitGroup
	defer func() {
		cancel()
		attempts.Wait()
		close(outcomes)
		for late := range outcomes {
			if late.err == nil {
				late.conn.Close()
			}
		}
	}()
	var first outcome
	for started, failed := 0, 0; failed < len(addrs); {
		var next <-chan time.Time
		if started < len(addrs) {
			addr := addrs[started]
			attempts.Go(func() { outcomes <- attempt(addr) })
			started++
			next = time.After(attemptDelay)
		}
		select {
		case <-next:
		case o := <-outcomes:
			if o.err == nil {
				return o.conn, o.addr, nil
			}
			if failed++; first.err == nil || o.addr == addrs[0] {
				first = o
			}
		}
	}
	return nil, first.addr, first.err
}

// ErrorText drops the addresses and call names that package net wraps an error in.
func ErrorText(err error) string {
	if e, ok := errors.AsType[*os.SyscallError](err); ok {
		return e.Err.Error()
	}
	if e, ok := errors.AsType[*net.OpError](err); ok {
		return e.Err.Error()
	}
	return err.Error()
}
