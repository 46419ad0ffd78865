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

// Adopt takes over the table that an earlier process left in ns, in whatever step
// of a change. Counters, refusals and held connections stay. The rules and what
// they allow are installed afresh, as one change, so nothing else is taken on trust.
//
// The config must be the table's own.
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

	// A rebuild that was cut short leaves two generations.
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
	// These restore the flags and the policies.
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
