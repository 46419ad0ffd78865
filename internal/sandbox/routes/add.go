package routes

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"

	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/gitremote"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/plan"
)

// addedSecrets names, in their order, the secrets that were added after the launch.
type addedSecrets struct {
	Names []string `json:"names"`
	// Order has the names in the places of the spec's routes and secrets, once any of those has been removed.
	Order []string `json:"order,omitempty"`
	// GitPush has the patterns of branches, the spec's included.
	GitPush []string `json:"gitPush,omitempty"`
	// Files has the file that each secret was last added from, by its name.
	Files map[string]string `json:"files,omitempty"`
}

var addedRecord = keeper.Record[addedSecrets]{Name: "_added", Version: 1}

// KeptToken is what ReadAddition puts in a secret that is to keep the token which it has.
const KeptToken = "kept"

// An Addition is secrets for a running sandbox, read and ready.
type Addition struct {
	Opened
	// Rules are to be added to the sandbox's allow rules.
	Rules []policy.Rule
	// GitPush has patterns of branches to add to those that git may push to.
	GitPush []string
	// Notices are for the caller, once the addition has been applied.
	Notices []string
	set     Set
	// replace says that the sandbox's other secrets are to go, as far as they are replaceable.
	replace bool
	// files has the file that each of Routes was read from, or "".
	files []string
	// before and after are the record without the addition, and with it.
	before, after addedSecrets
}

// ReadAddition checks a request to add secrets, and reads their files. Only the sandbox's owner may
// send a token that it has already to further hosts.
func (s Set) ReadAddition(cfg *config.Config, request plan.Request, isOwner, replace bool, secrets []spec.Route) (*Addition, error) {
	if len(secrets) > route.MaxRoutes {
		return nil, errdefs.New(errdefs.InvalidArgument, "secrets", "%d secrets; at most %d", len(secrets), route.MaxRoutes)
	}
	a := &Addition{set: s, replace: replace}
	present, err := s.Load()
	if err != nil {
		return nil, err
	}
	for i := range secrets {
		var problems errdefs.Problems
		asked, field := &secrets[i], fmt.Sprintf("secrets[%d]", i)
		at := slices.IndexFunc(present, func(r route.Route) bool { return r.Name == asked.Name })
		if at >= 0 && asked.Variable == "" && len(asked.Headers) == 0 {
			asked.Variable, asked.Placeholder = present[at].Variable, cmp.Or(asked.Placeholder, present[at].Placeholder)
		}
		keepsToken := at >= 0 && asked.Git == nil && len(asked.Headers)+len(present[at].Headers) == 0 && isOwner && asked.Secret == spec.Secret{}
		if keepsToken {
			asked.Secret.Value = KeptToken
		}
		if asked.NormalizeSecret(&problems, field); asked.Login != nil || asked.Secret.Operator != "" {
			problems.Addf(field, "a login or an operator's secret can only be chosen at launch")
		}
		if replace && slices.ContainsFunc(secrets[:i], asked.ClashesWith) {
			problems.Addf(field, "another secret has the name %.80q, or its variable", asked.Name)
		}
		// Commands that are running have the placeholder.
		if same := slices.IndexFunc(present, func(r route.Route) bool { return r.Variable != "" && r.Variable == asked.Variable }); replace && same >= 0 {
			asked.Placeholder = cmp.Or(asked.Placeholder, present[same].Placeholder)
		}
		if err := problems.Err(); err != nil {
			return nil, err
		}
		if err := a.read(cfg, request, field, *asked); err != nil {
			return nil, err
		}
		if a.files = append(a.files, asked.Secret.File); keepsToken {
			a.Routes[i].Secret = ""
		}
		if asked.AllowsHosts() {
			a.Rules = append(a.Rules, asked.Rules...)
		}
	}
	return a, nil
}

