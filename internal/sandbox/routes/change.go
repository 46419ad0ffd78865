package routes

import (
	"cmp"
	"errors"
	"reflect"
	"slices"

	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/hostpath"
	"github.com/cordon/cordon/internal/sandbox/plan"
)

// Gateway is where the routes are served. An edit returns what it has changed, for an event.
type Gateway interface {
	ChangeRoute(i int, edit func(*route.Route) (news string)) error
}

// Rotation is a new secret for one route.
type Rotation struct {
	// File is the real path of the file that the secret was read from, if any.
	File string
	// Route is the route with its new secret.
	Route route.Route
	index int
}

// ReadRotation checks a request to replace the secret of the route called name, and
// reads its file. The zero source stands for the file that the spec names.
func (s Set) ReadRotation(request plan.Request, name string, source spec.Secret) (r Rotation, err error) {
	routes, err := s.Load()
	r.index = slices.IndexFunc(routes, func(r route.Route) bool { return r.Name == name })
	switch {
	case err != nil:
		return r, err
	case r.index < 0:
		return r, errdefs.New(errdefs.InvalidArgument, "route", "the sandbox has no route named %.80q, and no such secret", name)
	case routes[r.index].Login != nil:
		return r, errdefs.New(errdefs.InvalidArgument, "route", "%s is a login, whose file is read at each use; log in again on the host", name)
	case routes[r.index].Headers != nil || routes[r.index].IsVacant():
		return r, errdefs.New(errdefs.InvalidArgument, "route", "%s has no token; to change a header rule, add one with the same name", name)
	case routes[r.index].Operator:
		return r, errdefs.New(errdefs.PolicyConflict, "route", "the secret of %s is the operator's, who rotates it by reloading the config", name)
	case source.Operator != "":
		return r, errdefs.New(errdefs.InvalidArgument, "secret.operator", "an operator's route can only be chosen at launch")
	case source == spec.Secret{}:
		if r.index < len(s.Asked) && s.Asked[r.index].Name == name {
			source.File = s.Asked[r.index].Secret.File
		}
		added, _, _ := addedRecord.Load(s.Bucket) // there is none before the first addition
		if source.File = cmp.Or(added.Files[name], source.File); source.File == "" {
			return r, errdefs.New(errdefs.InvalidArgument, "secret", "%s was not launched with a file to read again; give the new secret", name)
		}
	}
	var problems errdefs.Problems
	if source.Normalize(&problems, "secret"); problems.Err() != nil {
		return r, problems.Err()
	}
	r.Route = routes[r.index]
	if r.Route.Secret = source.Value; source.File != "" {
		if r.Route.Secret, r.File, err = readSecret(request, source.File); err != nil {
			return r, hostpath.Error("secret.file", err)
		}
	}
	return r, nil
}

// Rotate puts a new secret to use.
func (s Set) Rotate(gateway Gateway, rotation Rotation) error {
	return s.change(gateway, rotation.index, func(r *route.Route) string {
		r.Secret = rotation.Route.Secret
		return "its secret was rotated"
	})
}

// Reload brings the operator's routes up to date with the config.
func (s Set) Reload(gateway Gateway, cfg *config.Config, owner caller.Identity) error {
	for i, asked := range s.Asked {
		if asked.Secret.Operator == "" {
			continue
		}
		next, granted := complete(cfg, owner, asked)
		err := s.change(gateway, i, func(r *route.Route) string {
			news := "the operator changed it"
			if next.Placeholder = r.Placeholder; !granted {
				next, news = *r, "the operator withdrew it"
				next.Secret, next.Withdrawn = "", true
			}
			if reflect.DeepEqual(*r, next) {
				return ""
			}
			*r = next
			return news
		})
		if err != nil {
			return err
		}
	}
	return nil
}

// change edits a route in the gateway, and saves the result for the next supervisor.
func (s Set) change(gateway Gateway, i int, edit func(*route.Route) (news string)) error {
	defer s.Bucket.Sync()
	var saveErr error
	err := gateway.ChangeRoute(i, func(r *route.Route) string {
		news := edit(r)
		if news != "" {
			saveErr = records.At(r.Name).Save(s.Bucket, *r)
		}
		return news
	})
	return errors.Join(err, saveErr)
}
