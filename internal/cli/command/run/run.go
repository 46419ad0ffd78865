// Package run has the supctl commands that run and follow programs in a sandbox: run,
// exec, attach, ps, kill and wait. It connects the program to supctl's streams, terminal
// and signals. It runs with the user's rights.
package run

import (
	"context"
	"errors"
	"time"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/detach"
	"github.com/cordon/cordon/internal/cli/explain"
	"github.com/cordon/cordon/internal/cli/hotkey"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specflag"
	"github.com/cordon/cordon/internal/cli/standalone"
)

const exitCodesHelp = `Stdin and signals are passed on, and stdout is the command's alone. The exit
code is the command's: 128+N if signal N ended it, 124 for a timeout, 125 for a
failure of Cordon's own, 126 if it cannot be executed, 127 if it is not found.`

// execFlags are the flags that run and exec share.
type execFlags struct {
	terminal bool
	timeout  time.Duration
	cwd      string
	user     string
	report   string
	env      []string

	failOnDenied bool

	// hotKey opens the menu, and is 0 for a command that has none.
	hotKey hotkey.Key
	// runner is nil unless the run can be detached.
	runner *detach.Runner
}

func addExecFlags(cmd *cobra.Command) *execFlags {
	f, flags := &execFlags{}, cmd.Flags()
	flags.SortFlags = false
	// Flags after the program's name are the program's.
	flags.SetInterspersed(false)
	flags.BoolVarP(&f.terminal, "tty", "t", false, "run on a terminal")
	flags.Var(cmdline.SetDuration(&f.timeout), "timeout", "kill the command and its descendants after `DURATION`")
	flags.Var(cmdline.SetString(&f.cwd), "cwd", "start in `DIR` (default: the workspace)")
	flags.Var(cmdline.SetString(&f.report), "report", "write how the command ended, its resource use and its traffic to `FILE`, as JSON")
	flags.BoolVar(&f.failOnDenied, "fail-on-denied", false, "exit with 123 if the command succeeds but anything was refused")
	return f
}

// Command returns `supctl run`.
func Command(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "run [flags] -- PROGRAM [ARG...]",
		Short: "Run a command in a new sandbox, then remove it",
		Long:  "Run launches a sandbox, runs a command in it and tears it down.\n\n" + exitCodesHelp,
		Example: `  supctl run --workspace . -- make test
  supctl run --workspace . --allow registry.example --memory 2GiB -- npm ci
  supctl run -t --workspace . --ask -- bash
  supctl run -f sandbox.yaml --timeout 10m --report report.json -- ./build.sh
  sudo supctl run --standalone --workspace . --allow modules.example --fail-on-denied -- make`,
	}
	return Runner{Plan: func(ctx context.Context, flags *specflag.Flags, argv []string) (*Plan, error) {
		if len(argv) == 0 {
			return nil, cmdline.Usagef("missing the program to run")
		}
		spec, err := flags.Spec(ctx)
		return &Plan{Spec: spec, Argv: argv, Quiet: flags.Quiet()}, err
	}}.Bind(sess, cmd)
}

func runInSandbox(ctx context.Context, sess *session.Session, plan *Plan, flags *execFlags, private *standalone.Flags) error {
	j, err := newEarlyJob(ctx, sess, flags)
	if err != nil {
		return err
	}
	defer j.close()
	// Catch signals first if there is something to clean up. An early signal needs no
	// handler otherwise, since the sandbox ends with its client.
	if private.Wanted || j.report != nil || plan.Before != nil || plan.After != nil {
		j.relay.awaitHandlers()
	}
	if !private.Wanted {
		return j.finish(j.carryOut(ctx, plan, sess.Supctl()))
	}
	stop, err := standalone.Start(j.ctx, sess, private.Config)
	if err != nil {
		return j.finish(jobResult{err: j.cause(err)})
	}
	end := j.carryOut(ctx, plan, "")
	end.cleanupErr = errors.Join(end.cleanupErr, stop())
	return j.finish(end)
}

