package specflag

import (
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/model/yamlfile"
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
	for i, pair := range splitPairs(text) {
		name, value, hasValue := strings.Cut(pair, "=")
		name = strings.ReplaceAll(strings.TrimSpace(name), "_", "-")
		switch at := slices.IndexFunc(keys, func(k pairKey) bool { return k.name == name }); {
		case at < 0:
			var names []string
			for _, k := range keys {
				names = append(names, k.name)
			}
			if near := yamlfile.Nearest(name, names); near != "" && hasValue && len(name) <= 2*len(near) {
				return nil, fmt.Errorf("part %d has an unknown key; did you mean %s?", i+1, near)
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

// splitPairs divides text at its commas. Those in a list of methods, as in method=GET,POST or
// host=GET,HEAD https://a.test/x, start no new key.
func splitPairs(text string) (pairs []string) {
	endsInMethod, startsWithMethod := regexp.MustCompile(`^ *(method|host)=[A-Z,]+$`), regexp.MustCompile(`^[A-Z]+( https://.*)?$`)
	for part := range strings.SplitSeq(text, ",") {
		last := len(pairs) - 1
		switch {
		case last < 0 || !endsInMethod.MatchString(pairs[last]) || !startsWithMethod.MatchString(part):
			pairs = append(pairs, part)
		case strings.Contains(pairs[last], "host="):
			pairs[last] += "," + part
		default:
			pairs = append(pairs, "method="+part)
		}
	}
	return pairs
}

func setBool(to *bool) cmdline.Func {
	return func(v string) (err error) {
		*to, err = parseBool(v)
		return err
	}
}
