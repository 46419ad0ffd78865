// Package firewall keeps a sandbox's nftables table in step with its rules, and gives
// names the stand-in addresses by which the table knows them. It runs in the
// supervisor, as root.
package firewall

import (
	"errors"
	"iter"
	"net/netip"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/egress/ruleset"
	"github.com/cordon/cordon/internal/egress/store"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/nft"
)

// Limits of one sandbox.
const (
	// MaxNames bounds the names that get a stand-in in a sandbox's life.
	MaxNames = 16384
	// MaxHosts bounds the names and literal addresses that are counted.
	MaxHosts = 2 * MaxNames
	// MaxNameEntries bounds the firewall's entries for names. A name has one entry for each
	// port or range of ports. MaxNameRanges bounds the entries that expire or are a partial
	// range of ports, because each of those slows the kernel's later changes.
	MaxNameEntries = 4 * MaxNames
	MaxNameRanges  = 4096
)

const (
	// HoldMargin lets the refusal of an unanswered ask reach the client before the
	// kernel forgets the connection.
	HoldMargin = 5 * time.Second
	// kernelGrace delays the kernel's removal of an expired element, so that the gateway
	// cuts the connections first and says why. It also covers rounding to clock ticks.
	kernelGrace = 100 * time.Millisecond
)

// A Firewall manages one sandbox's table and stand-ins. Until it has a table, and in mode
// none, it only gives out stand-ins. It is safe for concurrent use.
type Firewall struct {
	store  *store.Store
	config nft.Config
	// full is set once the table has no room to count more hosts.
	full atomic.Bool

	mu        sync.Mutex
	table     *nft.Table
	link      *netns.Link
	names     nameTable
	installed map[policy.Span]time.Time // what the table allows, and until when
	literals  []ruleset.Opening         // the part of that which rules give to addresses
	nameLoad  load
}

// BaseConfig returns the config of every table as it is built, before any launch.
func BaseConfig() nft.Config {
	return nft.Config{Port: netns.ProxyPort, MaxAddresses: MaxHosts, LogSYNs: netns.CanOpenRaw()}
}

// New returns a firewall with no table. If askTimeout is not zero, the table will hold
// connections that no rule decides, for askTimeout plus HoldMargin. With explain, the
// gateway gets to tell a process why the table refuses its connection.
func New(standIns netip.Prefix, askTimeout time.Duration, explain bool, s *store.Store) (*Firewall, error) {
	addrs, err := policy.Divide(standIns)
	f := &Firewall{
		store: s, config: BaseConfig(), installed: map[policy.Span]time.Time{},
		names: nameTable{
			pool: standIns, first: addrs.FirstStandIn, addrs: map[string]netip.Addr{},
			labels: map[string]netip.Addr{}, labelled: map[netip.Addr]string{},
		},
	}
	f.config.LogRefusedSYNs = explain
	if askTimeout > 0 {
		// Names that are not allowed have stand-ins too, and are held like literals,
		// so only the link's own addresses are exempt.
		f.config.Hold, f.config.StandIns = askTimeout+HoldMargin, netip.PrefixFrom(standIns.Addr(), netns.LinkBits)
	}
	return f, err
}

// Use starts managing a new table, which allows nothing. The caller closes the table.
func (f *Firewall) Use(table *nft.Table, link *netns.Link) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.table, f.link = table, link
	if table != nil && f.config.LogRefusedSYNs {
		if err := table.EnableLogRefusedSYNs(); err != nil {
			return err
		}
	}
	if table == nil || f.config.Hold == 0 {
		return nil
	}
	return table.EnableHold(f.config.Hold, f.config.StandIns)
}

// Adopt starts managing the table that an earlier supervisor left in outer, and makes
// it allow what Update would. The caller closes the table.
func (f *Firewall) Adopt(outer *netns.Namespace, link *netns.Link, logSYNs bool, from nft.Progress, rules *ruleset.Set, admitted iter.Seq[policy.Target]) (*nft.Table, error) {
	f.mu.Lock()
	defer f.mu.Unlock()
	openings, literals, used := f.wanted(rules, admitted)
	f.config.LogSYNs = logSYNs
	table, err := nft.Adopt(outer, f.config, elements(openings), from)
	if err != nil {
		return nil, err
	}
	f.table, f.link, f.literals, f.nameLoad = table, link, literals, used
	for _, o := range openings {
		f.installed[o.Span] = o.Expires
	}
	if err := f.routeIPv6(nil); err != nil {
		return nil, errors.Join(err, table.Close())
	}
	return table, nil
}

