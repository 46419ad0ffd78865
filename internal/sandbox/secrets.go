package sandbox

import (
	"context"
	"errors"
	"maps"
	"os"
	"slices"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/login"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/plan"
	"github.com/cordon/cordon/internal/sandbox/record"
	"github.com/cordon/cordon/internal/sandbox/routes"
)

func (s *Sandbox) routes() routes.Set {
	return routes.NewSet(&s.spec, s.bucket.Sub(record.RoutesBucket))
}

// secretsEnvironment returns the variables that hold placeholders, and that lead to the sandbox's certificate authority.
func (s *Sandbox) secretsEnvironment() map[string]string { return s.secretVariables.Get() }

// trust makes the commands that start from now on trust the sandbox's certificate authority.
func (s *Sandbox) trust(instance backend.Instance, certificate []byte) error {
	env := s.baseEnvironment(spec.Command{})
	maps.Copy(env, s.Env)
	maps.Copy(env, s.spec.Env)
	ctx, cancel := context.WithTimeout(s.life, stepTimeout)
	defer cancel()
	added, err := instance.Trust(ctx, certificate, env)
	if err != nil {
		return err
	}
	return s.secretVariables.SetTrust(s.routes(), added)
}

func (s *Sandbox) serveLogin(ctx context.Context, r *route.Route, step gatewaymsg.LoginRequest) (login.Tokens, error) {
	return s.logins.Do(ctx, s.loginEnv(s.hold), r, step)
}

func (s *Sandbox) loginEnv(hold func(context.Context) (release func(), err error)) routes.LoginEnv {
	return routes.LoginEnv{Request: s.requestBy(s.owner, s.manager.Config()), Bucket: s.bucket.Sub(record.RoutesBucket), Hold: hold}
}

// adoptLogins takes over the locks of refreshes that are under way. It comes before the gateway is served.
func (s *Sandbox) adoptLogins() error {
	return s.logins.Adopt(s.loginEnv(func(context.Context) (func(), error) {
		s.holders.Add(1)
		return s.holders.Done, nil
	}))
}

func (s *Sandbox) dialAsOwner(ctx context.Context, path string) (*os.File, error) {
	var socket *caller.Socket
	err := s.requestBy(s.owner, s.manager.Config()).WithOpener(func(opener *caller.Opener) (err error) {
		socket, _, err = opener.OpenSocket(path)
		return err
	})
	if err != nil {
		return nil, err
	}
	defer socket.Close()
	return socket.Dial(ctx)
}

// canRead reports whether the sandbox is shown a real path of the host's.
func (s *Sandbox) canRead(onHost string) bool {
	var trees []guardmsg.Tree
	for _, t := range s.Trees {
		trees = append(trees, t.Tree)
	}
	return plan.IsReadable(&s.spec, trees, s.Hidden, onHost) || slices.ContainsFunc(s.spec.Grants(), func(g spec.Grant) bool {
		return g.Source == onHost && !slices.Contains(s.Hidden, g.Target)
	})
}

// AddSecrets is UpdatePolicy for a change that comes with secrets, or with patterns of branches to push to. The secrets' files are read with the rights of who.
func (s *Sandbox) AddSecrets(ctx context.Context, who caller.Identity, change egress.Change, secrets []spec.Route, gitPush []string) (notices []string, err error) {
	err = s.whileHeld(ctx, func() error {
		cfg := s.manager.Config()
		addition, err := s.routes().ReadAddition(cfg, s.requestBy(who, cfg), who.UID == s.owner.UID, secrets)
		if err != nil {
			return err
		}
		addition.GitPush = slices.Concat(s.spec.Network.GitPush, gitPush)
		for _, file := range addition.SecretFiles {
			if s.canRead(file) {
				return errdefs.New(errdefs.InvalidArgument, "secrets", "the sandbox can read %s; put the secret outside its directories", file)
			}
		}
		if err := s.checkGrowth(); err != nil {
			return err
		}
		change.Allow = append(change.Allow, addition.Rules...)
		if notices, err = s.network.UpdateWithSecrets(change, addition); err != nil {
			return err
		}
		notices = slices.Concat(notices, addition.Notices, routes.ExposedNotices(s.requestBy(who, cfg), addition.Routes, s.canRead))
		return errors.Join(s.secretVariables.Load(s.routes()), s.saveRules(secrets, gitPush))
	})
	return notices, err
}

// RotateSecret replaces a route's secret. A file is read with the rights of who,
// and the zero secret stands for the file that the spec names.
func (s *Sandbox) RotateSecret(ctx context.Context, who caller.Identity, name string, source spec.Secret) (notices []string, err error) {
	err = s.whileHeld(ctx, func() error {
		request := s.requestBy(who, s.manager.Config())
		rotation, err := s.routes().ReadRotation(request, name, source)
		if err != nil {
			return err
		}
		if rotation.File != "" && s.canRead(rotation.File) {
			return errdefs.New(errdefs.InvalidArgument, "secret.file",
				"the sandbox can read %s; put the secret in the file that it was launched with, or outside its directories", rotation.File)
		}
		notices = routes.ExposedNotices(request, []route.Route{rotation.Route}, s.canRead)
		if err := s.routes().Rotate(s.network, rotation); err != nil || source == (spec.Secret{}) {
			return err
		}
		return s.saveRules([]spec.Route{{Name: name, Secret: source}}, nil)
	})
	return notices, err
}

// Routes returns the routes and secrets as they stand, with their tokens.
func (s *Sandbox) Routes() ([]route.Route, error) { return s.routes().Load() }

// redact replaces the caller's secrets, as they now stand, in the text of a workspace file.
func (s *Sandbox) redact(text []byte) ([]byte, error) {
	current, err := s.routes().Load()
	if err != nil {
		return nil, err
	}
	return []byte(routes.Redact(string(text), current)), nil
}
