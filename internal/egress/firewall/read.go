package firewall

import (
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/nft"
)

// A Listing is the nftables state that a sandbox's packets meet.
type Listing struct {
	// Chains has each chain with its policy and its number of rules.
	Chains []string
	// Allowed has the elements of the allow sets, with names for their stand-ins.
	Allowed []string
}

// Inspect reads the table back from the kernel, and says how it differs from what was
// installed. The firewall must have a table.
func (f *Firewall) Inspect() (l Listing, mismatches []string, err error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	layout, mismatches, err := f.table.Layout()
	if err != nil {
		return l, nil, err
	}
	l.Chains = layout.Chains()

	elements, err := f.table.Elements()
	// A set that is gone is among the mismatches already.
	if err != nil && len(mismatches) == 0 {
		return l, nil, err
	}
	missing := maps.Clone(f.installed)
	for _, e := range elements {
		text := f.spanText(e.Span)
		l.Allowed = append(l.Allowed, text)
		if ends, ok := missing[e.Span]; !ok || !ends.IsZero() && e.Timeout == 0 {
			mismatches = append(mismatches, fmt.Sprintf("the firewall allows %s, which no rule does", text))
		}
		delete(missing, e.Span)
	}
	for s, ends := range missing {
		if ends.IsZero() || time.Until(ends) > 0 {
			mismatches = append(mismatches, fmt.Sprintf("the firewall no longer allows %s", f.spanText(s)))
		}
	}
	return l, mismatches, nil
}

// spanText spells an element like "a.test tcp 443". The caller holds f.mu.
func (f *Firewall) spanText(s policy.Span) string {
	hosts := s.First.String() + "-" + s.Last.String()
	if s.First == s.Last {
		hosts = f.names.target(s.First, 0, 0).Host()
		if f.names.labelled[s.First] != "" {
			hosts += " (" + s.First.String() + ")"
		}
	}
	return fmt.Sprintf("%s %s %s", hosts, s.Protocol, s.Ports)
}

// Counters returns the traffic of each host that the table has let through.
func (f *Firewall) Counters() (map[string]nft.Counter, error) {
	table := f.currentTable()
	if table == nil {
		return nil, nil
	}
	passed, err := table.Counters()
	if err != nil {
		return nil, err
	}
	held, err := table.Held()
	if err != nil {
		return nil, err
	}
	hosts := make(map[string]nft.Counter, len(passed))
	for _, c := range passed {
		// Add the traffic from while a connection was held: it was relayed after the approval.
		if i, ok := slices.BinarySearchFunc(held, c, func(a, b nft.Counter) int { return a.Addr.Compare(b.Addr) }); ok {
			c.Tx, c.Rx = c.Tx.Plus(held[i].Tx), c.Rx.Plus(held[i].Rx)
		}
		// A name is counted under its stand-in and its label.
		host := f.Target(nft.Destination{Addr: c.Addr}).Host()
		c.Tx, c.Rx = c.Tx.Plus(hosts[host].Tx), c.Rx.Plus(hosts[host].Rx)
		hosts[host] = c
	}
	return hosts, nil
}

// Full reports whether the table has no room to count more hosts, in which case it refuses
// new hosts even if they are allowed. Reading the counters is slow, so true is cached.
func (f *Firewall) Full() bool {
	if table := f.currentTable(); table != nil && !f.full.Load() {
		// Allow a margin: packets that race to add the same address each use up a place.
		counted, err := table.Counters()
		f.full.Store(err == nil && len(counted) >= MaxHosts-MaxHosts/16)
	}
	return f.full.Load()
}

func (f *Firewall) currentTable() *nft.Table {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.table
}
