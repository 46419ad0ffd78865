package keys

import (
	"cmp"
	"fmt"
	"net/netip"

	"go.yaml.in/yaml/v3"

	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/yamlfile"
)

// Ceiling is the most that a key's sandboxes may reach. The zero value is every public host.
type Ceiling struct {
	rules policy.Limit[policy.Rule]
	text  string
}

// String returns `public`, or the rules in brackets.
func (c Ceiling) String() string { return cmp.Or(c.text, "public") }

// UnmarshalYAML reads `public`, or a list of rules.
func (c *Ceiling) UnmarshalYAML(node *yaml.Node) error {
	if node.Kind == yaml.ScalarNode && node.Value == "public" {
		*c = Ceiling{}
		return nil
	}
	var rules []policy.Rule
	for _, item := range yamlfile.Items(node) {
		rule, _, err := policy.Parse(item.Value)
		if err != nil {
			return yamlfile.Errorf(item, "network: %v", err)
		}
		if !(Ceiling{}).Policy().Grantor().Permits(rule) {
			return yamlfile.Errorf(item, "network: no key may reach %s, which is not public", rule)
		}
		rules = append(rules, rule)
	}
	*c = Ceiling{policy.Only(rules...), fmt.Sprint(rules)}
	return nil
}

// refuseEmptyCeiling keeps a list whose last entry is commented out from lifting the bound.
func refuseEmptyCeiling(settings *yaml.Node) error {
	settings = yamlfile.Resolve(settings)
	if at := index(settings, "network"); at >= 0 && yamlfile.IsNull(settings.Content[at+1]) {
		return yamlfile.Errorf(settings.Content[at], "network has no value: write [] to permit nothing, or public")
	}
	return nil
}

// Policy returns the ceiling, which never has a private address or a port of the host's.
func (c Ceiling) Policy() policy.Ceiling {
	return policy.Ceiling{Rules: c.rules, Private: policy.Only[netip.Prefix](), LoopbackPorts: policy.Only[policy.PortRange]()}
}

// Isolation is the kernel of a key's sandboxes. If it is empty, the supervisor chooses.
type Isolation string

// The kernels that a key can name.
const (
	Native Isolation = "native"
	GVisor Isolation = "gvisor"
)

// UnmarshalText implements encoding.TextUnmarshaler.
func (i *Isolation) UnmarshalText(text []byte) error {
	if *i = Isolation(text); *i != Native && *i != GVisor {
		return fmt.Errorf("%q is neither native nor gvisor", text)
	}
	return nil
}
