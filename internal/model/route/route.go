// Package route says what a route is: one HTTPS upstream, the credential that it
// gets, and the requests that may go there. It is pure, and shared by the spec,
// the operator's config and the broker, so that the three cannot disagree.
package route

import (
	"cmp"
	"encoding/base64"
	"errors"
	"fmt"
	"net/netip"
	"net/textproto"
	"net/url"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/gitremote"
	"github.com/cordon/cordon/internal/model/login"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/scope"
)

// Bounds on a sandbox's routes and secrets, which together fit in one message to its gateway.
const (
	MaxRoutes  = 32
	MaxCABytes = 512 << 10
	// MaxTotalCABytes bounds the certificates of all the routes together.
	MaxTotalCABytes = 4 << 20

	maxURLBytes  = 2048
	maxNameBytes = 256
)

// Form is how a secret is written in its header.
type Form string

// The forms. The API's SecretForm describes them.
const (
	Raw    Form = "raw"
	Bearer Form = "bearer"
	Basic  Form = "basic"
)

// Upstream is where a route leads, and how its secret travels there. Whoever can
// choose any part of it can learn the secret.
type Upstream struct {
	URL      string `json:"url"`
	Header   string `json:"header"`
	Form     Form   `json:"form"`
	Username string `json:"username,omitempty"`
}

// A Route is an upstream with its secret and its limits, checked and ready to be served.
// One with Rules is a secret at its hosts' real addresses, and has a URL only if it is the operator's.
type Route struct {
	Name string `json:"name"`
	Upstream
	Secret Secret `json:"secret"`
	// CA holds the PEM certificates to trust, or nothing for the host's.
	CA []byte `json:"ca,omitempty"`
	// A request must be within all of the Scopes.
	Scopes    []scope.Scope `json:"scopes,omitempty"`
	MaxTokens uint64        `json:"maxTokens,omitempty"`
	// RewriteURLs has links to URL in replies lead through the route.
	RewriteURLs bool `json:"rewriteUrls,omitempty"`
	// Private lifts the address guard, beside the grants of the sandbox's policy.
	Private []netip.Prefix `json:"private,omitempty"`
	// Operator is set if the operator chose the upstream and the secret.
	Operator bool `json:"operator,omitempty"`
	// Withdrawn is set once the operator no longer grants it. It has no secret then.
	Withdrawn bool `json:"withdrawn,omitempty"`

	// Rules name the requests that get the secret.
	Rules []policy.Rule `json:"rules,omitempty"`
	// Placeholder is what the workload has in place of the secret, in Variable if that is set.
	Placeholder string `json:"placeholder,omitempty"`
	Variable    string `json:"variable,omitempty"`
	// NoMutations keeps the secret from GraphQL requests that could write.
	NoMutations bool `json:"noMutations,omitempty"`
	// Login is set for tokens that refresh. Secret is then empty.
	Login *login.Login `json:"login,omitempty"`
	// Git is set for the credential of a git remote. Its Rules allow nothing.
	Git *gitremote.Remote `json:"git,omitempty"`
	// Headers is set for a header rule, which has no Secret. Its Rules allow nothing.
	Headers map[string]Secret `json:"headers,omitempty"`
}

// AtRealAddress reports whether r is a secret for its hosts, and not a route on the broker's port.
func (r *Route) AtRealAddress() bool { return len(r.Rules) > 0 || r.Git != nil || r.IsVacant() }

// Label names r in a message.
func (r *Route) Label() string {
	if r.Git != nil {
		return "git remote " + r.Git.URL
	}
	if r.Headers != nil {
		return "header rule " + r.Name
	}
	if r.AtRealAddress() {
		return "secret " + r.Name
	}
	return "route " + r.Name
}

// Normalize makes u canonical and fills in its defaults. field ends in a dot.
func (u *Upstream) Normalize(problems *errdefs.Problems, field string) {
	if canonical, err := canonicalURL(u.URL); err != nil {
		problems.Addf(field+"url", "%w", err)
	} else {
		u.URL = canonical
	}
	u.NormalizeHeader(problems, field)
}

