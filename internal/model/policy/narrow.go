package policy

import (
	"net/netip"
	"slices"
)

// The methods in this file cut what a running sandbox was given down to a ceiling
// that has been lowered since. None returns anything that opens more than its argument.

// NarrowMode returns the most open mode that the ceiling leaves of m.
func (g Grantor) NarrowMode(m Mode) Mode {
	switch {
	case g.bounds.permitsMode(Public):
		return m
	case g.bounds.permitsMode(Allowlist):
		return min(m, Allowlist)
	}
	return None
}

// NarrowRule returns the parts of an allow rule that the ceiling permits: the rule
// itself, narrower ones, or none.
func (g Grantor) NarrowRule(r Rule) []Rule {
	if g.Permits(r) {
		return []Rule{r}
	}
	parts := g.permittedPorts(r.hosts, r.portSet(allowing))
	if r.Kind() == KindWildcard || r.Kind() == KindAddress {
		for _, h := range g.listedHosts() {
			if h != r.hosts && r.hosts.contains(h) && opensNoMore(h, blockOf(r.Prefix())) {
				parts = append(parts, g.permittedPorts(h, r.portSet(allowing))...)
			}
		}
	}
	for i := range parts {
		parts[i].requests = r.requests
	}
	for _, listed := range g.bounds.binding {
		if r.Covers(listed) && g.Permits(listed) && (listed.hosts == r.hosts || opensNoMore(listed.hosts, blockOf(r.Prefix()))) {
			parts = append(parts, listed)
		}
	}
	return parts
}

// NarrowPublic returns what the ceiling leaves of the mode public, as allow rules.
func (g Grantor) NarrowPublic() (rules []Rule) {
	for _, h := range g.listedHosts() {
		if h.kind != KindLoopback && opensNoMore(h, block{}) {
			rules = append(rules, g.permittedPorts(h, portSet{runOf(TCP, allPorts())})...)
		}
	}
	return rules
}

// NarrowPrivate returns the parts of a private range that the ceiling permits.
func (g Grantor) NarrowPrivate(grant netip.Prefix) (parts []netip.Prefix) {
	if g.permitsRange(grant) {
		return []netip.Prefix{grant}
	}
	for _, p := range g.bounds.Private.Items {
		// Some blocks open only to a grant that lies inside them.
		b := blockOf(p)
		if prefixContains(grant, p) && g.permitsRange(p) && (b.access == anyGrant || b == blockOf(grant)) {
			parts = append(parts, p)
		}
	}
	return parts
}

// listedHosts returns the hosts that the ceiling's rules and private ranges name.
func (b *bounds) listedHosts() []hosts {
	var listed []hosts
	for _, r := range b.Rules.Items {
		listed = append(listed, r.hosts)
	}
	for _, p := range b.Private.Items {
		listed = append(listed, hosts{kind: KindAddress, prefix: p})
	}
	slices.SortFunc(listed, compareHosts)
	return slices.Compact(listed)
}

// opensNoMore reports whether a rule for h opens only what a wider rule in block b
// does. It might open more because the guard yields to a rule inside a guarded block,
// and to a rule for exactly one of the host's own addresses.
func opensNoMore(h hosts, b block) bool {
	return h.kind != KindAddress || blockOf(h.prefix) == b && (b.class != ClassPublic || !h.prefix.IsSingleIP())
}

// permittedPorts returns rules for as many of the ports of h as the ceiling permits.
func (g Grantor) permittedPorts(h hosts, ports portSet) (rules []Rule) {
	if h.kind == KindLoopback && g.bounds.loopbackBounded {
		ports = ports.minus(ports.minus(g.bounds.loopback))
	} else if h.kind != KindLoopback && g.bounds.Rules.Bounded {
		ports = ports.minus(ports.minus(g.bounds.rules.ports(h, 0)))
	}
	for _, r := range ports {
		open := r.protoPorts()
		rule := Rule{hosts: h, proto: open.Protocol, ports: open.Ports}
		if open == (ProtoPorts{TCP, allPorts()}) {
			rule.proto = 0 // the short spelling
		}
		if g.Permits(rule) && checkRule(rule, allowing) == nil {
			rules = append(rules, rule)
		}
	}
	return rules
}
