package agent

import (
	"cmp"
	"context"
	"fmt"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/command/run"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/project"
	"github.com/cordon/cordon/internal/cli/undo"
	"github.com/cordon/cordon/internal/cli/worktree"
	"github.com/cordon/cordon/internal/model/spec"
)

// othersVariable tells a workload of the agents that were at work in its files when it started.
const othersVariable = "CORDON_OTHER_AGENTS"

// ownWorktree gives the run a worktree of its own if --worktree names one.
func ownWorktree(cmd *cobra.Command) extension {
	var name string
	cmd.Flags().Var(cmdline.SetString(&name), "worktree", "work in a worktree outside the project, on the branch `NAME`; made on first use")
	var tree worktree.Worktree
	return extension{
		locate: func(j *job) (err error) {
			// A run that starts in such a worktree shares its project's settings, home and caches too.
			if main, ok := worktree.ProjectOf(j.project.Root); ok {
				j.project = main
			}
			if name != "" {
				tree, err = worktree.Named(j.project, name)
				j.workspace, j.worktree = tree.Dir, name
			}
			return err
		},
		prepare: func(ctx context.Context, j *job) error {
			if name != "" {
				notices, err := tree.Ensure(ctx)
				if err != nil {
					return fmt.Errorf("--worktree %s: %w", name, err)
				}
				j.sess.SayAll(notices)
				j.onAfter(func(ctx context.Context, _ run.End) error {
					if j.launched {
						j.sayWhereTheWorkIs(ctx, tree)
					}
					return nil
				})
			}
			return nil
		},
	}
}

// sayWhereTheWorkIs gives the commands that merge a worktree's branch and remove the worktree.
func (j *job) sayWhereTheWorkIs(ctx context.Context, tree worktree.Worktree) {
	git, dir := "git -C "+output.ShellQuote(tree.Project), output.ShellQuote(tree.Dir)
	j.sess.Sayf("the work is in %s, on the branch %s", tree.Dir, tree.Branch)
	j.sess.Sayf("to take its commits: %s merge %s", git, tree.Branch)
	// If git cannot tell, the plain command is safe: it refuses to remove uncommitted work.
	if names, _ := tree.Uncommitted(ctx); len(names) > 0 {
		j.sess.Sayf("a merge leaves out what is not committed: %s; commit that there, or go on with `--worktree %s`", undo.List(names), tree.Branch)
		j.sess.Sayf("to remove it, and lose what is not committed: %s worktree remove --force %s && %[1]s branch -d %[3]s", git, dir, tree.Branch)
	} else {
		j.sess.Sayf("to remove it: %s worktree remove %s && %[1]s branch -d %[3]s", git, dir, tree.Branch)
	}
}

// otherAgents tells the user and the workload of the agents that are editing the same files.
func otherAgents() extension {
	return extension{prepare: func(_ context.Context, j *job) error {
		s := j.plan.Spec
		if !writesInPlace(s) {
			return nil
		}
		j.onBefore(func(ctx context.Context) error {
			if others := j.others(ctx, ""); len(others) > 0 {
				if s.Env == nil {
					s.Env = map[string]string{}
				}
				s.Env[othersVariable] = strings.Join(others, "; ")
			}
			return nil
		})
		// Asked again, so that two agents that start at once do not miss each other.
		j.onLaunched(func(ctx context.Context, sandbox *client.Sandbox) error {
			others := j.others(ctx, sandbox.ID())
			for _, other := range others {
				j.sess.Sayf("another agent is at work in these files: %s", other)
			}
			if len(others) > 0 {
				j.sess.Sayf("each can overwrite and commit the other's changes; `--worktree NAME` gives this one files and a branch of its own")
			}
			return nil
		})
		return nil
	}}
}

// others describes the agents whose workspace overlaps the job's, apart from the sandbox self.
func (j *job) others(ctx context.Context, self string) (others []string) {
	// If the supervisor does not answer, the launch says so.
	sandboxes, _ := j.sess.Client.List(ctx, &cordonv1.ListRequest{})
	for _, other := range sandboxes {
		agent, dir := other.GetLabels()[project.AgentLabel], other.GetSpec().GetWorkspace().GetSource()
		if agent != "" && dir != "" && other.GetId() != self && other.GetEndTime() == nil && other.GetState() != cordonv1.SandboxState_SANDBOX_STATE_ENDING &&
			writesInPlace(other.GetSpec()) && (spec.Within(dir, j.workspace) || spec.Within(j.workspace, dir)) {
			others = append(others, fmt.Sprintf("%s, in sandbox %s, since %s", agent, cmp.Or(other.GetName(), other.GetId()), output.LocalTime(other.GetCreateTime())))
		}
	}
	return others
}
