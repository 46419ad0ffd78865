package specflag

import (
	"fmt"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/cli/cmdline"
)

// A pairKey is one key of a flag whose value is a list of KEY=VALUE.
type pairKey struct {
	name    string
	set     cmdline.Func
	repeats bool
}

// parsePairs reads KEY=VALUE pairs that are separated by commas, and returns which keys they
// give. Its errors quote no value, since one could be a secret given by mistake.
func parsePairs(text string, keys []pairKey) (given map[string]bool, err error) {
	given = map[string]bool{}
	for i, pair := range strings.Split(text, ",") {
		name, value, _ := strings.Cut(pair, "=")
		name = strings.ReplaceAll(name, "_", "-")
		switch at := slices.IndexFunc(keys, func(k pairKey) bool { return k.name == name }); {
		case at < 0:
			var names []string
			for _, k := range keys {
				names = append(names, k.name)
			}
			last := len(names) - 1
			return nil, fmt.Errorf("part %d is not KEY=VALUE with one of the keys %s and %s", i+1, strings.Join(names[:last], ", "), names[last])
		case value == "":
			return nil, fmt.Errorf("%s has no value", name)
		case given[name] && !keys[at].repeats:
			return nil, fmt.Errorf("%s is given twice", name)
		default:
			if err := keys[at].set(value); err != nil {
				return nil, fmt.Errorf("%s: %w", name, err)
			}
		}
		given[name] = true
	}
	return given, nil
}

func setBool(to *bool) cmdline.Func {
	return func(v string) (err error) {
		*to, err = parseBool(v)
		return err
	}
}
