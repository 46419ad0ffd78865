package egress

import (
	"errors"
	"fmt"
	"slices"

	"github.com/cordon/cordon/internal/child/gateway"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
)

// RouteUsage is what has passed through one route.
type RouteUsage struct {
	Name string
	route.Usage
	MaxTokens uint64
}

// ChangeRoute lets edit change route number i. edit returns what it did, for an
// event, or "" if nothing. Once ChangeRoute returns, no request begins under the old route.
func (n *Network) ChangeRoute(i int, edit func(*route.Route) (news string)) error {
	n.changeMu.Lock()
	defer n.changeMu.Unlock()
	n.mu.Lock()
	running, acked, err := n.changeRoute(i, edit)
	n.mu.Unlock()
	if running != nil {
		running.insist(acked, ackTimeout)
	}
	return err
}

// changeRoute needs n.mu held, as does the rest of this file.
func (n *Network) changeRoute(i int, edit func(*route.Route) string) (*child, <-chan struct{}, error) {
	if err := n.usable(); err != nil {
		return nil, nil, err
	}
	routes := slices.Clone(n.cfg.Routes) // the old ones may be on their way to the gateway
	news := edit(&routes[i])
	if news == "" {
		return nil, nil, nil
	}
	n.cfg.Routes = routes
	n.cfg.Record(events.Event{Type: events.RouteChanged, Route: routes[i].Name, Message: fmt.Sprintf("route %s: %s", routes[i].Name, news)})
	if n.gateway == nil {
		return nil, nil, nil
	}
	return n.gateway, n.gateway.sendForAck(n.routesOrder()), nil
}

// sendRoutes must come before the listeners, or a request could be relayed past its route.
func (n *Network) sendRoutes(c *child) {
	if len(n.cfg.Routes) > 0 {
		c.send(n.routesOrder())
	}
}

func (n *Network) routesOrder() gateway.Order {
	return gateway.Order{Routes: &gateway.Routes{Routes: n.routesInForce(), Relay: n.cfg.Broker.Upstream != ""}}
}

// isUpstream reports whether a route or the broker leads to t, and so needs no rule for it.
func (n *Network) isUpstream(t policy.Target) bool {
	return n.cfg.Broker != nil && n.cfg.Broker.Upstream != "" && t == gateway.BrokerAccount(n.broker) ||
		slices.ContainsFunc(n.cfg.Routes, func(r route.Route) bool { return r.Target() == t })
}

func (n *Network) routeUsage() ([]RouteUsage, error) {
	var all []RouteUsage
	for _, r := range n.cfg.Routes {
		all = append(all, RouteUsage{Name: r.Name, MaxTokens: r.MaxTokens})
	}
	if n.meter == nil || len(all) == 0 {
		return all, nil
	}
	usage, err := n.meter.ReadRoutes(len(all))
	for i, u := range usage {
		if n.gateway == nil {
			u.EstimatedTokens += u.PendingTokens // as the next gateway will have it
		}
		all[i].Usage = u
	}
	return all, err
}

// explainRoute is explain for what happened on a route. None of it is for Suggest,
// since a route needs no rule.
func (n *Network) explainRoute(o gateway.Occurrence) (e events.Event, err error) {
	i := slices.IndexFunc(n.cfg.Routes, func(r route.Route) bool { return r.Name == o.Route })
	switch {
	case o.Route == "" && o.Kind == gateway.RouteAnswered:
		return events.Event{Type: events.RouteUsed, Message: "too many requests to list"}, nil
	case o.Route == "":
		return events.Event{Type: events.Refused, Reason: events.RouteForbids, Message: o.Detail}, nil
	case i < 0:
		return e, errors.New("there is no such route")
	}
	r := &n.cfg.Routes[i]
	t := r.Target()
	switch o.Kind {
	case gateway.RouteAnswered:
		e = about(t, events.RouteUsed, "answered with status %s", o.Detail)
		if usage, err := n.routeUsage(); err == nil {
			e.RouteTokens = usage[i].Tokens()
		}
	case gateway.Connected:
		if e = about(t, events.Connected, "connected to %s", t); o.Detail != "" {
			e.Message += " " + o.Detail
		}
	case gateway.UpstreamFailed:
		e = about(t, events.UpstreamFailed, "cannot reach %s: %s", t, o.Detail)
	case gateway.RefusedRoute:
		e = refusal(t, events.RouteForbids, "%s", o.Detail)
	case gateway.RefusedBudget:
		e = refusal(t, events.BudgetSpent, "%s", o.Detail)
	case gateway.RefusedHostQuota:
		e = refusal(t, events.QuotaReached, "sending to %s was refused: it would exceed the quota of %d bytes for each host", t, n.cfg.MaxSendBytesPerHost)
	case gateway.RefusedTotalQuota:
		e = refusal(t, events.QuotaReached, "sending to %s was refused: it would exceed the quota of %d bytes for all hosts", t, n.cfg.MaxSendBytes)
	case gateway.RefusedByRules:
		e = n.whyNot(t)
	case gateway.RefusedByGuard:
		if e = n.refusedByGuard(o); e.SuggestedPrivate != "" && n.rules.mode == policy.None {
			// A suggestion is for a live change too, and this mode takes none.
			e.SuggestedPrivate, e.Message = "", e.Message+" at the next launch"
		}
	default:
		return e, errors.New("an unknown kind of report")
	}
	if o.Address.IsValid() {
		e.Address = o.Address.String()
	}
	e.Route, e.Message = r.Name, fmt.Sprintf("route %s: %s", r.Name, e.Message)
	return e, nil
}
