package policy

import (
	"fmt"
	"net/netip"
	"slices"
)

// A Limit is either unlimited, as its zero value is, or a list of all that is
// permitted, which may be empty.
type Limit[T comparable] struct {
	Bounded bool `json:"bounded"`
	Items   []T  `json:"items,omitempty"`
}

// Only returns the Limit that permits these items and nothing else.
func Only[T comparable](items ...T) Limit[T] { return Limit[T]{Bounded: true, Items: items} }

func (l Limit[T]) clone() Limit[T] { return Limit[T]{l.Bounded, slices.Clone(l.Items)} }

func (l Limit[T]) union(other Limit[T]) Limit[T] {
	if !l.Bounded {
		return l
	}
	if !other.Bounded {
		return other
	}
	seen := map[T]bool{}
	return Only(slices.DeleteFunc(slices.Concat(l.Items, other.Items), func(item T) bool {
		repeat := seen[item]
		seen[item] = true
		return repeat
	})...)
}

// A Ceiling bounds what a caller may ask for. The zero Ceiling bounds nothing.
//
// Public mode, a loopback rule and a TCP broker are all ways out, so a field
// that is left unset never undoes one that is set; each says how.
type Ceiling struct {
	// Rules must between them cover each allow rule, loopback rules aside. Only
	// this field bounds which public hosts can be reached.
	Rules Limit[Rule]

	// Modes lists the permitted modes; None always is. Unset, it permits Public
	// only if Rules is unset too. Where Public is not permitted, neither is a
	// prefix so wide that it amounts to the same, unless Rules covers it.
	Modes Limit[Mode]

	// Private must cover each AllowPrivate range, and each address rule that
	// opens a guarded range by lying inside it. A wider rule, such as
	// 0.0.0.0/0, opens none and so needs no cover.
	Private Limit[netip.Prefix]

	// LoopbackPorts must cover each loopback rule. Unset, it is the loopback
	// rules among Rules, if that is set. While either bounds the ports,
	// AllowPrivate cannot name a loopback address, which would open them all.
	LoopbackPorts Limit[PortRange]

	// Brokers lists the permitted broker addresses, as unix:PATH or HOST:PORT.
	// Unset, it permits any socket, and a HOST:PORT that the other fields would
	// permit as an allow rule.
	Brokers Limit[string]

	// parts holds the operands of a Union. What an unset field permits depends
	// on its neighbours, so the merged fields alone could permit less than a part.
	parts []Ceiling
}

// Union returns the ceiling of a caller to whom both c and other apply. It
// permits whatever either does, and a request may draw on both at once. The
// result's fields are for reading: narrowing them does not narrow the ceiling.
func (c Ceiling) Union(other Ceiling) Ceiling {
	// Unset fields take their meaning from Rules, which the union may widen, so
	// they are spelt out first.
	return Ceiling{
		Rules:         c.Rules.union(other.Rules),
		Modes:         c.modes().union(other.modes()),
		Private:       c.Private.union(other.Private),
		LoopbackPorts: c.loopbackPorts().union(other.loopbackPorts()),
		Brokers:       c.Brokers.union(other.Brokers),
		parts:         slices.Concat(c.operands(), other.operands()),
	}
}

// PublicOnly returns c without private ranges, loopback ports and brokers.
func (c Ceiling) PublicOnly() Ceiling {
	return Ceiling{Rules: c.Rules, Modes: c.Modes, Private: Only[netip.Prefix](), LoopbackPorts: Only[PortRange](), Brokers: Only[string]()}
}

func (c Ceiling) operands() []Ceiling {
	if len(c.parts) == 0 {
		return []Ceiling{c}
	}
	return c.parts
}

func (c Ceiling) modes() Limit[Mode] {
	if !c.Modes.Bounded && c.Rules.Bounded {
		return Only(Allowlist)
	}
	return c.Modes
}

func (c Ceiling) permitsMode(m Mode) bool {
	modes := c.modes()
	return m == None || !modes.Bounded || slices.Contains(modes.Items, m)
}

func (c Ceiling) loopbackPorts() Limit[PortRange] {
	if c.LoopbackPorts.Bounded || !c.Rules.Bounded {
		return c.LoopbackPorts
	}
	var ports []PortRange
	for _, r := range c.Rules.Items {
		if r.Kind() == KindLoopback && !r.Binds() {
			ports = append(ports, r.ports)
		}
	}
	return Only(ports...)
}

