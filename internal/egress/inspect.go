package egress

import (
	"fmt"
	"net"
	"slices"

	"github.com/cordon/cordon/internal/egress/firewall"
	"github.com/cordon/cordon/internal/netns"
)

// A Report is a sandbox's network as the kernel has it.
type Report struct {
	Interfaces []string
	// Firewall is nil in mode none.
	Firewall *firewall.Listing
	// Mismatches lists the ways in which the kernel differs from what was installed.
	Mismatches []string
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
	listing, mismatches, err := n.firewall.Inspect()
	if err != nil {
		return Report{}, err
	}
	r.Firewall, r.Mismatches = &listing, append(r.Mismatches, mismatches...)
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
