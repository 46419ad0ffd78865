// Package redact finds the credentials in settings files. It is pure, and init imports it.
//
// A credential is recognised by its position: in a URL, or under a name such as
// "password". A secret under an innocent name is not found.
package redact

import (
	"slices"
	"strings"
)

// Placeholder stands where a secret was.
const Placeholder = "cordon-placeholder"

// A Format is the syntax of a settings file.
type Format int

const (
	// Lines has a setting on each line, as INI, YAML, JSON, npmrc and apt.conf do.
	Lines Format = iota
	// Shell is a script.
	Shell
	// Git is git's config.
	Git
	// XML is the settings of Maven or NuGet.
	XML
	// Logins holds nothing but credentials, as netrc does.
	Logins
)

// A span is the place of a secret in a text.
type span struct {
	start, end int
	// tail counts the bytes after end that mean nothing without the secret, as a URL's "@".
	tail int
}

// GitConfig replaces the secret part of each credential in a git config with Placeholder.
// The lines stay in their order, and those with no credential stay as they are.
func GitConfig(text string) string { return replace(text, find(Git, text)) }

// URLs replaces the logins in the URLs of any text with Placeholder.
func URLs(text string) string { return replace(text, urlSecrets(text)) }

func replace(text string, secrets []span) string {
	var out strings.Builder
	at := 0
	for _, s := range secrets {
		out.WriteString(text[at:s.start])
		out.WriteString(Placeholder)
		at = s.end
	}
	return out.String() + text[at:]
}

// Omit returns text without its credentials: a URL loses its login, and a secret setting
// becomes empty. A placeholder would be sent, and refused where no login is needed.
func Omit(format Format, text string) string {
	var out strings.Builder
	at := 0
	for _, s := range find(format, text) {
		out.WriteString(text[at:s.start])
		at = s.end + s.tail
	}
	return out.String() + text[at:]
}

// find returns the secrets of text, in order and apart from each other.
func find(format Format, text string) []span {
	var found []span
	switch format {
	case Logins:
		return []span{{end: len(text)}}
	case Git:
		found = gitSecrets(text)
	case XML:
		found = xmlSecrets(text)
	case Lines, Shell:
	}
	found = slices.Concat(found, urlSecrets(text), namedSecrets(format, text))
	slices.SortStableFunc(found, func(a, b span) int { return a.start - b.start })
	var merged []span
	for _, s := range found {
		last := len(merged) - 1
		switch {
		case s.start >= s.end, format != Git && isReference(text[s.start:s.end]):
		case last < 0 || s.start >= merged[last].end+merged[last].tail:
			merged = append(merged, s)
		case s.end > merged[last].end:
			merged[last].end, merged[last].tail = s.end, s.tail
		}
	}
	return merged
}

// isReference reports whether a value only names the variable that has the secret, as
// "${NPM_TOKEN}" does. A login may have a user's name before it.
func isReference(value string) bool {
	if user, password, ok := strings.Cut(value, ":"); ok && len(user) < 20 {
		value = password
	}
	name, ok := strings.CutPrefix(value, "$")
	if strings.HasPrefix(name, "{") && strings.HasSuffix(name, "}") {
		return ok && skip(name, 1, isNameByte) == len(name)-1
	}
	return ok && name == strings.ToUpper(name) && skip(name, 0, isNameByte) == len(name)
}

// skip returns the first index from at on whose byte does not match.
func skip(text string, at int, matches func(byte) bool) int {
	for at < len(text) && matches(text[at]) {
		at++
	}
	return at
}

// until returns the first index from at on that has one of stops, or else the end of text.
func until(text string, at int, stops string) int {
	return skip(text, at, func(c byte) bool { return strings.IndexByte(stops, c) < 0 })
}

func isBlank(c byte) bool { return c == ' ' || c == '\t' }
func isQuote(c byte) bool { return c == '"' || c == '\'' }
func isUpper(c byte) bool { return 'A' <= c && c <= 'Z' }
func isLower(c byte) bool { return 'a' <= c && c <= 'z' }
func isDigit(c byte) bool { return '0' <= c && c <= '9' }

func isNameByte(c byte) bool {
	return isUpper(c) || isLower(c) || isDigit(c) || c == '_' || c == '-' || c == '.'
}
