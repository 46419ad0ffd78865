package profile

import (
	"cmp"
	"fmt"
	"maps"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"unicode"

	"github.com/cordon/cordon/internal/cli/home"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/redact"
	"github.com/cordon/cordon/internal/model/spec"
)

// note is added to an agent's instructions. Its own web tool sees a refusal only as a name that does not resolve.
const note = `# This sandbox

You run in a Cordon sandbox. A host that does not resolve or connect has been refused by it. Do not look for a way around:
ask the user to press Ctrl-] or to run ` + "`supctl allow`" + ` for that host, and then try again.
If $CORDON_OTHER_AGENTS is set in your shell, another agent is editing the same files, so commit only your own changes.
`

// Seed is one of the user's files or directories, of which an agent's home gets a copy.
type Seed struct {
	Path string `yaml:"path" json:"path"`
	// Only and Omit choose among the fields of a JSON or TOML file.
	Only []string `yaml:"only" json:"only,omitempty"`
	Omit []string `yaml:"omit" json:"omit,omitempty"`
	// Env has patterns for the variables that are copied from the file's "env", besides those of the profile's PassEnv.
	Env []string `yaml:"env" json:"env,omitempty"`
}

// Variables is a place in the agent's own files that stands for variables of the user's.
type Variables struct {
	// File is JSON or TOML, or else has lines of NAME=VALUE.
	File  string `yaml:"file" json:"file"`
	Field string `yaml:"field" json:"field,omitempty"`
	// Name is the variable that a field of text stands for. Without it, the field is an object of variables.
	Name string `yaml:"name" json:"name,omitempty"`
}

// outside returns the host's path for one in a profile, which the user's variables may have moved.
func (a *applier) outside(p *Profile, file string) string {
	// Backwards, so that a file comes before its directory.
	for _, usual := range slices.Backward(slices.Sorted(maps.Keys(p.Moved))) {
		isSet := true
		moved := os.Expand(p.Moved[usual], func(name string) string {
			isSet = isSet && filepath.IsAbs(a.env.Get(name))
			return a.env.Get(name)
		})
		if isSet && spec.Within(usual, file) {
			return filepath.Join(moved, strings.TrimPrefix(file, usual))
		}
	}
	if rest, inHome := strings.CutPrefix(file, "~/"); inHome {
		return filepath.Join(cmp.Or(a.env.Home(), "/nonexistent"), rest)
	}
	return file
}

// storedVariables returns the variables that the agent would take from its own files. A field of
// JSON or TOML that holds several replaces the user's variables. The others only stand in for them.
func (a *applier) storedVariables(p *Profile) map[string]string {
	stored := map[string]string{}
	for _, v := range p.Variables {
		source := a.outside(p, v.File)
		// A file that cannot be read has no variables. If it is also copied, there is a notice.
		var value any
		if home.IsSettings(source) {
			settings, _ := home.ReadSettings(a.env, source)
			value = home.Find(settings, home.ParseField(v.Field))
		} else {
			text, _ := home.ReadFile(a.env, source)
			value = parseVariables(string(text))
		}
		if v.Name != "" {
			value = home.Settings{v.Name: value}
		}
		variables, _ := value.(home.Settings)
		for name, value := range variables {
			replaces := v.Name == "" && v.Field != ""
			if text, _ := value.(string); text != "" && p.readsVariable(name) && (replaces || cmp.Or(a.env.Get(name), stored[name]) == "") {
				stored[name] = text
			}
		}
	}
	return stored
}

func parseVariables(text string) home.Settings {
	variables := home.Settings{}
	for line := range strings.Lines(text) {
		if name, value, ok := strings.Cut(strings.TrimPrefix(strings.TrimSpace(line), "export "), "="); ok {
			value, _, _ = strings.Cut(value, " #")
			variables[strings.TrimSpace(name)] = strings.Trim(strings.TrimSpace(value), `"'`)
		}
	}
	return variables
}

// readsVariable reports whether the profile takes anything from one of the user's variables.
func (p *Profile) readsVariable(name string) bool {
	patterns := slices.Clone(p.PassEnv)
	for _, r := range p.Routes {
		patterns = append(patterns, r.URLEnv, r.CAEnv, r.HeadersEnv)
		for _, key := range r.Keys {
			patterns = append(patterns, key.Env)
		}
	}
	for _, s := range p.Secrets {
		patterns = append(append(patterns, s.CAEnv), s.Env...)
	}
	return matchesPattern(patterns, name)
}

func matchesPattern(patterns []string, name string) bool {
	return slices.ContainsFunc(patterns, func(pattern string) bool { ok, _ := path.Match(pattern, name); return ok })
}

// addSeeds lists the user's files that a profile wants in the agent's home.
func (a *applier) addSeeds(p *Profile) {
	fields := func(texts []string) (fields []home.Field) {
		for _, text := range texts {
			field := home.ParseField(text)
			if i := slices.Index(field, "${workspace}"); i >= 0 {
				field[i] = a.workspacePath()
			}
			fields = append(fields, field)
		}
		return fields
	}
	if p.Instructions != "" {
		a.defaults[a.inside(p.Instructions)] = note
	}
	for _, s := range p.Seed {
		a.originals = append(a.originals, home.Original{Source: a.outside(p, s.Path), Target: a.inside(s.Path), Only: fields(s.Only), Omit: fields(s.Omit),
			Variables: slices.Concat(p.PassEnv, s.Env)})
	}
}

// addFiles adds some of a profile's files to those in into. Settings for one path are joined, and the earlier win.
func (a *applier) addFiles(p *Profile, into, files map[string]string) (err error) {
	for file, content := range files {
		inside := a.inside(file)
		if into[inside], err = home.Join(file, into[inside], a.expand(p, content, escapeFor(file, a.workspacePath()))); err != nil {
			return fmt.Errorf("files: %s: %w", file, err)
		}
	}
	return nil
}

// takeHomeFiles moves the files that belong in an agent's home from those to mount to a.Home. They must
// be real files there, which the agent can replace.
func (a *applier) takeHomeFiles() {
	// Git inside gets the user's settings as the system's, which Gemini's commands do not read.
	if file := a.inside("~/.gitconfig"); a.defaults[file] == "" {
		a.defaults[file] = "[include]\n\tpath = " + gitmsg.SettingsPath + "/config\n"
	}
	a.Home = home.Content{
		Dir: a.spec.Env["HOME"], Fixed: map[string]string{}, Defaults: map[string]string{}, Logins: a.logins,
		Originals: a.originals, Secrets: slices.Clone(a.tokens), Env: a.env,
	}
	for _, move := range [][2]map[string]string{{a.files, a.Home.Fixed}, {a.defaults, a.Home.Defaults}} {
		for file, content := range move[0] {
			if spec.Within(a.Home.Dir, file) {
				move[1][file] = content
				delete(move[0], file)
			}
		}
	}
	for name, value := range a.env.All() {
		// A password such as "postgres" is also a word, which the user's instructions may need.
		if redact.IsSecretName(name) && strings.ContainsFunc(value, unicode.IsDigit) && strings.ContainsFunc(value, unicode.IsLetter) && !filepath.IsAbs(value) {
			a.Home.Secrets = append(a.Home.Secrets, value)
		}
	}
}
