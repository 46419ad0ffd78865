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
	// firstContact is the wait of a client that has yet to reach any supervisor,
	// at a socket that one has left behind. It may as well be gone for good.
	firstContact = 2 * time.Second
)

// An Option changes how [New] works.
type Option func(*Client)

// Reconnect sets how long a call waits for a supervisor to be restarted, in place
// of $CORDON_RECONNECT or [DefaultReconnect]. With 0, a lost connection fails it.
func Reconnect(wait time.Duration) Option { return func(c *Client) { c.patience = wait } }

func patienceFromEnvironment() (time.Duration, error) {
	text := os.Getenv(reconnectVariable)
	wait, err := time.ParseDuration(cmp.Or(text, DefaultReconnect.String()))
	if err != nil || wait < 0 {
		return 0, fmt.Errorf("%s=%q: want a duration such as 2m, or 0", reconnectVariable, text)
	}
	return wait, nil
}

// newRequestID is empty if no call would ever be repeated.
func (c *Client) newRequestID() string {
	if c.patience <= 0 {
		return ""
	}
	return rand.Text()
}

// withRequestID makes a call repeatable, unless it is already, or the supervisor
// is too old to know of that.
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

// repetition says what a call may do when its connection is lost.
type repetition int

const (
	// ifUnsent waits for a supervisor only if the request never left.
	ifUnsent repetition = iota
	// repeatable gives up once the socket is gone: a supervisor removes it only
	// when it ends its sandboxes.
	repeatable
	// underWay waits even then. That supervisor would have sent a result first.
	underWay
)

// rideThrough is the interceptor of every call with one request and one response.
func (c *Client) rideThrough(ctx context.Context, method string, req, resp any, conn *grpc.ClientConn, invoke grpc.UnaryInvoker, opts ...grpc.CallOption) error {
	how := ifUnsent
	switch req := req.(type) {
	case *cordonv1.GetInfoRequest, *cordonv1.DiagnoseRequest, *cordonv1.GetIsolationRequest:
		// That nobody answers is their answer.
		return invoke(ctx, method, req, resp, conn, opts...)
	case *cordonv1.WaitCommandRequest:
		how = underWay
	case *cordonv1.GetRequest, *cordonv1.ListRequest, *cordonv1.TeardownRequest, *cordonv1.PauseRequest, *cordonv1.ResumeRequest,
		*cordonv1.GetUsageRequest, *cordonv1.GetCountersRequest, *cordonv1.SuggestPolicyRequest,
		*cordonv1.ListCommandsRequest, *cordonv1.SignalCommandRequest:
		how = repeatable
	case interface{ GetRequestId() string }:
		if req.GetRequestId() != "" {
			how = repeatable
		}
	}
	var line *lifeline
	defer func() { line.close() }()
	return c.persist(ctx, how, false, func() (bool, error) {
		if run, ok := req.(*cordonv1.RunRequest); ok && how == repeatable && line.ended() {
			line = c.openLifeline(ctx, run.GetSandbox(), "request "+run.GetRequestId())
		}
		var reached peer.Peer
		err := invoke(ctx, method, req, resp, conn, append(opts, grpc.Peer(&reached))...)
		return reached.Addr != nil, err
	})
}

// persist calls try until it ends in anything but a lost connection, or no
// supervisor returns in time. sent says whether a request has reached one.
func (c *Client) persist(ctx context.Context, how repetition, sent bool, try func() (sent bool, err error)) error {
	var waited time.Duration
	for {
		began := time.Now()
		reached, err := try()
		if sent = sent || reached; sent {
			c.connected.Store(true)
		}
		if !isLost(err) || sent && how == ifUnsent {
			return err
		}
		// Each outage gets the whole wait, but a request that ends one supervisor
		// after another does not.
		if reached && time.Since(began) > time.Second {
			waited = 0
		}
		if !c.awaitSupervisor(ctx, &waited, sent && how == underWay) {
			return err
		}
	}
}

// isLost tells gRPC's UNAVAILABLE from a supervisor's own, which has a reason.
func isLost(err error) bool {
	st, ok := status.FromError(err)
	return ok && st.Code() == codes.Unavailable && len(st.Details()) == 0
}

// awaitSupervisor reports whether there is a connection again. It adds its pauses
// to waited: by the clock, a client that was suspended would give up without a try.
func (c *Client) awaitSupervisor(ctx context.Context, waited *time.Duration, withoutSocket bool) bool {
	// A stranger that is let in and dropped has been refused, unless the next
	// dial shows that the supervisor has just died.
	connected, limit := c.connected.Load(), 4*redialInterval
	for {
		switch cause := c.lastDial(); {
		case errors.Is(cause, fs.ErrNotExist) && !withoutSocket:
			return false
		case connected:
			limit = c.patience
		case errors.Is(cause, syscall.ECONNREFUSED):
			limit = firstContact
		case cause != nil:
			return false
		}
		if *waited >= min(limit, c.patience) {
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

func (c *Client) lastDial() error {
	if last := c.dialErr.Load(); last != nil {
		return *last
	}
	return nil
}
