package gateway

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"net"
	"os"
	"unsafe"

	"github.com/cordon/cordon/internal/child/broker"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
)

// The kinds of report about routes.
const (
	// RouteAnswered has the reply's status as its Detail.
	RouteAnswered Kind = "route-answered"
	// RefusedRoute is a request that its route does not permit, or that is for none.
	RefusedRoute  Kind = "route-forbids"
	RefusedBudget Kind = "route-budget"
)

// The routes' usage follows the slots of a meter.
const (
	routesOffset = MeterSlots * slotSize
	meterBytes   = routesOffset + int(unsafe.Sizeof(routeUsage{}))
)

type routeUsage = [route.MaxRoutes]route.Usage

// Routes configures the broker's routes. After the first, each has the same ones
// in the same order.
type Routes struct {
	Routes []route.Route
	// Relay is set if requests for no route go to the user's own broker.
	Relay bool
}

// ReadRoutes returns the usage of the first n routes.
func (m *Meter) ReadRoutes(n int) ([]route.Usage, error) {
	var usage routeUsage
	if _, err := m.file.ReadAt(unsafe.Slice((*byte)(unsafe.Pointer(&usage)), unsafe.Sizeof(usage)), int64(routesOffset)); err != nil {
		return nil, fmt.Errorf("read the meter: %w", err)
	}
	return usage[:n], nil
}

func (g *gateway) setRoutes(r Routes) {
	if b := g.broker.Load(); b != nil {
		b.Update(r.Routes)
		return
	}
	// net/http logs there, and any text on stderr ends the gateway.
	slog.SetDefault(slog.New(slog.DiscardHandler))
	cfg := broker.Config{Routes: r.Routes, Usage: g.ledger.routes[:], Dial: g.dialRoute, Report: g.reportRoute}
	if g.ledger.limited() {
		cfg.Quota = g.routeQuota
	}
	if r.Relay {
		cfg.DialOther = g.dialOwnBroker
	}
	g.broker.Store(broker.New(cfg))
}

// serveBroker reads HTTP only if there are routes. Otherwise any protocol is relayed.
func (g *gateway) serveBroker(client *socket) {
	b := g.broker.Load()
	if b == nil {
		g.relayToBroker(client)
		return
	}
	client.resetOnClose(false) // HTTP has its own way to show a reply that was cut short
	if conn, err := client.asConn(); err == nil {
		b.ServeConn(conn)
	}
}

// asConn takes s over.
func (s *socket) asConn() (net.Conn, error) {
	file, ok := s.handle.(*os.File)
	if !ok {
		return s.handle.(net.Conn), nil
	}
	defer file.Close()
	return net.FileConn(file)
}

// A routeFlow is what a flow to a route's upstream has beside the rest.
type routeFlow struct {
	*route.Route
	// derived is the route's own view of the sandbox's policy base. g.mu guards both.
	base, derived *policy.Policy
}

func (r *routeFlow) policy(base *policy.Policy) *policy.Policy {
	if r.base != base {
		derived, err := base.ForRoute(r.Target(), r.Private)
		if err != nil {
			return base // which has no room for another rule, and so refuses
		}
		r.base, r.derived = base, derived
	}
	return r.derived
}

// name returns "" for a flow that is not a route's.
func (r *routeFlow) name() string {
	if r == nil {
		return ""
	}
	return r.Name
}

// chosenByOperator reports whether the flow may go to a private address without a grant.
func (r *routeFlow) chosenByOperator() bool { return r != nil && r.Operator }

// dialRoute connects as for an allowed host: guarded, through the operator's proxy,
// and cut by a later policy that forbids it.
func (g *gateway) dialRoute(r *route.Route) (net.Conn, error) {
	f := g.newFlow(r.Target())
	f.route = &routeFlow{Route: r}
	if !f.admit(false) {
		f.end()
		return nil, dialError{&incident{Kind: RefusedByRules, Target: f.target}}
	}
	server, err := f.dial()
	if err != nil {
		f.end()
		return nil, dialError{err}
	}
	return f.conn(server)
}

func (g *gateway) dialOwnBroker() (net.Conn, error) {
	account, ok := g.brokerAccount()
	if !ok {
		return nil, errNoAccount
	}
	f := g.newFlow(policy.Target{})
	f.broker = true
	server := f.dialBroker()
	if server == nil {
		f.end()
		return nil, errors.New("the broker cannot be reached")
	}
	conn, err := f.conn(server)
	if err != nil {
		return nil, err
	}
	return &brokerConn{conn, g, account}, nil
}

// conn returns one of the flow's sockets as a connection that ends with it, and ends it.
func (f *flow) conn(s *socket) (net.Conn, error) {
	conn, err := s.asConn()
	if err != nil {
		f.end()
		return nil, err
	}
	context.AfterFunc(f.ctx, func() { _ = conn.Close() })
	return broker.OnClose(conn, f.end), nil
}

// A dialError words an incident for the workload.
type dialError struct{ cause error }

func (e dialError) Unwrap() error { return e.cause }

func (e dialError) Is(target error) bool {
	i, ok := errors.AsType[*incident](e.cause)
	return target == broker.ErrForbidden && ok && i.Kind != UpstreamFailed
}

func (e dialError) Error() string {
	if e.Is(broker.ErrForbidden) {
		return broker.ErrForbidden.Error() + "; its events say why"
	}
	if i, ok := errors.AsType[*incident](e.cause); ok {
		return i.Detail
	}
	return e.cause.Error()
}

func (g *gateway) reportRoute(r broker.Report) {
	o := Occurrence{Route: r.Route, Detail: r.Detail}
	switch r.Outcome {
	case broker.Answered:
		o.Kind = RouteAnswered
		g.reports.note(o)
		return
	case broker.Forbidden:
		o.Kind = RefusedRoute
	case broker.OverBudget:
		o.Kind = RefusedBudget
	case broker.Failed, broker.OverQuota:
		o.Kind = UpstreamFailed
		if i, ok := errors.AsType[*incident](r.Err); ok {
			o = Occurrence(*i)
			o.Route = r.Route
		}
	}
	g.reports.record(o)
}
