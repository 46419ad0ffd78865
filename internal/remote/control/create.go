package control

import (
	"cmp"
	"context"
	"crypto/sha256"
	"encoding/json"
	"errors"
	"fmt"
	"net/http"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/network"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/web"
)

const (
	// maxForks is the SDK's own limit.
	maxForks = 20
	// maxMetadata keeps a list of a thousand sandboxes small.
	maxMetadata = 16 << 10
)

type createRequest struct {
	TemplateID      string             `json:"templateID"`
	Metadata        map[string]string  `json:"metadata"`
	EnvVars         map[string]string  `json:"envVars"`
	Timeout         *int64             `json:"timeout"`
	Internet        *bool              `json:"allow_internet_access"`
	Network         network.Options    `json:"network"`
	VolumeMounts    []node.VolumeMount `json:"volumeMounts"`
	AutoPause       bool               `json:"autoPause"`
	AutoPauseMemory *bool              `json:"autoPauseMemory"`
	AutoResume      struct {
		Enabled bool `json:"enabled"`
	} `json:"autoResume"`
	Secure *bool `json:"secure"`
	MCP    any   `json:"mcp"`
	IAM    any   `json:"iam"`
}

func (c *createRequest) check() error {
	size := 0
	for name, value := range c.Metadata {
		size += len(name) + len(value)
	}
	switch {
	case size > maxMetadata:
		return web.Invalid("metadata has more than %d bytes", maxMetadata)
	case !isOn(c.Secure):
		return web.Unsupported("secure: false", "a sandbox's commands and files always need its token")
	case c.MCP != nil:
		return web.Unsupported("mcp", "this server has no MCP gateway; start an MCP server as a command")
	case c.IAM != nil:
		return web.Unsupported("iam", "this server issues no identity tokens")
	case c.AutoResume.Enabled && c.onTimeout() != node.Pause:
		return web.Invalid("autoResume needs a sandbox that pauses on its timeout, with its memory")
	}
	return nil
}

func (c *createRequest) onTimeout() node.OnTimeout {
	switch {
	case !c.AutoPause:
		return node.Kill
	case isOn(c.AutoPauseMemory):
		return node.Pause
	}
	return node.PauseFiles
}

func (s *Service) create(w http.ResponseWriter, r *http.Request, key *keys.Key) error {
	var body createRequest
	if err := web.Decode(w, r, &body); err != nil {
		return err
	}
	if err := body.check(); err != nil {
		return err
	}
	options := node.Options{Env: body.EnvVars, Record: node.Record{
		Metadata: body.Metadata, Internet: body.Internet, Network: body.Network, Volumes: body.VolumeMounts,
		Timeout: timeoutOf(body.Timeout, key), OnTimeout: body.onTimeout(), AutoResume: body.AutoResume.Enabled,
	}}
	if len(body.VolumeMounts) > 0 {
		var err error
		if options.Volumes, err = s.Volumes(r.Context(), key, body.VolumeMounts); err != nil {
			return err
		}
		for _, mount := range options.Volumes {
			mount.Nolock = body.Metadata[web.NolockKey] == "true"
		}
	}
	if options.IdempotencyKey = r.Header.Get("Idempotency-Key"); options.IdempotencyKey != "" {
		text, _ := json.Marshal(body) // It came from JSON.
		options.Record.Request = fmt.Sprintf("%x", sha256.Sum256(text))
	}
	create := func() (*node.Sandbox, error) {
		template, err := s.Template(r.Context(), key, cmp.Or(body.TemplateID, "base"))
		if err != nil {
			return nil, err
		}
		return s.Node.Create(r.Context(), key, template, options)
	}
	sandbox, err := create()
	if errors.Is(err, client.ErrSnapshotNotFound) {
		// A new build has replaced the one that the name stood for.
		sandbox, err = create()
	}
	if err != nil {
		return err
	}
	return web.Reply(w, http.StatusCreated, s.accessTo(sandbox))
}

func (s *Service) fork(ctx context.Context, c call) error {
	body := struct {
		Timeout *int64 `json:"timeout"`
		Count   int    `json:"count"`
	}{Count: 1}
	if err := web.Decode(c.w, c.r, &body); err != nil {
		return err
	}
	if body.Count < 1 || body.Count > maxForks {
		return web.Invalid("count must be from 1 to %d", maxForks)
	}
	forks, err := s.Node.Fork(ctx, c.key, c.sandbox, body.Count, timeoutOf(body.Timeout, c.key))
	if err != nil {
		return err
	}
	var results []map[string]access
	for _, fork := range forks {
		results = append(results, map[string]access{"sandbox": s.accessTo(fork)})
	}
	return web.Reply(c.w, http.StatusCreated, results)
}
