// Package client runs commands in Cordon sandboxes, much as os/exec runs them
// on the host.
//
// A [Client] talks to the supervisor. [Client.Launch] returns a [Sandbox], and
// [Sandbox.Command] a [Cmd]. Specs and reports are the API's own messages, from
// package cordonv1. Failures match the Err variables under [errors.Is]. [Runs]
// keeps track of where each run of an agent executes its commands.
//
// The package needs no privilege beyond access to the supervisor's socket.
package client

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"os"
	"sync/atomic"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/backoff"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/protobuf/proto"

	"github.com/cordon/cordon/client/internal/dataconn"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// DefaultSocket is where the supervisor listens unless told otherwise.
const DefaultSocket = "/run/cordon/supervisor.sock"

const (
	// A Run response holds two streams of 16 MiB and a result.
	maxResponse = 40 << 20
	// streamWindow is how far a command may run ahead of a slow reader. The
	// windows are fixed because gRPC's estimator keeps them small on a socket
	// with no latency.
	streamWindow     = 1 << 20
	connectionWindow = 16 << 20
	socketBuffer     = 256 << 10
	// chunkSize is the most input that one request carries.
	chunkSize = 128 << 10
	// fileChunkSize is the same for a file.
	fileChunkSize = 256 << 10
)

// Client is a connection to a supervisor. It is safe for concurrent use, and
// rides through a restart of the supervisor: commands go on where they were, and
// calls that are safe to repeat are repeated. See [Reconnect].
type Client struct {
	socket string
	conn   *grpc.ClientConn
	rpc    cordonv1.SupervisorServiceClient
	// schedules is the second service on the same connection.
	schedules cordonv1.ScheduleServiceClient
	// dialErr holds the outcome of the latest dial, which gRPC reports only as text.
	dialErr atomic.Pointer[error]

	// These are nil unless set by Rewrite.
	rewriteResponse func(proto.Message)
	rewriteError    func(*Error)

	reconnectWait time.Duration
	// connected says that a supervisor has been reached, and connections how often.
	connected   atomic.Bool
	connections atomic.Uint64
	owned       ownedSandboxes
	// open ends at Close.
	open       context.Context
	markClosed context.CancelFunc
}

// New returns a client of the supervisor at socket. An empty socket means
// $CORDON_SOCKET, or else [DefaultSocket]. The first call connects, and fails
// with [ErrUnreachable] if it cannot.
func New(socket string, options ...Option) (*Client, error) {
	c := &Client{socket: cmp.Or(socket, os.Getenv("CORDON_SOCKET"), DefaultSocket)}
	var err error
	if c.reconnectWait, err = reconnectWaitFromEnvironment(); err != nil {
		return nil, err
	}
	for _, option := range options {
		option(c)
	}
	// The path stays out of the target, where it would be parsed as a URL.
	conn, err := grpc.NewClient("passthrough:///cordon",
		grpc.WithContextDialer(c.dial),
		grpc.WithNoProxy(),
		grpc.WithChainUnaryInterceptor(c.rewriteUnary, c.interceptUnary),
		grpc.WithChainStreamInterceptor(c.rewriteStream, dataconn.Interceptor(c.socket)),
		grpc.WithTransportCredentials(insecure.NewCredentials()),
		// Closing an idle connection would end the sandboxes that are tied to it.
		grpc.WithIdleTimeout(0),
		// The delay stays short instead of being reset when a call waits:
		// ResetConnectBackoff walks a map without its lock, and can end the process.
		grpc.WithConnectParams(grpc.ConnectParams{
			Backoff:           backoff.Config{BaseDelay: 20 * time.Millisecond, Multiplier: 1.6, Jitter: 0.2, MaxDelay: redialInterval},
			MinConnectTimeout: 20 * time.Second,
		}),
		grpc.WithStaticStreamWindowSize(streamWindow),
		grpc.WithStaticConnWindowSize(connectionWindow),
		grpc.WithReadBufferSize(socketBuffer),
		grpc.WithWriteBufferSize(socketBuffer),
		grpc.WithDefaultCallOptions(grpc.MaxCallRecvMsgSize(maxResponse)),
	)
	if err != nil {
		return nil, fmt.Errorf("set up a connection to %s: %w", c.socket, err)
	}
	c.open, c.markClosed = context.WithCancel(context.Background())
	c.conn, c.rpc, c.schedules = conn, cordonv1.NewSupervisorServiceClient(conn), cordonv1.NewScheduleServiceClient(conn)
	return c, nil
}

