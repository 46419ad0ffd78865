// Package broker serves a sandbox's routes, and the hosts that have a secret or a rule with a
// method or a path. It judges each HTTP request, passes it to its one upstream with the
// credential added, and counts what comes back.
//
// It runs in the gateway, without privilege, and opens no socket itself. Both the
// workload's requests and the upstream's replies are untrusted.
package broker

import (
	"cmp"
	"context"
	"crypto/x509"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"net/http"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/child/broker/refuse"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/login"
	"github.com/cordon/cordon/internal/model/policy"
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
	// Usage has the counters of each route, by index. They are updated atomically.
	Usage []route.Usage
	// Dial connects to a route's upstream, beneath TLS.
	Dial func(*route.Route) (net.Conn, error)
	// DialOther connects to the server for requests that match no route, if Update has said
	// that there is one. DialOther reports its own failures.
	DialOther func() (net.Conn, error)
	// CheckDenied returns an error if a deny rule with a method or a path covers a route's request.
	CheckDenied func(t policy.Target, method, path string) error
	// Roots returns the authorities to trust for an upstream that has none of its own.
	Roots func() (*x509.CertPool, error)
	// Quota, if not nil, returns the quota for bytes sent to an upstream.
	Quota func(policy.Target) (Quota, error)
	// Login carries out a step of a login, and returns its tokens. Unless wait is set, it fails at
	// once if there is no supervisor.
	Login func(step gatewaymsg.LoginRequest, wait bool) (login.Tokens, error)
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
	// Route is the name of the route or the secret, or empty if the request has none.
	Route string
	// Site is the host of a request to a real address.
	Site policy.Target
	// Path has no query.
	Method, Path, Detail string
	// Err is the cause of a failure or of OverQuota, for errors.As. Only Detail is safe to show.
	Err error
}

// A Broker serves the routes of one sandbox. It is safe for concurrent use.
type Broker struct {
	cfg      Config
	server   *http.Server
	incoming *connListener
	// slots only ever grows.
	slots atomic.Pointer[[]*slot]
	// relay is set if other serves the requests that match no route.
	relay atomic.Bool
	other http.Handler
	// sites has the *siteConn of each connection to a real address.
	sites sync.Map
	// anonymous and unnamed are the endpoint and the account of requests that get no secret.
	anonymous *endpoint
	unnamed   *account
	buffers   bufferPools
	// readAhead counts the bytes of requests that are held in memory.
	readAhead atomic.Int64
}

// A slot holds the state of one route or secret until it is removed. Update replaces only its
// endpoint and its token limit.
type slot struct {
	name     string
	account  account
	endpoint atomic.Pointer[endpoint]
	login    *loginState // nil unless it is a login
}

// New returns a Broker with no routes, whose goroutines last until Close. Silence the process's
// default log first, since net/http may quote an upstream there.
func New(cfg Config) *Broker {
	b := &Broker{cfg: cfg, incoming: newConnListener(), other: newOther(cfg.DialOther), anonymous: newEndpoint(route.Route{}, nil, &cfg), unnamed: &account{}}
	b.slots.Store(new([]*slot))
	b.unnamed.open(new(route.Usage))
	b.server = &http.Server{
		Handler: http.HandlerFunc(b.serve), Protocols: new(http.Protocols), ConnContext: b.withSite,
		// Discard the server's log, which may quote traffic.
		ErrorLog:          slog.NewLogLogger(slog.DiscardHandler, slog.LevelError),
		ReadHeaderTimeout: headerTimeout, MaxHeaderBytes: maxHeaderBytes, DisableGeneralOptionsHandler: true,
	}
	b.server.Protocols.SetHTTP1(true)
	b.server.Protocols.SetHTTP2(true)
	b.server.Protocols.SetUnencryptedHTTP2(true)
	go b.server.Serve(b.incoming) //nolint:errcheck // It ends only with Close.
	return b
}

// ServeConn takes a connection to the broker's port over, and returns once it is closed.
func (b *Broker) ServeConn(conn net.Conn) { b.incoming.serve(conn) }

// Update sets the routes and secrets, of which those that stay must keep their places, and
// whether other requests go to DialOther. Requests in progress continue, unless their route's URL or
// CA has changed or the route is withdrawn. Calls must not overlap.
func (b *Broker) Update(routes []route.Route, relay bool) {
	slots := slices.Clone(*b.slots.Load())
	for i, r := range routes[:min(len(routes), len(b.cfg.Usage))] {
		if i == len(slots) {
			slots = append(slots, b.newSlot(&r, &b.cfg.Usage[i]))
		} else if slots[i].name != r.Name {
			slots[i].endpoint.Load().link.close()
			b.cfg.Usage[i].Reset()
			slots[i] = b.newSlot(&r, &b.cfg.Usage[i])
		}
		s := slots[i]
		s.account.setLimit(r.MaxTokens)
		s.endpoint.Store(newEndpoint(r, s.endpoint.Load(), &b.cfg))
	}
	b.slots.Store(&slots)
	b.relay.Store(relay)
}

