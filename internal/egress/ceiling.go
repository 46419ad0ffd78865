package egress

import (
	"context"
	"errors"
	"fmt"
	"net/netip"
	"reflect"
	"slices"

	"github.com/cordon/cordon/internal/child/gateway"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
)

// This file holds a running sandbox to the operator's present policy. What the
// sandbox was given stays on record, so it applies again if the ceiling is raised.

// SetOperator replaces the operator's policy and proxy. When it returns, whatever
// they no longer permit has been cut.
func (n *Network) SetOperator(ctx context.Context, op policy.Operator, proxy *policy.Proxy) error {
	n.changeMu.Lock()
	defer n.changeMu.Unlock()
	if err := errors.Join(ctx.Err(), op.Validate()); err != nil {
		return err
	}
	n.mu.Lock()
	old, sameProxy := n.rules, reflect.DeepEqual(n.cfg.Proxy, proxy)
	n.mu.Unlock()
	if sameProxy && reflect.DeepEqual(old.operator, op) {
		return nil
	}
	next := old.clone()
	next.setOperator(op)
	if err := next.compile(); err != nil {
		return err
	}
	if err := n.commit(next, nil, append([]events.Event{reloaded()}, n.withdrawals(old, next)...)); err != nil {
		return err
	}

	n.mu.Lock()
	n.cfg.Proxy = proxy
	running := n.gateway
	if running == nil {
		n.mu.Unlock()
		return nil
	}
	n.sendRoutes(running)
	n.sendUpstreams(running)
	n.cutApprovals(running)
	acked := running.sendForAck(next.order())
	n.mu.Unlock()
	running.insist(acked, next.ackTimeout())
	return nil
}

func reloaded() events.Event {
	return events.Event{Type: events.PolicyChanged, Reason: events.Reloaded, Message: "the operator's policy was reloaded"}
}

// permitted is the part of a ruleset that the operator's ceiling leaves in force.
type permitted struct {
	mode    policy.Mode
	allow   []grant
	private []netip.Prefix
	// exceeding names what was narrowed or left out.
	exceeding []string
}

func (s *ruleset) withinCeiling() permitted {
	ceiling := s.grantor()
	p := permitted{mode: ceiling.NarrowMode(s.mode)}
	if p.mode != s.mode {
		p.exceeding = append(p.exceeding, "the mode "+s.mode.String())
	}
	if p.mode == policy.None {
		return p
	}
	at := make(map[policy.Rule]int, len(s.allow))
	add := func(g grant) {
		if i, ok := at[g.rule]; !ok {
			at[g.rule], p.allow = len(p.allow), append(p.allow, g)
		} else if ends := p.allow[i].expires; g.expires.IsZero() || !ends.IsZero() && g.expires.After(ends) {
			p.allow[i] = g
		}
	}
	for _, g := range s.allow {
		parts := ceiling.NarrowRule(g.rule)
		if !slices.Contains(parts, g.rule) {
			p.exceeding = append(p.exceeding, "the rule "+g.rule.String())
		}
		for _, part := range parts {
			add(grant{part, g.expires})
		}
	}
	if p.mode != s.mode {
		for _, part := range ceiling.NarrowPublic() {
			add(grant{rule: part})
		}
	}
	for _, prefix := range s.private {
		parts := ceiling.NarrowPrivate(prefix)
		if !slices.Contains(parts, prefix) {
			p.exceeding = append(p.exceeding, "the private range "+prefixText(prefix))
		}
		p.private = append(p.private, parts...)
	}
	p.private = union(nil, p.private)
	return p
}

func isForbidden(err error) bool {
	e, ok := errors.AsType[*policy.Error](err)
	return ok && e.Forbidden
}

// forbidsBroker reports whether the operator no longer permits the sandbox's broker.
func (s *ruleset) forbidsBroker(b *Broker) bool {
	return b != nil && b.Upstream != "" && isForbidden(s.operator.CheckBroker(b.Upstream))
}

// forbidsRoute reports whether a caller's route is beyond the ceiling. The deny
// list is left to the gateway, which names the rule when it refuses.
func (s *ruleset) forbidsRoute(r *route.Route) bool {
	op := policy.Operator{Floor: s.operator.Floor, Ceiling: s.operator.Ceiling}
	forbiddenIn := func(mode policy.Mode) bool {
		return isForbidden(op.CheckRoute(policy.Request{Mode: mode, AllowPrivate: r.Private}, r.Target()))
	}
	return !r.Operator && forbiddenIn(policy.Allowlist) && forbiddenIn(policy.Public)
}

// routesInForce returns the routes as the gateway is to have them. The caller holds n.mu.
func (n *Network) routesInForce() []route.Route {
	routes := slices.Clone(n.cfg.Routes)
	for i := range routes {
		if r := &routes[i]; n.rules.forbidsRoute(r) {
			r.Secret, r.Withdrawn = "", true
		}
	}
	return routes
}

// exceeding names all that the sandbox was given and s does not permit in full.
// The caller holds n.changeMu, or is adopting the network.
func (n *Network) exceeding(s *ruleset) []string {
	names := slices.Clone(s.inForce.exceeding)
	if s.forbidsBroker(n.cfg.Broker) {
		names = append(names, "the broker "+n.cfg.Broker.Upstream)
	}
	for i := range n.cfg.Routes {
		if r := &n.cfg.Routes[i]; s.forbidsRoute(r) {
			names = append(names, "the route "+r.Name)
		}
	}
	return names
}

// withdrawals returns events for what next takes away. At an adoption old is nil.
func (n *Network) withdrawals(old, next *ruleset) (news []events.Event) {
	var known []string
	if old != nil {
		known = n.exceeding(old)
	}
	names := union(known, n.exceeding(next))[len(known):]
	if rest := len(names) - maxListed; rest > 0 {
		names = append(first(names), fmt.Sprintf("each of %d more", rest))
	}
	for _, name := range names {
		news = append(news, events.Event{Type: events.PolicyChanged, Reason: events.Revoked,
			Message: name + " exceeds what the operator permits; the excess is closed"})
	}
	return news
}

// cutApprovals has the gateway end the connections that an answer let through and
// the ceiling no longer permits. Only a rule ends such a connection, so the gateway
// gets a deny rule for a moment. The caller holds n.mu.
func (n *Network) cutApprovals(c *child) {
	var barred []policy.Target
	for t := range n.asks.admitted {
		if undecided(n.rules.policy, t) && !n.rules.approvable(t) {
			barred = append(barred, t)
		}
	}
	if len(barred) == 0 {
		return
	}
	denying := n.rules.order()
	for _, t := range barred {
		denying.Policy.Deny = append(denying.Policy.Deny, policy.Suggest([]policy.Target{t})...)
	}
	c.send(denying)
	c.send(n.rules.order())
}

// approvable reports whether the ceiling permits a rule for t.
func (s *ruleset) approvable(t policy.Target) bool {
	_, ok := s.grantor().Rule(t)
	return ok
}

// sendUpstreams gives a gateway the present proxy and the verdict on the broker.
// One that cannot take them is replaced if they differ. The caller holds n.mu.
func (n *Network) sendUpstreams(c *child) {
	upstreams := gateway.Upstreams{Proxy: n.cfg.Proxy, NoBroker: n.rules.forbidsBroker(n.cfg.Broker)}
	if c.fixed == nil {
		c.send(gateway.Order{Upstreams: &upstreams})
	} else if !reflect.DeepEqual(*c.fixed, upstreams) {
		c.kill(errors.New("it was of an earlier release, and had to be replaced for the operator's new proxy or policy"))
	}
}
