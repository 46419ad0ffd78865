// Package control serves the calls of E2B's API that make, list and change sandboxes. It needs no privilege.
package control

import (
	"context"
	"math"
	"net/http"
	"time"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/network"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/web"
)

// defaultTimeout is that of E2B's SDK.
const defaultTimeout = 5 * time.Minute

// Service is the control calls of one node.
type Service struct {
	Node *node.Node
	// Template returns what a key means by a template's name or id.
	Template func(ctx context.Context, key *keys.Key, name string) (*node.Template, error)
	// Volumes returns the supervisor's mounts for those that a key names.
	Volumes func(ctx context.Context, key *keys.Key, mounts []node.VolumeMount) ([]*cordonv1.VolumeMount, error)
}

// Register adds the calls to a mux. Before version 2.51, the SDK's create and connect have no /v2.
func (s *Service) Register(mux *http.ServeMux) {
	for pattern, handler := range map[string]keys.Handler{
		"POST /sandboxes":                 s.create,
		"POST /v2/sandboxes":              s.create,
		"GET /v2/sandboxes":               s.list,
		"GET /sandboxes/{id}":             s.on(s.info),
		"DELETE /sandboxes/{id}":          s.on(s.kill),
		"GET /sandboxes/{id}/metrics":     s.on(metrics),
		"POST /sandboxes/{id}/timeout":    s.on(s.setTimeout),
		"PUT /sandboxes/{id}/network":     s.on(s.setNetwork),
		"POST /sandboxes/{id}/pause":      s.on(s.pause),
		"POST /sandboxes/{id}/connect":    s.on(s.connect),
		"POST /v2/sandboxes/{id}/connect": s.on(s.connect),
		"POST /sandboxes/{id}/fork":       s.on(s.fork),
		"/secrets":                        refuseSecrets,
		"/secrets/":                       refuseSecrets,
	} {
		mux.Handle(pattern, s.Node.Keys.Require(handler))
	}
}

// call is a request about one of its key's sandboxes.
type call struct {
	w       http.ResponseWriter
	r       *http.Request
	key     *keys.Key
	sandbox *node.Sandbox
}

func (s *Service) on(handle func(context.Context, call) error) keys.Handler {
	return func(w http.ResponseWriter, r *http.Request, key *keys.Key) error {
		sandbox, err := s.Node.Get(r.Context(), key, r.PathValue("id"))
		if err != nil {
			return err
		}
		return handle(r.Context(), call{w, r, key, sandbox})
	}
}

// done answers a call that has no result.
func (c call) done(err error) error {
	if err != nil {
		return err
	}
	return web.Reply(c.w, http.StatusNoContent, nil)
}

// timeoutOf returns the timeout that a request gives in seconds, or the default.
func timeoutOf(seconds *int64, key *keys.Key) time.Duration {
	if seconds == nil {
		return min(defaultTimeout, key.MaxTimeout)
	}
	return time.Duration(max(-1, min(*seconds, math.MaxInt32))) * time.Second
}

// isOn reads an option that is on by default.
func isOn(option *bool) bool { return option == nil || *option }

func refuseSecrets(http.ResponseWriter, *http.Request, *keys.Key) error {
	return web.Unsupported("Secret", "this server stores none; give a header's value in network.rules, which the sandbox never sees")
}

func (s *Service) kill(ctx context.Context, c call) error {
	return c.done(s.Node.Kill(context.WithoutCancel(ctx), c.sandbox))
}

func (s *Service) setTimeout(ctx context.Context, c call) error {
	var body struct {
		Timeout *int64 `json:"timeout"`
	}
	if err := web.Decode(c.w, c.r, &body); err != nil {
		return err
	}
	if body.Timeout == nil {
		return web.Invalid("timeout is required")
	}
	return c.done(s.Node.SetTimeout(ctx, c.key, c.sandbox, timeoutOf(body.Timeout, c.key)))
}

func (s *Service) setNetwork(ctx context.Context, c call) error {
	var body struct {
		network.Egress
		Internet *bool `json:"allow_internet_access"`
	}
	if err := web.Decode(c.w, c.r, &body); err != nil {
		return err
	}
	return c.done(s.Node.SetEgress(ctx, c.key, c.sandbox, body.Egress, body.Internet))
}

func (s *Service) pause(ctx context.Context, c call) error {
	var body struct {
		Memory *bool `json:"memory"`
	}
	if err := web.Decode(c.w, c.r, &body); err != nil {
		return err
	}
	return c.done(s.Node.Pause(ctx, c.sandbox, isOn(body.Memory)))
}

func (s *Service) connect(ctx context.Context, c call) error {
	var body struct {
		Timeout *int64 `json:"timeout"`
		Memory  *bool  `json:"memory"`
	}
	if err := web.Decode(c.w, c.r, &body); err != nil {
		return err
	}
	sandbox, resumed, err := s.Node.Connect(ctx, c.key, c.sandbox, timeoutOf(body.Timeout, c.key), isOn(body.Memory))
	if err != nil {
		return err
	}
	if resumed {
		return web.Reply(c.w, http.StatusCreated, s.accessTo(sandbox))
	}
	return web.Reply(c.w, http.StatusOK, s.accessTo(sandbox))
}
