// Package broker serves a sandbox's routes: it passes each HTTP request to its
// route's one upstream with the credential added, and counts what comes back.
//
// It runs in the gateway, without privilege, and opens no socket itself. Both the
// workload's requests and the upstream's replies are untrusted.
package broker

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"strings"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/model/route"
)

const (
	headerTimeout  = time.Minute
	maxHeaderBytes = 256 << 10
)

// ErrForbidden marks a dial that the policy refused, and that no retry will help.
var ErrForbidden = errors.New("the sandbox's policy forbids the upstream")

// Config is what a Broker is made from.
type Config struct {
	Routes []route.Route
	// Usage has the counters of each route, by index. They are updated atomically.
	Usage []route.Usage
	// Dial connects to a route's upstream, beneath TLS.
	Dial func(*route.Route) (net.Conn, error)
	// DialOther, if not nil, connects to the server for requests that match no route.
	// DialOther reports its own failures.
	DialOther func() (net.Conn, error)
	// Quota, if not nil, returns the quota for bytes sent to a route's upstream.
	Quota func(*route.Route) (Quota, error)
	// Report is called before the workload can see a refusal or a failure.
	Report func(Report)
}

// An Outcome is what came of a request.
type Outcome uint8

// The outcomes.
const (
	Answered Outcome = iota
	Forbidden
	OverBudget
	OverQuota
	Failed
)

// A Report is about one request. Its text holds no secret.
type Report struct {
	Outcome Outcome
	// Route is the route's name, or empty if the request matched no route.
	Route  string
	Detail string
	// Err is the cause of a failure or of OverQuota, for errors.As. Only Detail is safe to show.
	Err error
}

// A Broker serves the routes of one sandbox. It is safe for concurrent use.
type Broker struct {
	cfg      Config
	server   *http.Server
	incoming *connListener
	slots    []slot
	other    http.Handler
	buffers  bufferPool
	// readAhead counts the bytes of requests that are held in memory.
	readAhead atomic.Int64
}

// A slot holds the state of one route for the sandbox's life. Update replaces only its
// endpoint and its token limit.
type slot struct {
	name     string
	account  account
	endpoint atomic.Pointer[endpoint]
}

// New returns a Broker whose goroutines last until Close. Silence the process's
// default log first, since net/http may quote an upstream there.
func New(cfg Config) *Broker {
	b := &Broker{cfg: cfg, incoming: newConnListener(), slots: make([]slot, len(cfg.Routes))}
	for i, r := range cfg.Routes {
		b.slots[i].name = r.Name
		b.slots[i].account.open(&cfg.Usage[i])
	}
	b.Update(cfg.Routes)
	b.cfg.Routes = nil
	if cfg.DialOther != nil {
		b.other = newOther(cfg.DialOther)
	}
	b.server = &http.Server{
		Handler: http.HandlerFunc(b.serve), Protocols: new(http.Protocols),
		// Discard the server's log, which may quote traffic.
		ErrorLog:          slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
		ReadHeaderTimeout: headerTimeout, MaxHeaderBytes: maxHeaderBytes, DisableGeneralOptionsHandler: true,
	}
	b.server.Protocols.SetHTTP1(true)
	b.server.Protocols.SetUnencryptedHTTP2(true)
	go b.server.Serve(b.incoming) //nolint:errcheck // It ends only with Close.
	return b
}

// ServeConn takes a connection over, and returns once it is closed.
func (b *Broker) ServeConn(conn net.Conn) { b.incoming.serve(conn) }

// Update applies new settings to the routes, which must be the same routes in the same
// order. Requests in progress continue, unless their route's URL or CA has changed or the
// route is withdrawn. Calls must not overlap.
func (b *Broker) Update(routes []route.Route) {
	for i, r := range routes[:min(len(routes), len(b.slots))] {
		s := &b.slots[i]
		s.account.setLimit(r.MaxTokens)
		s.endpoint.Store(newEndpoint(r, s.endpoint.Load(), b.cfg.Dial))
	}
}

// Close ends every connection.
func (b *Broker) Close() error {
	for i := range b.slots {
		b.slots[i].endpoint.Load().link.close()
	}
	return errors.Join(b.incoming.Close(), b.server.Close())
}

func (b *Broker) serve(w http.ResponseWriter, r *http.Request) {
	// Check and forward the path exactly as the client wrote it. A proxy-style request (an
	// absolute URL) does not start with a slash, and so matches no route.
	written, _, _ := strings.Cut(r.RequestURI, "?")
	var names []string
	for i := range b.slots {
		s := &b.slots[i]
		if path, ok := strings.CutPrefix(written, "/"+s.name); ok && (path == "" || path[0] == '/') {
			b.serveRoute(w, r, s, path)
			return
		}
		names = append(names, "/"+s.name+"/")
	}
	if b.other != nil {
		b.other.ServeHTTP(w, r)
		return
	}
	detail := fmt.Sprintf("%.20s %.80s is for no route; a path must start with %s", r.Method, written, strings.Join(names, " or "))
	b.cfg.Report(Report{Outcome: Forbidden, Detail: detail})
	writeError(w, http.StatusNotFound, "no_such_route", detail)
}

func (b *Broker) serveRoute(w http.ResponseWriter, r *http.Request, s *slot, path string) {
	body := &replayedBody{ReadCloser: r.Body, held: readAhead{total: &b.readAhead}}
	defer body.release()
	x := &exchange{path: path, request: r, account: &s.account, report: b.cfg.Report, buffers: &b.buffers, readAhead: &b.readAhead}
	defer x.allowance.settle()

	if !b.authorize(w, x, s.endpoint.Load()) {
		return
	}
	_, base := x.Split()
	err := s.account.check()
	if err == nil {
		x.reservation, err = s.account.admit(r.Context(), promptOf(r, body, base+path, s.account.hasBudget()))
	}
	if errors.Is(err, context.Canceled) {
		panic(http.ErrAbortHandler) // a client that has only half-closed must not take silence for a success
	} else if err != nil {
		x.refuse(w, OverBudget, err)
		return
	}
	// The route may have changed while the request waited.
	if now := s.endpoint.Load(); now != x.endpoint && !b.authorize(w, x, now) {
		x.reservation.close(unserved)
		return
	}
	atomic.AddUint64(&s.account.usage.Requests, 1)
	x.run(w, body)
}

// authorize checks a request against an endpoint, and charges it to the quota for that
// upstream. If it reports false, it has answered the request.
func (b *Broker) authorize(w http.ResponseWriter, x *exchange, e *endpoint) bool {
	x.endpoint = e
	x.allowance.settle()
	if err := e.permits(x.request, x.path); err != nil {
		x.refuse(w, Forbidden, err)
		return false
	}
	if b.cfg.Quota == nil {
		return true
	}
	var err error
	if x.allowance.quota, err = b.cfg.Quota(&e.Route); err != nil {
		x.refuse(w, Forbidden, err)
		return false
	}
	if err := x.allowance.prepay(headSize(x.request) + min(max(x.request.ContentLength, 0), 1<<62)); err != nil {
		x.refuse(w, OverQuota, err)
		return false
	}
	return true
}