func (c *Client) dial(ctx context.Context, _ string) (net.Conn, error) {
	var dialer net.Dialer
	conn, err := dialer.DialContext(ctx, "unix", c.socket)
	c.dialErr.Store(&err)
	if err == nil {
		c.connections.Add(1)
	}
	return conn, err
}

// Socket returns the path that the client connects to.
func (c *Client) Socket() string { return c.socket }

// Close ends the connection. That kills the client's attached commands, and
// ends the sandboxes that it launched with Lifetime.EndsWithClient.
func (c *Client) Close() error {
	c.markClosed()
	return c.conn.Close()
}

// A LaunchOption changes how [Client.Launch] works.
type LaunchOption func(*cordonv1.LaunchRequest)

// NoWait makes Launch return once the spec is accepted. Commands wait for the
// sandbox, and are refused if its launch fails.
func NoWait() LaunchOption {
	return func(r *cordonv1.LaunchRequest) { r.NoWait = true }
}

// RequestID makes Launch safe to call again: the same id and spec give the same sandbox.
// A single call needs none to ride through a restart of the supervisor.
func RequestID(id string) LaunchOption {
	return func(r *cordonv1.LaunchRequest) { r.RequestId = id }
}

// Launch builds a sandbox, or fails and leaves nothing. Host paths in spec must
// be absolute. The sandbox outlives ctx.
func (c *Client) Launch(ctx context.Context, spec *cordonv1.Spec, options ...LaunchOption) (*Sandbox, error) {
	req := &cordonv1.LaunchRequest{Spec: spec}
	for _, option := range options {
		option(req)
	}
	connections := c.connections.Load()
	var resp *cordonv1.LaunchResponse
	if err := c.withRequestID(&req.RequestId, func() (err error) {
		resp, err = c.rpc.Launch(ctx, req)
		return c.translate(ctx, err)
	}); err != nil {
		return nil, err
	}
	if spec.GetLifetime().GetEndsWithClient() {
		c.own(ctx, resp.GetSandbox().GetId(), connections)
	}
	return &Sandbox{client: c, ref: resp.GetSandbox().GetId(), notices: resp.GetSandbox().GetNotices()}, nil
}

// Sandbox returns a handle on an existing sandbox, given its id, its name or a
// unique prefix of its id. It makes no call.
func (c *Client) Sandbox(ref string) *Sandbox {
	return &Sandbox{client: c, ref: ref}
}

// List returns the caller's sandboxes, oldest first. A nil filter means all live ones.
func (c *Client) List(ctx context.Context, filter *cordonv1.ListRequest) ([]*cordonv1.Sandbox, error) {
	resp, err := c.rpc.List(ctx, clone(filter))
	return resp.GetSandboxes(), c.translate(ctx, err)
}

// Info describes the supervisor, and says who it takes the caller for.
func (c *Client) Info(ctx context.Context) (*cordonv1.GetInfoResponse, error) {
	resp, err := c.rpc.GetInfo(ctx, &cordonv1.GetInfoRequest{})
	return resp, c.translate(ctx, err)
}

// Diagnose tries the host's features with real sandboxes.
func (c *Client) Diagnose(ctx context.Context) ([]*cordonv1.Check, error) {
	resp, err := c.rpc.Diagnose(ctx, &cordonv1.DiagnoseRequest{})
	return resp.GetChecks(), c.translate(ctx, err)
}

// clone copies a caller's request so that it can be completed. nil is the empty request.
func clone[T any, P interface {
	*T
	proto.Message
}](req P) P {
	if req == nil {
		return new(T)
	}
	return proto.CloneOf(req)
}
