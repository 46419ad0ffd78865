package policy

import (
	"cmp"
	"fmt"
	"slices"

	"github.com/cordon/cordon/internal/model/scope"
)

// Binds reports whether the rule has a method or a path.
func (r Rule) Binds() bool { return r.requests != scope.Requests{} }

// Requests returns the requests that the rule names.
func (r Rule) Requests() scope.Requests { return r.requests }

// Whole returns the rule without its methods and path.
func (r Rule) Whole() Rule { return Rule{hosts: r.hosts, proto: r.proto, ports: r.ports} }

// Reaches reports whether t is among the hosts and ports of an allow rule.
func (r Rule) Reaches(t Target) bool { return r.hosts.contains(t.hosts()) && r.hasPort(t, allowing) }

// hasPort reports whether the rule is about t's port. Whoever denies a path on one of the
// web's two ports does not mean to leave it open on the other.
func (r Rule) hasPort(t Target, s sense) bool {
	isWeb := func(ports PortRange) bool { return ports.Contains(80) || ports.Contains(443) }
	return t.Protocol == r.Protocol() && (r.ports.Contains(t.Port) || s == denying && isWeb(r.ports) && isWeb(PortRange{t.Port, t.Port}))
}

// BindingRules returns the allow rules and the deny rules that have a method or a path.
func (p *Policy) BindingRules() (allow, deny []Rule) {
	return slices.Concat(p.floor.binding, p.allow.binding), p.deny.binding
}

// Inspects reports whether the rules tell some requests to t from others, so that
// [Policy.DecideRequest] must judge each.
func (p *Policy) Inspects(t Target) bool {
	if len(p.floor.binding)+len(p.allow.binding)+len(p.deny.binding) == 0 {
		return false
	}
	whole := p.decideBy(t.hosts(), t.run(), func(r Rule, s sense) bool { return s == denying && r.hasPort(t, s) })
	return !whole.Allowed && (whole.Rule.Binds() || p.Decide(t).Allowed)
}

// DecideRequest says whether the rules allow an HTTP request to t. scope.CheckPath has accepted
// its escaped path.
func (p *Policy) DecideRequest(t Target, method, escaped string) Decision {
	return p.decideBy(t.hosts(), t.run(), func(r Rule, s sense) bool {
		return r.hasPort(t, s) && (r.requests.Match(method, escaped) || s == denying && r.requests.MayMatch(method, escaped))
	})
}

// IdleRules returns a notice for each of rules whose method or path refuses nothing, because its whole host is allowed.
func (p *Policy) IdleRules(rules []Rule) (notices []string) {
	for _, r := range rules {
		if !r.Binds() {
			continue
		}
		if d := p.decideBy(r.hosts, runOf(TCP, r.ports), func(Rule, sense) bool { return false }); d.Allowed {
			notices = append(notices, fmt.Sprintf("%q narrows nothing, because %s allows the whole host", r, cmp.Or(d.Rule.String(), "the mode public")))
		}
	}
	return notices
}

// AllowsWithin reports whether a request is allowed by an allow rule that is one of outer, or a part of one.
func (p *Policy) AllowsWithin(outer []Rule, t Target, method, escaped string) bool {
	h := t.hosts()
	return slices.ContainsFunc(p.allow.rules, func(r Rule) bool {
		return r.hosts.contains(h) && r.hasPort(t, allowing) && r.requests.Match(method, escaped) &&
			slices.ContainsFunc(outer, func(o Rule) bool { return o.Covers(r) })
	})
}
