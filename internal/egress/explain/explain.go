// Package explain words what happens on a sandbox's network as events, with the rule
// that would allow what was refused, and suggests an allowlist from the sandbox's
// history. It runs in the supervisor, and makes no system call.
package explain

import (
	"errors"
	"fmt"
	"net/netip"
	"time"

	"github.com/cordon/cordon/internal/egress/firewall"
	"github.com/cordon/cordon/internal/egress/ruleset"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
)

// whyDistrusted says why a client may reject the sandbox's certificate.
const whyDistrusted = "it pins the host's certificate, has roots of its own, or started before the host was added; " +
	"such a client works only where the host has no secret, and no rule with a method or a path"

// An Explainer words the events of one sandbox, as its rules and routes stand at one time.
type Explainer struct {
	Rules   *ruleset.Set
	History *History

	StandIns                          netip.Prefix
	AskTimeout                        time.Duration
	MaxSendBytes, MaxSendBytesPerHost uint64
	Routes                            []route.Route
	// Broker is the broker's address as the user wrote it. It may be empty even if
	// HasBroker is set, for routes alone.
	Broker    string
	HasBroker bool
}

// About returns an event about a target.
func About(t policy.Target, kind events.Type, format string, args ...any) events.Event {
	e := events.Event{Type: kind, Port: t.Port}
	e.Addf(format, args...)
	if t.HasHost() {
		e.Host = t.Host()
	}
	if t.Protocol == policy.TCP || t.Protocol == policy.UDP {
		e.Protocol = t.Protocol.String()
	}
	return e
}

// Refusal returns an event for a refusal of a target.
func Refusal(t policy.Target, reason events.Reason, format string, args ...any) events.Event {
	e := About(t, events.Refused, format, args...)
	e.Reason = reason
	return e
}

// TooManyHosts returns the event for a host that there is no room to count.
func TooManyHosts(t policy.Target) events.Event {
	return Refusal(t, events.LimitReached, "%s was refused: the sandbox has reached its limit of %d hosts", t, firewall.MaxHosts)
}

// TooManyPorts returns the event for a name whose ports do not fit in the firewall.
func TooManyPorts(t policy.Target) events.Event {
	return Refusal(t, events.LimitReached, "%s was refused: the firewall has no room for the ports of another name; allow fewer separate ports or ranges, or all ports", t)
}

// BrokerFailed returns the event for a failure to reach the broker.
func (x Explainer) BrokerFailed(why string) events.Event {
	return events.Event{Type: events.BrokerFailed, Message: fmt.Sprintf("cannot reach the broker at %s: %s", x.Broker, why)}
}

// Describe names a target. The zero target stands for merged reports about many.
func Describe(t policy.Target) string {
	if !t.HasHost() {
		return "many hosts"
	}
	return t.String()
}

// Explain turns a gateway's report into an event, and adds it to the History. An error
// means that no honest gateway would have sent the report.
func (x Explainer) Explain(o gatewaymsg.Occurrence) (e events.Event, err error) {
	if o.Route != "" || o.Method != "" || o.Kind == gatewaymsg.RefusedRoute || o.Kind == gatewaymsg.RouteAnswered || o.Kind == gatewaymsg.RefusedRequest {
		return x.explainRequest(o)
	}
	t := o.Target
	switch o.Kind {
	case gatewaymsg.LookedUp:
		e = About(t, events.Lookup, "looked up %s", Describe(t))
		e.Rule = x.Rules.Decide(t).Rule.String()
	case gatewaymsg.Connected:
		e = About(t, events.Connected, "connected to %s", Describe(t))
		if o.Detail != "" {
			e.Message += " " + o.Detail
		}
		e.Rule = x.Rules.Decide(t).Rule.String()
		x.History.Add(t)
		x.noteGrantInUse(o)
	case gatewaymsg.UpstreamFailed:
		e = About(t, events.UpstreamFailed, "cannot reach %s: %s", Describe(t), o.Detail)
		e.Rule = x.Rules.Decide(t).Rule.String()
		x.History.Add(t)
	case gatewaymsg.BrokerFailed:
		if !x.HasBroker {
			return e, errors.New("there is no broker")
		}
		e = x.BrokerFailed(o.Detail)
	case gatewaymsg.RefusedByRules:
		e = x.RefusedByRules(t)
	case gatewaymsg.RefusedQuery:
		e = x.refusedQuery(o)
	case gatewaymsg.RefusedByGuard:
		e = x.refusedByGuard(o)
	case gatewaymsg.RefusedName:
		if e = x.RefusedByRules(t); x.Rules.Decide(t).Allowed {
			e.Message = "where a rule has a method or a path, or there is a secret, a client must connect to the host that it names"
		}
		e.Reason, e.Message = events.NameOnWire, fmt.Sprintf("a connection to %s had %s as its %s: %s", o.Via, t.Host(), o.Detail, e.Message)
	case gatewaymsg.RefusedUnreadable:
		e = Refusal(t, events.NameOnWire, "cannot tell which host a connection to %s is for: %s", Describe(t), o.Detail)
	case gatewaymsg.CertificateRejected:
		e = Refusal(t, events.CertificateRejected, "a client did not accept the sandbox's certificate for %s (%s): %s", Describe(t), o.Detail, whyDistrusted)
	case gatewaymsg.HungUp:
		e = About(t, events.UpstreamFailed, "a client hung up on %s before its first request. If it complained of the certificate, %s", Describe(t), whyDistrusted)
	case gatewaymsg.RefusedUnanswered:
		e = x.Unapproved(t, events.NoAnswer, "got no answer in "+x.AskTimeout.String()+", as no supervisor was running")
	case gatewaymsg.RefusedHostQuota:
		e = Refusal(t, events.QuotaReached, "sending to %s was refused: the quota of %d bytes for each host is used up", Describe(t), x.MaxSendBytesPerHost)
	case gatewaymsg.RefusedTotalQuota:
		e = Refusal(t, events.QuotaReached, "sending to %s was refused: the quota of %d bytes for all hosts is used up", Describe(t), x.MaxSendBytes)
	case gatewaymsg.RefusedConnections:
		e = Refusal(t, events.LimitReached, "a connection was refused: the sandbox has %d open already", gatewaymsg.MaxConnections)
	case gatewaymsg.RefusedFlows:
		e = Refusal(t, events.LimitReached, "a datagram was dropped: the sandbox has %d UDP flows already", gatewaymsg.MaxUDPFlows)
	default:
		return e, errors.New("an unknown kind of report")
	}
	if o.Address.IsValid() {
		e.Address = o.Address.String()
	}
	return e, nil
}

