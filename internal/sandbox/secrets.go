package sandbox

import (
	"context"
	"maps"
	"os"
	"slices"

	"github.com/cordon/cordon/internal/backend"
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
	env := s.BaseEnvironment(&s.spec, spec.Command{})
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
