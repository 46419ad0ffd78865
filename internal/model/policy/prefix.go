package policy

import (
	"iter"
	"net/netip"
	"slices"
	"sort"
)

func prefixContains(outer, inner netip.Prefix) bool {
	return outer.Bits() <= inner.Bits() && outer.Contains(inner.Addr())
}

func prefixString(p netip.Prefix) string {
	if p.IsSingleIP() {
		return p.Addr().String()
	}
	return p.String()
}

// plain returns the address as rules spell it. A zone or an IPv4-mapped form
// would make it miss every prefix, those of the deny lists included.
func plain(addr netip.Addr) netip.Addr { return addr.WithZone("").Unmap() }

func lastAddr(p netip.Prefix) netip.Addr {
	b := p.Addr().As16()
	for i, hostBits := len(b)-1, p.Addr().BitLen()-p.Bits(); hostBits > 0; i, hostBits = i-1, hostBits-8 {
		b[i] |= 0xff >> max(0, 8-hostBits)
	}
	if p.Addr().Is4() {
		return netip.AddrFrom16(b).Unmap()
	}
	return netip.AddrFrom16(b)
}

// halves splits a prefix of more than one address.
func halves(p netip.Prefix) (low, high netip.Prefix) {
	low = netip.PrefixFrom(p.Addr(), p.Bits()+1)
	return low, netip.PrefixFrom(lastAddr(low).Next(), p.Bits()+1)
}

// comparePrefixes puts each prefix directly before those inside it.
func comparePrefixes(a, b netip.Prefix) int {
	if c := a.Addr().Compare(b.Addr()); c != 0 {
		return c
	}
	return a.Bits() - b.Bits()
}

// A prefixTree finds the prefixes that contain a given one with a binary search
// and a climb, whose length is bounded by the width of an address.
type prefixTree struct {
	prefixes []netip.Prefix
	parents  []int // the nearest enclosing prefix, or -1
}

// newPrefixTree takes ownership of prefixes.
func newPrefixTree(prefixes []netip.Prefix) prefixTree {
	slices.SortFunc(prefixes, comparePrefixes)
	t := prefixTree{prefixes: slices.Compact(prefixes)}
	t.parents = make([]int, len(t.prefixes))
	for i, p := range t.prefixes {
		t.parents[i] = t.climb(i-1, p)
	}
	return t
}

func (t *prefixTree) climb(i int, p netip.Prefix) int {
	for i >= 0 && !prefixContains(t.prefixes[i], p) {
		i = t.parents[i]
	}
	return i
}

// after returns the position of the first prefix that sorts after p.
func (t *prefixTree) after(p netip.Prefix) int {
	return sort.Search(len(t.prefixes), func(i int) bool { return comparePrefixes(t.prefixes[i], p) > 0 })
}

// enclosing yields the prefixes that contain p, narrowest first.
func (t *prefixTree) enclosing(p netip.Prefix) iter.Seq[netip.Prefix] {
	return func(yield func(netip.Prefix) bool) {
		for i := t.climb(t.after(p)-1, p); i >= 0 && yield(t.prefixes[i]); {
			i = t.parents[i]
		}
	}
}

// narrowest returns the narrowest prefix that contains p.
func (t *prefixTree) narrowest(p netip.Prefix) (netip.Prefix, bool) {
	if i := t.climb(t.after(p)-1, p); i >= 0 {
		return t.prefixes[i], true
	}
	return netip.Prefix{}, false
}

// hasInside reports whether some prefix is a proper part of p.
func (t *prefixTree) hasInside(p netip.Prefix) bool {
	i := t.after(p)
	return i < len(t.prefixes) && prefixContains(p, t.prefixes[i])
}

// covers reports whether the prefixes together contain all of p.
func (t *prefixTree) covers(p netip.Prefix) bool {
	if _, ok := t.narrowest(p); ok {
		return true
	}
	if !t.hasInside(p) {
		return false
	}
	low, high := halves(p)
	return t.covers(low) && t.covers(high)
}
