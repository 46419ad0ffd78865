package routes

import (
	"cmp"
	"errors"
	"fmt"
	"slices"

	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
)

// Admit holds a spec's routes to the operator's policy.
func Admit(cfg *config.Config, owner caller.Identity, sp *spec.Spec) error {
	for field, asked := range sp.Credentials() {
		op, request := ownOperator(cfg, owner, sp), sp.Network.Request
		r, granted := complete(cfg, owner, *asked)
		if !granted {
			// One answer for both, so that a caller learns nothing of other people's routes.
			return errdefs.New(errdefs.PolicyConflict, field+".secret.operator", "the operator has no route %q that uid %d may use", asked.Secret.Operator, owner.UID)
		}
		if r.AtRealAddress() && !r.Operator {
			continue // its hosts are among the allow rules, or it allows none
		}
		if i := slices.IndexFunc(asked.Rules, func(rule policy.Rule) bool { return rule.Whole() != hostRule(&r) }); i >= 0 {
			return errdefs.New(errdefs.PolicyConflict, field+".hosts", "the operator's secret is for %s alone, and not for %s", r.Target(), asked.Rules[i].Whole())
		}
		if i := slices.IndexFunc(sp.Secrets, func(s spec.Route) bool {
			return s.Secret.Operator == "" && s.Git == nil && slices.ContainsFunc(s.Rules, func(rule policy.Rule) bool { return rule.Reaches(r.Target()) })
		}); i >= 0 && r.AtRealAddress() {
			return errdefs.New(errdefs.PolicyConflict, field, "%s has the operator's secret, and so cannot have the secret %s too", r.Target(), sp.Secrets[i].Name)
		}
		if request.AllowPrivate = r.Private; r.Operator {
			op.Ceiling = policy.Ceiling{} // the grant is the operator's permission
		} else {
			field += ".url"
		}
		err := op.CheckRoute(request, r.Target())
		if refusal, ok := errors.AsType[*policy.Error](err); ok {
			reason := errdefs.InvalidArgument
			if refusal.Forbidden {
				reason = errdefs.PolicyConflict
			}
			return errdefs.New(reason, field, "a route to %s is judged as an allow rule: %s", r.Target(), refusal.Message)
		} else if err != nil {
			return err
		}
	}
	return nil
}

// complete returns all of a route but what is in the caller's files. It reports
// false for one of the operator's that owner may not use.
func complete(cfg *config.Config, owner caller.Identity, asked spec.Route) (route.Route, bool) {
	r := route.Route{Upstream: asked.Upstream, Secret: asked.Secret.Value, Private: asked.Private}
	if name := asked.Secret.Operator; name != "" {
		var granted bool
		if r, granted = cfg.Routes.Granted(name, owner.UID, owner.GIDs()); !granted {
			return r, false
		}
	}
	r.Name, r.Scopes, r.RewriteURLs = asked.Name, append(slices.Clip(r.Scopes), asked.Scope), asked.RewriteURLs
	r.MaxTokens = cmp.Or(min(r.MaxTokens, asked.MaxTokens), r.MaxTokens, asked.MaxTokens)
	r.Rules, r.Variable, r.Placeholder, r.NoMutations, r.Login = asked.Rules, asked.Variable, asked.Placeholder, asked.NoMutations, asked.Login
	if r.Git = asked.Git; len(asked.Headers) > 0 {
		r.Headers = map[string]route.Secret{}
		for name, value := range asked.Headers {
			r.Headers[name] = route.Secret(value)
		}
	}
	switch {
	case !asked.AtRealAddress:
	case r.Login != nil:
		r.Scopes, r.Rules = nil, append(slices.Clip(r.Rules), r.Login.Rule())
	case !r.Operator || len(r.Rules) > 0:
		r.Scopes = r.Scopes[:len(r.Scopes)-1] // the caller's is in the rules
	default:
		r.Rules = []policy.Rule{hostRule(&r)}
	}
	return r, true
}

// hostRule returns the rule for the host and port of a route's URL.
func hostRule(r *route.Route) policy.Rule {
	rule, _, _ := policy.Parse(r.Target().String()) // the config has accepted the URL
	return rule
}

// Operator returns the operator's policy for a sandbox. The host of each secret that the
// operator lends it is in the floor, and so needs no rule that fits the ceiling.
func Operator(cfg *config.Config, owner caller.Identity, sp *spec.Spec) policy.Operator {
	op := ownOperator(cfg, owner, sp)
	for _, asked := range sp.Secrets {
		if r, granted := cfg.Routes.Granted(asked.Secret.Operator, owner.UID, owner.GIDs()); granted {
			// With a path, the rule lets nothing to the host but requests that the broker has judged.
			rule, _, _ := policy.Parse("https://" + r.Target().String() + "/**")
			op.Floor = append(slices.Clip(op.Floor), rule)
		}
	}
	return op
}

// ownOperator returns the operator's policy for the owner, with the ceiling that the spec has lowered.
func ownOperator(cfg *config.Config, owner caller.Identity, sp *spec.Spec) policy.Operator {
	op := cfg.Network.Operator(owner.UID, owner.GIDs())
	if sp.Network.PublicOnly {
		op.Ceiling = op.Ceiling.PublicOnly()
	}
	return op
}

// NotePublicOnly adds to a refusal by the ceiling that the spec has lowered it, if it has.
func NotePublicOnly(sp *spec.Spec, err error) error {
	if sp.Network.PublicOnly && errdefs.ReasonOf(err) == errdefs.PolicyConflict {
		return fmt.Errorf("%w (with network.public_only, the ceiling has only public addresses)", err)
	}
	return err
}
