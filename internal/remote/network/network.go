// Package network turns E2B's network options into a sandbox's policy. It is pure.
package network

import (
	"encoding/json"
	"errors"
	"fmt"
	"maps"
	"net/http"
	"slices"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/remote/web"
)

// maxEntries bounds each of allowOut and denyOut.
const maxEntries = 1024

// Egress is the options for what a sandbox may reach. It is part of a stored format.
type Egress struct {
	// AllowOut, unless nil, is all that may be reached.
	AllowOut []string `json:"allowOut,omitzero"`
	DenyOut  []string `json:"denyOut,omitzero"`
	// Rules set headers on the requests to a host. They allow nothing.
	Rules map[string][]Rule `json:"rules,omitzero"`
	// EgressProxy and DNSServers are here to be refused with a reason.
	EgressProxy json.RawMessage `json:"egressProxy,omitzero"`
	DNSServers  []string        `json:"dnsServers,omitzero"`
}

// Rule changes the requests to one host.
type Rule struct {
	Transform struct {
		Headers map[string]string `json:"headers,omitzero"`
	} `json:"transform,omitzero"`
}

// Ingress is the options for requests to a sandbox's ports. It is part of a stored format.
type Ingress struct {
	// AllowPublicTraffic opens the ports to requests without a token.
	AllowPublicTraffic bool `json:"allowPublicTraffic"`
	// MaskRequestHost, unless empty, replaces the Host header. ${PORT} in it stands for the port.
	MaskRequestHost string `json:"maskRequestHost,omitzero"`
	// HTTPSPorts are those whose servers speak TLS.
	HTTPSPorts []uint16 `json:"httpsPorts,omitzero"`
}

// Options is the member "network" of a request or an answer.
type Options struct {
	Egress
	Ingress
}

// Policy returns the whole policy of a sandbox with these options, or refuses options that exceed
// the ceiling. Internet access that they do not spell out is as much of it as the ceiling has.
func (e Egress) Policy(internet bool, ceiling policy.Ceiling) (*cordonv1.UpdatePolicyRequest, error) {
	if len(e.EgressProxy) > 0 && string(e.EgressProxy) != "null" {
		return nil, web.Unsupported("network.egressProxy", "only the operator can set a proxy")
	}
	if e.DNSServers != nil {
		return nil, web.Unsupported("network.dnsServers", "a sandbox's lookups are answered by its gateway")
	}
	return e.policy(internet, ceiling, func(rule policy.Rule) ([]policy.Rule, error) {
		if !ceiling.Grantor().Permits(rule) {
			why := "is beyond this key's ceiling (network)"
			if ceiling.Rules = (policy.Limit[policy.Rule]{}); !ceiling.Grantor().Permits(rule) {
				why = "is not public, so no key may reach it"
			}
			return nil, web.Errorf(http.StatusForbidden, "network.allowOut: %s %s", rule, why)
		}
		return []policy.Rule{rule}, nil
	})
}

// Within is Policy for options that were accepted under an earlier ceiling. It leaves out what this one forbids.
func (e Egress) Within(internet bool, ceiling policy.Ceiling) (*cordonv1.UpdatePolicyRequest, error) {
	return e.policy(internet, ceiling, func(rule policy.Rule) ([]policy.Rule, error) {
		return ceiling.Grantor().NarrowRule(rule), nil
	})
}

func (e Egress) policy(internet bool, ceiling policy.Ceiling, fit func(policy.Rule) ([]policy.Rule, error)) (*cordonv1.UpdatePolicyRequest, error) {
	allow, allowsAll, allowErr := parse("allowOut", e.AllowOut, policy.Parse)
	deny, deniesAll, denyErr := parse("denyOut", e.DenyOut, policy.ParseDeny)
	secrets, rulesErr := e.headerRules()
	if err := errors.Join(allowErr, denyErr, rulesErr); err != nil {
		return nil, err
	}
	result := &cordonv1.UpdatePolicyRequest{Replace: true, Mode: cordonv1.NetworkMode_NETWORK_MODE_ALLOWLIST, Secrets: secrets}
	var granted []policy.Rule
	for _, rule := range allow {
		parts, err := fit(rule)
		if err != nil {
			return nil, err
		}
		granted = append(granted, parts...)
	}
	if allowsAll || e.AllowOut == nil && internet && !deniesAll {
		if grantor := ceiling.Grantor(); grantor.NarrowMode(policy.Public) == policy.Public {
			result.Mode = cordonv1.NetworkMode_NETWORK_MODE_PUBLIC
		} else {
			granted = append(granted, grantor.NarrowPublic()...)
		}
	} else {
		// In E2B's lists an allow entry wins, and in Cordon's a deny rule. Where only the allow
		// list is open, a deny rule around one of its entries has nothing else to close.
		deny = slices.DeleteFunc(deny, func(denied policy.Rule) bool { return slices.ContainsFunc(allow, denied.Covers) })
	}
	result.Allow, result.Deny = spell(granted), spell(deny)
	return result, nil
}

// parse reads a list. all says that it has an entry for all traffic, which is not among the rules.
func parse(option string, entries []string, read func(string) (policy.Rule, string, error)) (rules []policy.Rule, all bool, _ error) {
	if len(entries) > maxEntries {
		return nil, false, web.Invalid("network.%s has more than %d entries", option, maxEntries)
	}
	for _, entry := range entries {
		if entry == "0.0.0.0/0" || entry == "*" {
			all = true
			continue
		}
		rule, _, err := read(entry)
		if err != nil {
			return nil, false, web.Invalid("network.%s: %v", option, err)
		}
		rules = append(rules, rule)
	}
	return rules, all, nil
}

func spell(rules []policy.Rule) (entries []string) {
	for _, rule := range rules {
		entries = append(entries, rule.String())
	}
	return entries
}

func (e Egress) headerRules() (secrets []*cordonv1.HostSecret, _ error) {
	for _, host := range slices.Sorted(maps.Keys(e.Rules)) {
		if _, err := policy.ParseWholeHost(host); err != nil {
			return nil, web.Invalid("network.rules: %v", err)
		}
		headers := map[string]string{}
		for _, rule := range e.Rules[host] {
			for name, value := range rule.Transform.Headers {
				if strings.Contains(value, "${e2b.") {
					return nil, web.Unsupported("a ${e2b.…} placeholder in network.rules", "give the header's value itself, which the sandbox never sees")
				}
				headers[http.CanonicalHeaderKey(name)] = value
			}
		}
		if len(headers) > 0 {
			secrets = append(secrets, &cordonv1.HostSecret{Name: fmt.Sprintf("rule-%d", len(secrets)+1), Hosts: []string{host}, Headers: headers})
		}
	}
	return secrets, nil
}
