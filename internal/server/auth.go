package server

import (
	"context"
	"errors"
	"fmt"
	"net"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/tap"

	"github.com/cordon/cordon/internal/caller"
	"github.com/cordon/cordon/internal/errdefs"
)

// connection is what the kernel said of a connection when it was accepted.
type connection struct {
	caller.Peer
	// inside is decided once, since the record of a namespace does not last for ever.
	inside bool
	// open ends when the connection closes.
	open context.Context
	// releaseCall is set in each call's copy, and gives back its quota.
	releaseCall func()
}

func (connection) AuthType() string { return "peercred" }

// peerCredentials is a gRPC transport whose handshake sends nothing.
type peerCredentials struct{ server *Server }

func (p peerCredentials) ServerHandshake(raw net.Conn) (net.Conn, credentials.AuthInfo, error) {
	unixConn, ok := raw.(*net.UnixConn)
	if !ok {
		return nil, nil, fmt.Errorf("a %T has no peer credentials", raw)
	}
	who, err := caller.Identify(unixConn)
	if err != nil {
		p.server.log.Error("cannot identify a caller", "error", err)
		return nil, nil, err
	}
	release, err := p.server.connections.Take(who.UID, p.server.manager.Config().PerCaller.Connections, "connections")
	if err != nil {
		p.server.log.Debug("refused a connection", "error", err)
		return nil, nil, err
	}
	open, cancel := context.WithCancel(context.Background())
	info := connection{Peer: who, inside: p.server.manager.IsInside(who.NetNS), open: open}
	return trackedConn{raw, func() { cancel(); release() }}, info, nil
}

func (peerCredentials) ClientHandshake(context.Context, string, net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return nil, nil, errors.New("peer credentials are for the server")
}

func (peerCredentials) Info() credentials.ProtocolInfo {
	return credentials.ProtocolInfo{SecurityProtocol: "peercred"}
}

func (p peerCredentials) Clone() credentials.TransportCredentials { return p }
func (peerCredentials) OverrideServerName(string) error           { return nil }

type trackedConn struct {
	net.Conn
	closed func()
}

func (c trackedConn) Close() error {
	c.closed()
	return c.Conn.Close()
}

type connectionKey struct{}

// admit is the one place that decides who is calling and whether they may. What
// they may see is then a matter of ownership, in Manager.Find and List. It runs
// on a call's headers, so a refused call has none of its request read.
func (s *Server) admit(ctx context.Context, call *tap.Info) (_ context.Context, err error) {
	p, _ := peer.FromContext(ctx)
	conn, cfg := p.AuthInfo.(connection), s.manager.Config()
	if conn.inside {
		err = errdefs.New(errdefs.PermissionDenied, "", "the supervisor takes no calls from inside a sandbox")
	} else {
		conn.releaseCall, err = s.calls.Take(conn.UID, cfg.PerCaller.Calls, "calls")
	}
	if err != nil {
		s.log.Debug("refused a call", "uid", conn.UID, "method", call.FullMethodName, "reason", err)
		return ctx, s.toStatus(call.FullMethodName, err)
	}
	context.AfterFunc(ctx, conn.releaseCall)
	conn.Admin = cfg.IsAdmin(conn.UID)
	return context.WithValue(ctx, connectionKey{}, conn), nil
}

func connectionOf(ctx context.Context) connection { return ctx.Value(connectionKey{}).(connection) }

func callerOf(ctx context.Context) caller.Identity { return connectionOf(ctx).Identity }
