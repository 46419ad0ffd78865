package gateway

import (
	"context"
	"errors"
	"fmt"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/policy"
)

const (
	dialTimeout = 30 * time.Second
	// attemptDelay is the head start of each address over the next (RFC 8305).
	attemptDelay = 250 * time.Millisecond
)

// addressesOf resolves a target.
func (g *gateway) addressesOf(ctx context.Context, t policy.Target) ([]netip.Addr, error) {
	switch t.Name {
	case "":
		return []netip.Addr{t.Addr}, nil
	case Localhost:
		return []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}, nil
	}
	return g.resolver.Lookup(ctx, t.Name)
}

// resolve returns the addresses of the flow's target that it may go to. There
// is at least one.
func (f *flow) resolve(ctx context.Context) ([]netip.Addr, error) {
	addrs, err := f.g.addressesOf(ctx, f.target)
	if err != nil {
		return nil, err
	}
	passed, refused := f.screen(addrs)
	if len(passed) == 0 {
		return nil, refused
	}
	return passed, nil
}

// dial connects to the flow's target.
func (f *flow) dial() (*socket, error) {
	ctx, cancel := context.WithTimeout(f.ctx, dialTimeout)
	defer cancel()
	if !f.broker && f.g.config.Proxy.Carries(f.target) {
		return f.dialThrough(ctx, f.g.config.Proxy)
	}
	addrs, err := f.resolve(ctx)
	if err != nil {
		return nil, err
	}
	conn, addr, err := dialFirst(ctx, addrs, f.target.Port)
	if err != nil {
		return nil, &incident{Kind: UpstreamFailed, Target: f.target, Address: addr, Detail: plainly(err)}
	}
	f.settle(addr)
	if !f.broker {
		f.noteConnected(addr, "")
	}
	return f.adopt(conn)
}

// dialThrough leaves the name to the proxy, which may be the only one who can
// resolve it. Whatever this host knows of the name must pass the guard, and all
// of it, because the choice among addresses is the proxy's.
func (f *flow) dialThrough(ctx context.Context, proxy *Proxy) (*socket, error) {
	known := []netip.Addr{f.target.Addr}
	if f.target.Name != "" {
		known = f.g.resolver.Glance(ctx, f.target.Name)
	}
	if _, refused := f.screen(known); refused != nil {
		return nil, refused
	}
	failed := func(err error) error { return fmt.Errorf("the proxy at %s: %s", proxy.Server, plainly(err)) }
	addrs, err := f.g.addressesOf(ctx, proxy.Server)
	if err != nil {
		return nil, failed(err)
	}
	conn, _, err := dialFirst(ctx, addrs, proxy.Server.Port)
	if err != nil {
		return nil, failed(err)
	}
	if err := proxy.tunnel(ctx, conn, f.target); err != nil {
		_ = conn.Close() // the first error says more
		return nil, failed(err)
	}
	var addr netip.Addr
	if len(known) > 0 {
		addr = known[0]
	}
	f.noteConnected(addr, "through the proxy")
	return f.adopt(conn)
}

func (f *flow) adopt(conn *net.TCPConn) (*socket, error) {
	s, err := newSocket(conn)
	if err != nil {
		return nil, err
	}
	s.resetOnClose(true)
	f.own(s)
	return s, nil
}

// dialFirst returns the first connection that succeeds. Each address is tried
// once the one before it has failed or had its head start. After a failure, the
// address is the one that the error is about.
func dialFirst(ctx context.Context, addrs []netip.Addr, port uint16) (*net.TCPConn, netip.Addr, error) {
	type outcome struct {
		conn *net.TCPConn
		addr netip.Addr
		err  error
	}
	ctx, cancel := context.WithCancel(ctx)
	defer cancel()
	attempt := func(addr netip.Addr) outcome {
		conn, err := new(net.Dialer).DialTCP(ctx, "tcp", netip.AddrPort{}, netip.AddrPortFrom(addr, port))
		return outcome{conn, addr, err}
	}
	if len(addrs) == 1 {
		o := attempt(addrs[0])
		return o.conn, o.addr, o.err
	}

	outcomes := make(chan outcome, len(addrs))
	var attempts sync.WaitGroup
	defer func() {
		cancel()
		attempts.Wait()
		close(outcomes)
		for late := range outcomes {
			if late.err == nil {
				_ = late.conn.Close() // nothing was sent on it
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

// plainly drops the addresses and call names that package net wraps an error in.
func plainly(err error) string {
	if e, ok := errors.AsType[*os.SyscallError](err); ok {
		return e.Err.Error()
	}
	if e, ok := errors.AsType[*net.OpError](err); ok {
		return e.Err.Error()
	}
	return err.Error()
}
