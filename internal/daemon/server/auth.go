package server

import (
	"bufio"
	"context"
	"errors"
	"fmt"
	"net"

	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/tap"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/daemon/meter"
	"github.com/cordon/cordon/internal/daemon/server/dataconn"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/quota"
)

const readBuffer = 32 << 10

// connection describes a caller's connection. Each call has a copy in its context.
type connection struct {
	caller.Peer
	// inside says that the peer is in a sandbox. It is decided when the connection is
	// accepted, since the manager forgets a sandbox's network namespace some time after its end.
	inside bool
	// open ends when the connection closes.
	open  context.Context
	meter *meter.Conn

	// The rest is set in each call's copy. held counts the call's bytes.
	held *meter.Call
	// releaseCall gives back the call's quotas. It may be called more than once.
	releaseCall func()
	// beginHandler reports false if the call has been cancelled already. Otherwise the call
	// now counts until its handler returns, so that cancelling calls cannot pile handlers up.
	beginHandler func() bool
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
	reader := bufio.NewReaderSize(raw, readBuffer)
	counted := meter.NewConn(raw, reader, p.server.budget(who.UID), func() { cancel(); release() })
	conn := connection{Peer: who, inside: p.server.isInside(who), open: open, meter: counted}
	switch first, _ := reader.Peek(1); string(first) {
	case lifelineWord[:1]:
		p.server.answerLifeline(unixConn, reader, conn)
		_ = counted.Close()
	case dataconn.Word[:1]:
		p.server.answerData(unixConn, reader, conn)
	default:
		return counted, conn, nil
	}
	return nil, nil, credentials.ErrConnDispatched
}

// isInside reports whether a peer is in a sandbox's network namespace, or may be in one that a sandbox has made.
func (s *Server) isInside(who caller.Peer) bool {
	n := who.Nesting
	return s.manager.IsInside(who.NetNS) || n != nil && (n.Cgroups == "" || cgroup.IsCommand(n.Cgroups))
}

func (s *Server) budget(uid uint32) meter.Budget {
	return meter.Budget{UID: uid, Held: &s.buffers, Log: s.log, Limit: func() int {
		return int(s.manager.Config().PerCaller.Buffers) //nolint:gosec // The config bounds it.
	}}
}

func (peerCredentials) ClientHandshake(context.Context, string, net.Conn) (net.Conn, credentials.AuthInfo, error) {
	return nil, nil, errors.New("peer credentials are for the server")
}

func (peerCredentials) Info() credentials.ProtocolInfo {
	return credentials.ProtocolInfo{SecurityProtocol: "peercred"}
}

func (p peerCredentials) Clone() credentials.TransportCredentials { return p }
func (peerCredentials) OverrideServerName(string) error           { return nil }

type connectionKey struct{}

var errInside = errdefs.New(errdefs.PermissionDenied, "", "the supervisor takes no calls from inside a sandbox")

// admit is the one place that decides who is calling and whether they may. What
// they may see is then a matter of ownership, in Manager.Find and List. It runs
// on a call's headers, so a refused call has none of its request read.
func (s *Server) admit(ctx context.Context, call *tap.Info) (_ context.Context, err error) {
	p, _ := peer.FromContext(ctx)
	conn, cfg := p.AuthInfo.(connection), s.manager.Config()
	if conn.inside {
		err = errInside
	} else {
		err = s.takeQuotas(&conn, call.FullMethodName)
	}
	if err != nil {
		s.log.Debug("refused a call", "uid", conn.UID, "method", call.FullMethodName, "reason", err)
		return ctx, s.toStatus(call.FullMethodName, err)
	}
	conn.beginHandler = context.AfterFunc(ctx, conn.releaseCall)
	conn.Admin = cfg.IsAdmin(conn.UID)
	return context.WithValue(ctx, connectionKey{}, conn), nil
}

// takeQuotas counts a call against its caller's quotas. If it fails, nothing stays counted.
func (s *Server) takeQuotas(conn *connection, method string) error {
	releaseCall, err := s.calls.Take(conn.UID, s.manager.Config().PerCaller.Calls, "calls")
	if err != nil {
		return err
	}
	releaseDescriptors, err := s.manager.TakeDescriptors(conn.UID, descriptorsOf(method))
	if err != nil {
		releaseCall()
		return err
	}
	conn.releaseCall = func() { releaseDescriptors(); releaseCall() }
	if conn.held, err = conn.meter.Admit(); err != nil {
		conn.releaseCall()
	}
	return err
}

// descriptorsOf returns how many descriptors a call holds, apart from those of
// any sandbox, command or file helper, which are counted where they are made.
func descriptorsOf(method string) int {
	switch method {
	case cordonv1.SupervisorService_Forward_FullMethodName:
		return 1
	case cordonv1.SupervisorService_DiffChanges_FullMethodName, cordonv1.SupervisorService_ApplyChanges_FullMethodName,
		cordonv1.SupervisorService_ExportGit_FullMethodName, cordonv1.SupervisorService_PullImage_FullMethodName,
		cordonv1.SupervisorService_SaveSnapshot_FullMethodName, cordonv1.SupervisorService_PushSnapshot_FullMethodName, cordonv1.SupervisorService_Fork_FullMethodName:
		return quota.HelperDescriptors
	default:
		return 0
	}
}

func connectionOf(ctx context.Context) connection { return ctx.Value(connectionKey{}).(connection) }

func callerOf(ctx context.Context) caller.Identity { return connectionOf(ctx).Identity }
