package gateway

import (
	"context"
	"net/netip"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/gateway/sock"
	"github.com/cordon/cordon/internal/child/gateway/tunnel"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/httpproxy"
	"github.com/cordon/cordon/internal/model/policy"
)

const dialTimeout = 30 * time.Second

// addressesOf returns a target's real addresses.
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
		f.unreachable = unix.EHOSTUNREACH
		return nil, err
	}
	passed, refused := f.guardAll(addrs)
	if len(passed) == 0 {
		return nil, refused
	}
	// The workload may mean the very server whose address it dialled.
	if i := slices.Index(passed, f.g.names.label(f.target.Name)); i > 0 {
		passed = slices.Concat(passed[i:i+1], passed[:i], passed[i+1:])
	}
	return passed, nil
}

// dial connects to the flow's target.
func (f *flow) dial() (*sock.Socket, error) {
	if proxy := f.chooseProxy(); proxy != nil {
		return f.dialThrough(proxy)
	}
	deadline := time.Now().Add(dialTimeout)
	addrs, err := f.resolve(deadline)
	if err != nil {
		return nil, err
	}
	server, addr, err := sock.DialFirst(f.ctx, addrs, f.target.Port, deadline)
	if err != nil {
		f.unreachable = err
		return nil, &flowError{Kind: gatewaymsg.UpstreamFailed, Target: f.target, Address: addr, Detail: sock.ErrorText(err)}
	}
	f.own(server)
	f.setReached(addr)
	if !f.broker {
		f.reportConnected(addr, "")
	}
	return server, nil
}

// dialThrough asks the proxy for a tunnel.
func (f *flow) dialThrough(proxy *httpproxy.Proxy) (*sock.Socket, error) {
	addr, err := f.guardForProxy()
	if err != nil {
		return nil, err
	}
	ctx, cancel := context.WithTimeout(f.ctx, dialTimeout)
	defer cancel()
	conn, err := f.g.dialProxy(ctx, proxy)
	if err != nil {
		return nil, tunnel.Failed(proxy, err)
	}
	if err := tunnel.Open(ctx, proxy, conn, f.target); err != nil {
		conn.Close()
		return nil, tunnel.Failed(proxy, err)
	}
	f.reportConnected(addr, "through the proxy")
	f.own(conn)
	return conn, nil
}

// guardForProxy applies the address guard to a flow that goes through the proxy. This
// host may be unable to resolve the name, but every address that it does find must pass,
// because the proxy chooses among them. It returns the first such address, if any.
func (f *flow) guardForProxy() (first netip.Addr, err error) {
	known := []netip.Addr{f.target.Addr}
	if f.target.Name != "" {
		known = f.g.resolver.QuickLookup(f.ctx, f.target.Name)
	}
	if _, refused := f.guardAll(known); refused != nil {
		return first, refused
	}
	if len(known) > 0 {
		first = known[0]
	}
	return first, nil
}

func (g *gateway) dialProxy(ctx context.Context, proxy *httpproxy.Proxy) (*sock.Socket, error) {
	deadline := time.Now().Add(dialTimeout)
	addrs, err := g.addressesOf(ctx, proxy.Server, deadline)
	if err != nil {
		return nil, err
	}
	conn, _, err := sock.DialFirst(ctx, addrs, proxy.Server.Port, deadline)
	return conn, err
}
