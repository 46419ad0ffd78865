// Package unattended carries out one run of a schedule, whose owner is not connected. It
// looks up the owner's present rights, and then launches, executes and tears down as a client
// would. It runs in the supervisor, as root.
package unattended

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"maps"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/daemon/schedule"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox"
	"github.com/cordon/cordon/internal/sandbox/command"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

const teardownTimeout = 5 * time.Minute

// Runner runs jobs in the sandboxes of one Manager.
type Runner struct {
	manager *sandbox.Manager
	socket  string
}

// NewRunner returns a runner for owners who have access to the socket at an absolute path.
func NewRunner(manager *sandbox.Manager, socket string) *Runner {
	return &Runner{manager: manager, socket: socket}
}

// Report is the result of a run.
type Report struct {
	SandboxID string
	// Result is nil, and Ended zero, if the command was not started or was lost.
	Result   *command.Result
	Ended    time.Time
	Counters sandbox.Counters
	// Output has the tails of stdout and stderr.
	Output  [2]stdio.Chunk
	Notices []string
	Advice  []advice.Advice
}

// Run runs job to its end, or that of ctx. The report is nil if there was no
// sandbox, and may come with an error.
func (r *Runner) Run(ctx context.Context, d schedule.Definition, runID string, job Job) (*Report, error) {
	who, err := r.authorize(d.Owner, job)
	if err != nil {
		return nil, err
	}
	// An earlier run's sandbox remains if its schedule was set aside, or its teardown failed.
	if earlier := r.find(who.UID, func(info sandbox.Info) bool {
		return info.State < sandbox.Ended && info.Spec.Labels[scheduleLabel] == d.Name
	}); earlier != nil {
		return nil, fmt.Errorf("sandbox %s of an earlier run is still there; tear it down", earlier.Info().ID)
	}
	normal := job.Spec()
	if _, err := normal.Normalize(); err != nil {
		return nil, err
	}
	who.Vet = pins(d.Paths).check
	secrets, err := r.readEnvFiles(who, &normal, job.EnvFromFiles)
	if err != nil {
		return nil, err
	}
	cfg, sp, cmd := r.manager.Config(), job.specFor(d.Name, runID), job.Command
	cmd.Timeout = atMost(cmd.Timeout, cfg.Schedules.MaxRunTime)
	// The age limit ends the sandbox even if no supervisor resumes the run.
	sp.Lifetime.MaxAge = atMost(sp.Lifetime.MaxAge, cfg.Images.PullTimeout+cmd.Timeout+teardownTimeout)
	// Unlike a command's variables, the sandbox's reach the next supervisor, through the keeper.
	env := maps.Clone(secrets)
	maps.Copy(env, sp.Env)
	sp.Env = env

	box, err := r.manager.Launch(ctx, who, sp, sandbox.LaunchOptions{})
	if err != nil {
		return nil, cmp.Or(context.Cause(ctx), err)
	}
	// The command is detached, so that it runs on while there is no supervisor.
	return follow(ctx, box, secrets, func() (*command.Attachment, error) {
		return box.Start(ctx, cmd, command.StartOptions{Detached: true, EmptyStdin: true})
	})
}

// atMost returns the lower of two limits. An asked of 0 means no limit.
func atMost(asked, limit time.Duration) time.Duration { return min(cmp.Or(asked, limit), limit) }

// Resume waits for the end of a run that an earlier supervisor began. It starts nothing,
// since the command may have done its work.
func (r *Runner) Resume(ctx context.Context, d schedule.Definition, runID string, job Job) (*Report, error) {
	box := r.find(d.Owner.UID, func(info sandbox.Info) bool { return info.Spec.Labels[runLabel] == runID })
	if box == nil {
		return nil, errors.New("the supervisor stopped during the run, and the next one found no sandbox of it")
	}
	// The files may hold other values by now. If the job could not be read, any variable may be a secret.
	secrets := maps.Clone(box.Info().Spec.Env)
	maps.DeleteFunc(secrets, func(name, _ string) bool { return job.Spec != nil && job.EnvFromFiles[name] == "" })
	return follow(ctx, box, secrets, func() (*command.Attachment, error) {
		if err := box.WaitStarted(ctx); err != nil {
			return nil, err
		}
		commands := box.Commands()
		if i := slices.IndexFunc(commands, func(c *command.Command) bool { return c.Info().Detached }); i >= 0 {
			return commands[i].Attach(command.AttachOptions{})
		}
		return nil, fmt.Errorf("the run was lost: %s", cmp.Or(box.Info().EndMessage, "the supervisor stopped before the command had started"))
	})
}

// find returns the oldest of the owner's sandboxes that match, or nil.
func (r *Runner) find(uid uint32, match func(sandbox.Info) bool) *sandbox.Sandbox {
	for _, box := range r.manager.List(caller.Identity{UID: uid}) {
		if match(box.Info()) {
			return box
		}
	}
	return nil
}

// follow collects the output and result of the command that join returns, and tears the sandbox down.
func follow(ctx context.Context, box *sandbox.Sandbox, secrets map[string]string, join func() (*command.Attachment, error)) (*Report, error) {
	report := &Report{SandboxID: box.Info().ID}
	a, err := join()
	if err == nil {
		var tails [2]tail
		var result command.Result
		if result, err = a.Copy(ctx, [2]func(stdio.Chunk) error{tails[0].add, tails[1].add}); err == nil {
			report.Result, report.Ended = &result, a.Info().Started.Add(result.WallTime).UTC()
		}
		a.Close()
		report.Output = [2]stdio.Chunk{tails[0].masked(secrets), tails[1].masked(secrets)}
	}
	if err != nil {
		err = cmp.Or(context.Cause(ctx), err)
	}

	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), teardownTimeout)
	defer cancel()
	cleanupErr := box.Teardown(ctx)
	if cleanupErr == nil {
		report.Counters, cleanupErr = box.Counters(ctx)
	}
	if cleanupErr != nil {
		err = errors.Join(err, fmt.Errorf("tear the sandbox down: %w", cleanupErr))
	}
	info := box.Info()
	report.Notices, report.Advice = info.Notices, info.Advice
	return report, err
}
