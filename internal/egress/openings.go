package egress

import (
	"maps"
	"net/netip"
	"slices"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/nft"
)

const (
	// kernelGrace lets the gateway end a grant first, and so say why. It also
	// covers the kernel's rounding down to clock ticks.
	kernelGrace = 100 * time.Millisecond
	// maxDivisionWork bounds the comparisons, and maxPieces the results, of dividing
	// one list of spans. Grants that cross each other can make both quadratic.
	maxDivisionWork = 1 << 21
	maxPieces       = policy.MaxSpans
)

// An opening is a span that the firewall allows. The kernel closes it by itself
// when it ends, so a grant does not outlast its time for want of a supervisor.
type opening struct {
	policy.Span
	ends time.Time // zero for never
}

func elements(openings []opening) []nft.Element {
	list := make([]nft.Element, len(openings))
	for i, o := range openings {
		if list[i].Span = o.Span; !o.ends.IsZero() {
			list[i].Timeout = max(time.Until(o.ends)+kernelGrace, time.Nanosecond)
		}
	}
	return list
}

// A timetable is what a ruleset with temporary grants needs to date its spans.
type timetable struct {
	lasting *policy.Policy // what is left when they have all ended
	first   time.Time      // the earliest end
	byHost  map[string][]grant
	// literals are what the address grants would open if nothing were denied.
	literals []opening
}

// newTimetable returns nil if no grant of s is temporary.
func newTimetable(s *ruleset) (*timetable, error) {
	t := &timetable{first: s.nextExpiry(), byHost: map[string][]grant{}}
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
			t.literals = append(t.literals, opening{span, ends})
		}
	}
	return t, nil
}

func (s *ruleset) addressOpenings(standIns netip.Prefix) []opening {
	spans := s.policy.AddressSpans(standIns)
	if s.timetable == nil {
		return forEver(spans)
	}
	return divide(spans, s.timetable.lasting.AddressSpans(standIns), slices.Clone(s.timetable.literals), s.timetable.first)
}

func (s *ruleset) nameOpenings(name string, addr netip.Addr) []opening {
	spans := nameSpans(s.policy, name, addr)
	if s.timetable == nil || len(spans) == 0 {
		return forEver(spans)
	}
	grants := slices.Clone(s.timetable.byHost[name])
	for _, parent, ok := strings.Cut(name, "."); ok; _, parent, ok = strings.Cut(parent, ".") {
		grants = append(grants, s.timetable.byHost["*."+parent]...)
	}
	timed := make([]opening, len(grants))
	for i, g := range grants {
		timed[i] = opening{policy.Span{First: addr, Last: addr, Protocol: g.rule.Protocol(), Ports: g.rule.Ports()}, g.expires}
	}
	return divide(spans, nameSpans(s.timetable.lasting, name, addr), timed, s.timetable.first)
}

func forEver(spans []policy.Span) []opening {
	openings := make([]opening, len(spans))
	for i, s := range spans {
		openings[i].Span = s
	}
	return openings
}

// divide cuts spans into pieces that each end with the last of what covers them:
// never if a lasting span does, else with a timed one, else at otherwise.
//
// Past its bounds it leaves spans whole and without an end. They are then closed
// by the gateway alone until a supervisor removes them.
func divide(spans, lasting []policy.Span, timed []opening, otherwise time.Time) (pieces []opening) {
	unchanged := make(map[policy.Span]bool, len(lasting))
	for _, s := range lasting {
		unchanged[s] = true
	}
	slices.SortStableFunc(timed, func(a, b opening) int { return b.ends.Compare(a.ends) })
	covers := append(forEver(lasting), timed...)

	work := 0
	exhausted := func() bool { return work > maxDivisionWork || len(pieces) > len(spans)+maxPieces }
	for _, whole := range spans {
		before, rest := len(pieces), []policy.Span{whole}
		for i := 0; i < len(covers) && len(rest) > 0 && !unchanged[whole] && !exhausted(); i++ {
			work += len(rest)
			for j := len(rest) - 1; j >= 0; j-- {
				if common, ok := intersect(rest[j], covers[i].Span); ok {
					pieces = append(pieces, opening{common, covers[i].ends})
					left, last := around(rest[j], common), len(rest)-1
					rest[j] = rest[last]
					rest = append(rest[:last], left...)
				}
			}
		}
		if unchanged[whole] || exhausted() {
			pieces = append(pieces[:before], opening{Span: whole})
			continue
		}
		for _, s := range rest {
			pieces = append(pieces, opening{s, otherwise})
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
