package route

import (
	"cmp"
	"fmt"
	"maps"
	"net/textproto"
	"regexp"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/scope"
)

// maxHeaders bounds those of one header rule, which have at most MaxSecretBytes in all.
const maxHeaders = 32

// credentialName matches the headers whose values are taken for secrets. To mask the others, such
// as a media type or a version, would garble replies.
var credentialName = regexp.MustCompile(`(?i)auth|key|token|secret|pass|cookie|session|signature|credential`)

// NormalizeHeaders returns a header rule's headers by their canonical names. Its errors quote no value.
func NormalizeHeaders(problems *errdefs.Problems, field string, headers map[string]string) map[string]string {
	if len(headers) > maxHeaders {
		problems.Addf(field, "%d headers; at most %d", len(headers), maxHeaders)
		return headers
	}
	canonical, size := map[string]string{}, 0
	for _, given := range slices.Sorted(maps.Keys(headers)) {
		name, value := textproto.CanonicalMIMEHeaderKey(given), strings.Trim(headers[given], " \t")
		if _, twice := canonical[name]; !checkHeaderName(problems, field, name) {
			continue
		} else if twice {
			problems.Addf(field, "%.80s is given twice", name)
		} else if strings.ContainsFunc(value, scope.IsControl) {
			problems.Addf(field, "the value of %.80s must be one line, with no control characters", name)
		}
		canonical[name], size = value, size+len(name)+len(value)
	}
	if size > MaxSecretBytes {
		problems.Addf(field, "%d bytes; at most %d in all", size, MaxSecretBytes)
	}
	return canonical
}

func checkHeaderName(problems *errdefs.Problems, field, canonical string) bool {
	reserved := []string{
		"Host", "Connection", "Content-Length", "Content-Encoding", "Transfer-Encoding", "Accept-Encoding", "Expect",
		"Keep-Alive", "Proxy-Connection", "Te", "Trailer", "Upgrade",
	}
	switch {
	case !scope.IsToken(canonical):
		// Not quoted: it may be a whole header line, with the secret in it.
		problems.Addf(field, "give only a header's name, such as x-api-key")
	case slices.Contains(reserved, canonical):
		problems.Addf(field, "%s is part of HTTP itself, and cannot carry a secret", canonical)
	default:
		return true
	}
	return false
}

// HeaderSecrets returns the credentials among a header rule's values, without their schemes.
func (r *Route) HeaderSecrets() (secrets []string) {
	for name, value := range r.Headers {
		if _, token, hasScheme := strings.Cut(string(value), " "); hasScheme && strings.HasSuffix(name, "Authorization") {
			secrets = append(secrets, token)
		} else if credentialName.MatchString(name) {
			secrets = append(secrets, string(value))
		}
	}
	return secrets
}

// MergeHeaders returns what some header rules set on a request to t. Where two
// have the same header, the one with the narrower host wins, and then the first by name.
func MergeHeaders(rules []*Route, t policy.Target) map[string]Secret {
	narrowness := func(r *Route) (most int) {
		for _, rule := range r.Rules {
			if rule.Reaches(t) {
				most = max(most, len(strings.TrimPrefix(rule.Host(), "*.")))
			}
		}
		return most
	}
	merged := map[string]Secret{}
	for _, r := range slices.SortedFunc(slices.Values(rules), func(a, b *Route) int {
		return cmp.Or(cmp.Compare(narrowness(a), narrowness(b)), cmp.Compare(b.Name, a.Name))
	}) {
		maps.Copy(merged, r.Headers)
	}
	return merged
}

// Vacancy returns what holds place i among a sandbox's routes once its secret has been removed.
// The others keep their places, since their counters are found by those.
func Vacancy(i int) Route { return Route{Name: fmt.Sprint(vacantPrefix, i)} }

// vacantPrefix begins no valid name.
const vacantPrefix = "_vacant-"

// IsVacant reports whether r is a Vacancy.
func (r *Route) IsVacant() bool { return strings.HasPrefix(r.Name, vacantPrefix) }

// IsReplaceable reports whether r goes when the sandbox's policy is replaced.
func (r *Route) IsReplaceable() bool {
	return r.AtRealAddress() && !r.Operator && r.Login == nil && r.Git == nil
}
