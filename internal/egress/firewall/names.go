package firewall

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"

	"github.com/cordon/cordon/internal/egress/ruleset"
	"github.com/cordon/cordon/internal/egress/store"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/nft"
)

// A nameTable gives each name the next stand-in, and some a label, for the sandbox's life.
type nameTable struct {
	pool  netip.Prefix
	first netip.Addr
	names []string
	addrs map[string]netip.Addr

	labels   map[string]netip.Addr
	labelled map[netip.Addr]string
}

// next returns the stand-in that the next name would get, if there is room.
func (t *nameTable) next() (netip.Addr, bool) {
	addr := t.first
	if len(t.names) > 0 {
		addr = t.addrs[t.names[len(t.names)-1]].Next()
	}
	return addr, len(t.names) < MaxNames && t.pool.Contains(addr)
}

func (t *nameTable) add(name string, addr netip.Addr) {
	t.names, t.addrs[name] = append(t.names, name), addr
}

// target converts a destination to a target. A stand-in or a label becomes its name.
func (t *nameTable) target(addr netip.Addr, protocol policy.Protocol, port uint16) policy.Target {
	if name, ok := t.labelled[addr]; ok {
		return policy.Target{Name: name, Protocol: protocol, Port: port}
	}
	if t.pool.Contains(addr) {
		i := binary.BigEndian.Uint32(addr.AsSlice()) - binary.BigEndian.Uint32(t.first.AsSlice())
		if i < uint32(len(t.names)) {
			return policy.Target{Name: t.names[i], Protocol: protocol, Port: port}
		}
	}
	return policy.Target{Addr: addr, Protocol: protocol, Port: port}
}

// span returns the firewall's element for exactly one target.
func (t *nameTable) span(target policy.Target) policy.Span {
	addr := target.Addr
	if target.Name != "" {
		addr = t.addrs[target.Name]
	}
	return policy.Span{First: addr, Last: addr, Protocol: target.Protocol, Ports: policy.PortRange{First: target.Port, Last: target.Port}}
}

// A load counts the firewall entries that names use. The workload chooses the names, and
// each name adds entries for all its ports, so limiting the rules does not limit the load.
type load struct{ entries, ranges int }

// with returns the load after adding a name's openings, and whether it is within the limits.
func (l load) with(openings []ruleset.Opening) (load, bool) {
	l.entries += len(openings)
	for _, o := range openings {
		if nft.IsRange(o.Span) || !o.Expires.IsZero() {
			l.ranges++
		}
	}
	return l, l.entries <= MaxNameEntries && l.ranges <= MaxNameRanges
}

// The errors of AddName for a limit that is reached.
var (
	ErrNoStandIn = errors.New("every stand-in is in use")
	ErrNoRoom    = errors.New("the firewall has no room for another name's ports")
)

// storedNames has the names in the order of their stand-ins.
const storedNames store.List = "name/"

// AddName gives a new name the next stand-in, and allows the ports that rules give it.
func (f *Firewall) AddName(rules *ruleset.Set, name string) (netip.Addr, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	addr, ok := f.names.next()
	if !ok {
		return netip.Addr{}, ErrNoStandIn
	}
	openings := rules.NameOpenings(name, addr)
	used, fits := f.nameLoad.with(openings)
	if !fits {
		return netip.Addr{}, ErrNoRoom
	}
	if err := f.edit(nil, openings); err != nil {
		return netip.Addr{}, err
	}
	// The gateway has yet to learn the stand-in, so nothing uses it before it is saved.
	storedNames.Put(f.store, store.Index(len(f.names.names)), name)
	f.names.add(name, addr)
	f.nameLoad = used
	return addr, nil
}

// LoadNames gives the stored names their stand-ins and labels again. Call it before any other method.
func (f *Firewall) LoadNames() error {
	names, err := storedNames.Load(f.store)
	f.Remember(names, nil)
	return errors.Join(err, store.Each(f.store, storedLabels, f.names.addLabel))
}

// StandIn returns a name's stand-in, or the zero address.
func (f *Firewall) StandIn(name string) netip.Addr {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.names.addrs[name]
}

// Names returns the names, which have the consecutive stand-ins that begin at first.
func (f *Firewall) Names() (names []string, first netip.Addr) {
	f.mu.Lock()
	defer f.mu.Unlock()
	return slices.Clip(f.names.names), f.names.first
}

// Target converts a destination to a target. A stand-in or a label becomes its name.
func (f *Firewall) Target(d nft.Destination) policy.Target {
	f.mu.Lock()
	defer f.mu.Unlock()
	return f.names.target(d.Addr, d.Protocol, d.Port)
}

// Remember gives names the stand-ins and labels that they had in another firewall with the same range. Call it before any other method.
func (f *Firewall) Remember(names []string, labels map[string]netip.Addr) {
	for _, name := range names {
		addr, _ := f.names.next() // there was room
		f.names.add(name, addr)
	}
	for name, addr := range labels {
		f.names.addLabel(storedLabel{name, addr})
	}
}

// SaveNames stores the names and labels that were given out before the store was in use.
func (f *Firewall) SaveNames() {
	f.mu.Lock()
	defer f.mu.Unlock()
	labels := 0
	for i, name := range f.names.names {
		storedNames.Put(f.store, store.Index(i), name)
		if addr, ok := f.names.labels[name]; ok {
			f.store.Check(storedLabels.At(store.Index(labels)).Save(f.store.Bucket(), storedLabel{name, addr}))
			labels++
		}
	}
}
