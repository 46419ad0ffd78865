package egress

import (
	"fmt"
	"maps"
	"net"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/netns"
)

// A Report is a sandbox's network as the kernel has it.
type Report struct {
	Interfaces []string
	// Firewall is nil in mode none.
	Firewall *Firewall
	// Mismatches lists the ways in which the kernel differs from what was installed.
	Mismatches []string
}

// Firewall is the nftables state that a sandbox's packets meet.
type Firewall struct {
	// Chains has each chain with its policy and its number of rules.
	Chains []string
	// Allowed has the elements of the allow sets, with names for their stand-ins.
	Allowed []string
}

// Inspect reads the network back from the kernel.
func (n *Network) Inspect() (Report, error) {
	n.mu.Lock()
	defer n.mu.Unlock()
	if err := n.usable(); err != nil {
		return Report{}, err
	}
	var r Report
	var err error
	if n.outer == nil {
		r.Interfaces, err = r.readInterfaces(n.sandbox, "the sandbox", "lo")
		return r, err
	}
	if r.Interfaces, err = r.readInterfaces(n.sandbox, "the sandbox", "lo", "eth0"); err != nil {
		return Report{}, err
	}
	if _, err = r.readInterfaces(n.outer, "the outer namespace", "lo", "sandbox"); err != nil {
		return Report{}, err
	}
	layout, differences, err := n.firewall.Layout()
	if err != nil {
		return Report{}, err
	}
	r.Firewall = &Firewall{Chains: layout.Chains()}
	r.Mismatches = append(r.Mismatches, differences...)

	elements, err := n.firewall.Elements()
	// A set that is gone is among the mismatches already.
	if err != nil && len(r.Mismatches) == 0 {
		return Report{}, err
	}
	missing := maps.Clone(n.installed)
	for _, e := range elements {
		text := n.spanText(e.Span)
		r.Firewall.Allowed = append(r.Firewall.Allowed, text)
		if ends, ok := missing[e.Span]; !ok || !ends.IsZero() && e.Timeout == 0 {
			r.Mismatches = append(r.Mismatches, fmt.Sprintf("the firewall allows %s, which no rule does", text))
		}
		delete(missing, e.Span)
	}
	for s, ends := range missing {
		if ends.IsZero() || time.Until(ends) > 0 {
			r.Mismatches = append(r.Mismatches, fmt.Sprintf("the firewall no longer allows %s", n.spanText(s)))
		}
	}
	slices.Sort(r.Mismatches)
	return r, nil
}

func (r *Report) readInterfaces(ns *netns.Namespace, where string, expected ...string) (names []string, err error) {
	var links []net.Interface
	if err := ns.Do(func() (err error) { links, err = net.Interfaces(); return err }); err != nil {
		return nil, fmt.Errorf("list the interfaces of %s: %w", where, err)
	}
	for _, link := range links {
		names = append(names, link.Name)
		if !slices.Contains(expected, link.Name) && !isIdleTunnel(link) {
			r.Mismatches = append(r.Mismatches, fmt.Sprintf("%s has an extra interface, %q", where, link.Name))
		}
	}
	for _, name := range expected {
		if !slices.Contains(names, name) {
			r.Mismatches = append(r.Mismatches, fmt.Sprintf("%s has lost its interface %q", where, name))
		}
	}
	return names, nil
}

// isIdleTunnel recognises the devices that a tunnel module, once loaded, puts in
// every namespace.
func isIdleTunnel(link net.Interface) bool {
	return link.Flags&net.FlagUp == 0 && slices.Contains([]string{
		"erspan0", "gre0", "gretap0", "ip6_vti0", "ip6gre0", "ip6tnl0", "ip_vti0", "sit0", "tunl0",
	}, link.Name)
}

// spanText spells an element like "a.test tcp 443". The caller holds n.mu.
func (n *Network) spanText(s policy.Span) string {
	hosts := s.First.String() + "-" + s.Last.String()
	if s.First == s.Last {
		hosts = n.names.target(s.First, 0, 0).Host()
	}
	return fmt.Sprintf("%s %s %s", hosts, s.Protocol, s.Ports)
}
