package gateway

import (
	"context"
	"errors"
	"net"
	"net/netip"
	"os"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/model/policy"
)

const (
	dialTimeout = 30 * time.Second
	// attemptDelay is the head start of each address over the next (RFC 8305).
	attemptDelay = 250 * time.Millisecond
)

// addressesOf resolves a target.
func (g *gateway) addressesOf(ctx context.Context, t policy.Target, deadline time.Time) ([]netip.Addr, error) {
	switch t.Name {
	case "":
		return []netip.Addr{t.Addr}, nil
	case policy.Localhost:
		return []netip.Addr{netip.AddrFrom4([4]byte{127, 0, 0, 1}), netip.IPv6Loopback()}, nil
	}
	if addrs := g.resolver.Known(t.Name); len(addrs) > 0 {
		return addrs, nil
	}
	ctx, cancel := context.WithDeadline(ctx, deadline)
	defer cancel()
	return g.resolver.Lookup(ctx, t.Name)
}

// resolve returns the addresses of the flow's target that it may go to. There
// is at least one.
func (f *flow) resolve(deadline time.Time) ([]netip.Addr, error) {
	addrs, err := f.g.addressesOf(f.ctx, f.target, deadline)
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
	if proxy := f.chooseProxy(); proxy != nil {
		return f.dialThrough(proxy)
	}
	deadline := time.Now().Add(dialTimeout)
	addrs, err := f.resolve(deadline)
	if err != nil {
		return nil, err
	}
	server, addr, err := dialFirst(f.ctx, addrs, f.target.Port, deadline)
	if err != nil {
		return nil, &incident{Kind: UpstreamFailed, Target: f.target, Address: addr, Detail: plainly(err)}
	}
	f.own(server)
	f.settle(addr)
	if !f.broker {
		f.noteConnected(addr, "")
	}
	return server, nil
}

// dialThrough asks the proxy for a tunnel.
func (f *flow) dialThrough(proxy *policy.Proxy) (*socket, error) {
	addr, err := f.screenForProxy()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(f.ctx, dialTimeout)
	defer cancel()
	conn, err := f.g.dialProxy(ctx, proxy)
	if err != nil {
		return nil, proxyFailed(proxy, err)
	}
	if err := tunnel(ctx, proxy, conn, f.target); err != nil {
		conn.close()
		return nil, proxyFailed(proxy, err)
	}
	f.noteConnected(addr, "through the proxy")
	f.own(conn)
	return conn, nil
}

// screenForProxy leaves the name to the proxy, which may be the only one who can
// resolve it. Whatever this host knows of the name must pass the guard, and all
// of it, because the choice among addresses is the proxy's. It returns the first
// address, if one is known.
func (f *flow) screenForProxy() (first netip.Addr, err error) {
	known := []netip.Addr{f.target.Addr}
	if f.target.Name != "" {
		known = f.g.resolver.Glance(f.ctx, f.target.Name)
	}
	if _, refused := f.screen(known); refused != nil {
		return first, refused
	}
	if len(known) > 0 {
		first = known[0]
	}
	return first, nil
}

func (g *gateway) dialProxy(ctx context.Context, proxy *policy.Proxy) (*socket, error) {
	deadline := time.Now().Add(dialTimeout)
	addrs, err := g.addressesOf(ctx, proxy.Server, deadline)
	if err != nil {
		return nil, err
	}
	conn, _, err := dialFirst(ctx, addrs, proxy.Server.Port, deadline)
	return conn, err
}

// dialFirst returns the first connection that succeeds. Each address is tried
// once the one before it has failed or had its head start. After a failure, the
// address is the one that the error is about.
func dialFirst(ctx context.Context, addrs []netip.Addr, port uint16, deadline time.Time) (*socket, netip.Addr, error) {
	type outcome struct {
		conn *socket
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
				late.conn.close()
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
