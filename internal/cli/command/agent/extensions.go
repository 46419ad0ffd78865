package agent

import (
	"context"
	"errors"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/cli/command/run"
)

// An extension is a part of the command with flags or steps of its own. Either function may be nil.
type extension struct {
	// locate may set the job's workspace to another directory than the project's. It changes
	// nothing else, and may be called more than once.
	locate func(*job) error
	// prepare is called once the spec has the settings, the flags and the defaults, and before
	// it has the profiles. It may create the workspace, change the plan and add steps to it.
	prepare func(context.Context, *job) error
}

// extensions adds each extension's flags to cmd, and returns the extensions in the order of their steps.
func extensions(cmd *cobra.Command) []extension {
	return []extension{resumeAdvice(), ownWorktree(cmd), coveredPaths(), otherAgents(), undoPoint(cmd)}
}

// onBefore adds a step that runs just before the launch.
func (j *job) onBefore(step func(context.Context) error) {
	earlier := j.plan.Before
	j.plan.Before = func(ctx context.Context) error {
		if earlier != nil {
			if err := earlier(ctx); err != nil {
				return err
			}
		}
		return step(ctx)
	}
}

// onLaunched adds a step that runs in the new sandbox, before the program starts.
func (j *job) onLaunched(step func(context.Context, *client.Sandbox) error) {
	earlier := j.plan.Launched
	j.plan.Launched = func(ctx context.Context, sandbox *client.Sandbox) error {
		if earlier != nil {
			if err := earlier(ctx, sandbox); err != nil {
				return err
			}
		}
		return step(ctx, sandbox)
	}
}

// onAfter adds a step that runs after the teardown, before those that were added earlier. It
// runs only if every step before the launch has worked.
func (j *job) onAfter(step func(context.Context, run.End) error) {
	earlier := j.plan.After
	j.plan.After = func(ctx context.Context, end run.End) error {
		err := step(ctx, end)
		if earlier != nil {
			err = errors.Join(err, earlier(ctx, end))
		}
		return err
	}
}
