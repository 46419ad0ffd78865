package policy

import (
	"errors"
	"net/netip"
	"strings"

	"github.com/cordon/cordon/internal/model/scope"
)

// Kind is the sort of host that a rule names.
type Kind uint8

// The kinds of rule. The zero Rule is of none, and matches nothing.
const (
	KindName     Kind = iota + 1 // one host name
	KindWildcard                 // the subdomains of a name, at any depth
	KindAddress                  // a literal address or prefix
	KindLoopback                 // ports on the host's loopback
)

// hosts is the part of a rule before its ports. Two of them are either nested
// or disjoint, which is what makes subsumption and overlap cheap to decide.
type hosts struct {
	kind   Kind
	name   string
	prefix netip.Prefix
}

func addrHosts(addr netip.Addr) hosts {
	return hosts{kind: KindAddress, prefix: netip.PrefixFrom(addr, addr.BitLen())}
}

func (h hosts) contains(o hosts) bool {
	switch h.kind {
	case KindName, KindLoopback:
		return h == o
	case KindWildcard:
		return h == o || strings.HasSuffix(o.name, "."+h.name)
	case KindAddress:
		return o.kind == KindAddress && prefixContains(h.prefix, o.prefix)
	}
	return false
}

func (h hosts) String() string {
	switch h.kind {
	case KindWildcard:
		return "*." + h.name
	case KindAddress:
		return prefixString(h.prefix)
	case KindLoopback:
		return localhost
	}
	return h.name
}

// A Rule is one entry of an allow or deny list. Rules come from [Parse], and
// two that have the same String are equal.
type Rule struct {
	hosts hosts
	// proto is zero when the entry gave neither a port nor a protocol. Such a
	// rule allows TCP alone, but denies UDP too.
	proto Protocol
	ports PortRange
	// requests is zero unless the rule has a method or a path.
	requests scope.Requests
}

// Kind returns the sort of host that the rule names, or zero for the zero Rule.
func (r Rule) Kind() Kind { return r.hosts.kind }

// Host returns the rule without its ports and protocol.
func (r Rule) Host() string { return r.hosts.String() }

// Prefix returns the addresses of a KindAddress rule.
func (r Rule) Prefix() netip.Prefix { return r.hosts.prefix }

// Ports returns the rule's ports: all of them if it names none.
func (r Rule) Ports() PortRange { return r.ports }

// Protocol returns the protocol that the rule allows.
func (r Rule) Protocol() Protocol {
	if r.proto == 0 {
		return TCP
	}
	return r.proto
}

// String returns the canonical entry, which Parse turns back into r. It is
// empty for the zero Rule.
func (r Rule) String() string {
	if r.Binds() {
		return r.requests.Text(r.Whole().String())
	}
	s := r.Host()
	switch {
	case r.proto == 0:
		return s
	case r.ports == allPorts():
		return s + "/" + r.proto.String()
	case r.hosts.prefix.Addr().Is6():
		s = "[" + s + "]"
	}
	s += ":" + r.ports.String()
	if r.proto == UDP {
		s += "/udp"
	}
	return s
}

// MarshalText implements [encoding.TextMarshaler].
func (r Rule) MarshalText() ([]byte, error) {
	if r == (Rule{}) {
		return nil, errors.New("cannot encode an empty rule")
	}
	return []byte(r.String()), nil
}

// UnmarshalText implements [encoding.TextUnmarshaler]. It drops Parse's notice.
func (r *Rule) UnmarshalText(text []byte) error {
	rule, _, err := Parse(string(text))
	if err != nil {
		return err
	}
	*r = rule
	return nil
}

// A DenyList is the operator's, whose rules name whole hosts: a URL's path is dropped.
type DenyList []denyEntry

type denyEntry struct{ rule Rule }

// UnmarshalText implements [encoding.TextUnmarshaler].
func (e *denyEntry) UnmarshalText(text []byte) (err error) {
	e.rule, err = ParseWholeHost(string(text))
	return err
}

// Rules returns the list's rules.
func (l DenyList) Rules() (rules []Rule) {
	for _, e := range l {
		rules = append(rules, e.rule)
	}
	return rules
}

// Covers reports whether r matches every destination that other does, reading
// both as allow rules. Names, addresses and loopback ports never cover one
// another. Whether a matched address also passes the guard is a separate
// question, bounded by a separate part of the [Ceiling].
func (r Rule) Covers(other Rule) bool {
	return r.hosts.contains(other.hosts) && r.Protocol() == other.Protocol() &&
		r.ports.First <= other.ports.First && other.ports.Last <= r.ports.Last && r.requests.Covers(other.requests)
}

// A sense is the kind of list that a rule stands in.
type sense bool

const (
	allowing sense = false
	denying  sense = true
)

func (r Rule) portSet(s sense) portSet {
	if s == denying && r.proto == 0 {
		return portSet{runOf(TCP, r.ports), runOf(UDP, r.ports)}
	}
	return portSet{runOf(r.Protocol(), r.ports)}
}
