package toolchain

import (
	"cmp"
	"encoding/base64"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// The ways in which a credential is written in the Authorization header.
const (
	formRaw    = cordonv1.SecretForm_SECRET_FORM_RAW
	formBearer = cordonv1.SecretForm_SECRET_FORM_BEARER
	formBasic  = cordonv1.SecretForm_SECRET_FORM_BASIC
)

// credential is what a registry takes in the Authorization header.
type credential struct {
	form cordonv1.SecretForm
	// token is USER:PASSWORD for formBasic, and empty if there is no credential.
	token string
}

// header returns the value of the Authorization header.
func (c credential) header() string {
	switch c.form {
	case formBearer:
		return "Bearer " + c.token
	case formBasic:
		return "Basic " + base64.StdEncoding.EncodeToString([]byte(c.token))
	default:
		return c.token
	}
}

// registry is one place that packages come from.
type registry struct {
	// url is as the caller wrote it, without the user.
	url *url.URL
	credential
	// secret is nil if there is no credential. Registries with the same host and credential share one.
	secret *cordonv1.HostSecret
	// public is set if the tool reads the registry without its credential.
	public bool
}

// Placeholder returns what stands for the named secret in generated settings. It is not random,
// so that a repeated launch has the same spec and the same files.
func Placeholder(name string) string { return "cordon-" + name + "-placeholder" }

// add makes a registry reachable: with a secret for the paths beneath its URL if it has a
// credential, and otherwise by allowing its host. A user in the URL takes precedence over the
// credential that find returns.
func (q *query) add(address string, find func(*url.URL) credential) (*registry, error) {
	u, err := url.Parse(address)
	if err != nil || !isWeb(u) {
		// The error omits the URL, which may hold a password.
		return nil, fmt.Errorf("one of %s's registries is not an http or https URL; correct its settings", q.kind)
	}
	login := find(u)
	if u.User != nil {
		password, _ := u.User.Password()
		login, u.User = credential{formBasic, u.User.Username() + ":" + password}, nil
	}
	if login.token != "" && u.Scheme != "https" {
		q.noticef("%s is not https, so your credential is not used for it", u)
		login = credential{}
	}
	r := q.record(u, login)
	if r.secret == nil {
		q.allow(u)
	}
	delete(q.NamedBy, HostPort(u))
	r.allowPaths(path.Join(pathPattern(u), "**"))
	return r, nil
}

// record adds a registry to the query. If it has a credential, it gets a secret that can only
// read, since a token that installs can often publish too.
func (q *query) record(u *url.URL, login credential) *registry {
	r := &registry{url: u, credential: login}
	if i := slices.IndexFunc(q.registries, func(other *registry) bool { return other.serves(u) && other.credential == login }); i >= 0 {
		r.secret = q.registries[i].secret
	} else if login.token != "" {
		name := q.kind
		if len(q.Secrets) > 0 {
			name = fmt.Sprintf("%s-%d", q.kind, len(q.Secrets)+1)
		}
		r.secret = &cordonv1.HostSecret{
			Name: name, Hosts: []string{HostPort(u)}, Methods: readMethods(), Secret: client.SecretValue(login.token), Placeholder: Placeholder(name),
		}
		if login.form == formBasic {
			r.secret.Placeholder = "cordon:" + r.secret.Placeholder
		}
		q.Secrets = append(q.Secrets, r.secret)
	}
	q.registries = append(q.registries, r)
	return r
}

// pathPattern returns a URL's path as a rule spells it: decoded, except for the encoded slashes
// by which GitLab names a project.
func pathPattern(u *url.URL) string {
	segments := strings.Split(u.EscapedPath(), "/")
	for i, escaped := range segments {
		segment, _ := url.PathUnescape(escaped) // EscapedPath is always valid
		segments[i] = strings.ReplaceAll(segment, "/", "%2F")
	}
	return path.Join("/", strings.Join(segments, "/"))
}

func readMethods() []string { return []string{http.MethodGet, http.MethodHead} }

// allowPaths adds patterns to the paths of the registry's secret, if it has one. A registry may keep
// its archives anywhere on its host, so those are matched by name. The host's other paths stay
// closed, since an API there could give away settings or credentials.
func (r *registry) allowPaths(patterns ...string) {
	for _, pattern := range patterns {
		if r.secret != nil && !slices.Contains(r.secret.Paths, pattern) {
			r.secret.Paths = append(r.secret.Paths, pattern)
		}
	}
}

// setsHeader reports whether the gateway adds the registry's credential by itself, so that a
// project's settings cannot displace it and no URL needs a placeholder. Otherwise the tool chooses
// when to send the placeholder, as it must where one host has several credentials.
func (q *query) setsHeader(r *registry) bool {
	return r.secret != nil && !r.public &&
		!slices.ContainsFunc(q.registries, func(other *registry) bool { return other.serves(r.url) && other.secret != r.secret })
}

// urlInside returns the registry's URL for the tool in the sandbox. Call it after the last add.
func (q *query) urlInside(r *registry) string {
	u := *r.url
	if user, password, isLogin := strings.Cut(r.secret.GetPlaceholder(), ":"); isLogin && !q.setsHeader(r) {
		u.User = url.UserPassword(user, password)
	}
	return u.String()
}

// serves reports whether u has the registry's scheme, host and port.
func (r *registry) serves(u *url.URL) bool {
	return u.Scheme == r.url.Scheme && HostPort(u) == HostPort(r.url)
}

func isWeb(u *url.URL) bool {
	return (u.Scheme == "https" || u.Scheme == "http") && u.Hostname() != "" && !strings.Contains(u.Host, "*")
}

// HostPort returns the HOST:PORT of an http or https URL, as a network rule takes it.
func HostPort(u *url.URL) string {
	port := "443"
	if u.Scheme == "http" {
		port = "80"
	}
	return net.JoinHostPort(u.Hostname(), cmp.Or(u.Port(), port))
}