func (c Ceiling) validate() error {
	for _, part := range c.parts {
		if err := part.validate(); err != nil {
			return err
		}
	}
	for _, err := range []error{
		validateLimit("rules", c.Rules, func(r Rule) error { return checkRule(r, allowing) }),
		validateLimit("private ranges", c.Private, checkPrefix),
		validateLimit("modes", c.Modes, func(m Mode) error {
			_, err := ParseMode(m.String())
			return err
		}),
		validateLimit("loopback ports", c.LoopbackPorts, func(r PortRange) error {
			_, err := ParsePortRange(r.String())
			return err
		}),
		validateLimit("brokers", c.Brokers, func(address string) error {
			_, err := parseBroker(address)
			return err
		}),
	} {
		if err != nil {
			return err
		}
	}
	return nil
}

func validateLimit[T comparable](field string, l Limit[T], check func(T) error) error {
	if !l.Bounded && len(l.Items) > 0 {
		// Reading this as unlimited would fail open.
		return fmt.Errorf("%s: items are listed, but the limit is not marked as bounded", field)
	}
	for i, item := range l.Items {
		if err := check(item); err != nil {
			return fmt.Errorf("%s[%d]: %w", field, i, err)
		}
	}
	return nil
}

// bounds is a Ceiling indexed for many checks.
type bounds struct {
	Ceiling
	rules           *list  // of the Rules for whole hosts
	binding         []Rule // the others
	private         prefixTree
	loopback        portSet
	loopbackBounded bool
	operands        []*bounds // of a Union
}

func (c Ceiling) bounds() *bounds {
	loopback := c.loopbackPorts()
	var runs []run
	for _, ports := range loopback.Items {
		runs = append(runs, runOf(TCP, ports))
	}
	var operands []*bounds
	for _, part := range c.parts {
		operands = append(operands, part.bounds())
	}
	rules := newList(allowing, c.Rules.Items)
	return &bounds{
		operands:        operands,
		Ceiling:         c,
		rules:           rules.whole,
		binding:         rules.binding,
		private:         newPrefixTree(slices.Clone(c.Private.Items)),
		loopback:        newPortSet(runs),
		loopbackBounded: loopback.Bounded,
	}
}

const askOperator = "; remove it, or ask the operator to raise your ceiling"

func (c Ceiling) check(req Request) error {
	if !c.permitsMode(req.Mode) {
		return forbidden(FieldMode, -1, "the operator does not permit you the mode %s; use another, or ask the operator to raise your ceiling", req.Mode)
	}
	b := c.bounds()
	for i, r := range req.Allow {
		if why := b.excess(r); why != "" {
			return forbidden(FieldAllow, i, "%q is %s"+askOperator, r, why)
		}
	}
	for i, p := range req.AllowPrivate {
		if c.Private.Bounded && !b.private.covers(p) {
			return forbidden(FieldAllowPrivate, i, "%q is outside the private ranges that the operator permits"+askOperator, prefixString(p))
		}
		if b.loopbackBounded && blockOf(p).class == ClassLoopback {
			return forbidden(FieldAllowPrivate, i, "%q opens every loopback port, and the operator limits those; allow localhost:PORT instead", prefixString(p))
		}
	}
	return nil
}

// excess says how an allow rule exceeds the ceiling, or returns "".
func (b *bounds) excess(r Rule) string {
	why := b.excessOverFields(r)
	if why != "" && slices.ContainsFunc(b.operands, func(part *bounds) bool { return part.excess(r) == "" }) {
		return ""
	}
	return why
}

func (b *bounds) excessOverFields(r Rule) string {
	ports := r.portSet(allowing)
	listed := slices.ContainsFunc(b.binding, func(permitted Rule) bool { return permitted.Covers(r) })
	if r.Kind() == KindLoopback {
		if b.loopbackBounded && len(ports.minus(b.loopback)) > 0 && (!listed || b.LoopbackPorts.Bounded) {
			return "outside the loopback ports that the operator permits"
		}
		return ""
	}
	if b.Rules.Bounded && !listed && !b.rules.covers(r.hosts, ports) {
		return "outside the rules that the operator permits"
	}
	if r.Kind() != KindAddress {
		return ""
	}
	if blockOf(r.Prefix()).class != ClassPublic {
		if b.Private.Bounded && !b.private.covers(r.Prefix()) {
			return "outside the private ranges that the operator permits"
		}
		return ""
	}
	// Anything wider than an IPv4 /8 or an IPv6 /16 is no one organisation's.
	wide := r.Prefix().Bits() < 8 || r.Prefix().Addr().Is6() && r.Prefix().Bits() < 16
	if wide && !b.Rules.Bounded && !b.permitsMode(Public) {
		return "as wide as the mode public, which the operator does not permit"
	}
	return ""
}
