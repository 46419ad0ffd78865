package specflag

import (
	"cmp"
	"errors"
	"slices"

	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/model/scope"
)

// SecretUsage is the help of --secret.
const SecretUsage = "use a token at its hosts without handing it over: `SECRET` is env=VAR,host=HOST[,file=FILE][,method=M][,path=P][,header=H][,ca=FILE]...; repeatable"

// GitPushUsage is the help of --git-push.
const GitPushUsage = "let git push to the branches that match `PATTERN` as you, with no force and no deletion; repeatable"

func applySecret(spec *cordonv1.Spec, value string) (err error) {
	spec.Secrets, err = AddSecret(spec.Secrets, value)
	return err
}

// AddSecret adds the secret that a value of --secret describes, or adjusts the one of that name.
func AddSecret(secrets []*cordonv1.HostSecret, value string) ([]*cordonv1.HostSecret, error) {
	s, err := parseSecret(value)
	if err != nil {
		return secrets, err
	}
	i := slices.IndexFunc(secrets, func(old *cordonv1.HostSecret) bool { return nameOf(old) == nameOf(s) })
	if i < 0 || nameOf(s) == "" {
		return append(secrets, s), nil
	}
	secrets[i] = mergeSecret(secrets[i], s)
	return secrets, nil
}

// nameOf returns the name that a secret will have, or "" if that is to be its first host.
func nameOf(s *cordonv1.HostSecret) string {
	return cmp.Or(s.GetName(), s.GetVariable(), s.GetSecret().GetEnv())
}

// mergeSecret returns base with what over sets replaced. The hosts of over are added with their
// own methods and paths. Without hosts, its methods and paths replace those of base.
func mergeSecret(base, over *cordonv1.HostSecret) *cordonv1.HostSecret {
	merged := proto.CloneOf(base)
	merged.Name, merged.Variable = nameOf(base), cmp.Or(base.GetVariable(), base.GetSecret().GetEnv())
	if over.GetSecret().GetOperator() != "" {
		merged.Hosts, merged.Header, merged.Form, merged.Username, merged.CaFile = nil, "", 0, "", ""
	}
	if len(over.GetHosts()) > 0 && len(merged.GetHosts()) > 0 {
		for _, s := range []*cordonv1.HostSecret{merged, over} {
			s.Hosts = scope.Scope{Methods: s.GetMethods(), Paths: s.GetPaths()}.Entries(s.GetHosts())
			s.Methods, s.Paths = nil, nil
		}
	}
	if len(over.GetMethods()) > 0 {
		merged.Methods = nil
	}
	if len(over.GetPaths()) > 0 {
		merged.Paths = nil
	}
	proto.Merge(merged, over)
	return merged
}

// parseSecret reads the value of --secret.
func parseSecret(text string) (*cordonv1.HostSecret, error) {
	s, shared, login := &cordonv1.HostSecret{}, &cordonv1.Route{}, &cordonv1.Login{}
	var env string
	given, err := parsePairs(text, slices.Concat(
		[]pairKey{{name: "env", set: cmdline.SetString(&env)}, {name: "host", set: cmdline.AppendString(&s.Hosts), repeats: true}},
		slices.DeleteFunc(credentialKeys(shared), func(k pairKey) bool { return k.name == "env" }),
		[]pairKey{
			{name: "name", set: cmdline.SetString(&s.Name)},
			{name: "var", set: cmdline.SetString(&s.Variable)},
			{name: "placeholder", set: cmdline.SetString(&s.Placeholder)},
			{name: "no-mutations", set: func(v string) error {
				s.NoMutations = new(bool)
				return setBool(s.NoMutations)(v)
			}},
			{name: "token-url", set: cmdline.SetString(&login.TokenUrl)},
			{name: "access-field", set: cmdline.SetString(&login.AccessField)},
			{name: "refresh-field", set: cmdline.SetString(&login.RefreshField)},
			{name: "expiry-field", set: cmdline.SetString(&login.ExpiryField)},
			{name: "id-field", set: cmdline.SetString(&login.IdField)},
			{name: "copy", set: cmdline.SetString(&login.Copy)},
			{name: "copy-field", set: cmdline.AppendString(&login.CopyFields), repeats: true},
			{name: "refresh-var", set: cmdline.SetString(&login.RefreshVariable)},
		},
	))
	s.Secret, s.Header, s.Form, s.Username, s.CaFile = shared.GetSecret(), shared.GetHeader(), shared.GetForm(), shared.GetUsername(), shared.GetCaFile()
	s.Methods, s.Paths, s.MaxTokens = shared.GetMethods(), shared.GetPaths(), shared.GetMaxTokens()
	if proto.Size(login) > 0 {
		s.Login = login
	}
	switch {
	case err != nil:
	case given["file"] && given["operator"]:
		err = errors.New("give only one of file and operator")
	case env == "":
	case s.Secret == nil && s.Login == nil:
		s.Secret = &cordonv1.Secret{Source: &cordonv1.Secret_Env{Env: env}}
	case given["var"]:
		err = errors.New("with another source, env and var both name the variable inside; give only one")
	default:
		s.Variable = env
	}
	return s, err
}
