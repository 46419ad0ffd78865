// Package agent has `supctl agent` and its short forms, which run a profile's program on the
// project around the current directory, with the defaults for a day's work. It runs with the
// user's rights.
package agent

import (
	"context"
	"fmt"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/command/run"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specflag"
)

// A shortForm is a command that stands for `supctl agent PROFILE`.
type shortForm struct{ name, profile, title, arguments string }

func shortForms() []shortForm {
	return []shortForm{
		{"claude", "claude-code", "Claude Code", "-c"},
		{"codex", "codex", "Codex", "resume --last"},
		{"gemini", "gemini", "Gemini CLI", "--resume"},
		{"opencode", "opencode", "opencode", "--continue"},
		{"copilot", "copilot", "Copilot CLI", "--continue"},
		{"shell", "shell", "a shell", "-c 'make test'"},
	}
}

// Commands returns `supctl agent` and its short forms.
func Commands(sess *session.Session) []*cobra.Command {
	commands := []*cobra.Command{bind(sess, "", &cobra.Command{
		Use:   "agent PROFILE [flags] [-- ARG...]",
		Short: "Work with an agent on the current project",
		Long: `Agent runs a profile's program in a new sandbox, in the current directory. The workspace is
the repository around that directory, and commits reach it as they are made. The sandbox has the
project's toolchains, and a network that "supctl allow" can open further.

The project's .cordon.yaml adds to that once you have trusted it, and so do the flags, which are
those of "supctl run". The program's own arguments go after --.`,
		Example: `  supctl agent claude-code
  supctl agent codex --allow example.org -- exec "fix the tests"`,
		ValidArgsFunction: specflag.CompleteProfiles(),
	})}
	for _, form := range shortForms() {
		cmd := bind(sess, form.profile, &cobra.Command{
			Use:     form.name + " [flags] [-- ARG...]",
			Short:   fmt.Sprintf("Work with %s on the current project", form.title),
			Long:    fmt.Sprintf(`This is short for "supctl agent %s", and takes the flags that "supctl agent --help" lists.`, form.profile),
			Example: fmt.Sprintf("  supctl %s\n  supctl %[1]s -- %s", form.name, form.arguments),
		})
		commands = append(commands, cmd)
	}
	return commands
}

// bind makes cmd run the program of a profile, or if that is "", of its first operand.
func bind(sess *session.Session, profile string, cmd *cobra.Command) *cobra.Command {
	var added []extension
	newJob := func(args []string) (*job, error) {
		j := &job{sess: sess, cmd: cmd, profile: profile, args: args}
		if profile == "" {
			if len(args) == 0 || cmd.ArgsLenAtDash() == 0 {
				return nil, cmdline.Usagef("missing PROFILE; `supctl profile ls` lists them")
			}
			j.profile, j.args = args[0], args[1:]
		}
		return j, j.locate(added)
	}
	run.Runner{
		Identify: func(args []string) (string, string, error) {
			j, err := newJob(args)
			if err != nil {
				return "", "", err
			}
			return j.workspace, j.profile, nil
		},
		Plan: func(ctx context.Context, flags *specflag.Flags, args []string) (*run.Plan, error) {
			j, err := newJob(args)
			if err != nil {
				return nil, err
			}
			j.flags = flags
			return &j.plan, j.prepare(ctx, added)
		},
	}.Bind(sess, cmd)
	added = extensions(cmd)
	cmd.Flags().SetInterspersed(true)
	cmd.SetFlagErrorFunc(func(cmd *cobra.Command, err error) error {
		return cmdline.Usagef("%v; the program's own flags go after --", cmdline.SuggestFlag(cmd, err))
	})
	return cmd
}
