// Package toolchain asks the caller's package managers which registries they use,
// and says how to set the same tools up inside a sandbox. A registry with a
// credential is reached through a route, so that the credential stays outside.
//
// It runs in the client, with the user's rights.
package toolchain

import (
	"cmp"
	"context"
	"fmt"
	"net"
	"net/http"
	"net/url"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/cli/userenv"
)

const (
	// Dir holds the generated files inside a sandbox.
	Dir = "/run/profile"
	// BrokerPort is the port of BrokerURL.
	BrokerPort = 8787
	// BrokerURL is where routes begin inside a sandbox.
	BrokerURL = "http://127.0.0.1:8787"
)

// Answer is how a sandbox is to be set up for one tool.
type Answer struct {
	// Hosts are to be allowed, as HOST:PORT.
	Hosts []string
	// NamedBy maps each of the Hosts that comes from a registry's reply, and not from the
	// caller's settings, to that registry's host name.
	NamedBy map[string]string
	// Routes lead to the registries that have a credential.
	Routes []Route
	// Certificates are the CA certificates, in PEM, for Hosts and Routes. Nil means the host's.
	Certificates []byte
	Env          map[string]string
	// Files maps paths inside to their content.
	Files map[string]string
	// Dirs belong to the tool's installation.
	Dirs []string
	// Sensitive are the tool's files that hold credentials.
	Sensitive []string
	Notices   []string
}

// Route describes the route to a registry that needs a credential.
type Route struct {
	Name string
	// Origin is https://HOST[:PORT], and Paths are what may be asked of it.
	Origin string
	Paths  []string
	Credential
}

// Credential is what a registry takes in the Authorization header.
type Credential struct {
	// Scheme is "bearer", "basic" (Secret is USER:PASSWORD) or "raw".
	Scheme, Secret string
}

// query is the state of one call of Ask.
type query struct {
	Answer
	kind, program string
	env           *userenv.Env
	// transport, if not nil, carries the requests to registries in place of the network.
	transport http.RoundTripper
}

func askers() map[string]func(*query, context.Context) error {
	return map[string]func(*query, context.Context) error{
		"npm": (*query).npm, "pip": (*query).pip, "go": (*query).golang, "cargo": (*query).cargo,
	}
}

// Known reports whether Ask knows this kind of tool.
func Known(kind string) bool { return askers()[kind] != nil }

// Ask returns the sandbox set-up for program, a tool of a Known kind. It runs program to read its
// settings, and then queries its registries.
func Ask(ctx context.Context, env *userenv.Env, kind, program string) (*Answer, error) {
	return ask(ctx, env, kind, program, nil)
}

func ask(ctx context.Context, env *userenv.Env, kind, program string, transport http.RoundTripper) (*Answer, error) {
	if env.Home() != "" && !env.Trusted(env.Home()) {
		return nil, fmt.Errorf("the sandbox would have your home directory, and with it %s's settings and credentials; use a narrower workspace", kind)
	}
	q := &query{kind: kind, program: program, env: env.ForTools(), transport: transport}
	q.Env, q.Files, q.NamedBy = map[string]string{}, map[string]string{}, map[string]string{}
	if err := askers()[kind](q, ctx); err != nil {
		return nil, err
	}
	return &q.Answer, nil
}

// registry is one place that packages come from.
type registry struct {
	// url has no user, and no slash at its end.
	url *url.URL
	Credential
	// route is the registry's index in Answer.Routes, if it has a credential.
	route int
	// inside is its URL in the sandbox.
	inside string
}

