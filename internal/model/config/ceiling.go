package config

import (
	"fmt"
	"maps"
	"net/netip"
	"os/user"
	"slices"
	"strconv"

	"go.yaml.in/yaml/v3"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/yamlfile"
)

// Ceiling is a ceiling as written. A nil field was left out.
type Ceiling struct {
	rules         *policy.Limit[policy.Rule]
	modes         *policy.Limit[policy.Mode]
	private       *policy.Limit[netip.Prefix]
	loopbackPorts *policy.Limit[policy.PortRange]
	brokers       *policy.Limit[string]
}

// UnmarshalYAML implements yaml.Unmarshaler.
func (c *Ceiling) UnmarshalYAML(node *yaml.Node) error {
	readers := map[string]func(yamlfile.Pair) error{
		"rules": limitReader(&c.rules, func(entry string) (policy.Rule, error) {
			rule, _, err := policy.Parse(entry)
			return rule, err
		}),
		"modes":          limitReader(&c.modes, policy.ParseMode),
		"private":        limitReader(&c.private, policy.ParsePrivate),
		"loopback_ports": limitReader(&c.loopbackPorts, policy.ParsePortRange),
		"brokers":        limitReader(&c.brokers, func(entry string) (string, error) { return entry, nil }),
	}
	pairs, err := yamlfile.Pairs(node)
	if err != nil {
		return err
	}
	for _, pair := range pairs {
		read := readers[pair.Key.Value]
		if read == nil {
			return yamlfile.UnknownKey(pair.Key, slices.Sorted(maps.Keys(readers)))
		}
		if err := read(pair); err != nil {
			return err
		}
	}
	return nil
}

func limitReader[T comparable](into **policy.Limit[T], parse func(string) (T, error)) func(yamlfile.Pair) error {
	return func(pair yamlfile.Pair) error {
		// Commenting out a list's last entry must not lift the bound.
		if yamlfile.IsNull(pair.Value) {
			return yamlfile.Errorf(pair.Key, "%s has no value: write [] to permit nothing, or any", pair.Key.Value)
		}
		if pair.Value.Kind == yaml.ScalarNode && pair.Value.Value == "any" {
			*into = &policy.Limit[T]{}
			return nil
		}
		var items []T
		for _, node := range yamlfile.Items(pair.Value) {
			item, err := parse(node.Value)
			if err != nil {
				return yamlfile.Errorf(node, "%s: %v", pair.Key.Value, err)
			}
			items = append(items, item)
		}
		*into = new(policy.Only(items...))
		return nil
	}
}

// over returns base, with each field that c sets replaced by c's.
func (c Ceiling) over(base policy.Ceiling) policy.Ceiling {
	replace(&base.Rules, c.rules)
	replace(&base.Modes, c.modes)
	replace(&base.Private, c.private)
	replace(&base.LoopbackPorts, c.loopbackPorts)
	replace(&base.Brokers, c.brokers)
	return base
}

func replace[T any](field, with *T) {
	if with != nil {
		*field = *with
	}
}

// Operator returns the policy that binds one caller. The ceiling is that of
// its user, else the union of those of its groups, else the default.
func (n *Network) Operator(uid uint32, gids []uint32) policy.Operator {
	byDefault := n.Ceiling.over(policy.Ceiling{})
	op := policy.Operator{Floor: n.Floor, Deny: n.Deny.Rules(), Ceiling: byDefault}
	if own, ok := n.UserCeilings[UID(uid)]; ok {
		op.Ceiling = own.over(byDefault)
		return op
	}
	matched := false
	for _, gid := range slices.Sorted(maps.Keys(n.GroupCeilings)) {
		if !slices.Contains(gids, uint32(gid)) {
			continue
		}
		ceiling := n.GroupCeilings[gid].over(byDefault)
		if matched {
			ceiling = op.Ceiling.Union(ceiling)
		}
		op.Ceiling, matched = ceiling, true
	}
	return op
}

func (n *Network) checkCeilings() error {
	op := policy.Operator{Floor: n.Floor, Deny: n.Deny.Rules()}
	byDefault := n.Ceiling.over(policy.Ceiling{})
	for _, c := range slices.Concat([]Ceiling{{}}, slices.Collect(maps.Values(n.UserCeilings)), slices.Collect(maps.Values(n.GroupCeilings))) {
		op.Ceiling = c.over(byDefault)
		if err := op.Validate(); err != nil {
			return err
		}
	}
	return nil
}

// UID is a user, written as a name or a number.
type UID uint32

// UnmarshalText implements encoding.TextUnmarshaler.
func (id *UID) UnmarshalText(text []byte) error {
	n, err := parseID(string(text), func(name string) (string, error) {
		u, err := user.Lookup(name)
		if err != nil {
			return "", err
		}
		return u.Uid, nil
	})
	*id = UID(n)
	return err
}

// GID is a group, written as a name or a number.
type GID uint32

// UnmarshalText implements encoding.TextUnmarshaler.
func (id *GID) UnmarshalText(text []byte) error {
	n, err := parseID(string(text), func(name string) (string, error) {
		g, err := user.LookupGroup(name)
		if err != nil {
			return "", err
		}
		return g.Gid, nil
	})
	*id = GID(n)
	return err
}

func parseID(text string, lookup func(name string) (string, error)) (uint32, error) {
	if n, err := strconv.ParseUint(text, 10, 32); err == nil {
		return uint32(n), nil
	}
	number, err := lookup(text)
	if err != nil {
		return 0, fmt.Errorf("%w; give the number if it is not in the local account files", err)
	}
	n, err := strconv.ParseUint(number, 10, 32)
	return uint32(n), err
}