// Forget frees the names and elements of a sandbox that has ended.
func (f *Firewall) Forget() {
	f.mu.Lock()
	defer f.mu.Unlock()
	f.table, f.link, f.installed, f.literals, f.names = nil, nil, nil, nil, nameTable{}
}

// Update atomically makes the table allow exactly what rules allow, plus those admitted
// targets that rules leave undecided and approvable. requested are the rules being added
// now.
func (f *Firewall) Update(rules *ruleset.Set, admitted iter.Seq[policy.Target], requested []policy.Rule) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	if f.table == nil {
		return nil
	}
	openings, literals, used := f.wanted(rules, admitted)
	if slices.ContainsFunc(openings, func(o ruleset.Opening) bool { return o.First.Is6() }) {
		if err := f.table.EnableIPv6(); err != nil {
			return err
		}
	}
	if err := f.routeIPv6(requested); err != nil {
		return err
	}

	stays := make(map[policy.Span]bool, len(openings))
	var remove []policy.Span
	var add []ruleset.Opening
	for _, o := range openings {
		if ends, ok := f.installed[o.Span]; ok && ends.Equal(o.Expires) {
			stays[o.Span] = true
		} else {
			add = append(add, o)
		}
	}
	for span := range f.installed {
		if !stays[span] {
			remove = append(remove, span)
		}
	}
	if err := f.edit(remove, add); err != nil {
		return err
	}
	f.literals, f.nameLoad = literals, used
	return nil
}

// wanted returns what the table is to allow, and the part of it that is for literal addresses. The caller holds f.mu.
func (f *Firewall) wanted(rules *ruleset.Set, admitted iter.Seq[policy.Target]) (openings, literals []ruleset.Opening, used load) {
	literals = rules.AddressOpenings(f.names.pool)
	openings = slices.Clip(literals)
	// If the table is full, leave the newest names out instead of failing: the same change may
	// revoke something else.
	for _, name := range f.names.names {
		own := f.withLabel(name, rules.NameOpenings(name, f.names.addrs[name]), literals)
		if more, fits := used.with(own); fits {
			openings, used = append(openings, own...), more
		}
	}
	for t := range admitted {
		if rules.Undecided(t) && rules.Approvable(t) {
			openings = append(openings, f.approval(t, literals)...)
		}
	}
	return openings, literals, used
}

// SetApproved adds or removes the elements for one target that no rule allows.
func (f *Firewall) SetApproved(t policy.Target, approved bool) error {
	f.mu.Lock()
	defer f.mu.Unlock()
	var remove []policy.Span
	var add []ruleset.Opening
	for _, o := range f.approval(t, f.literals) {
		if _, installed := f.installed[o.Span]; approved && !installed {
			add = append(add, o)
		} else if installed && !approved {
			remove = append(remove, o.Span)
		}
	}
	return f.edit(remove, add)
}

// CrowdedOut reports whether rules allow a name whose ports found no room in the table.
func (f *Firewall) CrowdedOut(rules *ruleset.Set, name string) bool {
	f.mu.Lock()
	defer f.mu.Unlock()
	openings := rules.NameOpenings(name, f.names.addrs[name])
	if len(openings) == 0 {
		return false
	}
	_, installed := f.installed[openings[0].Span]
	return !installed
}

// routeIPv6 gives the sandbox an IPv6 route if the table has IPv6 rules. A host without
// IPv6 is an error only if a requested rule names an IPv6 address.
func (f *Firewall) routeIPv6(requested []policy.Rule) error {
	if !f.table.HasIPv6() {
		return nil
	}
	err := f.link.EnableIPv6()
	if errors.Is(err, netns.ErrNoIPv6) && !slices.ContainsFunc(requested, func(r policy.Rule) bool { return r.Prefix().Addr().Is6() }) {
		return nil
	}
	return err
}

// edit changes the table, and updates f.installed to match. The caller holds f.mu.
func (f *Firewall) edit(remove []policy.Span, add []ruleset.Opening) error {
	if f.table == nil || len(remove)+len(add) == 0 {
		return nil
	}
	if err := f.table.Update(remove, elements(add)); err != nil {
		return err
	}
	for _, s := range remove {
		delete(f.installed, s)
	}
	for _, o := range add {
		f.installed[o.Span] = o.Expires
	}
	return nil
}

func elements(openings []ruleset.Opening) []nft.Element {
	list := make([]nft.Element, len(openings))
	for i, o := range openings {
		if list[i].Span = o.Span; !o.Expires.IsZero() {
			list[i].Timeout = max(time.Until(o.Expires)+kernelGrace, time.Nanosecond)
		}
	}
	return list
}
