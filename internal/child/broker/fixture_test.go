package broker

import (
	"context"
	"crypto/tls"
	"crypto/x509"
	"encoding/pem"
	"errors"
	"io"
	"log/slog"
	"net"
	"net/http"
	"net/http/httptest"
	"os"
	"strings"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"golang.org/x/net/websocket"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
)

const (
	testSecret = "sk-test-0123456789abcdef"
	patience   = time.Minute
)

// A fixture is a broker with one route, between a client and a TLS server that it
// reaches by socket pairs.
type fixture struct {
	t      *testing.T
	broker *Broker
	route  route.Route
	usage  []route.Usage
	client *http.Client

	mu      sync.Mutex
	reports []Report
}

// onBothProtocols runs a test against an HTTP/1.1 and an HTTP/2 upstream.
func onBothProtocols(t *testing.T, test func(t *testing.T, h2 bool)) {
	t.Helper()
	t.Parallel()
	t.Run("h1", func(t *testing.T) { t.Parallel(); test(t, false) })
	t.Run("h2", func(t *testing.T) { t.Parallel(); test(t, true) })
}

func newFixture(t *testing.T, h2 bool, maxTokens uint64, upstream http.HandlerFunc, options ...func(*Config)) *fixture {
	t.Helper()
	incoming := newConnListener()
	server := &httptest.Server{Listener: incoming, Config: &http.Server{Handler: upstream, ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelError), ReadHeaderTimeout: patience}}
	server.TLS = tlsOffering(h2)
	server.StartTLS()
	b := &fixture{t: t, usage: make([]route.Usage, 1), route: route.Route{
		Name: "api", Secret: testSecret, MaxTokens: maxTokens,
		Upstream: route.Upstream{URL: "https://example.com", Header: "X-Api-Key", Form: route.Raw},
		CA:       pem.EncodeToMemory(&pem.Block{Type: "CERTIFICATE", Bytes: server.Certificate().Raw}),
	}}
	cfg := Config{
		Usage: b.usage, Roots: x509.SystemCertPool, CheckDenied: func(policy.Target, string, string) error { return nil },
		Dial: func(*route.Route) (net.Conn, error) { return connectTo(incoming.serve) },
		Report: func(r Report) {
			b.mu.Lock()
			defer b.mu.Unlock()
			b.reports = append(b.reports, r)
		},
	}
	for _, option := range options {
		option(&cfg)
	}
	b.broker = New(cfg)
	b.broker.Update([]route.Route{b.route}, false)
	b.client = &http.Client{Timeout: patience, Transport: &http.Transport{
		DialContext:        func(context.Context, string, string) (net.Conn, error) { return connectTo(b.broker.ServeConn) },
		DisableCompression: true,
	}}
	t.Cleanup(func() {
		check(t, b.broker.Close())
		check(t, server.Config.Close())
	})
	return b
}

func tlsOffering(h2 bool) *tls.Config {
	if h2 {
		return &tls.Config{NextProtos: []string{"h2", "http/1.1"}}
	}
	return nil
}

func connectTo(serve func(net.Conn)) (net.Conn, error) {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	var ends [2]net.Conn
	for i, fd := range fds {
		file := os.NewFile(uintptr(fd), "pair")
		ends[i], err = net.FileConn(file)
		if err := errors.Join(err, file.Close()); err != nil {
			return nil, err
		}
	}
	go serve(ends[0])
	return ends[1], nil
}

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// post sends body with headers given as names and values. The reply closes with the test.
func (b *fixture) post(body string, headers ...string) *http.Response {
	b.t.Helper()
	return b.call(http.MethodPost, "/v1", strings.NewReader(body), headers...)
}

func (b *fixture) call(method, path string, body io.Reader, headers ...string) *http.Response {
	b.t.Helper()
	req, err := http.NewRequestWithContext(b.t.Context(), method, "http://inside/api"+path, body)
	check(b.t, err)
	for i := 0; i < len(headers); i += 2 {
		req.Header.Set(headers[i], headers[i+1])
	}
	res, err := b.client.Do(req)
	check(b.t, err)
	b.t.Cleanup(func() { _ = res.Body.Close() })
	return res
}

// openSocket returns a WebSocket through the route, which closes with the test.
func (b *fixture) openSocket() *websocket.Conn {
	b.t.Helper()
	conn, err := connectTo(b.broker.ServeConn)
	check(b.t, err)
	check(b.t, conn.SetDeadline(time.Now().Add(patience)))
	config, err := websocket.NewConfig("ws://inside/api/live", "http://inside")
	check(b.t, err)
	ws, err := websocket.NewClient(config, conn)
	check(b.t, err)
	b.t.Cleanup(func() { _ = ws.Close() })
	return ws
}

func (b *fixture) text(res *http.Response) string {
	b.t.Helper()
	body, err := io.ReadAll(res.Body)
	check(b.t, err)
	return string(body)
}

// expect reads exactly want.
func (b *fixture) expect(r io.Reader, want string) {
	b.t.Helper()
	got := make([]byte, len(want))
	if _, err := io.ReadFull(r, got); err != nil || string(got) != want {
		b.t.Fatalf("read %q, %v; want %q", got, err, want)
	}
}

// wantTokens waits for the input, output and estimated tokens, with nothing pending.
func (b *fixture) wantTokens(input, output, estimated uint64) {
	b.t.Helper()
	u, want := &b.usage[0], [4]uint64{input, output, estimated}
	for deadline := time.Now().Add(patience / 4); ; time.Sleep(time.Millisecond) {
		got := [4]uint64{atomic.LoadUint64(&u.InputTokens), atomic.LoadUint64(&u.OutputTokens), atomic.LoadUint64(&u.EstimatedTokens), atomic.LoadUint64(&u.PendingTokens)}
		if got == want {
			return
		} else if time.Now().After(deadline) {
			b.t.Fatalf("the input, output, estimated and pending tokens are %v, want %v", got, want)
		}
	}
}

func send(w http.ResponseWriter, text string) {
	_, _ = io.WriteString(w, text)
	_ = http.NewResponseController(w).Flush()
}
