package gateway

import (
	"bufio"
	"context"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"net/url"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/child/gateway/quota"
	"github.com/cordon/cordon/internal/child/gateway/sock"
	"github.com/cordon/cordon/internal/child/gateway/tunnel"
	"github.com/cordon/cordon/internal/child/gateway/wire"
	"github.com/cordon/cordon/internal/model/httpproxy"
)

const (
	httpPort = 80
	// firstByteTimeout is how long a client on a port other than httpPort has to begin a
	// request. A client that waits for the server to speak first is refused after that.
	firstByteTimeout = 2 * time.Second
)

// A forwarder serves a connection that the proxy would not tunnel, as most will not
// to any port but 443. If the client speaks HTTP/1, each request goes to the proxy
// as a client that knew of the proxy would send it.
//
// Requests are parsed and written afresh, and always name the host that was dialled,
// so the workload cannot make the proxy fetch another or pass the credentials on.
type forwarder struct {
	*flow
	transport *http.Transport
	noTunnel  error       // the proxy's refusal
	isHTTP    atomic.Bool // a request has arrived
	handlers  sync.WaitGroup
}

// forward relays the client's HTTP requests through the proxy, until the connection is
// over. noTunnel is the proxy's refusal of CONNECT.
func (f *flow) forward(client *sock.Socket, account quota.Account, noTunnel error) {
	// Serve a duplicate. The original socket stays open, and decides between a close and a reset.
	conn, err := client.DupConn()
	if err != nil {
		f.report(err)
		return
	}
	if f.forwardConn(conn, account, noTunnel) && f.ctx.Err() == nil {
		client.CloseWrite()
		f.closeGracefully(client)
	}
}

// forwardConn is forward for any connection, which it closes. It reports whether that spoke HTTP.
func (f *flow) forwardConn(conn net.Conn, account quota.Account, noTunnel error) bool {
	defer conn.Close()
	defer context.AfterFunc(f.ctx, func() { _ = conn.Close() })()

	w := &forwarder{flow: f, noTunnel: noTunnel}
	c := &forwardedConn{Conn: conn, forwarder: w, account: account, input: bufio.NewReader(conn), closed: make(chan struct{})}
	if c.startsLikeHTTP() {
		w.serve(c)
	}
	if !w.isHTTP.Load() {
		f.report(noTunnel)
	}
	return w.isHTTP.Load()
}

func (w *forwarder) serve(c *forwardedConn) {
	w.transport = &http.Transport{DialContext: w.dialProxy, DisableCompression: true, ExpectContinueTimeout: time.Second}
	defer w.transport.CloseIdleConnections()
	server := http.Server{
		Handler: w, ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
		ReadHeaderTimeout: dialTimeout, DisableGeneralOptionsHandler: true,
	}
	_ = server.Serve(&singleListener{conn: c}) // it says only that the connection is closed
	w.handlers.Wait()
}

// proxyKey is the context key for the proxy that a request goes to.
type proxyKey struct{}

func (w *forwarder) dialProxy(ctx context.Context, _, _ string) (net.Conn, error) {
	s, err := w.g.dialProxy(ctx, ctx.Value(proxyKey{}).(*httpproxy.Proxy))
	if err != nil {
		return nil, err
	}
	s.ResetOnClose(false) // no reset is needed: HTTP's framing shows a truncated request
	return s.AsConn()
}

// ServeHTTP forwards one request. If that fails the client's connection is reset, as
// it is when a server cannot be reached.
func (w *forwarder) ServeHTTP(reply http.ResponseWriter, r *http.Request) {
	w.handlers.Add(1)
	defer w.handlers.Done()
	w.isHTTP.Store(true)
	whole := false
	defer func() {
		if !whole {
			w.cut()
		}
	}()
	proxy := w.chooseProxy()
	if err := w.check(r, proxy); err != nil {
		w.report(err)
		return
	}
	// Do not use the request's context: a client that has half-closed may still wait for the
	// response. Enable full duplex: the response may begin before the body ends.
	ctx := context.WithValue(context.WithValue(w.ctx, proxyKey{}, proxy), http.ServerContextKey, r.Context().Value(http.ServerContextKey))
	_ = http.NewResponseController(reply).EnableFullDuplex()          // HTTP/1 always can
	reply.Header()["Content-Type"], reply.Header()["Date"] = nil, nil // or net/http would make them up
	(&httputil.ReverseProxy{
		Rewrite:   func(p *httputil.ProxyRequest) { w.rewrite(p, proxy) },
		Transport: w.transport, FlushInterval: -1, ModifyResponse: withholdProxyErrors,
		ErrorLog: slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
		ErrorHandler: func(_ http.ResponseWriter, _ *http.Request, err error) {
			w.report(tunnel.Failed(proxy, unquoted(err)))
			w.cut()
		},
	}).ServeHTTP(reply, r.WithContext(ctx))
	whole = true
}

