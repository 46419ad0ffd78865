package routes

import (
	"cmp"
	"errors"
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
		op, request := cfg.Network.Operator(owner.UID, owner.GIDs()), sp.Network.Request
		r, granted := complete(cfg, owner, *asked)
		if !granted {
			// One answer for both, so that a caller learns nothing of other people's routes.
			return errdefs.New(errdefs.PolicyConflict, field+".secret.operator", "the operator has no route %q that uid %d may use", asked.Secret.Operator, owner.UID)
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
	return r, true
}