// NormalizeHeader is Normalize for all but the URL.
func (u *Upstream) NormalizeHeader(problems *errdefs.Problems, field string) {
	u.Header = textproto.CanonicalMIMEHeaderKey(cmp.Or(u.Header, "Authorization"))
	checkHeaderName(problems, field+"header", u.Header)
	switch {
	case u.Form == "" && u.Username != "":
		u.Form = Basic
	case u.Form == "" && u.Header == "Authorization":
		u.Form = Bearer
	case u.Form == "":
		u.Form = Raw
	case u.Form != Raw && u.Form != Bearer && u.Form != Basic:
		problems.Addf(field+"form", "want raw, bearer or basic, not %.40q", u.Form)
	case u.Form != Basic && u.Username != "":
		problems.Addf(field+"username", "only the form basic has one")
	}
	if len(u.Username) > maxNameBytes || strings.Contains(u.Username, ":") || strings.ContainsFunc(u.Username, scope.IsControl) {
		problems.Addf(field+"username", "use at most %d bytes, with no colon or control character", maxNameBytes)
	}
}

// canonicalURL checks and normalizes a route's URL. Its errors never quote the text,
// which may hold a key.
func canonicalURL(text string) (string, error) {
	u, err := url.Parse(text)
	switch {
	case text == "":
		return "", errors.New("a URL is required, such as https://api.example.com")
	case len(text) > maxURLBytes:
		return "", fmt.Errorf("longer than %d bytes", maxURLBytes)
	case err == nil && u.Scheme == "http":
		return "", errors.New("http would send the secret in the clear; use https")
	case err != nil || u.Scheme != "https" || u.Hostname() == "":
		return "", errors.New("write it as https://HOST[:PORT][/PATH]")
	case u.User != nil:
		return "", errors.New("it must not hold a user or a password; give those as the username and the secret")
	case strings.ContainsAny(text, "?#"):
		return "", errors.New("it must have no query or fragment")
	}
	target, err := targetOf(u)
	if err != nil {
		return "", err
	}
	path := strings.TrimRight(u.EscapedPath(), "/")
	if err := scope.CheckPath(path); err != nil {
		return "", err
	}
	return "https://" + strings.TrimSuffix(target.String(), ":443") + path, nil
}

func targetOf(u *url.URL) (policy.Target, error) {
	port, err := strconv.ParseUint(cmp.Or(u.Port(), "443"), 10, 16)
	if err != nil || port == 0 {
		return policy.Target{}, errors.New("its port is not from 1 to 65535")
	}
	t := policy.Target{Protocol: policy.TCP, Port: uint16(port)}
	if addr, err := netip.ParseAddr(u.Hostname()); err == nil {
		t.Addr = addr.WithZone("").Unmap()
		return t, nil
	}
	t.Name, err = policy.ParseName(u.Hostname())
	return t, err
}

// Split returns the host of a normalized URL, with its port if that is not 443,
// and its escaped path, which never ends in a slash.
func (u *Upstream) Split() (host, path string) {
	rest := strings.TrimPrefix(u.URL, "https://")
	host, _, _ = strings.Cut(rest, "/")
	return host, rest[len(host):]
}

// Target returns what is dialled for a normalized URL.
func (u *Upstream) Target() policy.Target {
	host, _ := u.Split()
	t, _ := targetOf(&url.URL{Host: host}) // Normalize has accepted it
	return t
}

// Credential returns the value of the route's header.
func (r *Route) Credential() string {
	secret := string(r.Secret)
	switch r.Form {
	case Bearer:
		return "Bearer " + secret
	case Basic:
		if r.Username != "" || !strings.Contains(secret, ":") {
			secret = cmp.Or(r.Username, "x-access-token") + ":" + secret
		}
		return "Basic " + base64.StdEncoding.EncodeToString([]byte(secret))
	default:
		return secret
	}
}

// Spellings returns the texts that would give the secret away.
func (r *Route) Spellings() []string {
	spellings := []string{string(r.Secret)}
	if r.Form == Basic {
		spellings = append(spellings, strings.TrimPrefix(r.Credential(), "Basic "))
	}
	if _, token, ok := strings.Cut(string(r.Secret), " "); ok && r.Form == Raw && r.Git != nil {
		spellings = append(spellings, token) // after its scheme
	}
	if r.Username == "" && (r.Form == Basic || r.Form == "" && strings.Contains(string(r.Secret), ":")) {
		spellings = append(spellings, Password(string(r.Secret)))
	}
	return spellings
}

// Password returns the part of USER:PASSWORD that is secret. With no password,
// that is the user, as in https://TOKEN@HOST.
func Password(login string) string {
	user, password, _ := strings.Cut(login, ":")
	return cmp.Or(password, user)
}