// check returns an error if a request may not be forwarded. It also applies the address
// guard again, since the proxy resolves the host anew.
func (w *forwarder) check(r *http.Request, proxy *httpproxy.Proxy) error {
	// Refuse TRACE: its response echoes the request, with the proxy's credentials.
	if proxy == nil || !strings.HasPrefix(r.RequestURI, "/") || strings.EqualFold(r.Method, http.MethodTrace) {
		return w.noTunnel
	}
	if r.Host != "" {
		if err := w.checkClaim(wire.Claim{Host: (&url.URL{Host: r.Host}).Hostname(), Place: "HTTP host"}); w.isFatal(err) {
			return err
		}
	}
	addr, err := w.guardForProxy()
	if err == nil {
		w.reportConnected(addr, "through the proxy")
	}
	return err
}

func (w *forwarder) rewrite(p *httputil.ProxyRequest, proxy *httpproxy.Proxy) {
	host := strings.TrimSuffix(w.target.String(), ":80")
	// The transport connects to Host, and writes Opaque as it is.
	p.Out.URL = &url.URL{Scheme: "http", Host: proxy.Server.String(), Opaque: "//" + host + p.In.RequestURI}
	p.Out.Host = host
	for _, name := range []string{"Forwarded", "X-Forwarded-For", "X-Forwarded-Host", "X-Forwarded-Proto"} {
		if values, ok := p.In.Header[name]; ok {
			p.Out.Header[name] = values // ReverseProxy has dropped them
		}
	}
	if proxy.Authorization != "" {
		p.Out.Header.Set("Proxy-Authorization", proxy.Authorization)
	}
}

// unquoted replaces an error that may quote the proxy's answer, and so its credentials.
func unquoted(err error) error {
	if strings.Contains(err.Error(), `"`) {
		return errors.New("its answer is not HTTP")
	}
	return err
}

// withholdProxyErrors keeps the proxy's own error pages from the workload. They are
// not the server's answer, and some quote the request with its credentials.
func withholdProxyErrors(r *http.Response) error {
	own := r.Header.Get("X-Squid-Error") != "" || strings.Contains(strings.Join(r.Header.Values("Proxy-Status"), ","), "error=")
	if r.StatusCode == http.StatusProxyAuthRequired || own && r.StatusCode >= http.StatusBadRequest {
		return tunnel.StatusError(r.StatusCode)
	}
	return nil
}

// A forwardedConn is the client's connection as net/http sees it.
type forwardedConn struct {
	net.Conn
	forwarder *forwarder
	account   quota.Account
	input     *bufio.Reader
	closeOnce sync.Once
	closed    chan struct{}
}

// startsLikeHTTP waits for the client's first byte, and reports whether it could begin an
// HTTP method.
func (c *forwardedConn) startsLikeHTTP() bool {
	if c.forwarder.target.Port != httpPort {
		_ = c.SetReadDeadline(time.Now().Add(firstByteTimeout)) // net/http sets its own
	}
	first, err := c.input.Peek(1)
	return err == nil && 'A' <= first[0] && first[0] <= 'Z'
}

// Read charges the client's bytes to the quotas. If they do not all fit, it cuts the flow.
func (c *forwardedConn) Read(p []byte) (int, error) {
	n, err := c.input.Read(p)
	if _, exceeded := c.account.Send(n, false); exceeded != "" {
		refused := &flowError{Kind: exceeded, Target: c.forwarder.target}
		c.forwarder.report(refused)
		c.forwarder.cut()
		return 0, refused
	}
	return n, err
}

// mute reports whether the client is to get nothing but a reset. net/http would
// answer a failed request with 200, and another protocol with 400.
func (c *forwardedConn) mute() bool {
	return c.forwarder.ctx.Err() != nil || !c.forwarder.isHTTP.Load()
}

func (c *forwardedConn) Write(p []byte) (int, error) {
	if c.mute() {
		return 0, net.ErrClosed
	}
	return c.Conn.Write(p)
}

// CloseWrite passes a half-close on.
func (c *forwardedConn) CloseWrite() error {
	if conn, ok := c.Conn.(*net.TCPConn); ok && !c.mute() {
		return conn.CloseWrite()
	}
	return net.ErrClosed
}

// Close closes the connection, and makes the singleListener's Accept return.
func (c *forwardedConn) Close() error {
	c.closeOnce.Do(func() { close(c.closed) })
	return c.Conn.Close()
}

// A singleListener accepts one connection. Its next Accept blocks until that connection closes.
type singleListener struct {
	conn     *forwardedConn
	accepted bool
}

func (l *singleListener) Accept() (net.Conn, error) {
	if l.accepted {
		<-l.conn.closed
		return nil, net.ErrClosed
	}
	l.accepted = true
	return l.conn, nil
}

func (l *singleListener) Close() error   { return nil }
func (l *singleListener) Addr() net.Addr { return l.conn.LocalAddr() }