func (b *Broker) newSlot(r *route.Route, usage *route.Usage) *slot {
	s := &slot{name: r.Name}
	if s.account.open(usage); r.Login != nil {
		s.login = &loginState{ask: func(step gatewaymsg.LoginRequest, wait bool) (login.Tokens, error) {
			step.Secret = s.name
			return b.cfg.Login(step, wait)
		}}
	}
	return s
}

// Close ends every connection.
func (b *Broker) Close() error {
	b.anonymous.link.close()
	for _, s := range *b.slots.Load() {
		s.endpoint.Load().link.close()
	}
	return errors.Join(b.incoming.Close(), b.server.Close())
}

func (b *Broker) serve(w http.ResponseWriter, r *http.Request) {
	// Check and forward the path exactly as the client wrote it. A proxy-style request (an
	// absolute URL) does not start with a slash, and so matches no route.
	written, _, _ := strings.Cut(r.RequestURI, "?")
	if site := siteOf(r.Context()); site != nil {
		b.serveSite(w, r, site, written)
		return
	}
	var names []string
	for _, s := range *b.slots.Load() {
		if s.endpoint.Load().AtRealAddress() {
			continue
		}
		if path, ok := strings.CutPrefix(written, "/"+s.name); ok && (path == "" || path[0] == '/') {
			b.serveRoute(w, r, s, path)
			return
		}
		names = append(names, "/"+s.name+"/")
	}
	if b.relay.Load() {
		b.other.ServeHTTP(w, r)
		return
	}
	detail := fmt.Sprintf("%.20s %.80s is for no route; a path must start with %s", r.Method, written, strings.Join(names, " or "))
	b.cfg.Report(Report{Outcome: Forbidden, Detail: detail})
	refuse.Write(w, r, http.StatusNotFound, "no_such_route", detail)
}

func (b *Broker) serveRoute(w http.ResponseWriter, r *http.Request, s *slot, path string) {
	x := b.newExchange(r, path)
	b.pass(w, x, func() error {
		e := s.endpoint.Load()
		x.use(s, e)
		x.target, x.secrets, x.swaps = e.target, e.secrets, []swap{{endpoint: e, secret: string(e.Secret)}}
		if err := checkRequest(r, path); err != nil {
			return err
		}
		return cmp.Or(e.permits(r.Method, path), b.cfg.CheckDenied(e.target, r.Method, x.upstreamPath()))
	})
}

func (b *Broker) newExchange(r *http.Request, path string) *exchange {
	return &exchange{
		path: path, request: r, report: b.cfg.Report, buffers: &b.buffers, readAhead: &b.readAhead,
		replay: &replayedBody{ReadCloser: r.Body, held: readAhead{total: &b.readAhead}},
	}
}

// pass sends a request upstream if judge, the quota and the budget let it, and otherwise answers
// it. judge sets the exchange's endpoint, account and secrets.
func (b *Broker) pass(w http.ResponseWriter, x *exchange, judge func() error) {
	defer x.replay.release()
	defer x.allowance.settle()
	if !b.authorize(w, x, judge) {
		return
	}
	err := x.account.check()
	if err == nil {
		x.reservation, err = x.account.admit(x.request.Context(), promptOf(x.request, x.replay, x.upstreamPath(), x.account.hasBudget()))
	}
	if errors.Is(err, context.Canceled) {
		panic(http.ErrAbortHandler) // a client that has only half-closed must not take silence for a success
	} else if err != nil {
		x.refuse(w, OverBudget, err)
		return
	}
	// The route may have changed while the request waited.
	if x.slot != nil && x.slot.endpoint.Load() != x.endpoint && !b.authorize(w, x, judge) {
		x.reservation.close(unserved)
		return
	}
	atomic.AddUint64(&x.account.usage.Requests, 1)
	x.run(w)
}

// authorize judges a request, and charges it to the quota for its upstream. If it reports
// false, it has answered the request.
func (b *Broker) authorize(w http.ResponseWriter, x *exchange, judge func() error) bool {
	x.allowance.settle()
	err := judge()
	if err == nil && b.cfg.Quota != nil {
		x.allowance.quota, err = b.cfg.Quota(x.target)
	}
	if err != nil {
		x.refuse(w, Forbidden, err)
		return false
	}
	if err := x.allowance.prepay(headSize(x.request) + min(max(x.request.ContentLength, 0), 1<<62)); err != nil {
		x.refuse(w, OverQuota, err)
		return false
	}
	return true
}
