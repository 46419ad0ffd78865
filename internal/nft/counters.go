package nft

import (
	"cmp"
	"encoding/hex"
	"errors"
	"fmt"
	"net/netip"
	"slices"

	"github.com/google/nftables"
)

// A Count is an amount of traffic. Bytes include IP and transport headers. A packet can be
// up to 64 KiB, however it is split on its way upstream.
type Count struct {
	Packets uint64 `json:"packets"`
	Bytes   uint64 `json:"bytes"`
}

// Plus returns the sum of two counts.
func (c Count) Plus(d Count) Count { return Count{c.Packets + d.Packets, c.Bytes + d.Bytes} }

// A Counter is the traffic with one address, as the sandbox sees it.
type Counter struct {
	Addr   netip.Addr
	Tx, Rx Count
}

// A Refusal is the traffic that was refused on its way to one destination.
type Refusal struct {
	Destination
	Count
}

// Counters reads the allowed traffic of each address that has had any, in order
// of address. Removing an element does not change them.
func (t *Table) Counters() ([]Counter, error) {
	return t.readTraffic(func(f family) traffic { return f.passed })
}

// Held reads the traffic of connections while they were held, which is neither
// in Counters nor in Refused. If a connection is then allowed, the gateway
// relays what it sent meanwhile, so a host's total is the sum of both counters.
func (t *Table) Held() ([]Counter, error) {
	return t.readTraffic(func(f family) traffic { return f.held })
}

func (t *Table) readTraffic(which func(family) traffic) ([]Counter, error) {
	var counters []Counter
	err := t.do(func(c *conn) error {
		for _, f := range t.families {
			if which(f).tx == nil {
				continue
			}
			// Read rx first: an address enters tx before rx, so each one read from rx is also in tx.
			rx, err := c.counts(which(f).rx)
			if err != nil {
				return err
			}
			tx, err := c.counts(which(f).tx)
			if err != nil {
				return err
			}
			for key := range tx {
				addr, ok := netip.AddrFromSlice([]byte(key))
				if !ok {
					return fmt.Errorf("the kernel returned an address of %d bytes", len(key))
				}
				counters = append(counters, Counter{Addr: addr, Tx: tx[key], Rx: rx[key]})
			}
		}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("read counters: %w", err)
	}
	slices.SortFunc(counters, func(a, b Counter) int { return a.Addr.Compare(b.Addr) })
	return counters, nil
}

// counts reads a set's counters by key.
func (c *conn) counts(set *nftables.Set) (map[string]Count, error) {
	elements, err := c.hashed(set)
	if err != nil {
		return nil, err
	}
	counts := make(map[string]Count, len(elements))
	for key, e := range elements {
		if e.Counter == nil {
			return nil, fmt.Errorf("an element of %s has no counter", set.Name)
		}
		counts[key] = Count{Packets: e.Counter.Packets, Bytes: e.Counter.Bytes}
	}
	return counts, nil
}

// hashed reads a hash set's elements by key. The kernel resumes a long listing by
// position, so a set that grows meanwhile repeats some elements and skips others. After a
// repeat, hashed reads the set again to add what was skipped.
func (c *conn) hashed(set *nftables.Set) (map[string]nftables.SetElement, error) {
	const maxReads = 4
	all := make(map[string]nftables.SetElement)
	for range maxReads {
		elements, err := c.reader.GetSetElements(set)
		if err != nil {
			return nil, err
		}
		seen := make(map[string]bool, len(elements))
		for _, e := range elements {
			key := string(e.Key)
			all[key], seen[key] = e, true
		}
		if len(seen) == len(elements) {
			break
		}
	}
	return all, nil
}

func (t *Table) refusedTotal() *nftables.CounterObj {
	return &nftables.CounterObj{Table: t.table, Name: refusedTotalName}
}

// Refused reads the total of all that was ever refused, with one small request.
func (t *Table) Refused() (total Count, err error) {
	err = t.do(func(c *conn) error {
		total, err = t.refused(c)
		return err
	})
	if err != nil {
		return Count{}, fmt.Errorf("read refused total: %w", err)
	}
	return total, nil
}

func (t *Table) refused(c *conn) (Count, error) {
	obj, err := c.reader.GetObject(t.refusedTotal())
	if err != nil {
		return Count{}, err
	}
	counter, ok := obj.(*nftables.CounterObj)
	if !ok {
		return Count{}, errors.New("the kernel returned no counter")
	}
	return Count{Packets: counter.Packets, Bytes: counter.Bytes}, nil
}

// Progress records what DrainRefusals has returned so far, so that Adopt can resume.
type Progress struct {
	Total Count `json:"total"`
	// Reported has the count already returned for each element of the refused sets, by its key
	// in hexadecimal.
	Reported map[string]Count `json:"reported,omitempty"`
}

// Progress returns what DrainRefusals has returned so far. The caller must not change it.
func (t *Table) Progress() Progress {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.progress
}

// DrainRefusals returns what was refused since the last call, in order of destination, and
// makes room for more. If nothing is new, it makes one small request. Pings, and refusals
// that came while the record was full or being emptied, are counted only in the total.
func (t *Table) DrainRefusals() ([]Refusal, error) {
	var refusals []Refusal
	err := t.do(func(c *conn) error {
		total, err := t.refused(c)
		if err != nil || total == t.progress.Total {
			return err
		}
		reported := make(map[string]Count)
		for _, f := range t.families {
			fresh, err := t.drain(c, f.refused, reported)
			if err != nil {
				return err
			}
			refusals = append(refusals, fresh...)
		}
		if err := c.Flush(); err != nil {
			return err
		}
		t.progress = Progress{total, reported}
		return nil
	})
	if err != nil {
		return nil, fmt.Errorf("read refusals: %w", err)
	}
	slices.SortFunc(refusals, func(a, b Refusal) int {
		return cmp.Or(a.Addr.Compare(b.Addr), cmp.Compare(a.Protocol, b.Protocol), cmp.Compare(a.Port, b.Port))
	})
	return refusals, nil
}

// drain returns the new refusals in one set. Deleting an element loses whatever it counted
// after it was read, so drain queues deletions only once the set is over half full. Until
// then it saves each element's count in reported.
func (t *Table) drain(c *conn, set *nftables.Set, reported map[string]Count) ([]Refusal, error) {
	counts, err := c.counts(set)
	if err != nil {
		return nil, err
	}
	var fresh []Refusal
	var stale []nftables.SetElement
	for key, now := range counts {
		d, err := parseDestination([]byte(key))
		if err != nil {
			return nil, err
		}
		if old := t.progress.Reported[hex.EncodeToString([]byte(key))]; now.Packets > old.Packets {
			fresh = append(fresh, Refusal{d, Count{now.Packets - old.Packets, now.Bytes - old.Bytes}})
		}
		if len(counts) > MaxRefusals/2 {
			stale = append(stale, nftables.SetElement{Key: []byte(key)})
		} else {
			reported[hex.EncodeToString([]byte(key))] = now
		}
	}
	return fresh, inMessages(c.SetDeleteElements, set, stale)
}
