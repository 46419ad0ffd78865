package client

import (
	"cmp"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/connectivity"
	"google.golang.org/grpc/peer"
	"google.golang.org/grpc/status"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// DefaultReconnect is how long a call waits for a supervisor to be restarted.
const DefaultReconnect = 30 * time.Second

const (
	reconnectVariable = "CORDON_RECONNECT"
	redialInterval    = 50 * time.Millisecond
	// firstContactWait is how long a client that has never reached a supervisor waits at a
	// socket that refuses connections. It is short, since that supervisor may be gone for
	// good.
	firstContactWait = 2 * time.Second
)

// An Option changes how [New] works.
type Option func(*Client)

// Reconnect sets how long a call waits for a supervisor to be restarted, in place
// of $CORDON_RECONNECT or [DefaultReconnect]. With 0, a lost connection fails it.
func Reconnect(wait time.Duration) Option { return func(c *Client) { c.reconnectWait = wait } }

func reconnectWaitFromEnvironment() (time.Duration, error) {
	text := os.Getenv(reconnectVariable)
	wait, err := time.ParseDuration(cmp.Or(text, DefaultReconnect.String()))
	if err != nil || wait < 0 {
		return 0, fmt.Errorf("%s=%q: want a duration such as 2m, or 0", reconnectVariable, text)
	}
	return wait, nil
}

// newRequestID returns a random request id, or "" if reconnecting is turned off.
func (c *Client) newRequestID() string {
	if c.reconnectWait <= 0 {
		return ""
	}
	return rand.Text()
}

// withRequestID runs call with a new request id in *id, which makes it safe to repeat. It
// keeps an id that is already set, and tries without one if the supervisor does not know
// the field.
func (c *Client) withRequestID(id *string, call func() error) error {
	if *id != "" {
		return call()
	}
	*id = c.newRequestID()
	err := call()
	if *id != "" && errors.Is(err, ErrUnknownField) {
		*id = ""
		return call()
	}
	return err
}

// retryPolicy says what a call may do when its connection is lost.
type retryPolicy int

const (
	// retryIfUnsent retries only if the request never reached a supervisor.
	retryIfUnsent retryPolicy = iota
	// retryWhileSocketExists gives up once the socket is gone: a supervisor removes it
	// only when it ends its sandboxes.
	retryWhileSocketExists
	// retryAlways waits even without a socket. It is for calls on a running command: a clean
	// shutdown sends the result first, so a lost connection means that a restart may follow.
	retryAlways
)

// interceptUnary retries each unary call across a restart of the supervisor, as far as is
// safe for its request.
func (c *Client) interceptUnary(ctx context.Context, method string, req, resp any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	how := retryIfUnsent
	switch req := req.(type) {
	case *cordonv1.GetInfoRequest, *cordonv1.DiagnoseRequest, *cordonv1.GetIsolationRequest:
		// These calls report on the supervisor's health, so they fail at once.
		return invoke(ctx, method, req, resp, conn, opts...)
	case *cordonv1.WaitCommandRequest:
		how = retryAlways
	case *cordonv1.GetRequest, *cordonv1.ListRequest, *cordonv1.TeardownRequest, *cordonv1.PauseRequest, *cordonv1.ResumeRequest,
		*cordonv1.GetUsageRequest, *cordonv1.GetCountersRequest, *cordonv1.SuggestPolicyRequest,
		*cordonv1.UpdateSandboxRequest, *cordonv1.ListCommandsRequest, *cordonv1.SignalCommandRequest:
		how = retryWhileSocketExists
	case interface{ GetRequestId() string }:
		if req.GetRequestId() != "" {
			how = retryWhileSocketExists
		}
	}
	var line *lifeline
	defer func() { line.close() }()
	return c.retry(ctx, how, false, func() (bool, error) {
		if run, ok := req.(*cordonv1.RunRequest); ok && how == retryWhileSocketExists && line.ended() {
			line = c.openLifeline(ctx, run.GetSandbox(), "request "+run.GetRequestId())
		}
		var reached peer.Peer
		err := invoke(ctx, method, req, resp, conn, append(opts, grpc.Peer(&reached))...)
		return reached.Addr != nil, err
	})
}

// retry calls try until it ends in anything but a lost connection, or no
// supervisor returns in time. sent says that the request reached a supervisor before this
// call, and try reports the same for each attempt.
func (c *Client) retry(ctx context.Context, how retryPolicy, sent bool, try func() (sent bool, err error)) error {
	var waited time.Duration
	for {
		began := time.Now()
		reached, err := try()
		if sent = sent || reached; sent {
			c.connected.Store(true)
		}
		if !isLost(err) || sent && how == retryIfUnsent {
			return err
		}
		// Restart the wait only if the attempt lasted over a second, so that a request
		// which crashes every supervisor is not retried for ever.
		if reached && time.Since(began) > time.Second {
			waited = 0
		}
		if !c.awaitSupervisor(ctx, &waited, sent && how == retryAlways) {
			return err
		}
	}
}

// isLost reports whether err is a lost connection. An UNAVAILABLE from the supervisor
// itself has details, and gRPC's own has none.
func isLost(err error) bool {
	st, ok := status.FromError(err)
	return ok && st.Code() == codes.Unavailable && len(st.Details()) == 0
}

// awaitSupervisor waits for a new connection, and reports whether there is one. It counts its
// sleeps in *waited, and not wall time, so that time spent suspended does not use up the wait.
func (c *Client) awaitSupervisor(ctx context.Context, waited *time.Duration, evenIfSocketGone bool) bool {
	// A client that was accepted and dropped before any reply has been refused, unless the
	// next dial shows that the supervisor has just died.
	connected, limit := c.connected.Load(), 4*redialInterval
	for {
		switch cause := c.lastDialError(); {
		case errors.Is(cause, fs.ErrNotExist) && !evenIfSocketGone:
			return false
		case connected:
			limit = c.reconnectWait
		case errors.Is(cause, syscall.ECONNREFUSED):
			limit = firstContactWait
		case cause != nil:
			return false
		}
		if *waited >= min(limit, c.reconnectWait) {
			return false
		}
		c.conn.Connect()
		select {
		case <-ctx.Done():
			return false
		case <-time.After(redialInterval):
			*waited += redialInterval
		}
		// After Close, the next try says so.
		if state := c.conn.GetState(); state == connectivity.Ready || state == connectivity.Shutdown {
			return true
		}
	}
}

func (c *Client) lastDialError() error {
	if last := c.dialErr.Load(); last != nil {
		return *last
	}
	return nil
}
