package policy

import (
	"cmp"
	"fmt"
	"math"
	"slices"
	"strconv"
	"strings"
)

// Protocol is a transport protocol, by its IANA number.
type Protocol uint8

// The protocols that a rule can allow.
const (
	TCP Protocol = 6
	UDP Protocol = 17
)

func (p Protocol) String() string {
	switch p {
	case TCP:
		return "tcp"
	case UDP:
		return "udp"
	}
	return "protocol " + strconv.Itoa(int(p))
}

// PortRange is the ports from First to Last, inclusive. Port 0 is in no range.
type PortRange struct{ First, Last uint16 }

func allPorts() PortRange { return PortRange{1, math.MaxUint16} }

// ParsePortRange reads "443" or "8000-8100".
func ParsePortRange(s string) (PortRange, error) {
	firstText, lastText, isRange := strings.Cut(s, "-")
	if !isRange {
		lastText = firstText
	}
	first, err1 := strconv.ParseUint(firstText, 10, 16)
	last, err2 := strconv.ParseUint(lastText, 10, 16)
	if err1 != nil || err2 != nil || first == 0 || last == 0 {
		return PortRange{}, fmt.Errorf("%s is not a port; write a number from 1 to 65535, or a range such as 8000-8100", quote(s))
	}
	if first > last {
		return PortRange{}, fmt.Errorf("the port range is backwards; write %d-%d", last, first)
	}
	return PortRange{uint16(first), uint16(last)}, nil
}

// Contains reports whether port is in the range.
func (r PortRange) Contains(port uint16) bool { return r.First <= port && port <= r.Last }

func (r PortRange) String() string {
	if r.First == r.Last {
		return strconv.Itoa(int(r.First))
	}
	return fmt.Sprintf("%d-%d", r.First, r.Last)
}

func (r PortRange) len() int { return int(r.Last) - int(r.First) + 1 }

// ProtoPorts is a range of ports of one protocol.
type ProtoPorts struct {
	Protocol Protocol
	Ports    PortRange
}

// A run is an inclusive range of port numbers, in a numbering that puts the ports of
// each protocol after those of the last. Port 0 is in no run, so runs of different
// protocols never merge.
type run struct{ lo, hi uint32 }

func point(proto Protocol, port uint16) uint32 { return uint32(proto)<<16 | uint32(port) }

func runOf(proto Protocol, ports PortRange) run {
	return run{point(proto, ports.First), point(proto, ports.Last)}
}

func (r run) protoPorts() ProtoPorts {
	return ProtoPorts{Protocol(r.lo >> 16 & math.MaxUint8), PortRange{uint16(r.lo & math.MaxUint16), uint16(r.hi & math.MaxUint16)}}
}

// A portSet is runs in ascending order, none touching another. Its methods
// change neither operand, but may return one.
type portSet []run

func newPortSet(runs []run) portSet {
	slices.SortFunc(runs, func(a, b run) int { return cmp.Compare(a.lo, b.lo) })
	var set portSet
	for _, r := range runs {
		set = appendRun(set, r)
	}
	return set
}

// appendRun adds a run that starts no earlier than any in set.
func appendRun(set portSet, r run) portSet {
	if n := len(set); n > 0 && r.lo <= set[n-1].hi+1 {
		set[n-1].hi = max(set[n-1].hi, r.hi)
		return set
	}
	return append(set, r)
}

func (s portSet) union(t portSet) portSet {
	if len(s) == 0 {
		return t
	}
	if len(t) == 0 {
		return s
	}
	out := make(portSet, 0, len(s)+len(t))
	for len(s)+len(t) > 0 {
		if len(s) == 0 || len(t) > 0 && t[0].lo < s[0].lo {
			s, t = t, s
		}
		out, s = appendRun(out, s[0]), s[1:]
	}
	return out
}

func (s portSet) minus(t portSet) portSet {
	if len(t) == 0 {
		return s
	}
	var out portSet
	for _, r := range s {
		for len(t) > 0 && t[0].hi < r.lo {
			t = t[1:]
		}
		for _, cut := range t {
			if cut.lo > r.hi {
				break
			}
			if cut.lo > r.lo {
				out = append(out, run{r.lo, cut.lo - 1})
			}
			r.lo = cut.hi + 1
		}
		if r.lo <= r.hi {
			out = append(out, r)
		}
	}
	return out
}
