package gitdir

import (
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/gitconfig"
)

const maxConfigBytes = 4 << 20

// Config maps keys, such as "core.filemode" or "submodule.Name.path", to their
// last values. As in git, only the middle of a key keeps its case.
type Config map[string]string

// ReadConfig reads a file in git's config syntax, which may be missing. An
// include is a key like any other, and is not followed.
func ReadConfig(d Dir, name string) (Config, error) {
	text, err := d.Optional(name, maxConfigBytes)
	if err != nil {
		return nil, err
	}
	config, err := parseConfig(text)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	return config, nil
}

// Bool reports whether a key is set to one of git's spellings of true.
func (c Config) Bool(key string) bool { return gitconfig.IsTrue(c[key]) }

// Subsections maps each NAME to the value of section.NAME.variable.
func (c Config) Subsections(section, variable string) map[string]string {
	found := map[string]string{}
	for key, value := range c {
		if rest, ok := strings.CutPrefix(key, section+"."); ok {
			if name, ok := strings.CutSuffix(rest, "."+variable); ok {
				found[name] = value
			}
		}
	}
	return found
}

// Render returns the config in git's syntax, in the order of its keys.
func (c Config) Render() string {
	var text strings.Builder
	quote, last := strings.NewReplacer(`\`, `\\`, `"`, `\"`, "\n", `\n`), ""
	for _, key := range slices.Sorted(maps.Keys(c)) {
		if strings.ContainsAny(key, "\n\x00") {
			continue
		}
		dot := strings.LastIndexByte(key, '.')
		header := key[:dot]
		if section, name, ok := strings.Cut(header, "."); ok {
			header = section + ` "` + quote.Replace(name) + `"`
		}
		if header != last {
			fmt.Fprintf(&text, "[%s]\n", header)
		}
		value := c[key]
		if strings.ContainsAny(value, " \t\r\n#;\"\\") {
			value = `"` + quote.Replace(value) + `"`
		}
		fmt.Fprintf(&text, "\t%s = %s\n", key[dot+1:], value)
		last = header
	}
	return text.String()
}

func parseConfig(text string) (Config, error) {
	settings, err := gitconfig.Parse(text)
	config := Config{}
	for _, s := range settings {
		config[s.Key] = s.Value
	}
	return config, err
}
