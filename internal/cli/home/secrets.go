package home

import (
	"fmt"
	"path"
	"regexp"
	"slices"
	"strings"
	"sync"
	"unicode"

	"github.com/cordon/cordon/internal/model/redact"
)

// minSecretBytes is the length below which a secret would be found in innocent text.
const minSecretBytes = 8

// vendorToken matches the tokens that their shape gives away.
var vendorToken = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`\b(?:(?:gh[pousr]_|github_pat_|glpat-|sk-|[sr]k_live_|xox[a-z]-|xapp-|npm_|pypi-|hf_|AIza|ya29\.|dckr_pat_|lin_api_|ntn_|gsk_|xai-)[\w-]{20,}` +
		`|A[KS]IA[A-Z0-9]{16}|eyJ[\w-]{8,}\.[\w-]{8,}\.[\w-]{8,})`)
})

// namedValue matches a name and its value in running text: NAME=VALUE, NAME: VALUE or --NAME VALUE.
var namedValue = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(?:([\w.-]+)["']?[ \t]*[=:][ \t]*|(--[\w-]+)[ \t]+)["']?(?:(?:Bearer|Basic|token) )?([^\s"'&;,<>$(){}` + "`" + `]+)`)
})

// reference matches a value that only names a variable, as agents' settings write that.
var reference = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`^(?:Bearer )?(?:\$\{\w+\}|\$[A-Z_][A-Z0-9_]*|\{env:\w+\})$`)
})

// userFlag matches a user and a password on a command line, as curl takes them.
var userFlag = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`((?:^|\s)(?:-u|-[a-zA-Z]*[uU][ \t]+|--(?:proxy-)?user[ \t=]+)["']?)([\w.@+\\-]+):([^\s"'$<{` + "`" + `][^\s"'` + "`" + `]*)`)
})

// passwordFlag matches a password after -p, for the programs that take one so.
var passwordFlag = sync.OnceValue(func() *regexp.Regexp {
	return regexp.MustCompile(`(\b(?:(?:mysql|mariadb)[^\n|;&]*? -p|sshpass -p ?)["']?)[^\s"'$<{` + "`" + `][^\s"'` + "`" + `]*`)
})

// redactFlags replaces the passwords that command lines in text have after a short flag.
func redactFlags(text string) string {
	text = passwordFlag().ReplaceAllString(text, "${1}"+redact.Placeholder)
	return userFlag().ReplaceAllStringFunc(text, func(match string) string {
		parts := userFlag().FindStringSubmatch(match)
		// Docker's -u takes a user and a group.
		if parts[2] == parts[3] || isNumber(parts[2]+parts[3]) {
			return match
		}
		return parts[1] + parts[2] + ":" + redact.Placeholder
	})
}

func isNumber(text string) bool { return strings.Trim(text, "0123456789") == "" }

// withoutApprovals removes the commands that Codex and Gemini have saved as always allowed. They are as the
// user typed them, passwords included, and in the sandbox no command needs approval.
func withoutApprovals(name string, text []byte) []byte {
	switch {
	case strings.HasSuffix(name, "/policies/auto-saved.toml"):
		return []byte{}
	case path.Ext(name) == ".rules":
		return regexp.MustCompile(`(?m)^prefix_rule\(pattern=\[.*\], decision="allow"\)$`).ReplaceAll(text, []byte("# An approval is left out."))
	}
	return text
}

// IsSecret reports whether a setting, a variable or a header seems to be a credential, by its name or its value.
func IsSecret(name, value string) bool {
	if value == "" || reference().MatchString(value) {
		return false
	}
	return redact.IsSecretName(name) || hasRandomWord(value) || vendorToken().MatchString(value) ||
		redact.Omit(redact.Shell, value) != value || redactNamed(value) != value
}

// hasRandomWord reports whether text has a long run of both letters and digits.
func hasRandomWord(text string) bool {
	const minRandom = 20
	return slices.ContainsFunc(strings.FieldsFunc(text, func(r rune) bool { return r > unicode.MaxASCII || !unicode.IsLetter(r) && !unicode.IsDigit(r) }),
		func(word string) bool {
			return len(word) >= minRandom && strings.ContainsFunc(word, unicode.IsDigit) && strings.ContainsFunc(word, unicode.IsLetter)
		})
}

// redactNamed replaces each value in text that has a secret's name, and is neither a word nor code.
func redactNamed(text string) string {
	return namedValue().ReplaceAllStringFunc(text, func(match string) string {
		parts := namedValue().FindStringSubmatch(match)
		value := parts[3]
		if !redact.IsSecretName(parts[1] + parts[2]) {
			// The value may be a URL with a query.
			return strings.TrimSuffix(match, value) + redactNamed(value)
		}
		isMixed := strings.ContainsFunc(value, unicode.IsDigit) && strings.ContainsFunc(value, unicode.IsLetter)
		// In code, a plain "key" is seldom a credential, and a dot or a slash marks an expression or a path.
		name := strings.ToLower(parts[1] + parts[2])
		isCode := strings.ContainsAny(strings.TrimSuffix(value, "."), "[]./") || strings.HasSuffix(name, "key") && !strings.Contains(name, "api")
		if len(value) < minSecretBytes || !isMixed || isCode && !hasRandomWord(value) {
			return match
		}
		return strings.TrimSuffix(match, value) + redact.Placeholder
	})
}

// A scrubber takes the user's secrets out of what is copied to a home.
type scrubber struct {
	// known are secrets that the user is known to have.
	known []string
}

