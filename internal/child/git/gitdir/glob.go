package gitdir

import (
	"regexp"
	"strings"
)

// Glob returns a function that matches whole paths against one of git's wildcard
// patterns, in which only ** crosses a slash. A malformed pattern matches nothing.
func Glob(pattern string, ignoreCase bool) func(name string) bool {
	var expr strings.Builder
	if ignoreCase {
		expr.WriteString("(?i)")
	}
	expr.WriteString("(?s)^")
	for rest := pattern; rest != ""; {
		atStart := rest == pattern || pattern[len(pattern)-len(rest)-1] == '/'
		piece, length := regexp.QuoteMeta(rest[:1]), 1
		switch stars := len(rest) - len(strings.TrimLeft(rest, "*")); {
		case stars > 1 && atStart && stars == len(rest):
			piece, length = ".*", stars
		case stars > 1 && atStart && rest[stars] == '/':
			piece, length = "(?:.*/)?", stars+1
		case stars > 0:
			piece, length = "[^/]*", stars
		case rest[0] == '?':
			piece = "[^/]"
		case rest[0] == '\\' && len(rest) > 1:
			piece, length = regexp.QuoteMeta(rest[1:2]), 2
		case rest[0] == '[':
			piece, length = globClass(rest)
		}
		expr.WriteString(piece)
		rest = rest[length:]
	}
	compiled, err := regexp.Compile(expr.String() + "$")
	if err != nil {
		return func(string) bool { return false }
	}
	return compiled.MatchString
}

// globClass translates the bracket expression that text begins with, and returns
// its length in text.
func globClass(text string) (class string, length int) {
	class, start := "[", 1
	if strings.HasPrefix(text, "[!") || strings.HasPrefix(text, "[^") {
		class, start = "[^/", 2
	}
	for i := start; i < len(text); i++ {
		switch end := strings.Index(text[i:], ":]"); {
		case text[i] == ']' && i > start:
			return class + "]", i + 1
		case strings.HasPrefix(text[i:], "[:") && end > 0:
			class, i = class+text[i:i+end+2], i+end+1
		case text[i] == '\\' && i+1 < len(text):
			i++
			class += strings.ReplaceAll(regexp.QuoteMeta(text[i:i+1]), "-", `\-`)
		default:
			class += regexp.QuoteMeta(text[i : i+1])
		}
	}
	return "(", len(text) // It does not compile.
}

// EscapeGlob returns a pattern that matches only name.
func EscapeGlob(name string) string {
	return strings.NewReplacer(`\`, `\\`, "*", `\*`, "?", `\?`, "[", `\[`).Replace(name)
}
