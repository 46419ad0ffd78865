// Package profile turns profiles, which are data files about an agent or a
// toolchain, into parts of a spec.
//
// It runs in the client, with the user's rights. The supervisor knows nothing of
// profiles, and judges the resulting spec like any other.
package profile

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"path"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"sync"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/home"
	"github.com/cordon/cordon/internal/cli/specfile"
	"github.com/cordon/cordon/internal/cli/toolchain"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/scope"
	"github.com/cordon/cordon/internal/model/yamlfile"
)

// Profile is one file. docs/profiles.md describes its keys.
type Profile struct {
	// Name is the file's, without its extension.
	Name string `yaml:"-" json:"name"`
	// Origin is the file's path, or "shipped".
	Origin string `yaml:"-" json:"origin"`
	// Text is the file as it was written.
	Text string `yaml:"-" json:"-"`

	Description   string            `yaml:"description" json:"description"`
	Include       []string          `yaml:"include" json:"include,omitempty"`
	Binary        string            `yaml:"binary" json:"binary,omitempty"`
	Companions    []string          `yaml:"companions" json:"companions,omitempty"`
	Beside        []string          `yaml:"beside" json:"beside,omitempty"`
	Detect        []string          `yaml:"detect" json:"detect,omitempty"`
	Toolchain     string            `yaml:"toolchain" json:"toolchain,omitempty"`
	Routes        []Route           `yaml:"routes" json:"routes,omitempty"`
	Secrets       []Secret          `yaml:"secrets" json:"secrets,omitempty"`
	Hosts         []string          `yaml:"hosts" json:"hosts,omitempty"`
	AgentHosts    []string          `yaml:"agent_hosts" json:"agentHosts,omitempty"`
	RealAddresses bool              `yaml:"real_addresses" json:"realAddresses,omitempty"`
	Quiet         []string          `yaml:"quiet" json:"quiet,omitempty"`
	Env           map[string]string `yaml:"env" json:"env,omitempty"`
	PassEnv       []string          `yaml:"pass_env" json:"passEnv,omitempty"`
	Files         map[string]string `yaml:"files" json:"files,omitempty"`
	Defaults      map[string]string `yaml:"defaults" json:"defaults,omitempty"`
	Instructions  string            `yaml:"instructions" json:"instructions,omitempty"`
	Seed          []Seed            `yaml:"seed" json:"seed,omitempty"`
	Variables     []Variables       `yaml:"variables" json:"variables,omitempty"`
	Moved         map[string]string `yaml:"moved" json:"moved,omitempty"`
	Mounts        []string          `yaml:"mounts" json:"mounts,omitempty"`
	Git           string            `yaml:"git" json:"git,omitempty"`
	Protect       []string          `yaml:"protect" json:"protect,omitempty"`
	Probe         []string          `yaml:"probe" json:"probe,omitempty"`
}

// Route describes the route to an agent's API.
type Route struct {
	Name string `yaml:"name" json:"name"`
	URL  string `yaml:"url" json:"url"`
	// URLEnv is the agent's base-URL variable. Inside it names the route; the
	// caller's own value replaces URL.
	URLEnv string `yaml:"url_env" json:"urlEnv,omitempty"`
	// CAEnv names the caller's file of further authorities.
	CAEnv string `yaml:"ca_env" json:"caEnv,omitempty"`
	// Keys are alternatives, of which the first that the caller has is used.
	Keys    []Key    `yaml:"keys" json:"keys"`
	Methods []string `yaml:"methods" json:"methods,omitempty"`
	Paths   []string `yaml:"paths" json:"paths,omitempty"`
	// Hosts are further requests that get the credential, where the agent calls URL at its real address.
	Hosts []string `yaml:"hosts" json:"hosts,omitempty"`
	// HeadersEnv is the agent's variable for further headers: one on each line, or with HeadersComma, commas between them.
	HeadersEnv   string `yaml:"headers_env" json:"headersEnv,omitempty"`
	HeadersComma bool   `yaml:"headers_comma" json:"headersComma,omitempty"`
	// Files are added to the profile's if a key is used.
	Files map[string]string `yaml:"files" json:"files,omitempty"`
	Login *Login            `yaml:"login" json:"login,omitempty"`
}

// Key is one kind of credential.
type Key struct {
	// Env holds the secret outside, and the placeholder inside.
	Env    string `yaml:"env" json:"env"`
	Header string `yaml:"header" json:"header,omitempty"`
	Form   string `yaml:"form" json:"form,omitempty"`
}

