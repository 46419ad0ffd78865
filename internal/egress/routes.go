package egress

import (
	"slices"

	"github.com/cordon/cordon/internal/egress/gatewayproc"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
)

// RouteUsage is what has passed through one route.
type RouteUsage struct {
	Name string `json:"name"`
	route.Usage
	MaxTokens uint64 `json:"maxTokens"`
}

// ChangeRoute lets edit change route number i. edit returns what it did, for an
// event, or "" if nothing. Once ChangeRoute returns, no request begins under the old route.
func (n *Network) ChangeRoute(i int, edit func(*route.Route) (summary string)) error {
	n.changeMu.Lock()
	defer n.changeMu.Unlock()
	n.mu.Lock()
	err := n.usable()
	routes := slices.Clone(n.cfg.Routes) // the old ones may be on their way to the gateway
	n.mu.Unlock()
	if err != nil {
		return err
	}
	summary := edit(&routes[i])
	if summary == "" {
		return nil
	}
	n.cfg.Record(events.Event{Type: events.RouteChanged, Route: routes[i].Name, Message: routes[i].Label() + ": " + summary})
	defer n.setRoutes(routes)
	return n.certify(n.currentRules(), routes) // the operator may have moved a secret to another host
}

// setRoutes puts routes in force. The caller holds n.changeMu.
func (n *Network) setRoutes(routes []route.Route) {
	n.mu.Lock()
	n.cfg.Routes = routes
	running := n.gateway
	if running == nil {
		n.mu.Unlock()
		return
	}
	acked := running.SendForAck(n.routesOrder())
	n.mu.Unlock()
	running.AwaitAck(acked, gatewayproc.AckTimeout)
}

// routesOrder returns the routes for the gateway, less the secrets of those that the
// operator no longer permits. The caller holds n.mu.
func (n *Network) routesOrder() gatewaymsg.Order {
	routes := slices.Clone(n.cfg.Routes)
	for i := range routes {
		if r := &routes[i]; n.rules.ForbidsRoute(r) {
			r.Secret, r.Withdrawn = "", true
		}
	}
	return gatewaymsg.Order{Routes: &gatewaymsg.Routes{Routes: routes, Relay: n.cfg.Broker.upstream() != ""}}
}

// isUpstream reports whether a route or the broker leads to t, and so needs no rule
// for it. The caller holds n.mu.
func (n *Network) isUpstream(t policy.Target) bool {
	return n.cfg.Broker.upstream() != "" && t == gatewaymsg.BrokerAccount(n.broker) ||
		slices.ContainsFunc(n.cfg.Routes, func(r route.Route) bool { return r.Target() == t })
}

// routeUsage reads each route's usage from the meter. The caller holds n.mu.
func (n *Network) routeUsage() (all []RouteUsage, err error) {
	usage, err := n.meter.ReadRoutes(len(n.cfg.Routes))
	for i, u := range usage {
		if n.cfg.Routes[i].IsVacant() {
			continue
		} else if n.gateway == nil {
			u.EstimatedTokens += u.PendingTokens // the next gateway will charge them
		}
		all = append(all, RouteUsage{n.cfg.Routes[i].Name, u, n.cfg.Routes[i].MaxTokens})
	}
	return all, err
}

// routeTokens returns the tokens that a route has used, or 0 if they cannot be read.
// The caller holds n.mu.
func (n *Network) routeTokens(name string) uint64 {
	all, err := n.routeUsage()
	if i := slices.IndexFunc(all, func(u RouteUsage) bool { return u.Name == name }); err == nil && i >= 0 {
		return all[i].Tokens()
	}
	return 0
}
