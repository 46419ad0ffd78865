package profile

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/toolchain"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/scope"
	"github.com/cordon/cordon/internal/model/spec"
)

// Secret describes a token that a program uses at its hosts' real addresses.
type Secret struct {
	Name string `yaml:"name" json:"name"`
	// Env lists variables, of which the first that the caller has set holds the token outside, and
	// the placeholder inside.
	Env   []string `yaml:"env" json:"env"`
	Hosts []string `yaml:"hosts" json:"hosts"`
	// Command prints the token, for a caller who has none of the variables.
	Command []string `yaml:"command" json:"command,omitempty"`
	// Variable holds the placeholder inside, in place of the one of Env that is set.
	Variable string `yaml:"variable" json:"variable,omitempty"`
	// Optional secrets are alternatives: the caller needs one of them, and gets all that they have.
	Optional bool `yaml:"optional" json:"optional,omitempty"`
	// CAEnv names the caller's file of further authorities.
	CAEnv       string   `yaml:"ca_env" json:"caEnv,omitempty"`
	Methods     []string `yaml:"methods" json:"methods,omitempty"`
	Paths       []string `yaml:"paths" json:"paths,omitempty"`
	Header      string   `yaml:"header" json:"header,omitempty"`
	Form        string   `yaml:"form" json:"form,omitempty"`
	Username    string   `yaml:"username" json:"username,omitempty"`
	NoMutations *bool    `yaml:"no_mutations" json:"noMutations,omitempty"`
}

// MergeSecret returns a profile's secret, base, as the user's secret of the same name adjusts it.
type MergeSecret func(base, over *cordonv1.HostSecret) *cordonv1.HostSecret

func secretReference(name string) string { return "${secret." + name + "}" }

// check judges a secret as the supervisor will.
func (s Secret) check() error {
	var found errdefs.Problems
	form, err := parseForm(s.Form)
	if err != nil {
		return fmt.Errorf("form: %w", err)
	}
	r := spec.Route{
		Name: s.Name, Hosts: s.Hosts, Scope: scope.Scope{Methods: s.Methods, Paths: s.Paths}, Secret: spec.Secret{Value: "any"}, Variable: "ANY",
		Upstream: route.Upstream{Header: s.Header, Username: s.Username},
	}
	if form != 0 {
		r.Form = route.Form(strings.ToLower(strings.TrimPrefix(form.String(), "SECRET_FORM_")))
	}
	r.NormalizeSecret(&found, "secret")
	return found.Err()
}

// addSecrets adds the secrets that a profile declares.
func (a *applier) addSecrets(ctx context.Context, p *Profile) error {
	var alternatives []string
	hasAlternative := false
	for _, s := range p.Secrets {
		form, _ := parseForm(s.Form) // Parse has checked it.
		secret := &cordonv1.HostSecret{
			Name: s.Name, Variable: s.Env[0], Hosts: s.Hosts, Methods: s.Methods, Paths: s.Paths,
			Header: s.Header, Form: form, Username: s.Username, NoMutations: s.NoMutations,
		}
		// Backwards, so that the first variable that is set wins.
		for _, name := range slices.Backward(s.Env) {
			if value := strings.TrimSpace(a.env.Get(name)); value != "" {
				secret.Variable, secret.Secret = name, client.SecretValue(value)
				secret.Secret.ValueFrom = name
				a.tokens = append(a.tokens, value)
			}
		}
		secret.Variable = cmp.Or(s.Variable, secret.Variable)
		how, hasOwn := "export "+strings.Join(s.Env, " or "), a.ownSecret(s.Name).GetSecret() != nil
		if secret.Secret == nil && !hasOwn && len(s.Command) > 0 {
			how += ", or make `" + strings.Join(s.Command, " ") + "` print one"
			secret.Secret = a.askForToken(ctx, s.Command)
		}
		if s.Optional {
			if alternatives = append(alternatives, s.Env[0]); secret.Secret == nil && !hasOwn {
				continue
			}
			hasAlternative = true
		}
		if strings.Contains(p.texts(), secretReference(s.Name)) {
			secret.Placeholder = toolchain.Placeholder(s.Name)
		}
		var err error
		if secret.CaFile, err = a.caFile(s.CAEnv); err != nil {
			return err
		}
		if err := a.addSecret(p, secret, how); err != nil {
			return err
		}
	}
	if alternatives != nil && !hasAlternative && !a.optional {
		return fmt.Errorf("there is no key: export %s", strings.Join(alternatives, " or "))
	}
	return nil
}

