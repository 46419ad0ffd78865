package client

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"strings"
	"unicode/utf8"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// SecretValue returns a route's secret, given as it is.
func SecretValue(value string) *cordonv1.Secret {
	return &cordonv1.Secret{Source: &cordonv1.Secret_Value{Value: value}}
}

// SecretFromEnv returns the secret in one of this process's variables.
func SecretFromEnv(name string) (*cordonv1.Secret, error) {
	switch value := os.Getenv(name); {
	case value == "" && strings.ContainsFunc(name, notInVariable):
		// The name is not quoted: most likely a shell has replaced it by the secret.
		return nil, errors.New("env must be the name of a variable that is set, as in env=API_KEY, and not its value")
	case strings.TrimSpace(value) == "":
		return nil, fmt.Errorf("%s is not set here, or is empty; export it", name)
	case !utf8.ValidString(value):
		return nil, fmt.Errorf("%s is not UTF-8", name)
	default:
		return &cordonv1.Secret{Source: &cordonv1.Secret_Value{Value: value}, ValueFrom: name}, nil
	}
}

func notInVariable(r rune) bool { return r != '_' && (r < 'A' || r > 'Z') && (r < '0' || r > '9') }

// ResolveSecrets returns a copy of spec in which each secret that names a variable
// has that variable's value. Launch does not do this by itself, since a spec from
// elsewhere could then send any of this process's variables to a host of its choice.
func ResolveSecrets(spec *cordonv1.Spec) (*cordonv1.Spec, error) {
	spec = clone(spec)
	for _, r := range spec.GetRoutes() {
		if name := r.GetSecret().GetEnv(); name != "" {
			var err error
			if r.Secret, err = SecretFromEnv(name); err != nil {
				return nil, fmt.Errorf("route %s: %w", r.GetName(), err)
			}
		}
	}
	var err error
	spec.Secrets, err = ResolveHostSecrets(spec.GetSecrets())
	return spec, err
}

// ResolveHostSecrets is ResolveSecrets for the secrets of a spec or of a change of
// policy. The variable inside gets the same name, unless the secret gives another.
func ResolveHostSecrets(secrets []*cordonv1.HostSecret) (resolved []*cordonv1.HostSecret, err error) {
	for _, s := range secrets {
		s = clone(s)
		if name := s.GetSecret().GetEnv(); name != "" {
			if s.Secret, err = SecretFromEnv(name); err != nil {
				return nil, fmt.Errorf("secret: %w", err)
			}
			s.Variable = cmp.Or(s.GetVariable(), name)
		}
		resolved = append(resolved, s)
	}
	return resolved, nil
}

// RotateSecret replaces the token of one of the sandbox's routes or secrets. With a nil
// secret, the file that it was launched with is read again. Each of notify is given the supervisor's notices.
func (s *Sandbox) RotateSecret(ctx context.Context, route string, secret *cordonv1.Secret, notify ...func(notices []string)) error {
	resp, err := s.client.rpc.RotateSecret(ctx, &cordonv1.RotateSecretRequest{Sandbox: s.ref, Route: route, Secret: secret})
	for _, f := range notify {
		f(resp.GetNotices())
	}
	return s.client.translate(ctx, err)
}
