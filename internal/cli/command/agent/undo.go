package agent

import (
	"context"
	"errors"
	"fmt"
	"os"
	"sync"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/command/run"
	"github.com/cordon/cordon/internal/cli/profile"
	"github.com/cordon/cordon/internal/cli/undo"
	"github.com/cordon/cordon/internal/cli/userenv"
	"github.com/cordon/cordon/internal/model/spec"
)

// undoPoint saves the workspace's state before and after the run, for `supctl undo`.
func undoPoint(cmd *cobra.Command) extension {
	skip := cmd.Flags().Bool("no-undo", false, "save no undo point")
	return extension{prepare: func(_ context.Context, j *job) error {
		if *skip || !writesInPlace(j.plan.Spec) {
			return nil
		}
		id := undo.NewID()
		j.plan.Spec.Labels[undo.Label] = id
		var begun func() (*undo.Run, error)
		var stop context.CancelFunc
		j.onBefore(func(ctx context.Context) error {
			ctx, stop = context.WithCancel(ctx)
			history, err := undo.Open(ctx, profile.Env(j.plan.Spec), j.workspace)
			if err == nil {
				err = hideFromWorkload(j.plan.Spec, history)
			}
			if err == nil && !j.plan.Spec.GetUnguarded() {
				j.plan.Spec.Workspace.Journal, err = history.NewJournal(id)
			}
			// The project is read while the sandbox is built. Any error waits for the launch, whose own may say more.
			begun = sync.OnceValues(func() (*undo.Run, error) {
				if err != nil {
					return nil, err
				}
				history.Watch = undo.WatchThrough(j.sess.Client)
				return history.Begin(ctx, id, j.profile)
			})
			go func() { _, _ = begun() }()
			return nil
		})
		j.onLaunched(func(context.Context, *client.Sandbox) error {
			point, err := begun()
			if err != nil {
				return fmt.Errorf("no undo point: %w; --no-undo runs without one", err)
			}
			j.sess.SayAll(point.Notices)
			return nil
		})
		j.onAfter(func(ctx context.Context, end run.End) error {
			stop()
			if point, _ := begun(); point != nil && !j.launched {
				return point.Discard()
			} else if point != nil {
				j.endUndoPoint(ctx, point, end)
			}
			return nil
		})
		return nil
	}}
}

// endUndoPoint records a run's result. A failure does not change supctl's exit code, since the next supctl tries again.
func (j *job) endUndoPoint(ctx context.Context, point *undo.Run, end run.End) {
	if end.Sandbox == nil {
		point.Abandon()
	} else if err := point.End(ctx); err != nil {
		j.sess.Sayf("the undo point %s is not complete: %v", point.ID, err)
	} else if point.Lost != "" {
		j.sess.Sayf("the run deleted or overwrote %s, which undo has not saved and cannot bring back", point.Lost)
		if point.Summary != "" {
			j.sess.Sayf("it also changed %s; `supctl undo %s` restores only that", point.Summary, point.ID)
		}
	} else if point.Conflicts != "" {
		j.sess.Sayf("the run changed %s; undoing %s could cost work of yours, and `supctl undo --dry-run %s` says why", point.Summary, point.Conflicts, point.ID)
	} else if point.Summary != "" {
		j.sess.Sayf("the run changed %s; `supctl undo %s` takes that back", point.Summary, point.ID)
	}
	if point.Made != "" {
		j.sess.Sayf("the run made %s, which git ignores, and undo does not remove", point.Made)
	}
}

// writesInPlace reports whether a workload's writes reach the workspace's directory at once.
func writesInPlace(s *cordonv1.Spec) bool {
	return !s.GetWorkspace().GetReadOnly() && !s.GetWorkspace().GetCopyOnWrite()
}

// hideFromWorkload covers the undo points wherever a spec would show them. They have copies of files
// that are hidden, and of other projects'.
func hideFromWorkload(s *cordonv1.Spec, history *undo.History) error {
	for _, mount := range s.GetMounts() {
		source, _ := userenv.FollowLinks("/", mount.GetSource())
		if spec.Within(history.Home, source) {
			return errors.New("the mount " + mount.GetSource() + " is a part of the undo points")
		}
	}
	if !shows(s, history.Home) {
		return nil
	}
	s.Hide = append(s.Hide, history.Home)
	return os.MkdirAll(history.Home, 0o700)
}