// RefusedByRules returns the event for a target that the rules do not allow, and adds
// the target to the History.
func (x Explainer) RefusedByRules(t policy.Target) events.Event {
	x.History.Add(t)
	return x.whyNot(t)
}

// whyNot explains why the rules do not allow t, and what would.
func (x Explainer) whyNot(t policy.Target) events.Event {
	d := x.Rules.Decide(t)
	e := Refusal(t, events.NotAllowed, "%s is not allowed", Describe(t))
	switch {
	case d.Source == policy.SourceOperatorDeny:
		e.Reason, e.Rule = events.OperatorDenied, d.Rule.String()
		e.Message = fmt.Sprintf("%s is denied by the operator's rule %q", t, d.Rule)
	case d.Source == policy.SourceDeny:
		e.Reason, e.Rule = events.DenyRule, d.Rule.String()
		e.Message = fmt.Sprintf("%s is denied by the rule %q", t, d.Rule)
	case x.StandIns.Contains(t.Addr):
		e.Message += ": the address is in the stand-in range, and stands for no name"
	case d.Allowed && x.Rules.HasExpired(d):
		e.Message += fmt.Sprintf(": the grant of %s has expired", d.Rule)
		e.SuggestedRule = d.Rule.String()
	case d.Allowed:
		e.Message = fmt.Sprintf("%s was refused just before it became allowed", t)
	case len(policy.Suggest([]policy.Target{t})) == 0:
		// No rule could allow it.
	default:
		rule, ok := x.Rules.Grantor().Rule(t)
		if !ok {
			e.Reason = events.OperatorDenied
			e.Message += ", and the operator does not permit a rule for it"
			break
		}
		e.SuggestedRule = rule.String()
		how := "; allow it"
		if x.Rules.Mode() == policy.None {
			how = ": the sandbox has no network; launch one"
		}
		e.Addf("%s with %w", how, advice.Field("network.allow", e.SuggestedRule))
	}
	return e
}

func (x Explainer) refusedQuery(o gatewaymsg.Occurrence) events.Event {
	if !o.Target.HasHost() {
		e := Refusal(o.Target, events.NotAllowed, "%s is not a host name", o.Detail)
		e.Host = o.Detail
		return e
	}
	e := x.whyNot(o.Target)
	if e.SuggestedRule != "" {
		e.SuggestedRule, e.Advice, e.Message = "", nil, fmt.Sprintf("%s is not allowed, and only addresses and SRV, TXT and MX records can be looked up", o.Target)
	}
	return e
}

func (x Explainer) guardEnv(own netip.Addr) policy.GuardEnv {
	env := policy.GuardEnv{StandIns: x.StandIns}
	if own.IsValid() {
		env.HostAddrs = []netip.Addr{own}
	}
	return env
}

func (x Explainer) refusedByGuard(o gatewaymsg.Occurrence) events.Event {
	t := o.Target
	v := x.Rules.Policy().Guard(t, o.Address, x.guardEnv(o.Own))
	if v.Allowed || !o.Address.IsValid() {
		return Refusal(t, events.AddressGuard, "%s was refused by the address guard", Describe(t))
	}
	beyondCeiling := v.Grantable && !x.Rules.Grantor().PermitsPrivate(v.Addr)
	v.Grantable = v.Grantable && !beyondCeiling
	e := Refusal(t, events.AddressGuard, "%w", v.Err())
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
		x.History.addPrivate(v.Addr)
	}
	if o.Route != "" && !x.Rules.Decide(t).Allowed {
		return e // A route needs no rule, so none is to be suggested.
	}
	if v.Grantable {
		x.History.Add(t)
	} else {
		x.History.add(t, e.Message)
	}
	return e
}

// noteGrantInUse records an address that a connection reached only because of
// network.allow_private, so that a suggested policy keeps it reachable.
func (x Explainer) noteGrantInUse(o gatewaymsg.Occurrence) {
	if !x.Rules.LiftsGuard() || !o.Address.IsValid() || o.Target.Name == policy.Localhost {
		return
	}
	unaided, _ := policy.New(policy.Operator{}, policy.Request{}) // there is nothing in it to refuse
	// An address rule opens a private range by itself, but not the host's own address.
	v := unaided.Guard(o.Target, o.Address, x.guardEnv(o.Own))
	if v.Grantable && (o.Target.Name != "" || v.Addr != o.Address) {
		x.History.addPrivate(v.Addr)
	}
}

// Unapproved returns the refusal of a connection that was, or could have been, held.
func (x Explainer) Unapproved(t policy.Target, reason events.Reason, what string) events.Event {
	e := Refusal(t, reason, "the connection to %s %s", t, what)
	if e.SuggestedRule = x.RefusedByRules(t).SuggestedRule; e.SuggestedRule != "" {
		e.Addf("; allow it with %w", advice.Field("network.allow", e.SuggestedRule))
	}
	return e
}
