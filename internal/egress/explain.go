package egress

import (
	"errors"
	"fmt"
	"net/netip"

	"github.com/cordon/cordon/internal/child/gateway"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/policy"
)

// about returns an event about a target.
func about(t policy.Target, kind events.Type, format string, args ...any) events.Event {
	e := events.Event{Type: kind, Port: t.Port, Message: fmt.Sprintf(format, args...)}
	if hasHost(t) {
		e.Host = t.Host()
	}
	if t.Protocol == policy.TCP || t.Protocol == policy.UDP {
		e.Protocol = t.Protocol.String()
	}
	return e
}

func refusal(t policy.Target, reason events.Reason, format string, args ...any) events.Event {
	e := about(t, events.Refused, format, args...)
	e.Reason = reason
	return e
}

func tooManyHosts(t policy.Target) events.Event {
	return refusal(t, events.LimitReached, "%s was refused: the sandbox has reached its limit of %d hosts", t, MaxHosts)
}

func tooManyPorts(t policy.Target) events.Event {
	return refusal(t, events.LimitReached, "%s was refused: the firewall has no room for the ports of another name; allow fewer separate ports or ranges, or all ports", t)
}

func (n *Network) brokerFailed(why string) events.Event {
	return events.Event{Type: events.BrokerFailed, Message: fmt.Sprintf("cannot reach the broker at %s: %s", n.cfg.Broker.Upstream, why)}
}

// describe names a target that may stand for a flood of them.
func describe(t policy.Target) string {
	if !hasHost(t) {
		return "many hosts"
	}
	return t.String()
}

// explain turns the gateway's facts into an event, and notes them for Suggest.
// Like the methods below, it needs n.mu held.
func (n *Network) explain(o gateway.Occurrence) (e events.Event, err error) {
	if o.Route != "" || o.Kind == gateway.RefusedRoute || o.Kind == gateway.RouteAnswered {
		return n.explainRoute(o)
	}
	t := o.Target
	switch o.Kind {
	case gateway.LookedUp:
		e = about(t, events.Lookup, "looked up %s", describe(t))
		e.Rule = n.rules.decide(t).Rule.String()
	case gateway.Connected:
		e = about(t, events.Connected, "connected to %s", describe(t))
		if o.Detail != "" {
			e.Message += " " + o.Detail
		}
		e.Rule = n.rules.decide(t).Rule.String()
		n.history.saw(t)
		n.noteGrantInUse(o)
	case gateway.UpstreamFailed:
		e = about(t, events.UpstreamFailed, "cannot reach %s: %s", describe(t), o.Detail)
		e.Rule = n.rules.decide(t).Rule.String()
		n.history.saw(t)
	case gateway.BrokerFailed:
		if n.cfg.Broker == nil {
			return e, errors.New("there is no broker")
		}
		e = n.brokerFailed(o.Detail)
	case gateway.RefusedByRules:
		e = n.refusedByRules(t)
	case gateway.RefusedQuery:
		e = n.refusedQuery(o)
	case gateway.RefusedByGuard:
		e = n.refusedByGuard(o)
	case gateway.RefusedName:
		e = n.refusedByRules(t)
		e.Reason, e.Message = events.NameOnWire, fmt.Sprintf("a connection to %s had %s as its %s: %s", o.Via, t.Host(), o.Detail, e.Message)
	case gateway.RefusedUnreadable:
		e = refusal(t, events.NameOnWire, "cannot tell which host a connection to %s is for: %s", describe(t), o.Detail)
	case gateway.RefusedUnanswered:
		e = n.unapproved(t, events.NoAnswer, "got no answer in "+n.cfg.AskTimeout.String()+", as no supervisor was running")
	case gateway.RefusedHostQuota:
		e = refusal(t, events.QuotaReached, "sending to %s was refused: the quota of %d bytes for each host is used up", describe(t), n.cfg.MaxSendBytesPerHost)
	case gateway.RefusedTotalQuota:
		e = refusal(t, events.QuotaReached, "sending to %s was refused: the quota of %d bytes for all hosts is used up", describe(t), n.cfg.MaxSendBytes)
	case gateway.RefusedConnections:
		e = refusal(t, events.LimitReached, "a connection was refused: the sandbox has %d open already", gateway.MaxConnections)
	case gateway.RefusedFlows:
		e = refusal(t, events.LimitReached, "a datagram was dropped: the sandbox has %d UDP flows already", gateway.MaxUDPFlows)
	default:
		return e, errors.New("an unknown kind of report")
	}
	if o.Address.IsValid() {
		e.Address = o.Address.String()
	}
	return e, nil
}

