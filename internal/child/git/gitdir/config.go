package gitdir

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/carried"
	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/gitmsg"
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

// Worktree returns the path from a git directory to its worktree, or "" if the config names none.
func (c Config) Worktree() string { return cmp.Or(c["core.worktree"], c[gitmsg.WorktreeKey]) }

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
	var settings []gitconfig.Setting
	for _, key := range slices.Sorted(maps.Keys(c)) {
		settings = append(settings, gitconfig.Setting{Key: key, Value: c[key]})
	}
	return carried.Render(settings)
}

// Settings returns what the repository's own config files say now, in git's order. It follows no include.
func (r *Repository) Settings() ([]gitconfig.Setting, error) {
	text, err := r.Common.Optional("config", maxConfigBytes)
	if err == nil && r.Config.Bool("extensions.worktreeconfig") {
		var own string
		own, err = r.Own.Optional("config.worktree", maxConfigBytes)
		text += "\n" + strings.TrimPrefix(own, "\ufeff")
	}
	if err != nil {
		return nil, err
	}
	return gitconfig.Parse(text)
}

func parseConfig(text string) (Config, error) {
	settings, err := gitconfig.Parse(text)
	config := Config{}
	for _, s := range settings {
		config[s.Key] = s.Value
	}
	return config, err
}
