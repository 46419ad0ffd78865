package gitdir

import (
	"fmt"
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
func (c Config) Bool(key string) bool {
	switch strings.ToLower(c[key]) {
	case "", "false", "no", "off", "0":
		return false
	}
	return true
}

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

func parseConfig(text string) (Config, error) {
	settings, err := gitconfig.Parse(text)
	config := Config{}
	for _, s := range settings {
		config[s.Key] = s.Value
	}
	return config, err
}
