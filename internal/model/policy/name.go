package policy

import (
	"errors"
	"fmt"
	"strconv"
	"strings"
	"unicode/utf8"

	"golang.org/x/net/idna"
)

const (
	maxNameLen  = 253
	maxLabelLen = 63
	localhost   = "localhost"
)

// CanonicalName returns the one spelling of a host name that rules and traffic
// share: lower-case ASCII with no trailing dot. Whatever a resolver might read
// as an address is refused, so a name can never stand for a literal.
func CanonicalName(name string) (string, error) {
	canonical, err := canonicalName(name)
	if err != nil {
		return "", fmt.Errorf("host name %s: %w", quote(name), err)
	}
	return canonical, nil
}

// ParseName is CanonicalName for a name that a person wrote, which may be an
// international one. It is not for traffic: a server might not convert a name as
// this does, and would then serve a host that was not checked.
func ParseName(name string) (string, error) {
	canonical, err := parseName(name)
	if err != nil {
		return "", fmt.Errorf("host name %s: %w", quote(name), err)
	}
	return canonical, nil
}

func parseName(name string) (string, error) {
	if !strings.ContainsFunc(name, func(c rune) bool { return c >= utf8.RuneSelf }) {
		return canonicalName(name)
	}
	// These are the options of browsers (the WHATWG URL standard).
	ascii, err := idna.New(idna.MapForLookup(), idna.BidiRule(), idna.StrictDomainName(false), idna.CheckHyphens(false)).ToASCII(name)
	if err != nil || !utf8.ValidString(name) {
		return "", errors.New("the name is not a valid international name; check its spelling, or write its xn-- form")
	}
	return canonicalName(ascii)
}

func canonicalName(name string) (string, error) {
	name = strings.TrimSuffix(name, ".")
	switch {
	case name == "":
		return "", errors.New("the name is empty; write one such as example.com")
	case len(name) > maxNameLen:
		return "", fmt.Errorf("the name is too long; use at most %d characters", maxNameLen)
	case name[0] == '-':
		return "", errors.New("a name cannot start with a hyphen; write one such as example.com")
	}
	// Characters are checked before case is folded, because Unicode folds the
	// Kelvin sign to an ASCII k.
	for _, c := range name {
		switch {
		case c >= utf8.RuneSelf:
			return "", errors.New("the name is not ASCII; write an international name in its xn-- form")
		case 'a' <= c && c <= 'z', 'A' <= c && c <= 'Z', '0' <= c && c <= '9', c == '-', c == '_', c == '.':
		default:
			return "", fmt.Errorf("a name cannot contain %q; use letters, digits, hyphens, underscores and dots", c)
		}
	}
	name = strings.ToLower(name)
	var last string
	for last = range strings.SplitSeq(name, ".") {
		if last == "" {
			return "", errors.New("the name has an empty label; remove the extra dot")
		}
		if len(last) > maxLabelLen {
			return "", fmt.Errorf("a label is too long; use at most %d characters between dots", maxLabelLen)
		}
	}
	if isNumber(last) {
		return "", errors.New("a name cannot end in a number; write an address as four decimal numbers, such as 192.0.2.7")
	}
	return name, nil
}

// isNumber reports whether inet_aton or a URL parser would take a lower-case
// label for part of an IPv4 address.
func isNumber(label string) bool {
	if hex, ok := strings.CutPrefix(label, "0x"); ok {
		return strings.Trim(hex, "0123456789abcdef") == ""
	}
	return isDigits(label)
}

func isDigits(s string) bool {
	for i := range len(s) {
		if s[i] < '0' || s[i] > '9' {
			return false
		}
	}
	return s != ""
}

// quote makes untrusted text safe and short enough for a message.
func quote(s string) string {
	const limit = 300
	if len(s) > limit {
		return strconv.QuoteToASCII(s[:limit]) + "..."
	}
	return strconv.QuoteToASCII(s)
}