// Kind is "agent" for a profile with a program and either a route or a home to seed, "toolchain", or else "addition".
func (p *Profile) Kind() string {
	switch {
	case p.Toolchain != "":
		return "toolchain"
	case p.Binary != "" && len(p.Routes)+len(p.Seed) > 0:
		return "agent"
	}
	return "addition"
}

// Parse reads a profile, and reports every way in which its fields disagree.
func Parse(data []byte) (*Profile, error) {
	root, err := yamlfile.Parse(data)
	if err != nil {
		return nil, err
	}
	if len(root.Content) == 0 && root.Value == "" {
		return nil, errors.New("the profile is empty")
	}
	p := &Profile{Text: string(data)}
	if err := yamlfile.Decode(root, p); err != nil {
		return nil, err
	}
	var found problems
	p.validate(&found)
	if len(found) > 0 {
		return nil, errors.New(strings.Join(found, "; "))
	}
	return p, nil
}

type problems []string

func (p *problems) unless(ok bool, format string, args ...any) {
	if !ok {
		*p = append(*p, fmt.Sprintf(format, args...))
	}
}

var (
	namePattern     = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[A-Za-z0-9][A-Za-z0-9._+-]*$`) })
	variablePattern = sync.OnceValue(func() *regexp.Regexp { return regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`) })
)

func isName(text string) bool { return namePattern().MatchString(text) }

func isVariable(text string) bool { return variablePattern().MatchString(text) }

func isRooted(text string) bool { return path.IsAbs(text) || strings.HasPrefix(text, "~/") }

func (p *Profile) validate(found *problems) {
	for _, name := range p.Include {
		found.unless(isName(name) && name != Auto, "include: %q is not a profile's name", name)
	}
	for _, name := range append([]string{cmp.Or(p.Binary, "none")}, p.Companions...) {
		found.unless(isName(name), "binary, companions: %q is not the name of a program on the PATH", name)
	}
	found.unless(p.Binary != "" || p.Toolchain == "" && p.Companions == nil || !toolchain.NeedsProgram(p.Toolchain), "toolchain and companions need a binary")
	found.unless(p.Toolchain == "" || toolchain.Known(p.Toolchain), "toolchain: want npm, pip, go, cargo, github or github-write, not %q", p.Toolchain)
	for _, pattern := range slices.Concat(p.Detect, p.Protect) {
		_, err := filepath.Match(pattern, "")
		found.unless(err == nil && filepath.IsLocal(pattern) && filepath.Clean(pattern) != ".",
			"detect, protect: %q is not a path or pattern within the workspace", pattern)
	}
	for _, host := range slices.Concat(p.Hosts, p.AgentHosts, p.Quiet) {
		_, _, err := policy.Parse(host)
		found.unless(err == nil, "hosts: %v", err)
	}
	for _, file := range slices.Concat(p.Mounts, slices.Sorted(maps.Keys(p.Files)), slices.Sorted(maps.Keys(p.Defaults))) {
		found.unless(isRooted(file), "files, mounts: %q starts with neither / nor ~/", file)
	}
	p.validateHome(found)
	if p.Git != "" {
		_, err := specfile.ParseEnum(cordonv1.GitMode(0).Descriptor(), p.Git)
		found.unless(err == nil, "git: %v", err)
	}
	found.unless(p.Probe == nil || len(p.Probe) > 0 && !strings.Contains(p.Probe[0], " "), "probe: want a list of a program and its arguments")
	p.validateCredentials(found)
}

func (p *Profile) validateHome(found *problems) {
	found.unless(p.Instructions == "" || strings.HasPrefix(p.Instructions, "~/") && !home.IsSettings(p.Instructions), "instructions: %q is not a file of text beneath ~/", p.Instructions)
	for _, s := range p.Seed {
		rest, inHome := strings.CutPrefix(s.Path, "~/")
		found.unless(inHome && filepath.IsLocal(rest) && filepath.Clean(rest) != ".", "seed: %q is not a path beneath ~/", s.Path)
		found.unless(home.IsSettings(s.Path) || s.Only == nil && s.Omit == nil, "seed: only and omit need a JSON or TOML file, which %s is not", s.Path)
	}
	for _, v := range p.Variables {
		found.unless(isRooted(v.File) && home.IsSettings(v.File) == (v.Field != ""), "variables: %q must start with / or ~/, and needs a field if and only if it is JSON or TOML", v.File)
		found.unless(v.Name == "" || p.readsVariable(v.Name), "variables: nothing in the profile reads %s", v.Name)
	}
	for usual, moved := range p.Moved {
		found.unless(strings.HasPrefix(usual, "~/") && strings.HasPrefix(moved, "$"), "moved: want ~/PATH: $VARIABLE[/PATH], not %q: %q", usual, moved)
	}
	for _, name := range p.Beside {
		found.unless(filepath.IsLocal(strings.TrimPrefix(name, "../")) && path.Base(name) != ".", "beside: %q is in neither the program's directory nor the one above", name)
	}
}

