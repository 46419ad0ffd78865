package gateway

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/child/broker"
	"github.com/cordon/cordon/internal/child/gateway/sock"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/login"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
)

func (g *gateway) newBroker() *broker.Broker {
	cfg := broker.Config{Usage: g.meter.Routes[:], Dial: g.dialRoute, DialOther: g.dialOwnBroker, Report: g.reportRoute, Login: g.askLogin, Roots: g.roots, CheckDenied: g.checkDenied}
	if g.meter.Limited() {
		cfg.Quota = g.routeQuota
	}
	return broker.New(cfg)
}

func (g *gateway) setRoutes(order gatewaymsg.Routes) {
	g.broker().Update(order.Routes, order.Relay)
	go g.broker().SaveLogins() // each supervisor sends the routes
	var rules []policy.Rule
	for _, r := range order.Routes {
		if rules = append(rules, r.Rules...); !r.AtRealAddress() {
			g.hasRoutes.Store(true)
		}
	}
	// The requests on a connection that is relayed as it is would go without a new rule's headers.
	var unseen []*flow
	g.mu.Lock()
	for f := range g.flows {
		if f.relayed && !f.isInspected() && slices.ContainsFunc(order.Routes, func(r route.Route) bool {
			return r.Headers != nil && slices.ContainsFunc(r.Rules, func(rule policy.Rule) bool { return rule.Reaches(f.target) })
		}) {
			unseen = append(unseen, f)
		}
	}
	g.routes, g.secretRules = order.Routes, rules
	g.mu.Unlock()
	for _, f := range unseen {
		f.cut()
	}
}

// checkDenied implements broker.Config.CheckDenied. Other deny rules refuse the route's connections.
func (g *gateway) checkDenied(t policy.Target, method, path string) error {
	if d := g.currentPolicy().DecideRequest(t, method, path); d.Denied() && d.Rule.Binds() {
		return deniedBy(d.Rule)
	}
	return nil
}

func deniedBy(r policy.Rule) error { return fmt.Errorf("the sandbox's rule '%s' denies it", r) }

// askLogin implements broker.Config.Login.
func (g *gateway) askLogin(step gatewaymsg.LoginRequest, wait bool) (login.Tokens, error) {
	var deadline time.Time
	if wait {
		deadline = time.Now().Add(g.config.SupervisorTimeout)
	}
	answer, answered := g.supervisor.Try(gatewaymsg.Request{Op: gatewaymsg.OpLogin, Login: &step}, deadline)
	switch {
	case !answered:
		return login.Tokens{}, broker.ErrNoSupervisor
	case !answer.Reply.OK:
		return login.Tokens{}, errors.New(answer.Reply.Problem)
	}
	return answer.Reply.Tokens, nil
}

// serveBroker serves a connection to the broker's port. It parses HTTP only if the
// sandbox has routes, and otherwise relays any protocol.
func (g *gateway) serveBroker(client *sock.Socket) {
	if !g.hasRoutes.Load() {
		g.relayToBroker(client)
		return
	}
	client.ResetOnClose(false) // no reset is needed: HTTP's framing shows a truncated reply
	if conn, err := client.AsConn(); err == nil {
		g.broker().ServeConn(conn)
	}
}

// A routeFlow is the extra state of a flow to a route's upstream.
type routeFlow struct {
	*route.Route
	// derived caches base.ForRoute for this route. g.mu guards both fields.
	base, derived *policy.Policy
}

func (r *routeFlow) policy(base *policy.Policy) *policy.Policy {
	if r.base != base {
		derived, err := base.ForRoute(r.Target(), r.Private)
		if err != nil {
			return base // the policy has no room for another rule, so the flow is refused
		}
		r.base, r.derived = base, derived
	}
	return r.derived
}

// name returns the route's name, or "" for a nil routeFlow.
func (r *routeFlow) name() string {
	if r == nil {
		return ""
	}
	return r.Name
}

// chosenByOperator reports whether the operator defined the route. Such a route may go to
// a private address without a rule.
func (r *routeFlow) chosenByOperator() bool { return r != nil && r.Operator }

// dialRoute connects to a route's upstream as to any allowed host: checked by the address
// guard, through the operator's proxy, and subject to later policies.
func (g *gateway) dialRoute(r *route.Route) (net.Conn, error) {
	f := g.newFlow(r.Target())
	f.route = &routeFlow{Route: r}
	if !f.admit(false) {
		f.end()
		return nil, dialError{&flowError{Kind: gatewaymsg.RefusedByRules, Target: f.target}}
	}
	server, err := f.dial()
	if err != nil {
		f.end()
		return nil, dialError{err}
	}
	return f.conn(server, true)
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
	conn, err := f.conn(server, false)
	if err != nil {
		return nil, err
	}
	return &meteredConn{conn, g, account, gatewaymsg.BrokerAccount(g.config.Broker)}, nil
}

// conn converts one of the flow's sockets to a net.Conn. Closing either the flow or
// the connection closes the other.
func (f *flow) conn(s *sock.Socket, forTLS bool) (net.Conn, error) {
	conn, err := s.AsConn()
	if err == nil && forTLS {
		conn, err = f.g.batcher.Wrap(conn, false)
	}
	if err != nil {
		f.end()
		return nil, err
	}
	context.AfterFunc(f.ctx, func() { _ = conn.Close() })
	return broker.OnClose(conn, f.end), nil
}

// A dialError is a failure to reach a route's upstream, worded for the workload.
type dialError struct{ cause error }

func (e dialError) Unwrap() error { return e.cause }

func (e dialError) Is(target error) bool {
	i, ok := errors.AsType[*flowError](e.cause)
	return target == broker.ErrForbidden && ok && i.Kind != gatewaymsg.UpstreamFailed
}

func (e dialError) Error() string {
	if e.Is(broker.ErrForbidden) {
		return broker.ErrForbidden.Error() + "; its events say why"
	}
	if i, ok := errors.AsType[*flowError](e.cause); ok {
		return i.Detail
	}
	return e.cause.Error()
}

func (g *gateway) reportRoute(r broker.Report) {
	o := gatewaymsg.Occurrence{Route: r.Route, Target: r.Site, Method: r.Method, Path: r.Path, Detail: r.Detail}
	switch r.Outcome {
	case broker.Answered:
		o.Kind = gatewaymsg.RouteAnswered
		g.reports.Queue(o)
		return
	case broker.Forbidden:
		o.Kind = gatewaymsg.RefusedRoute
	case broker.OverBudget:
		o.Kind = gatewaymsg.RefusedBudget
	case broker.Failed, broker.OverQuota:
		o.Kind = gatewaymsg.UpstreamFailed
		if i, ok := errors.AsType[*flowError](r.Err); ok {
			o = gatewaymsg.Occurrence(*i)
			o.Route, o.Target, o.Method, o.Path = r.Route, cmp.Or(r.Site, o.Target), r.Method, r.Path
		}
	}
	g.reports.Record(asRefusedPush(o, r.Err))
}
