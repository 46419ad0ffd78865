package egress

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/nft"
	"github.com/cordon/cordon/internal/policy"
)

// linkBits is the length of the link's subnet, the first of the stand-in range.
const linkBits = 30

// holdMargin lets the refusal of an unanswered ask reach the client before the
// kernel forgets the connection.
const holdMargin = 5 * time.Second

// A nameTable gives each name the next stand-in, for the sandbox's life.
type nameTable struct {
	pool  netip.Prefix
	first netip.Addr
	names []string
	addrs map[string]netip.Addr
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

// target says what the sandbox means by a destination.
func (t *nameTable) target(addr netip.Addr, protocol policy.Protocol, port uint16) policy.Target {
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

func nameSpans(p *policy.Policy, name string, addr netip.Addr) (spans []policy.Span) {
	for _, open := range p.NamePorts(name) {
		spans = append(spans, policy.Span{First: addr, Last: addr, Protocol: open.Protocol, Ports: open.Ports})
	}
	return spans
}

// A load is the part of the firewall that lookups have filled. The workload
// chooses the names and each brings all its ports, so no bound on rules bounds it.
type load struct{ entries, ranges int }

// with adds a name's spans, and reports whether they fit.
func (l load) with(spans []policy.Span) (load, bool) {
	l.entries += len(spans)
	for _, s := range spans {
		if nft.IsRange(s) {
			l.ranges++
		}
	}
	return l, l.entries <= MaxNameEntries && l.ranges <= MaxNameRanges
}

func hasIPv6(spans []policy.Span) bool {
	return slices.ContainsFunc(spans, func(s policy.Span) bool { return s.First.Is6() })
}

func (n *Network) createFirewall() (err error) {
	config := nft.Config{Port: netns.ProxyPort, MaxAddresses: MaxHosts}
	if n.cfg.Ask {
		// Names that are not allowed have stand-ins too, and are held like literals,
		// so only the link's own addresses are exempt.
		config.Hold, config.StandIns = n.cfg.AskTimeout+holdMargin, netip.PrefixFrom(n.cfg.StandIns.Addr(), linkBits)
	}
	spans := n.rules.policy.AddressSpans(n.cfg.StandIns)
	if n.firewall, err = nft.Create(n.outer.File(), config, nft.Permanent(spans...)); err != nil {
		return err
	}
	for _, s := range spans {
		n.installed[s] = true
	}
	// IPv6 literals can be asked for only if they can be held.
	if n.ipv6 = n.cfg.Ask || hasIPv6(spans); n.ipv6 {
		if err := n.firewall.EnableIPv6(); err != nil {
			return err
		}
	}
	if n.layout, err = n.firewall.Layout(); err != nil {
		return err
	}
	n.doorbell, err = n.firewall.Doorbell()
	return err
}

// reshape runs an operation that may replace the firewall's rules or sets, and
// has the expected layout follow. Earlier tampering does not become expected.
func (n *Network) reshape(operation func() error) error {
	before, err := n.firewall.Layout()
	if err != nil {
		return err
	}
	err = operation()
	if after, readErr := n.firewall.Layout(); readErr == nil {
		n.layout.Follow(before, after)
	} else {
		// The operation stands, and Inspect will report what it changed.
		n.cfg.Log.Error("cannot read the firewall back", "error", readErr)
	}
	return err
}

// routeIPv6 gives the sandbox an IPv6 route if the firewall has a use for one. A
// host without IPv6 is an error only if one of the requested rules spells it out.
func (n *Network) routeIPv6(requested []policy.Rule) error {
	if !n.ipv6 || n.link == nil {
		return nil
	}
	err := n.link.EnableIPv6()
	if errors.Is(err, netns.ErrNoIPv6) && !slices.ContainsFunc(requested, func(r policy.Rule) bool { return r.Prefix().Addr().Is6() }) {
		return nil
	}
	return err
}

// updateFirewall makes the firewall allow what p does, in one transaction. Like
// the rest of this file, it needs n.mu held.
func (n *Network) updateFirewall(p *policy.Policy, requested []policy.Rule) error {
	if n.firewall == nil {
		return nil
	}
	spans := p.AddressSpans(n.cfg.StandIns)
	if hasIPv6(spans) {
		if !n.ipv6 {
			if err := n.reshape(n.firewall.EnableIPv6); err != nil {
				return err
			}
			n.ipv6 = true
		}
		if err := n.routeIPv6(requested); err != nil {
			return err
		}
	}
	// The newest names stay closed if there is no room, as a change that closes
	// something else must not fail.
	var used load
	for _, name := range n.names.names {
		own := nameSpans(p, name, n.names.addrs[name])
		if more, fits := used.with(own); fits {
			spans, used = append(spans, own...), more
		}
	}
	for t := range n.asks.admitted {
		if undecided(p, t) {
			spans = append(spans, n.names.span(t))
		}
	}

	wanted := make(map[policy.Span]bool, len(spans))
	var remove, add []policy.Span
	for _, s := range spans {
		if wanted[s] = true; !n.installed[s] {
			add = append(add, s)
		}
	}
	for s := range n.installed {
		if !wanted[s] {
			remove = append(remove, s)
		}
	}
	if err := n.edit(remove, add); err != nil {
		return err
	}
	n.nameLoad = used
	return nil
}

// crowdedOut reports whether t is allowed, but its name found no room in the firewall.
func (n *Network) crowdedOut(t policy.Target) bool {
	spans := nameSpans(n.rules.policy, t.Name, n.names.addrs[t.Name])
	return len(spans) > 0 && !n.installed[spans[0]]
}

func (n *Network) edit(remove, add []policy.Span) error {
	if len(remove)+len(add) == 0 {
		return nil
	}
	update := func() error { return n.firewall.Update(remove, nft.Permanent(add...)) }
	// The firewall rebuilds itself for some removals, and after any failure.
	var err error
	if len(remove) > 0 || n.editFailed {
		err = n.reshape(update)
	} else {
		err = update()
	}
	if n.editFailed = err != nil; err != nil {
		return err
	}
	for _, s := range remove {
		delete(n.installed, s)
	}
	for _, s := range add {
		n.installed[s] = true
	}
	return nil
}

// undecided reports whether no rule speaks of t, for or against.
func undecided(p *policy.Policy, t policy.Target) bool {
	return p.Decide(t).Source == policy.SourceNoMatch
}
