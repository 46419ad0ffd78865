package spec

import (
	"cmp"
	"fmt"
	"regexp"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
)

const maxSecretHosts = 64

var (
	variablePattern    = regexp.MustCompile(`^[A-Za-z_][A-Za-z0-9_]*$`)
	placeholderPattern = regexp.MustCompile(`^[!-~]+$`)
)

// normalizeSecrets checks the secrets, and adds their hosts to the allow rules, after the spec's own.
func (s *Spec) normalizeSecrets(problems *errdefs.Problems) {
	if len(s.Secrets) > 0 && len(s.Routes)+len(s.Secrets) > route.MaxRoutes {
		problems.Addf("spec.secrets", "%d routes and secrets; at most %d", len(s.Routes)+len(s.Secrets), route.MaxRoutes)
		return
	}
	for i := range s.Secrets {
		r, field := &s.Secrets[i], secretField(i)
		r.NormalizeSecret(problems, field)
		if slices.ContainsFunc(slices.Concat(s.Routes, s.Secrets[:i]), r.ClashesWith) {
			problems.Addf(field, "another route or secret has the name %.80q, or its variable", r.Name)
		}
		if r.AllowsHosts() {
			s.Network.Request.Allow = append(s.Network.Request.Allow, r.Rules...)
		}
		if r.Login != nil {
			s.Network.Request.Allow = append(s.Network.Request.Allow, r.Login.Rule())
		}
	}
}

// AllowsHosts reports whether a secret's hosts are added to the allow rules.
func (r *Route) AllowsHosts() bool {
	return r.Secret.Operator == "" && r.Git == nil && len(r.Headers) == 0
}

// ClashesWith reports whether two routes or secrets cannot be in one sandbox.
func (r *Route) ClashesWith(other Route) bool {
	return r.Name != "" && r.Name == other.Name || r.Variable != "" && r.Variable == other.Variable
}

// NormalizeSecret makes a secret at its real address canonical, and reports what is wrong with it.
func (r *Route) NormalizeSecret(problems *errdefs.Problems, field string) {
	operator := r.Secret.Operator != ""
	r.AtRealAddress = true
	if r.Login == nil && r.Git == nil && len(r.Headers) == 0 || r.Secret != (Secret{}) {
		r.Secret.Normalize(problems, field+".secret")
	}
	r.Scope.Normalize(problems, field+".")
	if r.Git == nil {
		r.parseHosts(problems, field)
	} else {
		r.normalizeGit(problems, field)
	}
	switch {
	case len(r.Headers) > 0:
		r.Headers = route.NormalizeHeaders(problems, field+".headers", r.Headers)
		if r.Secret != (Secret{}) || r.Upstream != (route.Upstream{}) || r.Variable+r.Placeholder != "" || r.MaxTokens != 0 || r.NoMutations || r.Login != nil || r.Git != nil {
			problems.Addf(field, "beside its headers, a header rule has only a name, hosts, methods, paths and ca_file")
		}
	case operator && (r.Upstream != route.Upstream{} || r.CAFile != ""):
		problems.Addf(field, "the operator's secret fixes its header, form, username and certificates; leave them out")
	case r.Upstream != route.Upstream{}:
		r.NormalizeHeader(problems, field+".")
	case !operator && r.Variable == "" && r.Placeholder == "" && r.Login == nil && r.Git == nil:
		problems.Addf(field, "nothing inside could use it; give it a variable, or a header to set")
	}
	if r.CAFile != "" {
		cleanPath(problems, field+".ca_file", &r.CAFile)
	}
	checkVariable(problems, field+".variable", r.Variable)
	checkPlaceholder(problems, field+".placeholder", r.Placeholder)
	if r.Login != nil && r.Login.RefreshPlaceholder != "" {
		checkPlaceholder(problems, field+".login.refresh_placeholder", r.Login.RefreshPlaceholder)
		if access, refresh := r.Placeholder, r.Login.RefreshPlaceholder; access != "" && (strings.Contains(access, refresh) || strings.Contains(refresh, access)) {
			problems.Addf(field+".login.refresh_placeholder", "neither it nor the access token's placeholder may contain the other")
		}
	}
	if r.Login != nil {
		r.Login.Normalize(problems, field+".login.", r.Secret.File)
		checkVariable(problems, field+".login.refresh_variable", r.Login.RefreshVariable)
		if r.Secret.Value != "" || operator {
			problems.Addf(field+".secret", "a login is kept in a file, where its refreshed tokens can be saved; give that file")
		}
	}
	if r.Name == "" {
		name := cmp.Or(r.Variable, r.Secret.Operator)
		if name == "" && len(r.Rules) > 0 {
			name = strings.ReplaceAll(r.Rules[0].Host(), ":", "-")
		}
		name = strings.TrimLeft(name, "*._-")
		r.Name = cmp.Or(name[:min(len(name), 63)], "secret")
	}
	CheckName(problems, field+".name", r.Name)
}

// normalizeGit checks the secret of a git remote, and sets Rules.
func (r *Route) normalizeGit(problems *errdefs.Problems, field string) {
	r.Git.Normalize(problems, field+".git.")
	if len(r.Hosts)+len(r.Methods)+len(r.Paths) > 0 || r.Login != nil || r.Secret.Operator != "" || r.Variable != "" || r.Header != "" && r.Header != "Authorization" {
		problems.Addf(field, "the secret of a git remote has no hosts, methods, paths, variable, header or login, and is not the operator's")
	}
	if r.Rules, _ = r.Git.Rules(); r.Git.SSH == nil {
		r.Form = cmp.Or(r.Form, route.Basic)
	}
}

// parseHosts sets Rules. Its errors quote no entry, since one could be a secret given by mistake.
func (r *Route) parseHosts(problems *errdefs.Problems, field string) {
	if n := len(r.Hosts); n == 0 && r.Secret.Operator == "" || n > maxSecretHosts || n*len(r.Paths) > policy.MaxBindingRules {
		problems.Addf(field+".hosts", "name the hosts that may have the secret: 1 to %d, with at most %d paths in all", maxSecretHosts, policy.MaxBindingRules)
		return
	}
	r.Rules = nil
	for i := range r.Hosts {
		at := fmt.Sprintf("%s.hosts[%d]", field, i)
		for _, entry := range r.Entries(r.Hosts[i : i+1]) {
			rule, _, err := policy.Parse(entry)
			if err == nil && !strings.Contains(strings.ToLower(" "+entry), " https://") {
				problems.Addf(at, "a secret travels only over https; write HOST, HOST:PORT or an https URL")
			} else if err != nil {
				problems.Addf(at, "%w", err)
			} else if !slices.Contains(r.Rules, rule) {
				r.Rules = append(r.Rules, rule)
			}
		}
	}
}

func checkVariable(problems *errdefs.Problems, field, name string) {
	if name != "" && (len(name) > 256 || !variablePattern.MatchString(name)) {
		// Not quoted: a shell may have replaced the name by the secret.
		problems.Addf(field, "give a variable's name, such as API_KEY")
	}
}

func checkPlaceholder(problems *errdefs.Problems, field, text string) {
	if n := len(text); n > 0 && (n < 16 || n > 4096 || !placeholderPattern.MatchString(text)) {
		problems.Addf(field, "use 16 to 4096 printable characters, with no space")
	}
}
