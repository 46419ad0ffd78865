package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"reflect"
	"slices"

	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
)

// routesBucket has each route as it stands, by name, with its secret. A bucket is
// never on disk.
const routesBucket = "routes"

// admitRoutes holds a spec's routes to the operator's policy.
func admitRoutes(cfg *config.Config, owner caller.Identity, sp *spec.Spec) error {
	for i, asked := range sp.Routes {
		op, request, field := cfg.Network.Operator(owner.UID, owner.GIDs()), sp.Network.Request, spec.RouteField(i)
		r, granted := routeFor(cfg, owner, asked)
		if !granted {
			// One answer for both, so that a caller learns nothing of other people's routes.
			return errdefs.New(errdefs.PolicyConflict, field+".secret.operator", "the operator has no route %q that is granted to uid %d", asked.Secret.Operator, owner.UID)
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

// routeFor returns all of a route but what is in the caller's files. It reports
// false for one of the operator's that owner may not use.
func routeFor(cfg *config.Config, owner caller.Identity, asked spec.Route) (route.Route, bool) {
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

// takeSecrets moves the routes' inline secrets out of the spec, which outlasts both
// their rotation and the sandbox.
func (s *Sandbox) takeSecrets() {
	s.spec.Routes = slices.Clone(s.spec.Routes)
	for i := range s.spec.Routes {
		secret := &s.spec.Routes[i].Secret
		s.secrets, secret.Value = append(s.secrets, secret.Value), ""
	}
}

// readRoutes comes after openPaths.
func (b *builder) readRoutes() error {
	defer clear(b.secrets)
	caBytes := 0
	for i, asked := range b.spec.Routes {
		field := spec.RouteField(i)
		asked.Secret.Value = b.secrets[i]
		r, _ := routeFor(b.cfg, b.owner, asked) // admitted under this very config
		var err error
		if path := asked.Secret.File; path != "" {
			if r.Secret, path, err = b.readSecret(b.cfg, b.owner, path); err != nil {
				return pathError(field+".secret.file", err)
			}
			b.secretFiles = append(b.secretFiles, path)
		}
		// Never for the operator's, which the caller could then guess at.
		if !r.Operator {
			b.noticeSecretInEnv(&r)
		}
		if asked.CAFile != "" {
			if r.CA, _, err = b.readAs(b.cfg, b.owner, asked.CAFile, route.MaxCABytes); err == nil {
				err = route.CheckCA(r.CA)
			}
			if err != nil {
				return pathError(field+".ca_file", err)
			}
		}
		if caBytes += len(r.CA); caBytes > route.MaxTotalCABytes {
			return errdefs.New(errdefs.InvalidArgument, field+".ca_file", "the routes' certificates come to more than %d bytes", route.MaxTotalCABytes)
		}
		if err := b.bucket.Sub(routesBucket).Put(r.Name, r); err != nil {
			return err
		}
		b.routes = append(b.routes, r)
	}
	return nil
}

// takeRoutes hands the routes to the network. The builder lasts as long as the sandbox,
// and would otherwise keep a secret after its rotation.
func (b *builder) takeRoutes() (routes []route.Route) {
	routes, b.routes = b.routes, nil
	return routes
}

// noticeSecretInEnv catches the habit of --env KEY, which undoes a route.
func (b *builder) noticeSecretInEnv(r *route.Route) {
	for _, name := range slices.Sorted(maps.Keys(b.spec.Env)) {
		if slices.ContainsFunc(r.Spellings(), func(secret string) bool { return route.Holds(b.spec.Env[name], secret) }) {
			b.notice(fmt.Sprintf("the variable %s carries the secret of the route %s into the sandbox; the route needs no key inside", name, r.Name))
			return
		}
	}
}

func (b *builder) adoptRoutes() error {
	if b.kept(countersEntry, nil) {
		return nil // the network is gone
	}
	b.routes = make([]route.Route, len(b.spec.Routes))
	for i, asked := range b.spec.Routes {
		if _, err := b.bucket.Sub(routesBucket).Get(asked.Name, &b.routes[i]); err != nil {
			return err
		}
	}
	return nil
}

// changeRoute is the network's ChangeRoute, for the next supervisor too.
func (s *Sandbox) changeRoute(i int, edit func(*route.Route) (news string)) error {
	var keepErr error
	err := s.network.ChangeRoute(i, func(r *route.Route) string {
		news := edit(r)
		if news != "" {
			keepErr = s.bucket.Sub(routesBucket).Put(r.Name, r)
		}
		return news
	})
	return errors.Join(err, keepErr)
}

// readAs reads a file with a caller's rights, following no link that a workload
// of this sandbox could have planted.
func (s *Sandbox) readAs(cfg *config.Config, who caller.Identity, path string, limit int64) (content []byte, realPath string, err error) {
	err = who.WithOpener(cfg.SharedRoots, func(opener *caller.Opener) (err error) {
		distrustWritable(opener, s.spec.Grants())
		content, realPath, err = opener.ReadFile(path, limit)
		return err
	})
	return content, realPath, err
}

// readSecret also returns the file's real path.
func (s *Sandbox) readSecret(cfg *config.Config, who caller.Identity, path string) (secret route.Secret, realPath string, err error) {
	text, realPath, err := s.readAs(cfg, who, path, route.MaxSecretBytes)
	if err != nil {
		return "", "", err
	}
	if secret, err = route.ParseSecret(string(text)); err != nil {
		return "", "", fmt.Errorf("%s: %w", path, err)
	}
	return secret, realPath, nil
}

// isReadable reports whether the sandbox is shown a real path of the host's.
func (s *Sandbox) isReadable(onHost string) bool {
	isHidden := func(name string) bool {
		return slices.ContainsFunc(s.guard.Hidden, func(hidden string) bool { return spec.Within(hidden, name) })
	}
	return s.showsItself(onHost) && !isHidden(onHost) || slices.ContainsFunc(s.guard.Trees, func(t guardedTree) bool {
		return spec.Within(t.Source, onHost) && !isHidden(spec.Rebase(onHost, t.Source, t.Target))
	})
}

// RotateSecret replaces a route's secret. A file is read with the rights of who,
// and the zero secret stands for the one that the spec names.
func (s *Sandbox) RotateSecret(ctx context.Context, who caller.Identity, name string, source spec.Secret) error {
	i := slices.IndexFunc(s.spec.Routes, func(r spec.Route) bool { return r.Name == name })
	switch {
	case i < 0:
		return errdefs.New(errdefs.InvalidArgument, "route", "the sandbox has no route named %.80q", name)
	case s.spec.Routes[i].Secret.Operator != "":
		return errdefs.New(errdefs.PolicyConflict, "route", "the secret of %s is the operator's, who rotates it by reloading the config", name)
	case source.Operator != "":
		return errdefs.New(errdefs.InvalidArgument, "secret.operator", "an operator's route can only be chosen at launch")
	case source == spec.Secret{}:
		if source.File = s.spec.Routes[i].Secret.File; source.File == "" {
			return errdefs.New(errdefs.InvalidArgument, "secret", "%s was not launched with a file to read again; give the new secret", name)
		}
	}
	var problems errdefs.Problems
	if source.Normalize(&problems, "secret"); problems.Err() != nil {
		return problems.Err()
	}
	if source.File != "" {
		var err error
		if source.Value, source.File, err = s.readSecret(s.manager.Config(), who, source.File); err != nil {
			return pathError("secret.file", err)
		}
	}
	release, err := s.hold(ctx)
	if err != nil {
		return err
	}
	defer release()
	if source.File != "" && s.isReadable(source.File) {
		return errdefs.New(errdefs.InvalidArgument, "secret.file", "the sandbox can read %s; put the secret in the file that it was launched with, or outside its directories", source.File)
	}
	return s.changeRoute(i, func(r *route.Route) string {
		r.Secret = source.Value
		return "its secret was rotated"
	})
}

// reloadRoutes brings the operator's routes up to date with the config.
func (s *Sandbox) reloadRoutes() error {
	for i, asked := range s.spec.Routes {
		if asked.Secret.Operator == "" {
			continue
		}
		next, granted := routeFor(s.manager.Config(), s.owner, asked)
		err := s.changeRoute(i, func(r *route.Route) string {
			news := "the operator changed it"
			if !granted {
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

// gatewayRealUID keeps a gateway that holds an operator's secret from being the
// caller's in the kernel's eyes, so that the caller can neither signal it nor,
// whatever fs.suid_dumpable says, attach to it.
func (s *Sandbox) gatewayRealUID() int {
	if slices.ContainsFunc(s.spec.Routes, func(r spec.Route) bool { return r.Secret.Operator != "" }) {
		return InitID
	}
	return 0
}
