package envd

import (
	"context"
	"errors"
	"math"
	"net/http"
	"strconv"
	"sync"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/remote/access"
	"github.com/cordon/cordon/internal/remote/web"
)

const (
	timeoutHeader = "Connect-Timeout-Ms"
	pingHeader    = "Keepalive-Ping-Interval"
	defaultPing   = 50
	// maxMessage bounds a request, and each message of a stream of them.
	maxMessage = 8 << 20
	// maxStreamRequest is for a request that is held for as long as its stream of responses lasts.
	maxStreamRequest = 1 << 20
)

// strictJSON is Connect's JSON codec, except that it refuses a field that it does not know.
type strictJSON string

func (c strictJSON) Name() string { return string(c) }

func (strictJSON) Marshal(message any) ([]byte, error) {
	return protojson.Marshal(message.(proto.Message))
}

func (strictJSON) Unmarshal(text []byte, message any) error {
	return protojson.Unmarshal(text, message.(proto.Message))
}

func options() connect.HandlerOption {
	return connect.WithHandlerOptions(
		connect.WithCodec(strictJSON("json")), connect.WithCodec(strictJSON("json; charset=utf-8")),
		connect.WithReadMaxBytes(maxMessage),
		// Compressing would cost a command more time than it saves.
		connect.WithCompressMinBytes(math.MaxInt32),
	)
}

// unary serves a method with one request and one response.
func unary[Request, Response any](s *Service, path string, method func(*call, context.Context, *Request) (*Response, error)) {
	s.handlers[path] = connect.NewUnaryHandlerSimple(path, func(ctx context.Context, req *Request) (*Response, error) {
		c := callIn(ctx)
		resp, err := method(c, ctx, req)
		return resp, c.toConnect(ctx, err)
	}, options())
}

// streaming serves a method with a stream of responses.
func streaming[Request, Response any](s *Service, path string, method func(*call, context.Context, *Request, *sender[Response]) error) {
	s.handlers[path] = connect.NewServerStreamHandlerSimple(path, func(ctx context.Context, req *Request, stream *connect.ServerStream[Response]) error {
		c, out := callIn(ctx), &sender[Response]{stream: stream}
		out.ctx, out.cancel = context.WithCancelCause(ctx)
		err := method(c, out.ctx, req, out)
		if cause := context.Cause(out.ctx); err != nil && cause != nil && !errors.Is(err, errLeft) {
			err = cause
		}
		out.cancel(nil)
		out.pinging.Wait()
		return c.toConnect(ctx, err)
	}, options(), connect.WithReadMaxBytes(maxStreamRequest))
}

// sender sends the responses of a stream. A failure to send ends the method's context.
type sender[Response any] struct {
	ctx     context.Context
	cancel  context.CancelCauseFunc
	pinging sync.WaitGroup
	mu      sync.Mutex
	stream  *connect.ServerStream[Response]
}

// send reports whether the response has gone out.
func (s *sender[Response]) send(resp *Response) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.sendLocked(resp)
}

func (s *sender[Response]) sendLocked(resp *Response) bool {
	if s.ctx.Err() != nil {
		return false
	}
	err := s.stream.Send(resp)
	if err != nil {
		s.cancel(context.Canceled)
	}
	return err == nil
}

// keepAlive sends ping as often as the request asks, so that no proxy takes the stream for dead.
func (s *sender[Response]) keepAlive(header http.Header, ping *Response) {
	seconds, err := strconv.ParseUint(header.Get(pingHeader), 10, 16)
	if err != nil || seconds == 0 {
		seconds = defaultPing
	}
	s.pinging.Go(func() {
		ticker := time.NewTicker(time.Duration(seconds) * time.Second)
		defer ticker.Stop()
		for {
			select {
			case <-ticker.C:
				s.send(ping)
			case <-s.ctx.Done():
				return
			}
		}
	})
}

// explain gives an error the status by which the SDK knows it.
func (c *call) explain(ctx context.Context, err error) error {
	failure, _ := errors.AsType[*client.Error](err)
	switch {
	case errors.Is(err, client.ErrSandboxNotFound), errors.Is(err, client.ErrSandboxNotRunning):
		if _, stopped := access.Running(ctx, c.node, c.sandbox, false); stopped != nil {
			return stopped
		}
		return web.Errorf(http.StatusServiceUnavailable, "the sandbox could not take the call: %s", web.Cause(err))
	case errors.Is(err, client.ErrInvalidArgument) && (failure.Field == "user" || failure.Field == "owner"):
		return c.noUser()
	case errors.Is(err, client.ErrQuotaExceeded) && !web.IsDiskFull(err):
		return web.Errorf(http.StatusTooManyRequests, "%s", web.Cause(err))
	}
	return err
}

// toConnect is the one place where an error gets its Connect code.
func (c *call) toConnect(ctx context.Context, err error) error {
	if err == nil {
		return nil
	}
	web.NoteIn(ctx).Error = err.Error()
	if _, hasCode := errors.AsType[*connect.Error](err); hasCode {
		return err
	}
	failure, code := web.AsError(c.explain(ctx, err)), connect.CodeInternal
	switch failure.Status {
	case http.StatusBadRequest:
		code = connect.CodeInvalidArgument
	case http.StatusUnauthorized:
		code = connect.CodeUnauthenticated
	case http.StatusForbidden:
		code = connect.CodePermissionDenied
	case http.StatusNotFound:
		code = connect.CodeNotFound
	case http.StatusConflict:
		code = connect.CodeAlreadyExists
	case http.StatusTooManyRequests:
		code = connect.CodeResourceExhausted
	case http.StatusNotImplemented:
		code = connect.CodeUnimplemented
	case http.StatusBadGateway, http.StatusServiceUnavailable:
		code = connect.CodeUnavailable
	case http.StatusGatewayTimeout:
		code = connect.CodeDeadlineExceeded
	}
	if errors.Is(err, context.Canceled) {
		code = connect.CodeCanceled
	}
	return connect.NewError(code, failure)
}