// Apply implements egress.SecretsChange.
func (a *Addition) Apply(routes []route.Route) (_ []route.Route, names []string, _ error) {
	a.before, _, _ = addedRecord.Load(a.set.Bucket) // there is none before the first addition
	a.after.Files = maps.Collect(maps.All(a.before.Files))
	for i := range routes {
		if old := &routes[i]; a.replace && old.IsReplaceable() && !slices.ContainsFunc(a.Routes, func(r route.Route) bool { return r.Name == old.Name }) {
			delete(a.after.Files, old.Name)
			routes[i] = route.Vacancy(i)
		}
	}
	for i, added := range a.Routes {
		field := fmt.Sprintf("secrets[%d]", i)
		at := slices.IndexFunc(routes, func(r route.Route) bool {
			return r.Name == added.Name || r.Variable != "" && r.Variable == added.Variable
		})
		switch vacant := slices.IndexFunc(routes, func(r route.Route) bool { return r.IsVacant() }); {
		case at < 0 && vacant >= 0:
			routes[vacant] = added
		case at < 0 && len(routes) == route.MaxRoutes:
			return nil, nil, errdefs.New(errdefs.QuotaExceeded, field, "the sandbox has %d routes and secrets already", route.MaxRoutes)
		case at < 0:
			routes = append(routes, added)
		case routes[at].Git != nil && added.Git != nil:
			routes[at] = added
		case routes[at].Name == added.Name && routes[at].IsReplaceable() && added.IsReplaceable() && (a.replace || routes[at].Headers != nil && added.Headers != nil):
			if added.Secret == "" && added.Headers == nil {
				added.Secret = routes[at].Secret
			}
			routes[at] = added
		case a.replace || !takesHostsOf(&routes[at], &added):
			return nil, nil, errdefs.New(errdefs.InvalidArgument, field, "it clashes with the %s, of which only the token and the hosts can change; use another name and variable", routes[at].Label())
		default:
			old := &routes[at]
			if added.Secret != "" && added.Secret != old.Secret {
				a.Notices = append(a.Notices, fmt.Sprintf("the %s now has the token just given, for all its hosts; to add a host alone, give only its name and that host", old.Label()))
			}
			rules := slices.DeleteFunc(slices.Clone(added.Rules), func(r policy.Rule) bool { return slices.Contains(old.Rules, r) })
			if old.Secret, old.Rules = cmp.Or(added.Secret, old.Secret), slices.Concat(old.Rules, rules); len(old.Rules) > policy.MaxBindingRules {
				return nil, nil, errdefs.New(errdefs.QuotaExceeded, field, "a secret can have %d hosts and paths", policy.MaxBindingRules)
			}
			added.Name = old.Name
		}
		if names = append(names, added.Name); a.files[i] != "" {
			a.after.Files[added.Name] = a.files[i]
		}
	}
	a.after.GitPush = slices.Compact(slices.Sorted(slices.Values(slices.Concat(a.before.GitPush, a.GitPush))))
	if len(a.after.GitPush) > gitremote.MaxPatterns {
		return nil, nil, errdefs.New(errdefs.QuotaExceeded, "git_push", "a sandbox can have %d patterns", gitremote.MaxPatterns)
	}
	for i := range routes {
		grantPushes(&routes[i], a.after.GitPush)
	}
	return routes, names, checkCABytes("secrets", routes)
}

// takesHostsOf reports whether added says nothing of old but a token, hosts, and what old has already.
func takesHostsOf(old, added *route.Route) bool {
	return old.IsReplaceable() && added.Git == nil && old.Headers == nil && added.Headers == nil && (old.NoMutations || !added.NoMutations) &&
		(added.Variable == "" || added.Variable == old.Variable) && (added.MaxTokens == 0 || added.MaxTokens == old.MaxTokens) &&
		(added.Upstream == route.Upstream{} || added.Upstream == old.Upstream) && (added.CA == nil || slices.Equal(added.CA, old.CA))
}

// Save implements egress.SecretsChange.
func (a *Addition) Save(routes []route.Route, applied bool) (err error) {
	added := a.before
	if applied {
		added = a.after
	}
	stale, _ := a.set.Load() // Only a bug can make it fail.
	var names []string
	for _, r := range routes {
		names, err = append(names, r.Name), errors.Join(err, records.At(r.Name).Save(a.set.Bucket, r))
	}
	asked := len(a.set.Asked)
	if added.Order, added.Names = nil, names[asked:]; !slices.EqualFunc(a.set.Asked, names[:asked], func(r spec.Route, name string) bool { return r.Name == name }) {
		added.Order = names[:asked]
	}
	err = errors.Join(err, addedRecord.Save(a.set.Bucket, added))
	for _, r := range stale {
		if !slices.Contains(names, r.Name) {
			records.At(r.Name).Delete(a.set.Bucket)
		}
	}
	return err
}
