package nft

import (
	"errors"
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/google/nftables"
)

// Adopt takes over the table that an earlier process left in ns, even in the middle of a
// change. Counters, refusals and held connections are kept. The rules and the allowed sets
// are reinstalled as one change, so nothing else in the old table is trusted.
//
// config must be the one that the table was made with.
func Adopt(ns Namespace, config Config, allow []Element, progress Progress) (*Table, error) {
	t, p, err := newTable(ns, config, allow)
	if err == nil {
		t.progress = progress
		err = t.do(func(c *conn) error { return t.adopt(c, p) })
	}
	if err != nil {
		return nil, fmt.Errorf("adopt firewall: %w", err)
	}
	return t, nil
}

func (t *Table) adopt(c *conn, p plan) error {
	found, err := c.layout()
	if err := errors.Join(err, c.allowTimeFor(len(p.added))); err != nil {
		return err
	}
	own := func(kind, name string) Part {
		return Part{Kind: kind, Family: uint8(t.table.Family), Table: t.table.Name, Name: name}
	}
	if _, ok := found[own("table", "")]; !ok {
		return errors.New("its table is gone")
	}
	v6 := newFamily(t.table, ipv6(), t.config)
	_, hadIPv6 := found[own("set", v6.refused.Name)]
	if hadIPv6 || hasIPv6(p.added) {
		t.families = append(t.families, v6)
	}

	// Find every allowed set: an interrupted rebuild leaves two generations.
	var old []*nftables.Set
	for part := range found {
		if part == own("set", part.Name) && strings.HasPrefix(part.Name, allowedPrefix) {
			old = append(old, &nftables.Set{Table: t.table, Name: part.Name})
			generation, _ := strconv.Atoi(part.Name[strings.LastIndexByte(part.Name, '_')+1:]) // 0 is harmless
			t.generation = max(t.generation, generation)
		}
	}
	if !hadIPv6 && len(t.families) > 1 {
		if err := errors.Join(v6.addTo(c.encoder), c.Flush()); err != nil {
			return err
		}
		old = append(old, v6.allowed.ranges, v6.allowed.hosts)
	}
	// Add the table and chains again, to restore their flags and policies.
	c.AddTable(t.table)
	for _, chain := range chains(t.table) {
		c.AddChain(chain)
	}
	if err := t.rebuild(c, p, old); err != nil {
		return err
	}

	t.expected, err = c.layout()
	maps.DeleteFunc(t.expected, func(part Part, _ Form) bool {
		ours := func(chain *nftables.Chain) bool { return chain.Name == part.Name }
		return part.Family != uint8(t.table.Family) || part.Table != t.table.Name ||
			part.Kind == "chain" && !slices.ContainsFunc(chains(t.table), ours)
	})
	return err
}
