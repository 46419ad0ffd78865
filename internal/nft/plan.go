package nft

import (
	"cmp"
	"fmt"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/model/policy"
)

// An entry is the Table's record of an element that it gave the kernel.
type entry struct {
	policy.Span
	deadline time.Time // zero for a permanent element
}

func (e entry) timed() bool { return !e.deadline.IsZero() }

// A plan is a checked change to the allowed sets.
//
// Changes are checked here because the kernel's interval sets are unreliable. Linux 6.1
// ignores some overlapping elements and reports success, deletes whichever element
// contains a key, hides a new element behind an expired one, and matches neither of two
// elements while one is replacing the other.
type plan struct {
	removed, added []entry
	result         []entry
	// rebuild means that the allowed sets must be replaced. A change in place is safe only if
	// it removes no timed element, and adds nothing that overlaps a removed one. rebuild is
	// also set when replacing is faster than deleting.
	rebuild bool
}

// newPlan checks a change against the stored entries, and works out how to make it.
func newPlan(stored []entry, remove []policy.Span, add []Element, now time.Time) (plan, error) {
	if err := cmp.Or(validate(Permanent(remove...)), validate(add)); err != nil {
		return plan{}, err
	}
	if len(remove) == 0 && len(add) > 0 {
		// Fast path for a pure addition, such as each new name: avoid sorting all the stored
		// entries.
		if p, err := planChange(neighbours(stored, add), nil, add, now); err != nil || len(p.removed) == 0 {
			p.result = append(stored, p.added...)
			return p, err
		}
	}
	return planChange(stored, remove, add, now)
}

// neighbours returns the entries that can affect an addition: those that overlap its range
// of addresses, and those with a deadline.
func neighbours(stored []entry, add []Element) (near []entry) {
	first, last := add[0].First, add[0].Last
	for _, e := range add {
		if e.First.Less(first) {
			first = e.First
		}
		if last.Less(e.Last) {
			last = e.Last
		}
	}
	for i := range stored {
		if e := &stored[i]; !e.Last.Less(first) && !last.Less(e.First) || !e.deadline.IsZero() {
			near = append(near, *e)
		}
	}
	return near
}

func planChange(stored []entry, remove []policy.Span, add []Element, now time.Time) (plan, error) {
	unmatched := make(map[policy.Span]bool, len(remove))
	for _, s := range remove {
		unmatched[s] = true
	}
	p := plan{result: make([]entry, 0, len(stored)+len(add))}
	for _, e := range stored {
		if unmatched[e.Span] || e.timed() && !now.Before(e.deadline) {
			delete(unmatched, e.Span)
			p.removed = append(p.removed, e)
		} else {
			p.result = append(p.result, e)
		}
	}
	for s := range unmatched {
		if i := slices.IndexFunc(p.result, func(e entry) bool { return overlap(s, e.Span) }); i >= 0 {
			return plan{}, fmt.Errorf("cannot remove %v: it is not an element, yet overlaps %v", s, p.result[i].Span)
		}
	}

	slices.SortFunc(p.result, compareEntries)
	seen := make(map[policy.Span]bool, len(add))
	for _, e := range add {
		fresh := entry{Span: e.Span}
		if e.Timeout > 0 {
			fresh.deadline = now.Add(e.Timeout)
		}
		if _, kept := slices.BinarySearchFunc(p.result, fresh, compareEntries); !kept && !seen[e.Span] {
			seen[e.Span] = true
			p.added = append(p.added, fresh)
		}
	}
	p.result = append(p.result, p.added...)
	if err := sortDisjoint(p.result); err != nil {
		return plan{}, err
	}
	p.rebuild = slices.ContainsFunc(p.removed, entry.timed) || cheaperToRebuild(p) ||
		len(p.removed) > 0 && sortDisjoint(slices.Concat(p.removed, p.added)) != nil
	return p, nil
}

// cheaperToRebuild reports whether filling new sets is faster than deleting a plan's
// ranges, for each of which the kernel rewrites the whole set.
func cheaperToRebuild(p plan) bool {
	const few, costOfDeletion = 16, 8
	ranges := func(entries []entry) (n int) {
		for _, e := range entries {
			if e.isRange() {
				n++
			}
		}
		return n
	}
	removed := ranges(p.removed)
	return removed > few && costOfDeletion*removed > ranges(p.result)
}

func validate(elements []Element) error {
	for _, e := range elements {
		switch {
		case !e.First.IsValid() || e.First.BitLen() != e.Last.BitLen() || e.Last.Less(e.First) || e.First.Zone()+e.Last.Zone() != "":
			return fmt.Errorf("%s-%s is not a range of addresses", e.First, e.Last)
		case e.Protocol != policy.TCP && e.Protocol != policy.UDP:
			return fmt.Errorf("protocol %d is neither TCP nor UDP", e.Protocol)
		case e.Ports.Last < e.Ports.First:
			return fmt.Errorf("%d-%d is not a range of ports", e.Ports.First, e.Ports.Last)
		case e.Timeout < 0:
			return fmt.Errorf("timeout %s is in the past", e.Timeout)
		}
	}
	return nil
}

// sortDisjoint sorts entries, and returns an error if two overlap.
func sortDisjoint(entries []entry) error {
	slices.SortFunc(entries, compareEntries)
	var open []policy.Span // earlier spans whose addresses reach the current entry's
	for i, e := range entries {
		if i > 0 && entries[i-1].First != e.First {
			open = slices.DeleteFunc(open, func(s policy.Span) bool { return s.Last.Less(e.First) })
		}
		for _, s := range open {
			if overlap(s, e.Span) {
				return fmt.Errorf("%v overlaps %v", s, e.Span)
			}
		}
		open = append(open, e.Span)
	}
	return nil
}

func overlap(a, b policy.Span) bool {
	return a.Protocol == b.Protocol &&
		a.Ports.First <= b.Ports.Last && b.Ports.First <= a.Ports.Last &&
		a.First.Compare(b.Last) <= 0 && b.First.Compare(a.Last) <= 0
}

func compareEntries(a, b entry) int { return compareSpans(a.Span, b.Span) }

func compareSpans(a, b policy.Span) int {
	if c := a.First.Compare(b.First); c != 0 {
		return c
	}
	return cmp.Or(cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.Ports.First, b.Ports.First),
		cmp.Compare(a.Ports.Last, b.Ports.Last), a.Last.Compare(b.Last))
}

func hasIPv6(entries []entry) bool {
	return slices.ContainsFunc(entries, func(e entry) bool { return e.First.Is6() })
}