// texts returns the values of env and of the files, which may hold references.
func (p *Profile) texts() string {
	all := []map[string]string{p.Env, p.Files, p.Defaults}
	for _, r := range p.Routes {
		all = append(all, r.Files)
	}
	var texts []string
	for _, values := range all {
		texts = slices.AppendSeq(texts, maps.Values(values))
	}
	return strings.Join(texts, "\n")
}

func (p *Profile) validateCredentials(found *problems) {
	variables := slices.Sorted(maps.Keys(p.Env))
	for _, pattern := range p.PassEnv {
		found.unless(!strings.HasPrefix(pattern, "*"), "pass_env: %q must start with a part of a name", pattern)
		variables = append(variables, strings.ReplaceAll(pattern, "*", "_any_"))
	}
	texts := p.texts()
	var names, references []string
	for _, r := range p.Routes {
		found.unless(isName(r.Name) && !slices.Contains(names, r.Name), "routes: each needs a name of its own, not %q", r.Name)
		names, references = append(names, r.Name), append(references, routeReference(r.Name))
		err := r.check()
		found.unless(err == nil, "route %s: %v", r.Name, err)
		found.unless(r.URLEnv != "" || strings.Contains(texts, routeReference(r.Name)),
			"route %s: nothing tells the agent where it is; give url_env, or use %s in env or files", r.Name, routeReference(r.Name))
		found.unless(len(r.Keys) > 0, "route %s: keys must name a variable that holds the secret", r.Name)
		for _, name := range []string{r.URLEnv, r.HeadersEnv} {
			if name != "" {
				variables = append(variables, name)
			}
		}
		for _, key := range r.Keys {
			variables = append(variables, key.Env)
			_, err := parseForm(key.Form)
			found.unless(err == nil, "route %s: form: %v", r.Name, err)
		}
	}
	for _, s := range p.Secrets {
		found.unless(isName(s.Name) && !slices.Contains(names, s.Name), "secrets: each needs a name of its own, not %q", s.Name)
		names, references, variables = append(names, s.Name), append(references, secretReference(s.Name)), append(variables, s.Env...)
		err := s.check()
		found.unless(err == nil, "secret %s: %v", s.Name, err)
		found.unless(len(s.Env) > 0, "secret %s: env must name a variable that holds the token", s.Name)
	}
	for i, name := range variables {
		found.unless(isVariable(name), "%q is not the name of a variable", name)
		found.unless(!slices.Contains(variables[:i], name), "%s is given twice among env, pass_env, url_env, keys and secrets", name)
	}
	for _, match := range regexp.MustCompile(`\$\{(route|secret)\.[^}]*\}`).FindAllStringSubmatch(texts, -1) {
		found.unless(slices.Contains(references, match[0]), "%s names no %s of this profile", match[0], match[1])
	}
}

// check judges a route as the supervisor will, with each of its keys.
func (r Route) check() error {
	var found errdefs.Problems
	(&scope.Scope{Methods: r.Methods, Paths: r.Paths}).Normalize(&found, "")
	for _, key := range r.Keys {
		if (&route.Upstream{URL: r.URL, Header: key.Header}).Normalize(&found, ""); found.Err() != nil {
			break // A bad URL would be reported once for each key.
		}
	}
	for _, host := range r.Hosts {
		if _, _, err := policy.Parse(host); err != nil {
			found.Addf("hosts", "%v", err)
		}
	}
	if r.Login != nil && found.Err() == nil {
		_, err := r.Login.layout()
		return err
	}
	return found.Err()
}

func routeReference(name string) string { return "${route." + name + "}" }

func parseForm(text string) (cordonv1.SecretForm, error) {
	if text == "" {
		return 0, nil
	}
	n, err := specfile.ParseEnum(cordonv1.SecretForm(0).Descriptor(), text)
	return cordonv1.SecretForm(n), err
}
