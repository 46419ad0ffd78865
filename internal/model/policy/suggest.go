package policy

import (
	"cmp"
	"maps"
	"slices"
)

// maxSuggestedRanges is the most rules suggested for one host and protocol.
// Past it the ports are evidently not fixed, as with passive FTP.
const maxSuggestedRanges = 8

// Suggest returns the smallest allowlist that covers the targets, sorted by
// host. It opens no host that was not seen, so it has no wildcard or prefix.
//
// A host gets the ports that were seen; very many scattered ports become one
// range, except on loopback, where each port is another service. A target with
// Port 0 is a lookup: if nothing more is known of that name, it gets every TCP
// port. Targets that no rule could allow are left out.
func Suggest(targets []Target) []Rule {
	seen := map[hosts]*[]run{}
	for _, t := range targets {
		h := t.hosts()
		if !suggestible(h, t) {
			continue
		}
		if seen[h] == nil {
			seen[h] = new([]run)
		}
		if t.Port != 0 {
			*seen[h] = append(*seen[h], t.run())
		}
	}
	var rules []Rule
	for _, h := range slices.SortedFunc(maps.Keys(seen), compareHosts) {
		ports := newPortSet(*seen[h])
		if len(ports) == 0 {
			rules = append(rules, Rule{hosts: h, ports: allPorts()})
		}
		for _, proto := range []Protocol{TCP, UDP} {
			for _, r := range suggestRanges(h, proto, ports) {
				rules = append(rules, Rule{hosts: h, proto: proto, ports: r})
			}
		}
	}
	return rules
}

func suggestible(h hosts, t Target) bool {
	connected := t.Port != 0 && (t.Protocol == TCP || t.Protocol == UDP)
	switch h.kind {
	case KindName:
		_, err := parseNames(h.name)
		return err == nil && (connected || t.Port == 0)
	case KindAddress:
		return connected && blockOf(h.prefix).takesLiterals()
	case KindLoopback:
		return connected && t.Protocol == TCP
	}
	return false
}

func suggestRanges(h hosts, proto Protocol, ports portSet) []PortRange {
	var out []PortRange
	for _, r := range ports {
		seen := r.protoPorts()
		if seen.Protocol != proto {
			continue
		}
		for h.kind == KindLoopback && seen.Ports.len() > MaxRuleLoopbackPorts {
			out = append(out, PortRange{seen.Ports.First, seen.Ports.First + MaxRuleLoopbackPorts - 1})
			seen.Ports.First += MaxRuleLoopbackPorts
		}
		out = append(out, seen.Ports)
	}
	if h.kind != KindLoopback && len(out) > maxSuggestedRanges {
		return []PortRange{{out[0].First, out[len(out)-1].Last}}
	}
	return out
}

func compareHosts(a, b hosts) int {
	return cmp.Or(cmp.Compare(a.kind, b.kind), cmp.Compare(a.name, b.name), comparePrefixes(a.prefix, b.prefix))
}