// isSecretFile reports whether a file is there to hold credentials.
func isSecretFile(name string, text []byte) bool {
	for _, pattern := range []string{
		".env", ".env.*", "*.env", ".envrc", ".netrc", ".npmrc", ".pypirc", ".git-credentials", "*.key", "*.p12", "*.pfx", "id_rsa", "id_ecdsa", "id_ed25519",
		"*credentials", "*credentials*.json", "auth.json", "token", ".token", "token*.json", "*secret*.json", "secrets.*", "*cookies*",
	} {
		if ok, _ := path.Match(pattern, strings.ToLower(path.Base(name))); ok && !strings.HasSuffix(name, ".example") && path.Ext(name) != ".md" {
			return true
		}
	}
	return strings.Contains(string(text), "PRIVATE KEY-----\n")
}

// text returns instructions or a script with a placeholder for each secret.
func (s scrubber) text(text string) string {
	for _, secret := range s.known {
		if len(secret) >= minSecretBytes {
			text = strings.ReplaceAll(text, secret, redact.Placeholder)
		}
	}
	if strings.ContainsRune(text, 0) {
		return text
	}
	return redactNamed(redactFlags(redact.URLs(vendorToken().ReplaceAllString(text, redact.Placeholder))))
}

func (s scrubber) isSecret(name, value string) bool {
	return IsSecret(name, value) || s.text(value) != value
}

// settings returns settings without the values that may be secret, and the names of those. An MCP
// server that would lose a value is left out whole, since it could not start.
func (s scrubber) settings(settings Settings, parent string) (kept Settings, dropped []string) {
	kept = Settings{}
	for key, value := range settings {
		value, lost := s.value(value, parent, key)
		isServer := slices.Contains([]string{"mcpServers", "mcp_servers", "mcp"}, parent)
		switch {
		case s.text(key) != key:
			dropped = append(dropped, "*")
		case lost != nil && (isServer || value == nil):
			dropped = append(dropped, key)
		default:
			kept[key] = value
			for _, name := range lost {
				// A list's loss is a count, which starts with a space.
				if name != "" && name[0] != ' ' {
					name = "." + name
				}
				dropped = append(dropped, key+name)
			}
		}
	}
	slices.Sort(dropped)
	return kept, slices.Compact(dropped)
}

// variables returns the members of env that match a pattern and are no secret, and the names of the others.
func (s scrubber) variables(env any, patterns []string) (kept Settings, others []string) {
	all, _ := env.(Settings)
	kept = Settings{}
	for name, value := range all {
		text := fmt.Sprint(value)
		isWanted := slices.ContainsFunc(patterns, func(pattern string) bool { ok, _ := path.Match(pattern, name); return ok })
		if isWanted && !s.isSecret(name, text) {
			kept[name] = value
		} else {
			others = append(others, s.text(name))
		}
	}
	slices.Sort(others)
	return kept, others
}

// value is settings for the value of one key. If all of it is dropped, it returns nil and one name, "".
func (s scrubber) value(value any, parent, key string) (kept any, dropped []string) {
	switch value := value.(type) {
	case Settings:
		return s.settings(value, key)
	case []any:
		return s.list(value, parent, key)
	case bool, nil:
		return value, nil
	case string:
		if s.isSecret(key, value) && !isVariableName(key) || holdsAnything(parent) && !isPlain(key, value) {
			return nil, []string{""}
		}
	default:
		if holdsAnything(parent) && (IsSecret(key, fmt.Sprint(value)) || !isPlain(key, fmt.Sprint(value))) {
			return nil, []string{""}
		}
	}
	return value, nil
}

// list drops the items that have a secret. A command line that has one is dropped whole.
func (s scrubber) list(items []any, parent, key string) (kept any, dropped []string) {
	if line := fmt.Sprintln(items...); (key == "args" || key == "command" || key == "notify") && s.isSecret("", line) {
		return nil, []string{""}
	}
	clean := []any{}
	for _, item := range items {
		if item, lost := s.value(item, parent, key); lost == nil {
			clean = append(clean, item)
		}
	}
	if len(clean) < len(items) {
		dropped = []string{fmt.Sprintf(" (%d of its %d entries)", len(items)-len(clean), len(items))}
	}
	return clean, dropped
}

// isVariableName reports whether a setting names the variable that has a secret.
func isVariableName(key string) bool { return key == "env_key" || strings.HasSuffix(key, "env_var") }

// holdsAnything reports whether an object's members are variables or headers. Their names are the
// user's choice, and so prove nothing.
func holdsAnything(key string) bool {
	return slices.Contains([]string{"env", "environment", "set", "headers", "http_headers", "query_params"}, key)
}

// isPlain reports whether a variable or a header is plainly no secret.
func isPlain(name, value string) bool {
	// A longer number may be a PIN, unless its name says what it counts.
	const longestNumber = 3
	kind := strings.ToUpper(name[strings.LastIndexAny(name, "_-")+1:])
	isCount := slices.Contains([]string{"PORT", "TIMEOUT", "MS", "SEC", "SECONDS", "TTL", "INTERVAL", "SIZE", "BYTES", "LENGTH", "LIMIT", "TOKENS"}, kind)
	return isNumber(value) && (len(value) <= longestNumber || isCount) || value == "true" || value == "false" || reference().MatchString(value) ||
		slices.Contains([]string{"ENV", "LEVEL", "MODE", "MODEL", "TYPE", "ACCEPT", "PATH", "DIR", "HOME", "REGION", "LANG", "TZ"}, kind)
}
