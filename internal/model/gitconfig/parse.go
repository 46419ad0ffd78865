// Package gitconfig parses git's config files, and says where git looks for them. It is pure.
package gitconfig

import (
	"fmt"
	"strings"
)

const (
	maxSectionBytes = 1024
	maxSettings     = 1 << 16
)

// Setting is one variable of a config file. Only the middle of its key, as in
// "submodule.Name.path", keeps its case.
type Setting struct{ Key, Value string }

// Parse returns the variables of a config file in their order. It names a
// bad line by its number alone, since its text may be a secret.
func Parse(text string) (settings []Setting, err error) {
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
		if !ok || len(section) > maxSectionBytes || len(settings) > maxSettings {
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
