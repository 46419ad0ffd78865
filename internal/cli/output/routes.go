package output

import (
	"cmp"
	"fmt"
	"maps"
	"slices"
	"strings"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/scope"
)

// Routes describes each route in one line, without its secret.
func Routes(routes []*cordonv1.Route) (lines []string) {
	for _, r := range routes {
		parts := []string{fmt.Sprintf("/%s/ to %s, with %s from %s", r.GetName(), r.GetUrl(), r.GetHeader(), cmp.Or(r.GetSecret().GetFile(), "the client"))}
		if name := r.GetSecret().GetOperator(); name != "" {
			parts[0] = fmt.Sprintf("/%s/ to the operator's route %s", r.GetName(), name)
		}
		lines = append(lines, strings.Join(append(parts, bounds(r)...), "; "))
	}
	return lines
}

// Secrets describes each secret in one line, without its token. now is Policy.secrets, or nil.
func Secrets(secrets []*cordonv1.HostSecret, now map[string]*cordonv1.SecretHosts) (lines []string) {
	added := maps.Clone(now)
	for _, s := range secrets {
		source := cmp.Or(s.GetSecret().GetFile(), Choose(s.GetLogin() != nil, "a login inside", "the client"))
		if name := s.GetSecret().GetOperator(); name != "" {
			source = "the operator's route " + name
		}
		parts := []string{fmt.Sprintf("%s from %s, for %s", s.GetName(), source, cmp.Or(strings.Join(s.GetHosts(), ", "), s.GetGit().GetUrl(), "its host"))}
		if headers := s.GetHeaders(); len(headers) > 0 {
			parts = append(parts, "sets "+strings.Join(slices.Sorted(maps.Keys(headers)), ", "))
		}
		if len(now) > 0 && now[s.GetName()] == nil {
			continue // It has been removed.
		}
		parts = append(parts, bounds(s)...)
		launched := scope.Scope{Methods: s.GetMethods(), Paths: s.GetPaths()}.Entries(s.GetHosts())
		if rules := now[s.GetName()].GetRules(); len(launched) > 0 && len(rules) > len(launched) && s.GetLogin() == nil {
			parts = append(parts, "later also "+strings.Join(rules[len(launched):], ", "))
		}
		lines = append(lines, strings.Join(parts, "; "))
		delete(added, s.GetName())
	}
	for _, name := range slices.Sorted(maps.Keys(added)) {
		lines = append(lines, fmt.Sprintf("%s, added later, for %s", name, cmp.Or(strings.Join(added[name].GetRules(), ", "), "a git remote")))
	}
	return lines
}

// bounds describes the methods, paths and budget of a route or a secret.
func bounds(r interface {
	GetMethods() []string
	GetPaths() []string
	GetMaxTokens() uint64
},
) (parts []string) {
	if scope := slices.Concat(r.GetMethods(), r.GetPaths()); len(scope) > 0 {
		parts = append(parts, "only "+strings.Join(scope, " "))
	}
	if r.GetMaxTokens() > 0 {
		parts = append(parts, "at most "+Plural(r.GetMaxTokens(), "token"))
	}
	return parts
}
