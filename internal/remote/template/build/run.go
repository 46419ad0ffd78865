package build

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"strconv"
	"time"

	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/remote/keys"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/template"
	"github.com/cordon/cordon/internal/remote/template/guest"
	"github.com/cordon/cordon/internal/remote/template/recipe"
	"github.com/cordon/cordon/internal/remote/web"
)

// maxDuration bounds a build, unless its key's max_timeout is less.
const maxDuration = time.Hour

// The SDK's names for what comes before the steps, and after. The steps are numbered from 1.
const (
	firstStage = "base"
	lastStage  = "finalize"
)

type state string

const (
	waiting  state = "waiting"
	building state = "building"
	ready    state = "ready"
	failed   state = "error"
)

type build struct {
	id, owner string
	target    template.Target
	limits    *cordonv1.Limits
	log       buildLog

	// These are guarded by the service's mu.
	state   state
	failure *failure
	expiry  *time.Timer
}

type failure struct {
	Message string `json:"message"`
	Step    string `json:"step,omitzero"`
}

// run builds and publishes a template. It leaves nothing else, and returns nil or why it failed.
func (s *Service) run(key *keys.Key, b *build, p *plan) *failure {
	limit := min(maxDuration, key.MaxTimeout)
	ctx, cancel := context.WithTimeoutCause(s.life, limit, fmt.Errorf("the build took more than %v", limit))
	defer cancel()
	err := s.build(ctx, key, b, p, limit)
	if err == nil {
		b.log.begin(lastStage, "the template is ready")
		s.node.Log.Info("built a template", "key", key.Name, "template", b.target.Name, "build", b.id, "snapshot", template.SnapshotName(b.id))
		return nil
	}
	return b.log.fail(web.AsError(cmp.Or(context.Cause(ctx), err)))
}

func (s *Service) build(ctx context.Context, key *keys.Key, b *build, p *plan, limit time.Duration) (err error) {
	b.log.begin(firstStage, "FROM "+cmp.Or(p.FromTemplate, p.FromImage))
	from, err := s.startingPoint(ctx, key, p)
	if err != nil {
		return err
	}
	cleanUp := context.WithoutCancel(ctx)
	defer s.catalog.ReleaseImage(cleanUp, from.Spec.GetImage().GetReference())

	// A template that is built on another keeps its user, variables and start command, unless it has its own.
	startup := *cmp.Or(from.Start, &guest.Startup{Shell: guest.Shell{User: from.User, Dir: from.Workdir}})
	if p.StartCmd != "" {
		startup.Start, startup.Ready = p.StartCmd, ""
	}
	startup.Ready = cmp.Or(p.ReadyCmd, startup.Ready)
	limits := &cordonv1.Limits{}
	proto.Merge(limits, from.Spec.GetLimits())
	proto.Merge(limits, b.limits)
	from.Spec, from.Start = proto.CloneOf(from.Spec), nil
	from.Spec.Limits, from.Spec.FilesOnly = limits, from.Spec.GetFromSnapshot() != ""

	sandbox, err := s.node.Create(ctx, key, from, node.Options{Record: node.Record{Unlisted: true, Timeout: limit}})
	if err != nil {
		return err
	}
	defer func() {
		if err := s.node.Kill(cleanUp, sandbox); err != nil {
			s.node.Log.Warn("a build's sandbox stays until its timeout", "sandbox", sandbox.ID, "error", err)
		}
	}()
	// Only now, so that builds which run at once count each other's images.
	if p.pull != nil {
		if err := s.catalog.CheckImages(ctx, key); err != nil {
			return err
		}
	}
	builder := &recipe.Builder{Box: sandbox.Box, Shell: startup.Shell, Output: &b.log, Archive: func(hash string) io.Reader {
		return s.archive(b, hash)
	}}
	for i, step := range p.Steps {
		b.log.begin(strconv.Itoa(i+1), fmt.Sprintf("step %d of %d: %s", i+1, len(p.Steps), step))
		if err := builder.Apply(ctx, step); err != nil {
			return err
		}
	}
	startup.Shell = builder.Shell
	return s.finalize(ctx, key, b, sandbox, template.Record{BuildID: b.id, Startup: startup, MemoryBytes: limits.GetMemoryBytes(), CPUs: limits.GetCpus()})
}

func (s *Service) startingPoint(ctx context.Context, key *keys.Key, p *plan) (*node.Template, error) {
	if p.pull == nil {
		return s.catalog.Resolve(ctx, key, p.FromTemplate)
	}
	image, err := s.node.Client.PullImage(ctx, p.pull, nil)
	if err != nil {
		return nil, err
	}
	return template.FromImage(&cordonv1.Image{Reference: image.GetDigest()}), nil
}

// finalize saves the files, and publishes them once the start command has been seen to work. They are saved
// first, because each sandbox runs that command again, and must not find its pid file or its mark of being ready.
func (s *Service) finalize(ctx context.Context, key *keys.Key, b *build, sandbox *node.Sandbox, record template.Record) error {
	b.log.begin(lastStage, "saving the template")
	if text, _ := json.Marshal(record.Startup); len(text) > maxStartup {
		return fmt.Errorf("the variables and the start and ready commands have %d bytes together; at most %d", len(text), maxStartup)
	}
	saved, err := s.catalog.Save(ctx, key, sandbox, b.target, record, true)
	if err != nil {
		return err
	}
	if record.Startup.Start != "" || record.Startup.Ready != "" {
		b.log.begin(lastStage, "trying the start and ready commands")
	}
	if err := cmp.Or(record.Startup.Run(ctx, sandbox.Box), ctx.Err()); err != nil {
		return errors.Join(err, s.catalog.Discard(ctx, saved))
	}
	return s.catalog.Publish(ctx, key, saved, b.target.Tags)
}
