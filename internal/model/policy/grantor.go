package policy

import (
	"net/netip"
	"sync"
)

// A Grantor says what a caller could still be granted under a ceiling. It is
// built once for many questions, and is safe for concurrent use.
type Grantor struct {
	bounds      *bounds
	listedHosts func() []hosts
}

// Grantor indexes the ceiling.
func (c Ceiling) Grantor() Grantor {
	b := c.bounds()
	return Grantor{b, sync.OnceValue(b.listedHosts)}
}

// Permits reports whether the ceiling permits an allow rule.
func (g Grantor) Permits(r Rule) bool {
	return (g.bounds.permitsMode(Allowlist) || g.bounds.permitsMode(Public)) && g.bounds.excess(r) == ""
}

// Rule returns the allow rule for just t, if the ceiling permits one. For a
// lookup, which has no port, that is the name with the TCP ports permitted, or
// the first range of them.
func (g Grantor) Rule(t Target) (Rule, bool) {
	rules := Suggest([]Target{t})
	if len(rules) == 0 {
		return Rule{}, false
	}
	rule := rules[0]
	if g.Permits(rule) {
		return rule, true
	}
	if t.Port == 0 {
		for _, r := range g.bounds.rules.ports(rule.hosts, 0) {
			if open := r.protoPorts(); open.Protocol == TCP {
				rule.proto, rule.ports = TCP, open.Ports
				return rule, g.Permits(rule)
			}
		}
	}
	return Rule{}, false
}

// PermitsPrivate reports whether the ceiling permits a grant of addr alone.
func (g Grantor) PermitsPrivate(addr netip.Addr) bool { return g.permitsRange(addrHosts(addr).prefix) }

func (g Grantor) permitsRange(p netip.Prefix) bool {
	b := g.bounds
	return (!b.Private.Bounded || b.private.covers(p)) && (!b.loopbackBounded || blockOf(p).class != ClassLoopback)
}
