// Package server is the supervisor's gRPC edge. It identifies callers, refuses
// what it does not understand, and converts between the API and the sandbox
// package. It runs as root, on requests from callers that it does not trust.
package server

import (
	"context"
	"log/slog"
	"net"
	"runtime/debug"
	"slices"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/health"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"
	"google.golang.org/grpc/reflection"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/daemon/doctor"
	"github.com/cordon/cordon/internal/daemon/fileapi"
	"github.com/cordon/cordon/internal/daemon/server/codec"
	"github.com/cordon/cordon/internal/daemon/server/dataconn"
	"github.com/cordon/cordon/internal/sandbox"
	"github.com/cordon/cordon/internal/sandbox/files"
	"github.com/cordon/cordon/internal/sandbox/quota"
)

const (
	maxHeaderBytes   = 16 << 10
	streamWorkers    = 4
	handshakeTimeout = 5 * time.Second
	// flowWindow is HTTP/2's flow-control window. A fixed one spares each connection the pings that size it,
	// and bounds what a stream can make the supervisor hold.
	flowWindow = 1 << 20
)

// Server serves the API for one Manager.
type Server struct {
	fileapi.Files
	manager *sandbox.Manager
	log     *slog.Logger
	grpc    *grpc.Server
	health  *health.Server
	doctor  doctor.Doctor
	// draining is closed to end the streams that would otherwise never end.
	draining chan struct{}

	calls, connections, buffers quota.Counter
	// confirmations counts the Exec calls that only wait for their callers to confirm a result.
	confirmations quota.Counter
	movable       dataconn.Calls
}

// New returns a server that is ready to Serve.
func New(manager *sandbox.Manager, log *slog.Logger) *Server {
	s := &Server{manager: manager, log: log, health: health.NewServer(), draining: make(chan struct{})}
	s.Find = func(ctx context.Context, ref string) (files.Calls, error) {
		box, err := s.find(ctx, ref)
		if err != nil {
			return files.Calls{}, err
		}
		return box.Files(), nil
	}
	s.grpc = grpc.NewServer(
		grpc.Creds(peerCredentials{s}),
		// Without this, Stop would wait two minutes for a connection that sends nothing.
		grpc.ConnectionTimeout(handshakeTimeout),
		grpc.InTapHandle(s.admit),
		grpc.UnaryInterceptor(s.interceptUnary),
		grpc.StreamInterceptor(s.interceptStream),
		grpc.MaxRecvMsgSize(codec.MaxRequestBytes),
		grpc.MaxHeaderListSize(maxHeaderBytes),
		grpc.StaticStreamWindowSize(flowWindow),
		grpc.StaticConnWindowSize(4*flowWindow),
		// A call on a new goroutine has to grow its stack first.
		grpc.NumStreamWorkers(streamWorkers),
		grpc.WriteBufferSize(256<<10),
		// The connection is buffered already, and a second buffer would only add a copy.
		grpc.ReadBufferSize(0),
		grpc.ForceServerCodecV2(codec.New()),
	)
	cordonv1.RegisterSupervisorServiceServer(s, s)
	s.health.SetServingStatus(cordonv1.SupervisorService_ServiceDesc.ServiceName, healthpb.HealthCheckResponse_SERVING)
	healthpb.RegisterHealthServer(s, s.health)
	reflection.Register(s.grpc)
	return s
}

// Serve answers on a Unix socket until Stop.
func (s *Server) Serve(listener net.Listener) error { return s.grpc.Serve(listener) }

// Stop lets calls deliver their last messages until ctx ends, and then cuts them.
func (s *Server) Stop(ctx context.Context) {
	s.health.Shutdown()
	close(s.draining)
	defer context.AfterFunc(ctx, s.grpc.Stop)()
	s.grpc.GracefulStop()
}

func (s *Server) interceptUnary(ctx context.Context, req any, info *grpc.UnaryServerInfo, handler grpc.UnaryHandler) (resp any, err error) {
	err = s.call(ctx, info.FullMethod, func() (err error) {
		if resp, err = handler(ctx, req); err == nil {
			codec.CountResponse(connectionOf(ctx).held, resp)
		}
		return err
	})
	return resp, err
}

func (s *Server) interceptStream(service any, stream grpc.ServerStream, info *grpc.StreamServerInfo, handler grpc.StreamHandler) error {
	conn := connectionOf(stream.Context())
	checked := s.movable.Offer(codec.Check(stream, conn.held), info.FullMethod, conn.UID, conn.held)
	return s.call(stream.Context(), info.FullMethod, func() error { return handler(service, checked) })
}

// call runs the handler of an admitted RPC, releases its quotas, and turns its error or panic into a status.
func (s *Server) call(ctx context.Context, method string, handle func() error) (err error) {
	defer func() {
		if p := recover(); p != nil {
			s.log.Error("a call panicked", "method", method, "panic", p, "stack", string(debug.Stack()))
			err = errPanicked
		}
		err = s.toStatus(method, err)
	}()
	// The quotas are released before the answer leaves, since the caller's next call may follow at once.
	conn := connectionOf(ctx)
	defer conn.releaseCall()
	if !conn.beginHandler() {
		return context.Canceled
	}
	return handle()
}

// RegisterService implements grpc.ServiceRegistrar. It checks unary requests,
// which gRPC decodes before any interceptor runs.
func (s *Server) RegisterService(service *grpc.ServiceDesc, implementation any) {
	checked := *service
	checked.Methods = slices.Clone(service.Methods)
	for i, method := range service.Methods {
		checked.Methods[i].Handler = func(srv any, ctx context.Context, decode func(any) error, intercept grpc.UnaryServerInterceptor) (any, error) {
			return method.Handler(srv, ctx, func(into any) error {
				conn := connectionOf(ctx)
				_, err := codec.Receive(conn.held, decode, into)
				if err != nil {
					conn.releaseCall()
				}
				return s.toStatus(method.MethodName, err)
			}, intercept)
		}
	}
	s.grpc.RegisterService(&checked, implementation)
}