// askForToken returns what a command of the user's prints, or nil if it is missing or fails.
func (a *applier) askForToken(ctx context.Context, command []string) *cordonv1.Secret {
	program, err := a.env.Find(ctx, command[0])
	if err != nil {
		return nil
	}
	if token, _ := a.env.Output(ctx, program, command[1:]...); token != "" {
		return client.SecretValue(token)
	}
	return nil
}

// ownSecret returns the spec's secret of a name, or nil.
func (a *applier) ownSecret(name string) *cordonv1.HostSecret {
	if i := slices.IndexFunc(a.spec.Secrets, func(s *cordonv1.HostSecret) bool { return s.GetName() == name }); i >= 0 {
		return a.spec.Secrets[i]
	}
	return nil
}

// addSecret adds a profile's secret to the spec, adjusted by the user's secret of the same name.
// login tells a user who has no token how to get one.
func (a *applier) addSecret(p *Profile, secret *cordonv1.HostSecret, login string) error {
	name := secret.GetName()
	if other := a.secrets[name]; other != "" {
		return fmt.Errorf("the profile %s has a secret named %s too; use one of them", other, name)
	}
	a.secrets[name] = p.Name
	if token := secret.GetSecret().GetValue(); token != "" {
		a.tokens = append(a.tokens, token, route.Password(token))
	}
	if i := slices.IndexFunc(a.spec.Secrets, func(s *cordonv1.HostSecret) bool { return s.GetName() == name }); i >= 0 {
		own := a.spec.Secrets[i]
		if own.GetPlaceholder() != "" && secret.GetPlaceholder() != "" || own.GetVariable() != "" && secret.GetVariable() != "" {
			return fmt.Errorf("the profile's settings depend on the placeholder or the variable of the secret %s; do not change that", name)
		}
		secret, a.spec.Secrets = a.mergeSecret(secret, own), slices.Delete(a.spec.Secrets, i, i+1)
	}
	switch {
	case a.isOffline():
		a.Notices = append(a.Notices, fmt.Sprintf("with --network none, the secret %s is left out, and %s cannot be reached; without that flag, only what is allowed can be",
			name, cmp.Or(append(secret.GetHosts(), "its host")...)))
	case secret.GetSecret().GetSource() == nil && !a.optional:
		return fmt.Errorf("there is no token: %s, or give --secret name=%s,file=FILE", login, name)
	default:
		a.spec.Secrets = append(a.spec.Secrets, secret)
	}
	return nil
}

// refuseStrays refuses a --route or --secret that says too little to stand alone and adjusts none of
// the profiles'. Its name is probably misspelt, or is given to the wrong flag.
func (a *applier) refuseStrays() error {
	for _, r := range a.spec.Routes {
		if a.secrets[r.GetName()] != "" || a.routes[r.GetName()] == "" && r.GetUrl() == "" && r.GetSecret().GetOperator() == "" {
			if err := strayError("route", "url", r.GetName(), a.routes, "secret", a.secrets); err != nil {
				return err
			}
		}
	}
	for _, s := range a.spec.Secrets {
		if a.secrets[s.GetName()] == "" && len(s.GetHosts()) == 0 && s.GetSecret().GetOperator() == "" {
			if name := s.GetName(); toolchain.Known(name) && a.routes[name] == "" {
				return fmt.Errorf("there is no secret %s to adjust, since the profile %[1]s is not in use or found no credential in your settings; "+
					"log in with %[1]s on the host, or say where this one goes, as in host=HOST,header=Authorization", name)
			}
			if err := strayError("secret", "host", s.GetName(), a.secrets, "route", a.routes); err != nil {
				return err
			}
		}
	}
	return nil
}

// strayError explains a route or secret that lacks a field. own and others map the profiles' names of
// its kind, and of the other kind, to their profiles. With nothing to suggest, it returns nil and
// leaves the error to the supervisor.
func strayError(kind, field, name string, own map[string]string, otherKind string, others map[string]string) error {
	switch {
	case others[name] != "":
		return fmt.Errorf("the profile %s has a %s named %s, and no such %s; adjust it with --%[2]s name=%[3]s and the same keys", others[name], otherKind, name, kind)
	case len(own) > 0 && name != "":
		return fmt.Errorf("the %s %q has no %s, and is none of the profiles' %[1]ss: %[4]s", kind, name, field, strings.Join(slices.Sorted(maps.Keys(own)), ", "))
	}
	return nil
}
