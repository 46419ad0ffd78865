// Package scope says which HTTP requests a route, a secret or a rule covers, by method and
// path, and refuses paths that servers read in different ways. It is pure.
package scope

import (
	"errors"
	"fmt"
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/errdefs"
)

const (
	maxScopeEntries = 64
	maxPatternBytes = 512
	// encodedSlash is the one escape that a pattern has, for a slash within a segment.
	encodedSlash  = "%2F"
	maxTokenBytes = 256
	// maxDecodings is how many layers of percent-encoding are looked through.
	maxDecodings = 3
)

// A Scope lists the requests that may pass. An empty list permits all.
type Scope struct {
	Methods []string `json:"methods,omitempty"`
	Paths   []string `json:"paths,omitempty"`
}

// Normalize makes s canonical. field ends in a dot.
func (s *Scope) Normalize(problems *errdefs.Problems, field string) {
	if len(s.Methods) > maxScopeEntries || len(s.Paths) > maxScopeEntries {
		problems.Addf(strings.TrimSuffix(field, "."), "at most %d methods and as many paths", maxScopeEntries)
		return
	}
	s.Methods = slices.Clone(s.Methods)
	for i, method := range s.Methods {
		s.Methods[i] = strings.ToUpper(method)
		if err := checkMethod(method); err != nil {
			problems.Addf(fmt.Sprintf("%smethods[%d]", field, i), "%w", err)
		}
	}
	for i, pattern := range s.Paths {
		if err := checkPattern(pattern); err != nil {
			problems.Addf(fmt.Sprintf("%spaths[%d]", field, i), "%.80q: %w", pattern, err)
		}
	}
}

func checkMethod(method string) error {
	if !IsToken(method) || strings.ContainsAny(method, "*|+") {
		return fmt.Errorf("%.40q is not one HTTP method; list each, or none for all", method)
	}
	if !(Scope{}).PermitsMethod(method) {
		return fmt.Errorf("%s never passes, since it could show a secret or lead to another host", strings.ToUpper(method))
	}
	// Servers have methods of their own, but a slip in a deny rule would leave the real one open.
	letters := func(word string) string { return string(slices.Sorted(slices.Values([]byte(strings.ToUpper(word))))) }
	for _, usual := range []string{"GET", "HEAD", "POST", "PUT", "PATCH", "DELETE", "OPTIONS"} {
		for i := range len(usual) + 1 {
			if less := usual[:i] + usual[min(i+1, len(usual)):]; letters(method) == letters(less) && !strings.EqualFold(method, usual) {
				return fmt.Errorf("%s is not an HTTP method; did you mean %s?", method, usual)
			}
		}
	}
	return nil
}

func checkPattern(pattern string) error {
	switch {
	case !strings.HasPrefix(pattern, "/") || len(pattern) > maxPatternBytes:
		return fmt.Errorf("start it with a slash, and use at most %d bytes", maxPatternBytes)
	case strings.ContainsAny(strings.ReplaceAll(pattern, encodedSlash, ""), `?#%[\`):
		return errors.New("write the path alone and decoded, with no query; only *, /** and %2F are special")
	case strings.Contains(strings.Replace(pattern+"/", "/**/", "/", 1), "**"):
		return errors.New("** must be a whole segment, and can be used once")
	}
	return CheckPath(pattern)
}

// PermitsMethod reports whether a request's method is within s.
func (s Scope) PermitsMethod(method string) bool {
	switch strings.ToUpper(method) {
	case "CONNECT", "TRACE", "TRACK":
		return false
	}
	return len(s.Methods) == 0 || slices.Contains(s.Methods, method)
}

// PermitsPath reports whether an escaped path that CheckPath accepts is within s.
// Servers differ on whether an encoded slash divides segments, so one pattern
// has to match either way.
func (s Scope) PermitsPath(escaped string) bool {
	if len(s.Paths) == 0 {
		return true
	}
	segments := segmentsOf(escaped)
	divided := strings.Split(strings.ReplaceAll(decode(strings.TrimPrefix(escaped, "/")), `\`, "/"), "/")
	return slices.ContainsFunc(s.Paths, func(pattern string) bool {
		return matches(pattern, segments) && matches(strings.ReplaceAll(pattern, encodedSlash, "/"), divided)
	})
}

// segmentsOf divides a path at its plain slashes, and decodes each segment once.
func segmentsOf(escaped string) []string {
	segments := strings.Split(strings.TrimPrefix(escaped, "/"), "/")
	for i, segment := range segments {
		segments[i] = unescape(segment)
	}
	return segments
}

func matches(pattern string, segments []string) bool {
	wanted := strings.Split(pattern[1:], "/")
	for i, want := range wanted {
		if after := len(wanted) - i - 1; want == "**" && after == 0 {
			return true
		} else if want == "**" {
			skipped := segments[:max(0, len(segments)-after)]
			if segments = segments[len(skipped):]; slices.ContainsFunc(skipped, endsEarly) {
				return false
			}
			continue
		}
		if len(segments) == 0 {
			return false
		}
		if strings.Contains(want, "*") && endsEarly(segments[0]) {
			return false
		}
		if ok, _ := path.Match(strings.ReplaceAll(want, encodedSlash, "/"), segments[0]); !ok { // checkPattern leaves no way to be malformed
			return false
		}
		segments = segments[1:]
	}
	return len(segments) == 0
}

// endsEarly reports whether a server that drops parameters, or decodes twice, would end a
// segment early, so that "/admin;.git" passed for "/*.git".
func endsEarly(segment string) bool { return strings.ContainsAny(segment, ";?#") }

// CheckPath refuses an escaped path that some server would resolve to a place
// above the one that it seems to name.
func CheckPath(escaped string) error {
	if _, err := url.PathUnescape(escaped); err != nil || strings.Contains(escaped, "#") {
		return errors.New("the path is not properly escaped")
	}
	decoded := decode(escaped)
	if unescape(decoded) != decoded {
		return errors.New("the path is escaped too many times")
	}
	if strings.ContainsFunc(decoded, IsControl) {
		return errors.New("the path has a control character")
	}
	for segment := range strings.FieldsFuncSeq(decoded, func(r rune) bool { return r == '/' || r == '\\' }) {
		if end := strings.IndexAny(segment, ";?#"); end >= 0 {
			segment = segment[:end]
		}
		if segment = strings.TrimSpace(segment); segment == "." || segment == ".." {
			return errors.New(`the path has a "." or ".." segment`)
		}
	}
	return nil
}

func decode(text string) string {
	for range maxDecodings {
		text = unescape(text)
	}
	return text
}

// unescape leaves a stray percent sign as it is, as lenient servers do.
func unescape(text string) string {
	if !strings.Contains(text, "%") {
		return text
	}
	var out strings.Builder
	for i := 0; i < len(text); i++ {
		if text[i] == '%' && i+3 <= len(text) {
			if plain, err := url.PathUnescape(text[i : i+3]); err == nil {
				out.WriteString(plain)
				i += 2
				continue
			}
		}
		out.WriteByte(text[i])
	}
	return out.String()
}

// IsControl reports whether r is an ASCII control character.
func IsControl(r rune) bool { return r < ' ' || r == 0x7f }

// IsToken reports whether text can be an HTTP method or a header's name.
func IsToken(text string) bool {
	return text != "" && len(text) <= maxTokenBytes && !strings.ContainsFunc(text, func(r rune) bool {
		return r <= ' ' || r > '~' || strings.ContainsRune(`"(),/:;<=>?@[\]{}`, r)
	})
}
