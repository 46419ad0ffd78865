package ruleset

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/model/policy"
)

const (
	// maxDivisionWork bounds the comparisons, and maxPieces the results, of dividing
	// one list of spans. Grants that cross each other can make both quadratic.
	maxDivisionWork = 1 << 21
	maxPieces       = policy.MaxSpans
)

// An Opening is a span that the firewall allows. The kernel removes it when it
// expires, even if there is no supervisor then.
type Opening struct {
	policy.Span
	Expires time.Time // zero for never
}

// Covers reports whether some port of addr is open.
func (o Opening) Covers(addr netip.Addr) bool { return !addr.Less(o.First) && !o.Last.Less(addr) }

// Without returns the parts of openings that none of others covers. The firewall refuses overlaps.
func Without(openings, others []Opening) []Opening {
	for _, other := range others {
		for i := len(openings) - 1; i >= 0; i-- {
			whole := openings[i]
			if common, ok := intersect(whole.Span, other.Span); ok {
				openings = slices.Delete(openings, i, i+1)
				for _, rest := range around(whole.Span, common) {
					openings = append(openings, Opening{rest, whole.Expires})
				}
			}
		}
	}
	return openings
}

// An expiryIndex is what a Set with temporary rules needs to give each span its
// expiry.
type expiryIndex struct {
	lasting *policy.Policy // what is left when they have all ended
	first   time.Time      // the earliest end
	byHost  map[string][]grant
	// literals are what the address grants would open if nothing were denied.
	literals []Opening
}

// newExpiryIndex returns nil if no grant of s is temporary.
func newExpiryIndex(s *Set) (*expiryIndex, error) {
	t := &expiryIndex{first: s.NextExpiry(), byHost: map[string][]grant{}}
	if t.first.IsZero() {
		return nil, nil //nolint:nilnil // Most rulesets need none.
	}
	lasting := s.snapshot()
	lasting.Allow = nil
	addresses := map[time.Time][]policy.Rule{}
	for _, g := range s.inForce.allow {
		switch {
		case g.expires.IsZero():
			lasting.Allow = append(lasting.Allow, g.rule)
		case g.rule.Kind() == policy.KindAddress:
			addresses[g.expires] = append(addresses[g.expires], g.rule)
		default:
			t.byHost[g.rule.Host()] = append(t.byHost[g.rule.Host()], g)
		}
	}
	var err error
	if t.lasting, err = policy.Restore(lasting); err != nil {
		// They are too many without a grant, and will be revoked when it ends.
		lasting.Allow = nil
		if t.lasting, err = policy.Restore(lasting); err != nil {
			return nil, err
		}
	}
	// A prefix alone would not do: a wide one leaves out the guarded ranges in it.
	for _, ends := range slices.SortedFunc(maps.Keys(addresses), time.Time.Compare) {
		alone, err := policy.Restore(policy.Snapshot{
			Mode: policy.Allowlist, Allow: addresses[ends], AllowPrivate: s.inForce.private, PrivateCeiling: lasting.PrivateCeiling,
		})
		if err != nil {
			return nil, err
		}
		for _, span := range alone.AddressSpans(netip.Prefix{}) {
			t.literals = append(t.literals, Opening{span, ends})
		}
	}
	return t, nil
}

// AddressOpenings returns what the firewall is to allow of literal addresses.
func (s *Set) AddressOpenings(standIns netip.Prefix) []Opening {
	spans := s.policy.AddressSpans(standIns)
	if s.expiryIndex == nil {
		return permanent(spans)
	}
	return divide(spans, s.expiryIndex.lasting.AddressSpans(standIns), slices.Clone(s.expiryIndex.literals), s.expiryIndex.first)
}

