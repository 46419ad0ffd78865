package run

import (
	"cmp"
	"context"
	"fmt"
	"os"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/detach"
	"github.com/cordon/cordon/internal/cli/hotkey"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specflag"
	"github.com/cordon/cordon/internal/cli/standalone"
	"github.com/cordon/cordon/internal/cli/terminal"
)

// Runner describes a command that works as `supctl run` does, on a plan of its own.
type Runner struct {
	// Plan says what to run, from the spec's flags and the command's operands.
	Plan func(ctx context.Context, flags *specflag.Flags, args []string) (*Plan, error)
	// Identify is set for a command that people work in. Such a command runs on a terminal
	// if there is one, has the hot key, and can be detached. Identify returns the project's directory and the program's name, and
	// changes nothing.
	Identify func(args []string) (project, name string, err error)
}

// Plan is one run: a sandbox, the command in it, and what to do around the two. Each
// function may be nil.
type Plan struct {
	Spec *cordonv1.Spec
	Argv []string
	// Dir is the directory to start in, unless --cwd names one.
	Dir string
	// Quiet lists rules for hosts whose refusal is not worth a word, such as telemetry.
	Quiet []string
	// Remember saves an allow rule for the project's later runs.
	Remember func(rule string) error

	// Before is called just before the launch, with signals caught. An error ends the run.
	Before func(context.Context) error
	// Retry is called when the launch has failed. It may change Spec, and reports whether to launch again.
	Retry func(context.Context, error) bool
	// Launched is called before the command starts. An error ends the run.
	Launched func(context.Context, *client.Sandbox) error
	// After is called last if Before has succeeded, however the run ended. No signal
	// cancels its context.
	After func(context.Context, End) error
}

// End is how a run ended.
type End struct {
	// Sandbox is the record after the teardown, or nil if there is none.
	Sandbox *cordonv1.Sandbox
	// Result is nil if the command did not run to its end.
	Result *cordonv1.Result
}

// Bind gives cmd the flags of `supctl run`, and makes it carry out r's plan.
func (r Runner) Bind(sess *session.Session, cmd *cobra.Command) *cobra.Command {
	specFlags, flags, private := specflag.Add(sess, cmd), addExecFlags(cmd), standalone.AddFlags(cmd)
	published := addPublishFlag(cmd)
	specflag.TakeUserName(cmd, &flags.user)
	if r.Identify != nil {
		cmd.Flags().Lookup("tty").Usage = "run on a terminal (default: if stdin and stdout are one)"
	}
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if r.Identify != nil {
			if done, err := r.useTerminal(cmd, sess, flags, args); done || err != nil {
				return err
			}
		}
		plan, err := r.Plan(cmd.Context(), specFlags, args)
		if err != nil {
			return err
		}
		if err := private.Check(sess.Socket, plan.Spec); err != nil {
			return err
		}
		// The sandbox then ends even if supctl is killed.
		specflag.EndWithClient(plan.Spec)
		plan.Spec.Publish = append(plan.Spec.Publish, *published...)
		if flags.terminal {
			flags.env = append(flags.env, terminalEnv(plan.Spec, r.Identify != nil)...)
		}
		hasMenu := flags.runner != nil || flags.terminal && plan.Spec.GetNetwork().GetAsk() && onTerminal(sess)
		if hasMenu {
			if flags.hotKey, err = hotkey.FromEnvironment(); err != nil {
				return err
			}
		}
		plan.setUpNetwork(r.Identify != nil, flags.hotKey)
		flags.cwd = cmp.Or(flags.cwd, plan.Dir)
		return runInSandbox(cmd.Context(), sess, plan, flags, private)
	}
	return cmd
}

func onTerminal(sess *session.Session) bool {
	return terminal.Is(sess.Stdin) && terminal.Is(sess.Stdout)
}

// useTerminal makes a run on a terminal one that can be detached, which takes three processes
// (see package detach). It reports whether this process has done its part.
func (r Runner) useTerminal(cmd *cobra.Command, sess *session.Session, flags *execFlags, args []string) (done bool, err error) {
	if held, err := detach.Hold(cmd.Context()); held {
		return true, err
	}
	if !cmd.Flags().Changed("tty") {
		// Raw mode would stop a job in the background.
		flags.terminal = onTerminal(sess) && !terminal.InBackground(sess.Stdin)
	}
	if flags.runner, err = detach.AsRunner(); err != nil {
		return true, err
	} else if flags.runner != nil {
		sess.Said = flags.runner.Said
		return false, nil
	}
	project, name, err := r.Identify(args)
	if err != nil {
		return true, err
	}
	detachable := flags.terminal && onTerminal(sess)
	switch earlier, err := recallRuns(cmd.Context(), sess, project, name, detachable); {
	case err != nil || !detachable:
		return false, err
	case earlier != nil:
		return true, earlier.Attach(cmd.Context(), sess)
	}
	return true, detach.Start(sess, project, name)
}

// setUpNetwork adds to the spec what the plan says of refusals.
func (p *Plan) setUpNetwork(interactive bool, hotKey hotkey.Key) {
	if network := p.Spec.GetNetwork(); network != nil {
		network.Quiet = append(network.Quiet, p.Quiet...)
		network.Explain = network.GetExplain() || interactive
		if network.GetExplain() && hotKey != 0 {
			network.ExplainHint = cmp.Or(network.GetExplainHint(), fmt.Sprintf("They can also press %s in this terminal.", hotKey))
		}
	}
}

// terminalEnv returns the variables that describe the user's terminal, less those that the spec sets.
func terminalEnv(spec *cordonv1.Spec, interactive bool) []string {
	// newCmd adds the user's TERM, which must not replace one that was asked for.
	term, asked := spec.GetEnv()["TERM"]
	var env, described []string
	if asked {
		env = append(env, "TERM="+term)
	}
	if interactive {
		described = terminal.Variables()
	}
	if entry := terminal.Terminfo(cmp.Or(term, os.Getenv("TERM")), interactive && spec.GetImage() != nil); entry != "" {
		described = append(described, "TERMINFO="+entry)
	}
	for _, variable := range described {
		name, _, _ := strings.Cut(variable, "=")
		if _, set := spec.GetEnv()[name]; !set {
			env = append(env, variable)
		}
	}
	return env
}
