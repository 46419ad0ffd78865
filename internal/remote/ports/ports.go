// Package ports passes HTTP requests on to the servers in sandboxes. It reaches them only through
// the supervisor, and dials no address itself. It needs no privilege.
package ports

import (
	"context"
	"crypto/tls"
	"errors"
	"log/slog"
	"net"
	"net/http"
	"net/http/httputil"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/remote/access"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/web"
)

// maxAnonymous is how many requests without a token a key's sandboxes may have in progress, so
// that the public cannot use up the key's whole quota of requests.
const maxAnonymous = 512

var errNoToken = web.Errorf(http.StatusForbidden, "there is no sandbox with public ports by this id; any other needs its token in %s", access.TrafficTokenHeader)

// token matches the form of a sandbox's tokens. A workload's server may have its own uses for the
// headers that carry them and API keys, so only values of our forms are removed.
var token = regexp.MustCompile(`[0-9a-f]{64}`)

// Proxy serves the ports of one node's sandboxes.
type Proxy struct {
	node      *node.Node
	transport *http.Transport
	anonymous access.Counter
}

// New returns a proxy. The caller calls Close.
func New(n *node.Node) *Proxy {
	return &Proxy{node: n, transport: &http.Transport{
		// A URL's host is the supervisor's id for the sandbox.
		DialContext: func(ctx context.Context, _, address string) (net.Conn, error) {
			id, port, _ := strings.Cut(address, ":")
			number, err := strconv.ParseUint(port, 10, 16)
			if err != nil {
				return nil, err
			}
			conn, err := n.Client.Sandbox(id).Dial(ctx, uint16(number))
			if err != nil {
				return nil, err
			}
			return conn, nil
		},
		TLSClientConfig:     &tls.Config{InsecureSkipVerify: true, ServerName: "localhost"}, //nolint:gosec // The supervisor says who is at the other end.
		TLSHandshakeTimeout: 30 * time.Second,
		// Each idle connection is a call to the supervisor.
		MaxIdleConns: 256, MaxIdleConnsPerHost: 8, IdleConnTimeout: 30 * time.Second,
		DisableCompression: true, MaxResponseHeaderBytes: 256 << 10, ReadBufferSize: 32 << 10, WriteBufferSize: 32 << 10,
	}}
}

// Close ends the idle connections.
func (p *Proxy) Close() { p.transport.CloseIdleConnections() }

// Serve passes on a request for a port, or returns an error before it has written anything.
func (p *Proxy) Serve(w http.ResponseWriter, r *http.Request, target access.Target) error {
	note := web.NoteOf(r)
	note.Route, note.Action = "port", "port "+strconv.Itoa(int(target.Port))
	if target.Port == 0 {
		return web.Invalid("%s must be a number from 1 to 65535", access.PortHeader)
	}
	sandbox, leave, err := p.admit(r, target.ID)
	if err != nil {
		return err
	}
	defer leave()
	if sandbox, err = access.Running(r.Context(), p.node, sandbox, true); err != nil {
		return err
	}
	web.AllowIdleBody(r)
	_ = http.NewResponseController(w).EnableFullDuplex() // It fails only for a writer that is not the server's.
	if !target.ByHost {
		w.Header().Set("Vary", access.IDHeader+", "+access.PortHeader)
	}
	(&httputil.ReverseProxy{
		Transport: p.transport, FlushInterval: -1,
		Rewrite:  func(r *httputil.ProxyRequest) { p.rewrite(r, sandbox, target) },
		ErrorLog: slog.NewLogLogger(p.node.Log.Handler(), slog.LevelDebug),
		ErrorHandler: func(w http.ResponseWriter, _ *http.Request, err error) {
			web.Fail(w, r, p.explain(r.Context(), sandbox, target.Port, err))
		},
	}).ServeHTTP(w, r)
	return nil
}

// admit checks a request's tokens, and counts it until the function that it returns is called.
func (p *Proxy) admit(r *http.Request, id string) (*node.Sandbox, func(), error) {
	traffic, full := r.Header.Get(access.TrafficTokenHeader), r.Header.Get(access.AccessTokenHeader)
	hasToken := func(s *node.Sandbox) bool {
		return access.Equal(traffic, s.TrafficToken) || access.Equal(full, s.AccessToken)
	}
	refusal := access.ErrGone
	if traffic == "" && full == "" {
		refusal = errNoToken
	}
	sandbox, err := access.Find(r.Context(), p.node, id, func(s *node.Sandbox) bool { return hasToken(s) || s.Record.Network.AllowPublicTraffic }, refusal)
	if err != nil {
		return nil, nil, err
	}
	leave, err := p.node.Enter(r.Context(), sandbox)
	if err != nil || hasToken(sandbox) {
		return sandbox, leave, err
	}
	release, ok := p.anonymous.Take(sandbox.Owner, maxAnonymous)
	if !ok {
		leave()
		return nil, nil, web.Errorf(http.StatusTooManyRequests, "%d requests without a token are in progress", maxAnonymous)
	}
	return sandbox, func() {
		release()
		leave()
	}, nil
}

func (p *Proxy) rewrite(r *httputil.ProxyRequest, sandbox *node.Sandbox, target access.Target) {
	options, port := sandbox.Record.Network.Ingress, strconv.Itoa(int(target.Port))
	r.Out.URL.Scheme, r.Out.URL.Host, r.Out.URL.RawQuery = "http", sandbox.Info.GetId()+":"+port, r.In.URL.RawQuery
	if slices.Contains(options.HTTPSPorts, target.Port) {
		r.Out.URL.Scheme = "https"
	}
	r.SetXForwarded()
	switch {
	case options.MaskRequestHost != "":
		r.Out.Host = strings.ReplaceAll(options.MaskRequestHost, "${PORT}", port)
	case !target.ByHost:
		r.Out.Host = "localhost:" + port
	}
	for _, name := range []string{access.IDHeader, access.PortHeader, access.TrafficTokenHeader} {
		r.Out.Header.Del(name)
	}
	isKey := func(value string) bool { return strings.Contains(value, "e2b_") }
	for name, isOurs := range map[string]func(string) bool{access.AccessTokenHeader: token.MatchString, "X-Api-Key": isKey, "Authorization": isKey} {
		if slices.ContainsFunc(r.Out.Header[name], isOurs) {
			r.Out.Header.Del(name)
		}
	}
}

// explain says why a request got no answer.
func (p *Proxy) explain(ctx context.Context, sandbox *node.Sandbox, port uint16, err error) error {
	if _, stopped := access.Running(ctx, p.node, sandbox, false); stopped != nil {
		return stopped
	}
	switch {
	case errors.Is(err, client.ErrPortUnreachable):
		// The SDK looks for "port is not open".
		return web.Errorf(http.StatusBadGateway, "the sandbox is running, but the port is not open: nothing answers on %d", port)
	case errors.Is(err, client.ErrQuotaExceeded), errors.Is(err, client.ErrPermissionDenied):
		return err
	}
	return web.Errorf(http.StatusBadGateway, "the server on port %d gave no answer in HTTP: %.200q", port, err)
}
