package policy

import (
	"cmp"
	"net/netip"
	"slices"
	"sort"
	"strings"
)

// A list is an allow or deny list, indexed so that the cost of a look-up
// follows the depth of the name or address and not the number of rules.
type list struct {
	sense    sense
	rules    []Rule
	names    map[string]*node
	wild     map[string]*node
	addrs    map[netip.Prefix]*node
	tree     prefixTree // the keys of addrs
	loopback *node
	// binding has the rules with a method or a path, and whole indexes the others. A binding
	// rule opens its port if it allows, and leaves it open if it denies.
	binding []Rule
	whole   *list
}

// A node holds the rules of a list that name the same hosts.
type node struct {
	hosts    hosts
	segments []segment // ascending and disjoint
	ports    portSet   // the segments, merged
}

// A segment is a run of ports and the position of a rule that matches them all.
type segment struct {
	run
	rule int
}

func newList(s sense, rules []Rule) *list {
	l := &list{
		sense: s,
		rules: slices.Clone(rules),
		names: map[string]*node{},
		wild:  map[string]*node{},
		addrs: map[netip.Prefix]*node{},
	}
	var nodes []*node
	var prefixes []netip.Prefix
	for i, r := range rules {
		if r.Binds() {
			if l.binding = append(l.binding, r); s == denying {
				continue
			}
		}
		n := l.node(r.hosts)
		if len(n.segments) == 0 {
			nodes = append(nodes, n)
			if r.Kind() == KindAddress {
				prefixes = append(prefixes, r.Prefix())
			}
		}
		for _, ports := range r.portSet(s) {
			n.segments = append(n.segments, segment{ports, i})
		}
	}
	for _, n := range nodes {
		n.flatten()
	}
	l.tree = newPrefixTree(prefixes)
	if l.whole = l; len(l.binding) > 0 {
		l.whole = newList(s, slices.DeleteFunc(slices.Clone(rules), Rule.Binds))
	}
	return l
}

// node returns the node for h, adding it if need be.
func (l *list) node(h hosts) *node {
	switch h.kind {
	case KindName:
		return nodeIn(l.names, h.name, h)
	case KindWildcard:
		return nodeIn(l.wild, h.name, h)
	case KindAddress:
		return nodeIn(l.addrs, h.prefix, h)
	}
	if l.loopback == nil {
		l.loopback = &node{hosts: h}
	}
	return l.loopback
}

func nodeIn[K comparable](m map[K]*node, key K, h hosts) *node {
	n := m[key]
	if n == nil {
		n = &node{hosts: h}
		m[key] = n
	}
	return n
}

func (n *node) flatten() {
	slices.SortFunc(n.segments, func(a, b segment) int {
		return cmp.Or(cmp.Compare(a.lo, b.lo), cmp.Compare(b.hi, a.hi), a.rule-b.rule)
	})
	flat, next := n.segments[:0], uint32(0)
	for _, s := range n.segments {
		if s.lo = max(s.lo, next); s.lo <= s.hi {
			flat, next = append(flat, s), s.hi+1
			n.ports = appendRun(n.ports, s.run)
		}
	}
	n.segments = flat
}

// visit calls f, until it returns false, for the nodes whose hosts contain all
// of h, narrowest first. It leaves out prefixes shorter than minBits.
func (l *list) visit(h hosts, minBits int, f func(*node) bool) {
	if len(l.rules) == 0 {
		return
	}
	switch h.kind {
	case KindName, KindWildcard:
		own := l.names
		if h.kind == KindWildcard {
			own = l.wild
		}
		if n := own[h.name]; n != nil && !f(n) {
			return
		}
		for _, parent, ok := strings.Cut(h.name, "."); ok; _, parent, ok = strings.Cut(parent, ".") {
			if n := l.wild[parent]; n != nil && !f(n) {
				return
			}
		}
	case KindAddress:
		for p := range l.tree.enclosing(h.prefix) {
			if p.Bits() < minBits || !f(l.addrs[p]) {
				return
			}
		}
	case KindLoopback:
		// No prefix opens a loopback port, but one that denies 127.0.0.1 closes it.
		if (l.loopback == nil || f(l.loopback)) && l.sense == denying {
			l.visit(addrHosts(localhost4()), 0, f)
		}
	}
}

// match returns the position of the narrowest rule that contains all of h and
// shares a port with ports, or -1.
func (l *list) match(h hosts, minBits int, ports ...run) int {
	found := -1
	l.visit(h, minBits, func(n *node) bool {
		for _, r := range ports {
			i := sort.Search(len(n.segments), func(i int) bool { return n.segments[i].hi >= r.lo })
			if i < len(n.segments) && n.segments[i].lo <= r.hi {
				found = n.segments[i].rule
				return false
			}
		}
		return true
	})
	return found
}

// ports returns the ports that the list matches throughout h.
func (l *list) ports(h hosts, minBits int) portSet {
	var set portSet
	l.visit(h, minBits, func(n *node) bool {
		set = set.union(n.ports)
		return true
	})
	return set
}

// covers reports whether the rules together match all these ports on all of h.
// Narrower prefixes can add up to a wider one; names cannot add up to a wildcard.
func (l *list) covers(h hosts, ports portSet) bool {
	l.visit(h, 0, func(n *node) bool {
		ports = ports.minus(n.ports)
		return len(ports) > 0
	})
	if len(ports) == 0 {
		return true
	}
	if h.kind != KindAddress || !l.tree.hasInside(h.prefix) {
		return false
	}
	low, high := halves(h.prefix)
	return l.covers(hosts{kind: KindAddress, prefix: low}, ports) && l.covers(hosts{kind: KindAddress, prefix: high}, ports)
}
