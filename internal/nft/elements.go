package nft

import (
	"cmp"
	"errors"
	"fmt"
	"slices"
	"time"

	"github.com/google/nftables"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/policy"
)

// minTimeout is the longest clock tick. The kernel rounds a timeout down to
// ticks, and takes zero to mean for ever.
const minTimeout = 10 * time.Millisecond

// An Element allows a span. The spans in a table must not overlap: the kernel
// refuses most overlaps, with EEXIST or ENOTEMPTY, but not all.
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

func validate(elements []Element) error {
	for _, e := range elements {
		switch {
		case !e.First.IsValid() || e.First.BitLen() != e.Last.BitLen() || e.Last.Less(e.First):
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

// Add allows more spans, all or none. A span that is already an element is not
// an error; to change its timeout, remove and add it in one Update.
func (t *Table) Add(add ...Element) error { return t.Update(nil, add) }

// Update removes and then adds elements in one transaction. A span to remove
// must be a whole element, or else allowed nowhere, as one that has expired is.
//
// When Update returns, nothing more passes to or from what it removed, except
// resets. The gateway's side of a connection is for the gateway to close.
func (t *Table) Update(remove []policy.Span, add []Element) error {
	if err := errors.Join(validate(Permanent(remove...)), validate(add)); err != nil {
		return fmt.Errorf("update firewall: %w", err)
	}
	// An element that expires between being read and being deleted fails the
	// transaction. Each retry therefore has at least one fewer to delete.
	for retries := len(remove); ; retries-- {
		err := t.do(len(remove)+len(add), func(c *conn) error {
			if err := t.queueRemoval(c, remove); err != nil {
				return err
			}
			return t.commit(c, add, false)
		})
		if err == nil {
			return nil
		}
		if retries == 0 || !errors.Is(err, unix.ENOENT) {
			return fmt.Errorf("update firewall: %w", err)
		}
	}
}

// queueRemoval checks spans against the kernel's elements, because the kernel
// would delete whichever element contains a span's first key.
func (t *Table) queueRemoval(c *conn, spans []policy.Span) error {
	if len(spans) == 0 {
		return nil
	}
	stored, err := t.elements(c)
	if err != nil {
		return err
	}
	unmatched := make(map[policy.Span]bool, len(spans))
	for _, s := range spans {
		unmatched[s] = true
	}
	var doomed, kept []Element
	for _, e := range stored {
		if unmatched[e.Span] {
			delete(unmatched, e.Span)
			doomed = append(doomed, Element{Span: e.Span})
		} else {
			kept = append(kept, e)
		}
	}
	for s := range unmatched {
		if i := slices.IndexFunc(kept, func(e Element) bool { return overlap(s, e.Span) }); i >= 0 {
			return fmt.Errorf("cannot remove %v: it is not an element, yet overlaps %v", s, kept[i].Span)
		}
	}
	for _, f := range t.families() {
		if err := inMessages(c.SetDeleteElements, f.allowed, f.encode(doomed)); err != nil {
			return err
		}
	}
	return nil
}

func overlap(a, b policy.Span) bool {
	return a.Protocol == b.Protocol &&
		a.Ports.First <= b.Ports.Last && b.Ports.First <= a.Ports.Last &&
		a.First.Compare(b.Last) <= 0 && b.First.Compare(a.Last) <= 0
}

// commit sends what is queued as one transaction, along with elements to add
// and, if it is needed for the first time, the IPv6 family.
func (t *Table) commit(c *conn, add []Element, needIPv6 bool) error {
	families, v6 := t.families(), t.v6
	if v6 == nil && (needIPv6 || slices.ContainsFunc(add, func(e Element) bool { return e.First.Is6() })) {
		v6 = newFamily(t.table, ipv6(), t.config)
		if err := t.install(c, v6); err != nil {
			return err
		}
		families = append(families, v6)
	}
	for _, f := range families {
		if err := inMessages(c.SetAddElements, f.allowed, f.encode(add)); err != nil {
			return err
		}
	}
	if err := c.Flush(); err != nil {
		return err
	}
	t.v6 = v6
	return nil
}

// encode returns the kernel's form of those elements that are of this family.
func (f *family) encode(elements []Element) []nftables.SetElement {
	var encoded []nftables.SetElement
	for _, e := range elements {
		if !f.has(e.First) {
			continue
		}
		if e.Timeout > 0 {
			e.Timeout = max(e.Timeout, minTimeout)
		}
		encoded = append(encoded, nftables.SetElement{
			Key:     Destination{e.First, e.Protocol, e.Ports.First}.key(),
			KeyEnd:  Destination{e.Last, e.Protocol, e.Ports.Last}.key(),
			Timeout: e.Timeout,
		})
	}
	return encoded
}

// Elements reads what is allowed from the kernel, in order of address, protocol
// and port. Each Timeout is the time that is left.
func (t *Table) Elements() (elements []Element, err error) {
	err = t.do(0, func(c *conn) error {
		elements, err = t.elements(c)
		return err
	})
	if err != nil {
		return nil, fmt.Errorf("read firewall: %w", err)
	}
	slices.SortFunc(elements, func(a, b Element) int {
		return cmp.Or(a.First.Compare(b.First), cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.Ports.First, b.Ports.First))
	})
	return elements, nil
}

func (t *Table) elements(c *conn) ([]Element, error) {
	var elements []Element
	for _, f := range t.families() {
		stored, err := c.GetSetElements(f.allowed)
		if err != nil {
			return nil, err
		}
		for _, s := range stored {
			e, err := decode(s)
			if err != nil {
				return nil, err
			}
			elements = append(elements, e)
		}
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
