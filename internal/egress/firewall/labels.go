package firewall

import (
	"net/netip"
	"slices"

	"github.com/cordon/cordon/internal/egress/ruleset"
	"github.com/cordon/cordon/internal/egress/store"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/process/keeper"
)

// A label is a real address of a name, by which the sandbox knows that name as it does by
// its stand-in. Programs that refuse reserved addresses accept it.

// maxLabels bounds the names that have a label.
const maxLabels = MaxNames / 4

type storedLabel struct {
	Name string     `json:"name"`
	Addr netip.Addr `json:"addr"`
}

var storedLabels = keeper.Record[storedLabel]{Name: "label/", Version: 1}

func (t *nameTable) addLabel(l storedLabel) { t.labels[l.Name], t.labelled[l.Addr] = l.Addr, l.Name }

// AddLabel makes addr the label of a name that has a stand-in, and allows the name's ports on it.
// It returns the name's label, which is an earlier one if there is one, and the zero address
// if addr already means something else or there is no room.
func (f *Firewall) AddLabel(rules *ruleset.Set, name string, addr netip.Addr, admitted []policy.Target) (netip.Addr, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	if label, ok := f.names.labels[name]; ok {
		return label, nil
	}
	// An address that a rule names keeps its own counters. Public mode names none.
	isNamed := rules.Mode() != policy.Public && slices.ContainsFunc(f.literals, func(o ruleset.Opening) bool { return o.Covers(addr) })
	if isNamed || f.names.labelled[addr] != "" || f.names.pool.Contains(addr) || len(f.names.labels) == maxLabels ||
		slices.ContainsFunc(admitted, func(t policy.Target) bool { return t.Addr == addr || t.Name == name && rules.Undecided(t) }) {
		return netip.Addr{}, nil
	}
	openings := ruleset.Without(rules.NameOpenings(name, addr), f.literals)
	// Labels leave most of the room to names, which cannot do without it.
	used, _ := f.nameLoad.with(openings)
	if used.entries > MaxNameEntries/4 || used.ranges > MaxNameRanges/4 {
		return netip.Addr{}, nil
	}
	if err := f.edit(nil, openings); err != nil {
		return netip.Addr{}, err
	}
	label := storedLabel{name, addr}
	f.store.Check(storedLabels.At(store.Index(len(f.names.labels))).Save(f.store.Bucket(), label))
	f.names.addLabel(label)
	f.nameLoad = used
	return addr, nil
}

// Labels returns every name that has a label.
func (f *Firewall) Labels() (labels []gatewaymsg.Label) {
	f.mu.Lock()
	defer f.mu.Unlock()
	for name, addr := range f.names.labels {
		labels = append(labels, gatewaymsg.Label{Name: name, Addr: addr})
	}
	return labels
}

// withLabel adds to the openings of a name's stand-in the same ones for its label, apart from what
// literals open there already. The caller holds f.mu.
func (f *Firewall) withLabel(name string, openings, literals []ruleset.Opening) []ruleset.Opening {
	label, ok := f.names.labels[name]
	if !ok {
		return openings
	}
	copies := slices.Clone(openings)
	for i := range copies {
		copies[i].First, copies[i].Last = label, label
	}
	return append(openings, ruleset.Without(copies, literals)...)
}

// approval returns the openings that let exactly one target through. The caller holds f.mu.
func (f *Firewall) approval(t policy.Target, literals []ruleset.Opening) []ruleset.Opening {
	if f.names.labelled[t.Addr] != "" {
		return nil // the address became a label while its ask was open
	}
	return f.withLabel(t.Name, []ruleset.Opening{{Span: f.names.span(t)}}, literals)
}