// NameOpenings returns what the firewall is to allow for a name whose stand-in is
// addr.
func (s *Set) NameOpenings(name string, addr netip.Addr) []Opening {
	spans := nameSpans(s.policy, name, addr)
	if s.expiryIndex == nil || len(spans) == 0 {
		return permanent(spans)
	}
	grants := slices.Clone(s.expiryIndex.byHost[name])
	for _, parent, ok := strings.Cut(name, "."); ok; _, parent, ok = strings.Cut(parent, ".") {
		grants = append(grants, s.expiryIndex.byHost["*."+parent]...)
	}
	timed := make([]Opening, len(grants))
	for i, g := range grants {
		timed[i] = Opening{policy.Span{First: addr, Last: addr, Protocol: g.rule.Protocol(), Ports: g.rule.Ports()}, g.expires}
	}
	return divide(spans, nameSpans(s.expiryIndex.lasting, name, addr), timed, s.expiryIndex.first)
}

func permanent(spans []policy.Span) []Opening {
	openings := make([]Opening, len(spans))
	for i, s := range spans {
		openings[i].Span = s
	}
	return openings
}

// divide cuts spans into pieces, and gives each the latest expiry of what covers it:
// none if a lasting span does, else that of a timed one, else otherwise.
//
// Past its bounds it leaves spans whole and with no expiry. The gateway alone then
// enforces their expiry, until a supervisor removes them.
func divide(spans, lasting []policy.Span, timed []Opening, otherwise time.Time) (pieces []Opening) {
	unchanged := make(map[policy.Span]bool, len(lasting))
	for _, s := range lasting {
		unchanged[s] = true
	}
	slices.SortStableFunc(timed, func(a, b Opening) int { return b.Expires.Compare(a.Expires) })
	covers := append(permanent(lasting), timed...)

	work := 0
	exhausted := func() bool { return work > maxDivisionWork || len(pieces) > len(spans)+maxPieces }
	for _, whole := range spans {
		before, rest := len(pieces), []policy.Span{whole}
		for i := 0; i < len(covers) && len(rest) > 0 && !unchanged[whole] && !exhausted(); i++ {
			work += len(rest)
			for j := len(rest) - 1; j >= 0; j-- {
				if common, ok := intersect(rest[j], covers[i].Span); ok {
					pieces = append(pieces, Opening{common, covers[i].Expires})
					left, last := around(rest[j], common), len(rest)-1
					rest[j] = rest[last]
					rest = append(rest[:last], left...)
				}
			}
		}
		if unchanged[whole] || exhausted() {
			pieces = append(pieces[:before], Opening{Span: whole})
			continue
		}
		for _, s := range rest {
			pieces = append(pieces, Opening{s, otherwise})
		}
	}
	return pieces
}

func intersect(a, b policy.Span) (policy.Span, bool) {
	if a.Protocol != b.Protocol || a.Last.Less(b.First) || b.Last.Less(a.First) {
		return a, false
	}
	if a.First.Less(b.First) {
		a.First = b.First
	}
	if b.Last.Less(a.Last) {
		a.Last = b.Last
	}
	a.Ports = policy.PortRange{First: max(a.Ports.First, b.Ports.First), Last: min(a.Ports.Last, b.Ports.Last)}
	return a, a.Ports.First <= a.Ports.Last
}

// around returns the rest of a span when a part of it is taken out.
func around(whole, part policy.Span) (rest []policy.Span) {
	if s := whole; whole.First != part.First {
		s.Last = part.First.Prev()
		rest = append(rest, s)
	}
	if s := whole; whole.Last != part.Last {
		s.First = part.Last.Next()
		rest = append(rest, s)
	}
	if s := part; whole.Ports.First != part.Ports.First {
		s.Ports = policy.PortRange{First: whole.Ports.First, Last: part.Ports.First - 1}
		rest = append(rest, s)
	}
	if s := part; whole.Ports.Last != part.Ports.Last {
		s.Ports = policy.PortRange{First: part.Ports.Last + 1, Last: whole.Ports.Last}
		rest = append(rest, s)
	}
	return rest
}

func nameSpans(p *policy.Policy, name string, addr netip.Addr) (spans []policy.Span) {
	for _, open := range p.NamePorts(name) {
		spans = append(spans, policy.Span{First: addr, Last: addr, Protocol: open.Protocol, Ports: open.Ports})
	}
	return spans
}