// add makes a registry reachable: through a route if it has a credential, and otherwise by
// allowing its host. A user in the URL takes precedence over the credential that find
// returns.
func (q *query) add(raw string, find func(*url.URL) Credential) (*registry, error) {
	u, err := url.Parse(strings.TrimRight(raw, "/"))
	if err != nil || !isWeb(u) {
		// The error omits the URL, which may hold a password.
		return nil, fmt.Errorf("one of %s's registries is not an http or https URL; correct its settings", q.kind)
	}
	r := &registry{url: u}
	if u.User != nil {
		password, _ := u.User.Password()
		r.Credential, u.User = Credential{"basic", u.User.Username() + ":" + password}, nil
	} else {
		r.Credential = find(u)
	}
	if r.Secret != "" && u.Scheme != "https" {
		q.noticef("%s is not https, so your credential is not used for it", u)
		r.Credential = Credential{}
	}
	if r.Secret == "" {
		q.allow(u)
		delete(q.NamedBy, HostPort(u))
		r.inside = u.String()
		return r, nil
	}
	name := q.kind
	if r.route = len(q.Routes); r.route > 0 {
		name = fmt.Sprintf("%s-%d", q.kind, r.route+1)
	}
	q.Routes = append(q.Routes, Route{Name: name, Origin: "https://" + u.Host, Credential: r.Credential})
	q.allowPaths(r, u.Path)
	r.inside = BrokerURL + "/" + name + u.EscapedPath()
	return r, nil
}

// allowPaths adds everything beneath dir to the paths of a registry's route, if it has
// one.
func (q *query) allowPaths(r *registry, dir string) {
	if r.Secret != "" {
		q.Routes[r.route].Paths = append(q.Routes[r.route].Paths, path.Join("/", dir, "**"))
	}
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

func (q *query) allow(u *url.URL) {
	if !slices.Contains(q.Hosts, HostPort(u)) {
		q.Hosts = append(q.Hosts, HostPort(u))
	}
}

func (q *query) noticef(format string, args ...any) {
	q.Notices = append(q.Notices, fmt.Sprintf(format, args...))
}

// file adds a generated file, and returns its path inside.
func (q *query) file(name, content string) string {
	inside := path.Join(Dir, q.kind, name)
	q.Files[inside] = content
	return inside
}

// useCertificates copies the tool's CA certificates into the sandbox, from the first of
// files that is not "", and points variable at the copy.
func (q *query) useCertificates(variable string, files ...string) (err error) {
	file := cmp.Or(files...)
	if file == "" {
		return nil
	}
	if q.Certificates, err = q.env.Certificates(file); err != nil {
		return fmt.Errorf("%s's certificates: %w", q.kind, err)
	}
	q.Env[variable] = q.file("ca.pem", string(q.Certificates))
	return nil
}

// requireTrusted fails if one of the tool's settings files leads into the repository, as a
// link to a checkout of dotfiles does.
func (q *query) requireTrusted(files ...string) error {
	for _, file := range files {
		if path.IsAbs(file) && !q.env.Trusted(file) {
			return fmt.Errorf("%s reads its settings from %s, which %w; move it out, or use --allow in place of the profile", q.kind, file, userenv.ErrUntrusted)
		}
	}
	return nil
}

// read returns the content of a settings file, or "" if it is missing or untrusted. A file
// with a credential is added to Sensitive.
func (q *query) read(file string) string {
	if !q.env.Trusted(file) {
		return ""
	}
	content, _ := os.ReadFile(file)
	if regexp.MustCompile(`(?m)^[^#;]*?(://[^/\s]+@|_auth|_password)`).Match(content) {
		q.Sensitive = append(q.Sensitive, file)
	}
	return string(content)
}

// netrc finds a host's login as pip and go do.
func (q *query) netrc(u *url.URL) Credential {
	words := strings.Fields(q.read(cmp.Or(q.env.Get("NETRC"), path.Join(q.env.Home(), ".netrc"))))
	entry := map[string]string{}
	for i := 0; i+1 < len(words); i++ {
		switch words[i] {
		case "machine", "default":
			clear(entry)
			fallthrough
		case "login", "password":
			entry[words[i]] = words[i+1]
			i++
		}
		if (entry["machine"] == u.Hostname() || entry["machine"] == u.Host) && entry["login"] != "" && entry["password"] != "" {
			return Credential{"basic", entry["login"] + ":" + entry["password"]}
		}
	}
	return Credential{}
}
