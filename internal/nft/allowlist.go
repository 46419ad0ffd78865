package nft

import (
	"fmt"
	"math"
	"slices"
	"time"

	"github.com/google/nftables"

	"github.com/cordon/cordon/internal/model/policy"
)

// An allowlist is the two sets that hold the allowed spans of one family. Both
// are keyed by address . protocol . port.
//
// The kernel copies a set of ranges for each transaction, and walks it for each deletion.
// A workload adds an element with every name that it looks up, so every span that can be
// is kept in the hash set, where a change costs the same at any size.
type allowlist struct {
	ranges *nftables.Set
	hosts  *nftables.Set // single addresses, with one port or with everyPort
}

// allowedPrefix begins the name of each allowlist set. The name ends with the set's generation.
const allowedPrefix = "allowed"

// everyPort stands for the ports from 1 up in a key of allowlist.hosts.
const everyPort = 0

func allPorts() policy.PortRange { return policy.PortRange{First: 1, Last: math.MaxUint16} }

func newAllowlist(table *nftables.Table, v ipVersion, generation int) allowlist {
	return allowlist{
		ranges: &nftables.Set{
			Table: table, ID: v.number, Name: fmt.Sprintf("%s%d_%d", allowedPrefix, v.number, generation),
			KeyType: v.destinationType(), Concatenation: true, Interval: true, HasTimeout: true,
		},
		hosts: &nftables.Set{
			Table: table, ID: 10 * v.number, Name: fmt.Sprintf("%s_hosts%d_%d", allowedPrefix, v.number, generation),
			KeyType: v.destinationType(),
		},
	}
}

// matches returns one step for each way in which a packet can be allowed. Spans are
// disjoint, so at most one step matches.
func (a allowlist) matches(k keys) []step {
	return []step{
		slices.Concat(k.hasPort, k.everyPort, in(a.hosts)),
		slices.Concat(k.hasPort, k.destination, in(a.hosts)),
		slices.Concat(k.destination, in(a.ranges)),
	}
}

// misses returns a step that matches a packet which neither set allows.
func (a allowlist) misses(k keys) step {
	return slices.Concat(k.everyPort, notIn(a.hosts), k.destination, notIn(a.hosts), k.destination, notIn(a.ranges))
}

// IsRange reports whether a permanent span must go in the set of ranges, where each
// element slows later changes.
func IsRange(s policy.Span) bool {
	onePort := s.Ports.First == s.Ports.Last && s.Ports.First != everyPort
	return s.First != s.Last || !onePort && s.Ports != allPorts()
}

func (e entry) isRange() bool { return e.timed() || IsRange(e.Span) }

// queue encodes the entries of this family as set elements, and passes them to op.
func (f *family) queue(op func(*nftables.Set, []nftables.SetElement) error, entries []entry) error {
	var ranges, hosts []nftables.SetElement
	for _, e := range entries {
		first := Destination{e.First, e.Protocol, e.Ports.First}
		switch {
		case !f.has(e.First):
		case e.isRange():
			element := nftables.SetElement{Key: first.key(), KeyEnd: Destination{e.Last, e.Protocol, e.Ports.Last}.key()}
			if e.timed() {
				element.Timeout = max(time.Until(e.deadline), minTimeout)
			}
			ranges = append(ranges, element)
		default:
			if e.Ports == allPorts() {
				first.Port = everyPort
			}
			hosts = append(hosts, nftables.SetElement{Key: first.key()})
		}
	}
	if err := inMessages(op, f.allowed.ranges, ranges); err != nil {
		return err
	}
	return inMessages(op, f.allowed.hosts, hosts)
}

// read returns the elements of both sets.
func (a allowlist) read(c *conn) ([]Element, error) {
	stored, err := c.reader.GetSetElements(a.ranges)
	if err != nil {
		return nil, err
	}
	hosts, err := c.hashed(a.hosts)
	if err != nil {
		return nil, err
	}
	elements := make([]Element, 0, len(stored)+len(hosts))
	for _, s := range stored {
		e, err := decode(s)
		if err != nil {
			return nil, err
		}
		elements = append(elements, e)
	}
	for _, s := range hosts {
		e, err := decode(nftables.SetElement{Key: s.Key, KeyEnd: s.Key})
		if err != nil {
			return nil, err
		}
		if e.Ports.First == everyPort {
			e.Ports = allPorts()
		}
		elements = append(elements, e)
	}
	return elements, nil
}
