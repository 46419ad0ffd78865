package gitdir

import (
	"fmt"
	"strings"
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
	settings, err := ParseSettings(text)
	config := Config{}
	for _, s := range settings {
		config[s.Key] = s.Value
	}
	return config, err
}

// Setting is one variable of a config file. Its key is written as in a Config.
type Setting struct{ Key, Value string }

// ParseSettings returns the variables of a config file in their order. It names a
// bad line by its number alone, since its text may be a secret.
func ParseSettings(text string) (settings []Setting, err error) {
	text = strings.ReplaceAll(strings.TrimPrefix(text, "\ufeff"), "\r\n", "\n") + "\n"
	for section, rest := "", text; ; {
		if rest = strings.TrimLeft(rest, " \t\r\n"); rest == "" {
			return settings, nil
		}
		at := len(text) - len(rest)
		var ok bool
		switch rest[0] {
		case '#', ';':
			_, rest, ok = strings.Cut(rest, "\n")
		case '[':
			section, rest, ok = cutSection(rest[1:])
		default:
			var name, value string
			name, rest = cutName(rest, "-")
			value, rest, ok = cutValue(rest)
			ok = ok && name != ""
			settings = append(settings, Setting{section + "." + name, value})
		}
		// Each key holds a copy of its section's name.
		if !ok || len(section) > maxNameBytes || len(settings) > maxEntries/4 {
			return nil, fmt.Errorf("line %d cannot be read", 1+strings.Count(text[:at], "\n"))
		}
	}
}

func cutName(text, punctuation string) (name, rest string) {
	rest = strings.TrimLeftFunc(text, func(r rune) bool {
		return 'a' <= r && r <= 'z' || 'A' <= r && r <= 'Z' || '0' <= r && r <= '9' || strings.ContainsRune(punctuation, r)
	})
	return strings.ToLower(text[:len(text)-len(rest)]), strings.TrimLeft(rest, " \t")
}

func cutSection(text string) (section, rest string, ok bool) {
	section, rest = cutName(text, "-.")
	if rest, ok = strings.CutPrefix(rest, `"`); !ok {
		rest, ok = strings.CutPrefix(rest, "]")
		return section, rest, ok
	}
	var name []byte
	for i := 0; i < len(rest)-1 && rest[i] != '\n'; i++ {
		switch rest[i] {
		case '"':
			return section + "." + string(name), rest[i+2:], rest[i+1] == ']'
		case '\\':
			i++
		}
		name = append(name, rest[i])
	}
	return "", "", false
}

func cutValue(text string) (value, rest string, ok bool) {
	if rest, ok = strings.CutPrefix(text, "="); !ok {
		return "true", text, strings.IndexAny(text, "\n#;") == 0
	}
	var kept []byte
	quoted, end := false, 0 // end leaves out trailing space
	for i := 0; i < len(rest); i++ {
		switch c := rest[i]; {
		case c == '\n', !quoted && (c == '#' || c == ';'):
			return string(kept[:end]), rest[i:], !quoted
		case c == '"':
			quoted, end = !quoted, len(kept)
		case c == '\\':
			i++ // The text ends in a newline, so there is a next byte.
			if known := strings.IndexByte(`ntb"\`, rest[i]); known >= 0 {
				kept = append(kept, "\n\t\b\"\\"[known])
			} else if rest[i] != '\n' {
				return "", "", false
			}
			end = len(kept)
		case quoted || c != ' ' && c != '\t':
			kept = append(kept, c)
			end = len(kept)
		case len(kept) > 0:
			kept = append(kept, c)
		}
	}
	return string(kept[:end]), "", !quoted
}
