package unpack

import (
	"context"
	"net"
	"net/netip"
	"syscall"
	"time"

	"github.com/cordon/cordon/internal/model/policy"
)

type control = func(network, address string, conn syscall.RawConn) error

func dial(ctx context.Context, network, address string) (net.Conn, error) {
	return dialWith(ctx, network, address, nil)
}

func dialWith(ctx context.Context, network, address string, beforeConnect control) (net.Conn, error) {
	dialer := net.Dialer{Timeout: dialTimeout, Control: beforeConnect, Resolver: &net.Resolver{PreferGo: true}}
	conn, err := dialer.DialContext(ctx, network, address)
	if err != nil {
		return nil, err
	}
	return timeoutConn{conn}, nil
}

// timeoutConn is a connection whose reads time out if the server stalls.
type timeoutConn struct{ net.Conn }

func (c timeoutConn) Read(p []byte) (int, error) {
	if err := c.SetReadDeadline(time.Now().Add(stallTimeout)); err != nil {
		return 0, err
	}
	return c.Conn.Read(p)
}

func lookUp(ctx context.Context, target policy.Target) ([]netip.Addr, error) {
	return (&net.Resolver{PreferGo: true}).LookupNetIP(ctx, "ip", target.Host())
}

func hostAddresses() ([]netip.Addr, error) {
	found, err := net.InterfaceAddrs()
	var addrs []netip.Addr
	for _, a := range found {
		if prefix, err := netip.ParsePrefix(a.String()); err == nil {
			addrs = append(addrs, prefix.Addr())
		}
	}
	return addrs, err
}