// decide answers for a connection, or for a lookup, which has no protocol.
func (s *ruleset) decide(t policy.Target) policy.Decision {
	if t.Protocol == 0 {
		return s.policy.DecideName(t.Name)
	}
	return s.policy.Decide(t)
}

func (n *Network) refusedByRules(t policy.Target) events.Event {
	n.history.saw(t)
	return n.whyNot(t)
}

// whyNot explains why the rules do not allow t, and what would.
func (n *Network) whyNot(t policy.Target) events.Event {
	d := n.rules.decide(t)
	e := refusal(t, events.NotAllowed, "%s is not allowed", describe(t))
	switch {
	case d.Source == policy.SourceOperatorDeny:
		e.Reason, e.Rule = events.OperatorDenied, d.Rule.String()
		e.Message = fmt.Sprintf("%s is denied by the operator's rule %q", t, d.Rule)
	case d.Source == policy.SourceDeny:
		e.Reason, e.Rule = events.DenyRule, d.Rule.String()
		e.Message = fmt.Sprintf("%s is denied by the rule %q", t, d.Rule)
	case n.cfg.StandIns.Contains(t.Addr):
		e.Message += ": the address is in the stand-in range, and stands for no name"
	case d.Allowed && n.rules.hasLapsed(d):
		e.Message += fmt.Sprintf(": the grant of %s has expired", d.Rule)
		e.SuggestedRule = d.Rule.String()
	case d.Allowed:
		e.Message = fmt.Sprintf("%s was refused just before it became allowed", t)
	case len(policy.Suggest([]policy.Target{t})) == 0:
		// No rule could allow it.
	default:
		rule, ok := n.rules.grantor().Rule(t)
		if !ok {
			e.Reason = events.OperatorDenied
			e.Message += ", and the operator does not permit a rule for it"
			break
		}
		e.SuggestedRule = rule.String()
		if n.rules.mode == policy.None {
			e.Message += fmt.Sprintf(": the sandbox has no network; launch one with --allow %s", rule)
		} else {
			e.Message += fmt.Sprintf("; allow it with --allow %s", rule)
		}
	}
	return e
}

func (n *Network) refusedQuery(o gateway.Occurrence) events.Event {
	if !hasHost(o.Target) {
		e := refusal(o.Target, events.NotAllowed, "%s is not a host name", o.Detail)
		e.Host = o.Detail
		return e
	}
	e := n.whyNot(o.Target)
	if e.SuggestedRule != "" {
		e.SuggestedRule, e.Message = "", fmt.Sprintf("%s is not allowed, and only addresses can be looked up", o.Target)
	}
	return e
}

func (n *Network) guardEnv(own netip.Addr) policy.GuardEnv {
	env := policy.GuardEnv{StandIns: n.cfg.StandIns}
	if own.IsValid() {
		env.HostAddrs = []netip.Addr{own}
	}
	return env
}

func (n *Network) refusedByGuard(o gateway.Occurrence) events.Event {
	t := o.Target
	v := n.rules.policy.Guard(t, o.Address, n.guardEnv(o.Own))
	if v.Allowed || !o.Address.IsValid() {
		return refusal(t, events.AddressGuard, "%s was refused by the address guard", describe(t))
	}
	beyondCeiling := v.Grantable && !n.rules.grantor().PermitsPrivate(v.Addr)
	v.Grantable = v.Grantable && !beyondCeiling
	e := refusal(t, events.AddressGuard, "%v", v.Err())
	e.Rule = v.Rule.String()
	switch {
	case v.Source == policy.SourceOperatorDeny:
		e.Reason = events.OperatorDenied
	case v.Source == policy.SourceDeny:
		e.Reason = events.DenyRule
	case beyondCeiling:
		e.Message += ", which the operator does not permit"
	case v.Grantable:
		e.SuggestedPrivate = v.Addr.String()
		n.history.needs(v.Addr)
	}
	if o.Route != "" {
		return e // A route needs no rule, so none is to be suggested.
	}
	if v.Grantable {
		n.history.saw(t)
	} else {
		n.history.bar(t, e.Message)
	}
	return e
}

// noteGrantInUse records an address that a connection reached only because of
// --allow-private, so that a suggested policy keeps it reachable.
func (n *Network) noteGrantInUse(o gateway.Occurrence) {
	if len(n.rules.private) == 0 || !o.Address.IsValid() || o.Target.Name == policy.Localhost {
		return
	}
	// An address rule opens a private range by itself, but not the host's own address.
	v := n.history.ungranted().Guard(o.Target, o.Address, n.guardEnv(o.Own))
	if v.Grantable && (o.Target.Name != "" || v.Addr != o.Address) {
		n.history.needs(v.Addr)
	}
}
