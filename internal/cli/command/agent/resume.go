package agent

import (
	"context"

	"github.com/cordon/cordon/internal/cli/command/run"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/terminal"
)

// resumeAdvice says on a terminal how to continue the session. The command that the agent itself
// prints fails on the host, which does not have the session.
func resumeAdvice() extension {
	return extension{prepare: func(_ context.Context, j *job) error {
		j.onAfter(func(_ context.Context, end run.End) error {
			flags := j.cmd.Flags()
			if standalone, _ := flags.GetBool("standalone"); standalone || end.Result == nil || end.Result.GetExitCode() != 0 || !terminal.Is(j.sess.Stdout) {
				return nil
			}
			place := ""
			if flags.Changed("workspace") {
				place += " --workspace " + output.ShellQuote(j.project.Root)
			}
			if j.worktree != "" {
				place += " --worktree " + j.worktree
			}
			for _, form := range shortForms() {
				if form.profile == j.profile && form.name != "shell" {
					j.sess.Sayf("to continue this session: %s %s%s -- %s", j.sess.Supctl(), form.name, place, form.arguments)
				}
			}
			return nil
		})
		return nil
	}}
}
