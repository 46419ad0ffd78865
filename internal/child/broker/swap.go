package broker

import (
	"encoding/base64"
	"net/http"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/redact"
	"github.com/cordon/cordon/internal/model/route"
)

// A swap puts one secret into a request.
type swap struct {
	*endpoint
	// secret takes the place of placeholder, unless the endpoint has a header to set outright.
	placeholder, secret string
}

// placeholderIn returns the secret's placeholder if a request's headers have it. The only secret of
// a host also answers to the text that stands for it in the workspace's files.
func (e *endpoint) placeholderIn(h http.Header, isOnly bool) string {
	for _, placeholder := range []string{e.Placeholder, redact.Placeholder} {
		for name, values := range h {
			if takesSecret(name) && slices.ContainsFunc(values, func(value string) bool {
				login, _ := basicLogin(name, value)
				return strings.Contains(value, placeholder) || strings.Contains(login, placeholder)
			}) {
				return placeholder
			}
		}
		if !isOnly {
			break
		}
	}
	return ""
}

// takesSecret reports whether a secret may go in a header. Those left out never carry a
// credential, and servers log them, store them, or echo them in forms that masking would miss.
func takesSecret(header string) bool {
	return !slices.Contains([]string{"Origin", "Referer", "User-Agent", "Range", "Upgrade", "Connection"}, header) &&
		!slices.ContainsFunc([]string{"Accept", "Content-", "Access-Control-", "If-"}, func(prefix string) bool { return strings.HasPrefix(header, prefix) })
}

// basicLogin returns the USER:PASSWORD in a header of HTTP Basic authentication.
func basicLogin(header, value string) (string, bool) {
	scheme, encoded, _ := strings.Cut(value, " ")
	if header != "Authorization" || !strings.EqualFold(scheme, "Basic") {
		return "", false
	}
	login, err := base64.RawStdEncoding.DecodeString(strings.TrimRight(strings.TrimSpace(encoded), "="))
	return string(login), err == nil
}

// apply changes a request's headers, and returns the new spellings of the secret that it has made.
func (s swap) apply(h http.Header) (spellings []string) {
	if s.Header != "" {
		r := s.Route
		r.Secret = route.Secret(s.secret)
		replaceHeader(h, s.Header, r.Credential())
		return r.Spellings()
	}
	for name, values := range h {
		if !takesSecret(name) {
			continue
		}
		for i, value := range values {
			if login, ok := basicLogin(name, value); ok && strings.Contains(login, s.placeholder) {
				encoded := base64.StdEncoding.EncodeToString([]byte(strings.ReplaceAll(login, s.placeholder, s.secret)))
				values[i], spellings = "Basic "+encoded, append(spellings, strings.TrimRight(encoded, "="))
			} else {
				values[i] = strings.ReplaceAll(value, s.placeholder, s.secret)
			}
		}
	}
	return spellings
}

func replaceHeader(h http.Header, name, value string) {
	dropHeaders(h, func(other string) bool { return strings.EqualFold(other, strings.ReplaceAll(name, "_", "-")) })
	h.Set(name, value)
}
