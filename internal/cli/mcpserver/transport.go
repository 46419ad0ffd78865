package mcpserver

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"sync"
	"time"

	"github.com/modelcontextprotocol/go-sdk/jsonrpc"
	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/cordon/cordon/internal/cli/output"
)

// drainTimeout is how long requests may still take once the input has ended. It is short,
// because closing the input is also how a client asks the server to exit.
const drainTimeout = 2 * time.Second

// methodListen is a request that stays unanswered for as long as the client is connected.
const methodListen = "subscriptions/listen"

// drainingTransport is a transport that answers the requests that it has read before it
// reports the end of the input. The SDK drops every unanswered request at that report.
// It serves one connection.
type drainingTransport struct {
	mcp.Transport
	mcp.Connection
	// stop cuts the wait for answers short.
	stop <-chan struct{}
	sayf func(format string, args ...any)
	// answered wakes drain after a response has been written.
	answered chan struct{}

	mu         sync.Mutex
	unanswered map[jsonrpc.ID]bool
}

func newTransport(ctx context.Context, in io.ReadCloser, out io.Writer, sayf func(string, ...any)) *drainingTransport {
	return &drainingTransport{
		Transport: &mcp.IOTransport{Reader: in, Writer: keepOpen{out}},
		stop:      ctx.Done(), sayf: sayf,
		answered: make(chan struct{}, 1), unanswered: map[jsonrpc.ID]bool{},
	}
}

type keepOpen struct{ io.Writer }

func (keepOpen) Close() error { return nil }

func (t *drainingTransport) Connect(ctx context.Context) (_ mcp.Connection, err error) {
	t.Connection, err = t.Transport.Connect(ctx)
	return t, err
}

func (t *drainingTransport) Read(ctx context.Context) (jsonrpc.Message, error) {
	message, err := t.Connection.Read(ctx)
	if err != nil {
		t.drain()
		if _, readFailed := errors.AsType[*fs.PathError](err); readFailed || errors.Is(err, io.EOF) {
			return nil, err
		}
		return nil, fmt.Errorf("a line of the client's input is not JSON-RPC that this server can read: %w", err)
	}
	if request, ok := message.(*jsonrpc.Request); ok && request.IsCall() && request.Method != methodListen {
		t.mu.Lock()
		defer t.mu.Unlock()
		t.unanswered[request.ID] = true
	}
	return message, nil
}

func (t *drainingTransport) Write(ctx context.Context, message jsonrpc.Message) error {
	err := t.Connection.Write(ctx, message)
	if response, ok := message.(*jsonrpc.Response); ok {
		t.mu.Lock()
		defer t.mu.Unlock()
		delete(t.unanswered, response.ID)
		select {
		case t.answered <- struct{}{}:
		default:
		}
	}
	return err
}

// drain waits up to drainTimeout for every request to be answered, and tells the user if
// some are not.
func (t *drainingTransport) drain() {
	timeout := time.After(drainTimeout)
	for left := t.countUnanswered(); left > 0; left = t.countUnanswered() {
		select {
		case <-t.answered:
		case <-t.stop:
			return
		case <-timeout:
			t.sayf("cancelled %s, still running %v after the client's input ended; keep it open until the answers arrive",
				output.Plural(uint64(left), "request"), drainTimeout)
			return
		}
	}
}

func (t *drainingTransport) countUnanswered() int {
	t.mu.Lock()
	defer t.mu.Unlock()
	return len(t.unanswered)
}
