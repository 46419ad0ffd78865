package policy

import (
	"net/netip"
	"slices"
)

// A Span is a box of allowed destinations: the addresses from First to Last,
// inclusive and of one family, on a range of ports.
type Span struct {
	First, Last netip.Addr
	Protocol    Protocol
	Ports       PortRange
}

// AddressSpans returns disjoint spans that hold the literal destinations which
// Decide allows, IPv4 first. They leave out standIns, which a literal rule must
// not open, since each address there stands for a name with rules of its own.
// They never include loopback, multicast or unspecified addresses.
func (p *Policy) AddressSpans(standIns netip.Prefix) []Span {
	if !standIns.IsValid() {
		return slices.Clone(p.spans)
	}
	first, last := standIns.Masked().Addr(), lastAddr(standIns)
	out := make([]Span, 0, len(p.spans))
	for _, s := range p.spans {
		if s.Last.Less(first) || last.Less(s.First) {
			out = append(out, s)
			continue
		}
		if s.First.Less(first) {
			out = append(out, Span{s.First, first.Prev(), s.Protocol, s.Ports})
		}
		if last.Less(s.Last) {
			out = append(out, Span{last.Next(), s.Last, s.Protocol, s.Ports})
		}
	}
	return out
}

// buildSpans computes the spans of the literal rules. Between two edges every address
// gets the same answer, so it asks about only one. A port range that the previous
// stretch also had extends that span instead of starting another.
func (p *Policy) buildSpans() error {
	if p.mode != Public && len(p.allow.addrs)+len(p.floor.addrs) == 0 {
		return nil
	}
	type openSpan struct {
		run
		at int // position in p.spans
	}
	var open, next []openSpan
	edges := p.edges()
	for i, first := range edges {
		last := lastAddr(netip.PrefixFrom(first, 0))
		if i+1 < len(edges) && edges[i+1].Is4() == first.Is4() {
			last = edges[i+1].Prev()
		}
		if first.IsUnspecified() {
			open = open[:0] // no span runs from one family into the next
		}
		next = next[:0]
		candidates := open
		for _, r := range p.allowedPorts(addrHosts(first)) {
			for len(candidates) > 0 && candidates[0].lo < r.lo {
				candidates = candidates[1:]
			}
			if len(candidates) > 0 && candidates[0].run == r {
				p.spans[candidates[0].at].Last = last
				next = append(next, candidates[0])
				continue
			}
			if len(p.spans) == MaxSpans {
				return tooMany(FieldAllow, -1, "the address rules, less the denied ones, make more than %d ranges; use fewer addresses or fewer separate ports", MaxSpans)
			}
			ports := r.protoPorts()
			next = append(next, openSpan{r, len(p.spans)})
			p.spans = append(p.spans, Span{first, last, ports.Protocol, ports.Ports})
		}
		open, next = next, open
	}
	return nil
}

// edges returns, in order, every address at which the answer may change.
func (p *Policy) edges() []netip.Addr {
	edges := []netip.Addr{netip.IPv4Unspecified(), netip.IPv6Unspecified()}
	add := func(prefixes ...netip.Prefix) {
		for _, prefix := range prefixes {
			edges = append(edges, prefix.Addr())
			if after := lastAddr(prefix).Next(); after.IsValid() {
				edges = append(edges, after)
			}
		}
	}
	for _, b := range blocks {
		add(b.prefix)
	}
	for _, l := range p.layers() {
		add(l.tree.prefixes...)
	}
	add(p.grants.prefixes...)
	slices.SortFunc(edges, netip.Addr.Compare)
	return slices.Compact(edges)
}
