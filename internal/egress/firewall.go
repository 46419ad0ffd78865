package egress

import (
	"encoding/binary"
	"errors"
	"net/netip"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
	"github.com/cordon/cordon/internal/nft"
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

// with adds a name's openings, and reports whether they fit.
func (l load) with(openings []opening) (load, bool) {
	l.entries += len(openings)
	for _, o := range openings {
		if nft.IsRange(o.Span) || !o.ends.IsZero() {
			l.ranges++
		}
	}
	return l, l.entries <= MaxNameEntries && l.ranges <= MaxNameRanges
}

func baseFirewall() nft.Config { return nft.Config{Port: netns.ProxyPort, MaxAddresses: MaxHosts} }

func (n *Network) firewallConfig() nft.Config {
	config := baseFirewall()
	if n.cfg.Ask {
		// Names that are not allowed have stand-ins too, and are held like literals,
		// so only the link's own addresses are exempt.
		config.Hold, config.StandIns = n.cfg.AskTimeout+holdMargin, netip.PrefixFrom(n.cfg.StandIns.Addr(), linkBits)
	}
	return config
}

// routeIPv6 gives the sandbox an IPv6 route if the firewall has a use for one. A
// host without IPv6 is an error only if one of the requested rules spells it out.
func (n *Network) routeIPv6(requested []policy.Rule) error {
	if !n.firewall.HasIPv6() {
		return nil
	}
	err := n.link.EnableIPv6()
	if errors.Is(err, netns.ErrNoIPv6) && !slices.ContainsFunc(requested, func(r policy.Rule) bool { return r.Prefix().Addr().Is6() }) {
		return nil
	}
	return err
}

// wanted returns what the firewall is to allow under a ruleset. Like the rest of
// this file, it needs n.mu held.
func (n *Network) wanted(s *ruleset) (openings []opening, used load) {
	openings = s.addressOpenings(n.cfg.StandIns)
	// The newest names stay closed if there is no room, as a change that closes
	// something else must not fail.
	for _, name := range n.names.names {
		own := s.nameOpenings(name, n.names.addrs[name])
		if more, fits := used.with(own); fits {
			openings, used = append(openings, own...), more
		}
	}
	for t := range n.asks.admitted {
		if undecided(s.policy, t) && s.approvable(t) {
			openings = append(openings, opening{Span: n.names.span(t)})
		}
	}
	return openings, used
}

// updateFirewall makes the firewall allow what s does, as one change.
func (n *Network) updateFirewall(s *ruleset, requested []policy.Rule) error {
	if n.firewall == nil {
		return nil
	}
	openings, used := n.wanted(s)
	if slices.ContainsFunc(openings, func(o opening) bool { return o.First.Is6() }) {
		if err := n.firewall.EnableIPv6(); err != nil {
			return err
		}
	}
	if err := n.routeIPv6(requested); err != nil {
		return err
	}

	stays := make(map[policy.Span]bool, len(openings))
	var remove []policy.Span
	var add []opening
	for _, o := range openings {
		if ends, ok := n.installed[o.Span]; ok && ends.Equal(o.ends) {
			stays[o.Span] = true
		} else {
			add = append(add, o)
		}
	}
	for span := range n.installed {
		if !stays[span] {
			remove = append(remove, span)
		}
	}
	if err := n.edit(remove, add); err != nil {
		return err
	}
	n.nameLoad = used
	return nil
}

func (n *Network) isInstalled(s policy.Span) bool {
	_, ok := n.installed[s]
	return ok
}

// crowdedOut reports whether t is allowed, but its name found no room in the firewall.
func (n *Network) crowdedOut(t policy.Target) bool {
	openings := n.rules.nameOpenings(t.Name, n.names.addrs[t.Name])
	return len(openings) > 0 && !n.isInstalled(openings[0].Span)
}

func (n *Network) edit(remove []policy.Span, add []opening) error {
	if n.firewall == nil || len(remove)+len(add) == 0 {
		return nil
	}
	if err := n.firewall.Update(remove, elements(add)); err != nil {
		return err
	}
	for _, s := range remove {
		delete(n.installed, s)
	}
	for _, o := range add {
		n.installed[o.Span] = o.ends
	}
	return nil
}

// undecided reports whether no rule speaks of t, for or against.
func undecided(p *policy.Policy, t policy.Target) bool {
	return p.Decide(t).Source == policy.SourceNoMatch
}
