package nft

import (
	"fmt"
	"slices"
	"time"

	"github.com/google/nftables"

	"github.com/cordon/cordon/internal/model/policy"
)

// minTimeout is the longest clock tick. The kernel rounds a timeout down to
// ticks, and takes zero to mean for ever.
const minTimeout = 10 * time.Millisecond

// An Element allows a span. The spans in a table cannot overlap.
type Element struct {
	policy.Span
	// Timeout, if not zero, is how long until the kernel drops the element.
	Timeout time.Duration
}

// Permanent returns elements that allow spans until they are removed.
func Permanent(spans ...policy.Span) []Element {
	elements := make([]Element, len(spans))
	for i, s := range spans {
		elements[i].Span = s
	}
	return elements
}

// Add allows more spans, all or none. A span that is already an element stays
// as it is; to change its timeout, remove and add it in one Update.
func (t *Table) Add(add ...Element) error { return t.Update(nil, add) }

// Update removes and then adds elements, as one change: each packet meets the old policy
// or the new. A span to remove must equal an element or overlap none, so removing an
// expired span is not an error.
//
// When Update returns, only resets pass to or from the removed spans. The gateway must
// close its own side of their connections.
func (t *Table) Update(remove []policy.Span, add []Element) error {
	err := t.do(func(c *conn) error {
		p, err := newPlan(t.stored, remove, add, time.Now())
		if err != nil {
			return err
		}
		if err := c.allowTimeFor(len(p.removed) + len(p.result)); err != nil {
			return err
		}
		if hasIPv6(p.added) {
			if err := t.enableIPv6(c); err != nil {
				return err
			}
		}
		if p.rebuild || t.dirty {
			err = t.trackLayout(c, func() error { return t.rebuild(c, p, t.allowedSets()) })
		} else {
			err = t.change(c, p)
		}
		if t.dirty = err != nil; err == nil {
			t.stored = p.result
		}
		return err
	})
	if err != nil {
		return fmt.Errorf("update firewall: %w", err)
	}
	return nil
}

// change edits the allowed sets in place, in one transaction.
func (t *Table) change(c *conn, p plan) error {
	for _, f := range t.families {
		if err := f.queue(c.SetDeleteElements, p.removed); err != nil {
			return err
		}
		if err := f.queue(c.SetAddElements, p.added); err != nil {
			return err
		}
	}
	return c.Flush()
}

// rebuild fills new allowed sets, then points the rules at them and deletes the old sets.
// That takes two transactions, because the kernel publishes a transaction's rules before
// its elements. Only the second transaction affects packets.
func (t *Table) rebuild(c *conn, p plan, old []*nftables.Set) error {
	t.generation++
	next := slices.Clone(t.families)
	for i := range next {
		f := &next[i]
		f.allowed = newAllowlist(t.table, f.ipVersion, t.generation)
		if err := c.addSets(f.allowed.ranges, f.allowed.hosts); err != nil {
			return err
		}
		if err := f.queue(c.SetAddElements, p.result); err != nil {
			return err
		}
	}
	if err := c.Flush(); err != nil {
		return err
	}

	c.FlushTable(t.table)
	t.addRules(c.encoder, next, t.config)
	for _, set := range old {
		c.DelSet(set)
	}
	if err := c.Flush(); err != nil {
		return err
	}
	t.families = next
	return nil
}

func (t *Table) allowedSets() (sets []*nftables.Set) {
	for _, f := range t.families {
		sets = append(sets, f.allowed.ranges, f.allowed.hosts)
	}
	return sets
}

// Elements reads what is allowed from the kernel, in order of address, protocol
// and port. Each Timeout is the time that is left.
func (t *Table) Elements() (elements []Element, err error) {
	err = t.do(func(c *conn) error {
		elements, err = t.elements(c)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("read firewall: %w", err)
	}
	slices.SortFunc(elements, func(a, b Element) int { return compareSpans(a.Span, b.Span) })
	return elements, nil
}

func (t *Table) elements(c *conn) ([]Element, error) {
	var elements []Element
	for _, f := range t.families {
		stored, err := f.allowed.read(c)
		if err != nil {
			return nil, err
		}
		elements = append(elements, stored...)
	}
	return elements, nil
}

func decode(s nftables.SetElement) (Element, error) {
	first, err := parseDestination(s.Key)
	if err != nil {
		return Element{}, err
	}
	last, err := parseDestination(s.KeyEnd)
	if err != nil {
		return Element{}, err
	}
	e := Element{Span: policy.Span{
		First: first.Addr, Last: last.Addr, Protocol: first.Protocol,
		Ports: policy.PortRange{First: first.Port, Last: last.Port},
	}}
	if s.Timeout > 0 {
		// In its last tick an element must not read as permanent.
		e.Timeout = max(s.Expires, time.Millisecond)
	}
	return e, nil
}
