// Package toolchain asks the caller's package managers which registries they use, and gh for its
// login, and says how to set the same tools up inside a sandbox. Each tool keeps its real URLs.
// Each credential becomes a secret of the spec, and so stays outside.
//
// It runs in the client, with the user's rights.
package toolchain

import (
	"cmp"
	"context"
	"fmt"
	"net/http"
	"net/url"
	"os"
	"path"
	"regexp"
	"slices"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/model/cacerts"
)

// Dir holds the generated files inside a sandbox.
const Dir = "/run/profile"

// Answer is how a sandbox is to be set up for one tool.
type Answer struct {
	// Hosts are to be allowed, as HOST:PORT.
	Hosts []string
	// NamedBy maps each of the Hosts that comes from a registry's reply, and not from the
	// caller's settings, to that registry's host name.
	NamedBy map[string]string
	// Rules allow some requests to further hosts. They get no private address.
	Rules []string
	// Secrets are the credentials. The first host of each is its registry, as HOST:PORT.
	Secrets []*cordonv1.HostSecret
	// Login tells the user how to get the token that a secret lacks.
	Login string
	// GitConfig are keys and values for git, in order.
	GitConfig [][2]string
	// Certificates are the CA certificates, in PEM, for Hosts and Secrets. Nil means the host's.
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

// query is the state of one call of Ask.
type query struct {
	Answer
	kind, program string
	env           *userenv.Env
	registries    []*registry
	// transport, if not nil, carries the requests to registries in place of the network.
	transport http.RoundTripper
	options   Options
	memo      *memo
}

func askers() map[string]func(*query, context.Context) error {
	return map[string]func(*query, context.Context) error{
		"npm": (*query).npm, "pip": (*query).pip, "go": (*query).golang, "cargo": (*query).cargo,
		GitHub: (*query).gitHub, GitHubWrite: (*query).gitHub,
	}
}

// Known reports whether Ask knows this kind of tool.
func Known(kind string) bool { return askers()[kind] != nil }

// NeedsProgram reports whether Ask must be given a program for this kind of tool.
func NeedsProgram(kind string) bool { return kind != GitHub && kind != GitHubWrite }

// Options change how a tool is asked and set up. The zero value is ready.
type Options struct {
	// HostBundle says that the sandbox has the host's bundle of certificates, as it does unless it has an image.
	HostBundle bool
	// MemoDir is a private directory in which the tool's answers are kept for later calls, or "".
	MemoDir string
	// CargoHome is the directory inside for cargo's settings and downloads. Default: one in Dir.
	CargoHome string
	// PnpmStore is the directory inside for pnpm's store, or "" to leave that unset.
	PnpmStore string
}

// Ask returns the sandbox set-up for program, a tool of a Known kind. It runs program to read its
// settings, and then queries its registries.
func Ask(ctx context.Context, env *userenv.Env, kind, program string, options Options) (*Answer, error) {
	return ask(ctx, env, kind, program, options, nil)
}

func ask(ctx context.Context, env *userenv.Env, kind, program string, options Options, transport http.RoundTripper) (*Answer, error) {
	if env.Home() != "" && !env.Trusted(env.Home()) {
		return nil, fmt.Errorf("the sandbox would have your home directory, and with it %s's settings and credentials; use a narrower workspace", kind)
	}
	q := &query{kind: kind, program: program, env: env.ForTools(), transport: transport, options: options}
	if options.MemoDir != "" && NeedsProgram(kind) {
		q.memo = q.openMemo(options.MemoDir)
	}
	q.Env, q.Files, q.NamedBy = map[string]string{}, map[string]string{}, map[string]string{}
	if err := askers()[kind](q, ctx); err != nil {
		return nil, err
	}
	q.memo.save()
	for _, r := range q.registries {
		if q.setsHeader(r) {
			r.secret.Header, r.secret.Form = "Authorization", r.form
		}
	}
	return &q.Answer, nil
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
// files that is not "", and points variables at the copy.
func (q *query) useCertificates(variables []string, files ...string) (err error) {
	file := cmp.Or(files...)
	if file == "" {
		return nil
	}
	// The sandbox has that file already.
	if q.options.HostBundle && file == cacerts.Bundle() {
		for _, variable := range variables {
			q.Env[variable] = file
		}
		q.Certificates, err = os.ReadFile(file)
		return err
	}
	if q.Certificates, err = q.env.Certificates(file); err != nil {
		return fmt.Errorf("%s's certificates: %w", q.kind, err)
	}
	for _, variable := range variables {
		q.Env[variable] = q.file("ca.pem", string(q.Certificates))
	}
	return nil
}

// requireTrusted fails if one of the tool's settings files leads into the repository, as a
// link to a checkout of dotfiles does.
func (q *query) requireTrusted(files ...string) error {
	q.dependOn(files...)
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
	q.dependOn(file)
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
func (q *query) netrc(u *url.URL) credential {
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
			return credential{formBasic, entry["login"] + ":" + entry["password"]}
		}
	}
	return credential{}
}