// carryOut calls inNewSandbox between the plan's Before and After.
func (j *job) carryOut(ctx context.Context, plan *Plan, supctl string) jobResult {
	var err error
	if j.ports, err = listenAll(j.ctx, plan.Spec); err != nil {
		return jobResult{err: j.cause(err)}
	}
	defer j.ports.close()
	if plan.Before != nil {
		if err := plan.Before(j.ctx); err != nil {
			return jobResult{err: j.cause(err)}
		}
	}
	end := j.inNewSandbox(ctx, plan, supctl)
	if plan.After != nil {
		end.cleanupErr = errors.Join(end.cleanupErr, plan.After(ctx, End{Sandbox: end.sandbox, Result: end.result}))
	}
	return end
}

// inNewSandbox launches a sandbox, runs the command and tears the sandbox down. supctl is
// the command line that reaches the supervisor afterwards, or "" if none will.
func (j *job) inNewSandbox(ctx context.Context, plan *Plan, supctl string) jobResult {
	spec, argv := plan.Spec, plan.Argv
	sandbox, err := j.Launch(j.ctx, spec, false)
	for err != nil && plan.Retry != nil && plan.Retry(j.ctx, err) {
		sandbox, err = j.Launch(j.ctx, spec, false)
	}
	j.relay.awaitHandlers()
	if err != nil {
		return jobResult{err: j.cause(err)}
	}
	j.plan = plan
	var end jobResult
	if plan.Launched != nil {
		end.err = j.cause(plan.Launched(j.ctx, sandbox))
	}
	if end.err == nil {
		stop := j.ports.serve(j.ctx, j.Session, sandbox)
		end = j.execute(sandbox, argv)
		stop()
	}
	if j.flags.runner != nil {
		j.flags.runner.Ended()
	}

	final, err := j.Teardown(ctx, sandbox, spec.GetKeep())
	if !errors.Is(end.err, client.ErrUnreachable) {
		end.cleanupErr = err
	}
	end.sandboxID, end.sandbox, end.counters = sandbox.ID(), final.GetSandbox(), final.GetCounters()
	shown := end
	shown.result = explain.WithoutGitNotices(end.result, final.GetSandbox().GetSpec())
	j.SayAll(shown.explain(final.GetSandbox().GetSpec().GetLimits()))
	j.SayAll(explain.MissingProgram(end.result, final.GetSandbox().GetSpec(), argv[0], j.flags.cwd))
	j.SayAll(explain.UnseenPaths(end.result, final.GetSandbox().GetSpec(), argv[1:], j.flags.cwd))
	j.SayAll(j.git.ReadOnlyGit(end.result, final.GetSandbox().GetSpec(), argv))
	// The sandbox's refusals include those of jobs that outlived the command.
	denials := end.result.GetDenials()
	if len(end.counters.GetDenials()) > 0 {
		denials = end.counters.GetDenials()
	}
	if j.flags.runner != nil && !j.flags.failOnDenied {
		denials = explain.WithoutGranted(denials, final.GetSandbox().GetPolicy())
	}
	j.reportDenials(&end, explain.WithoutQuiet(denials, spec), explain.Remedies{Supctl: supctl, Sandbox: sandbox.ID(), Ended: true, InProject: j.plan.Remember != nil})
	return end
}

// reportDenials explains refused connections, and applies --fail-on-denied. A command that
// failed keeps its own exit code.
func (j *job) reportDenials(end *jobResult, denials []*cordonv1.Denial, r explain.Remedies) {
	j.SayAll(explain.Denials(denials, r))
	if j.flags.failOnDenied && len(denials) > 0 && end.err == nil {
		j.Sayf("the command succeeded, but something was refused (--fail-on-denied)")
		end.err = cmdline.ExitStatus(cmdline.ExitDenied)
	}
}
