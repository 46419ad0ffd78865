package run

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/explain"
	"github.com/cordon/cordon/internal/cli/hotkey"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/terminal"
)

// job is a command in the foreground, connected to supctl's streams, terminal and signals.
type job struct {
	*session.Session
	flags *execFlags
	// plan is nil for a command in a sandbox that supctl has not launched for it.
	plan *Plan

	// ctx ends if supctl gives up on the command, with the reason as its cause.
	ctx     context.Context
	cancel  context.CancelCauseFunc
	console *terminal.Console
	relay   *relay
	report  *reportFile
	git     explain.GitWatch
	ports   ports
}

// jobResult is what is known once a job is over.
type jobResult struct {
	sandboxID string
	sandbox   *cordonv1.Sandbox
	result    *cordonv1.Result
	counters  *cordonv1.Counters
	// err is from running the command, and cleanupErr from the calls after it.
	err, cleanupErr error
}

// explain says why the command ended. It says nothing of a signal that the client sent
// because the output could not be written.
func (e jobResult) explain(limits *cordonv1.Limits) []string {
	if _, lost := errors.AsType[streamError](e.err); lost && e.result.GetOutcome() == cordonv1.Outcome_OUTCOME_SIGNALED {
		return nil
	}
	return explain.End(e.result, limits)
}

// newJob opens the report file and installs the signal handlers, before anything runs. The
// caller must call close.
func newJob(ctx context.Context, sess *session.Session, flags *execFlags) (*job, error) {
	j, err := newEarlyJob(ctx, sess, flags)
	if err == nil {
		j.relay.awaitHandlers()
	}
	return j, err
}

// newEarlyJob is newJob without waiting for the signal handlers. The caller calls
// relay.awaitHandlers.
func newEarlyJob(ctx context.Context, sess *session.Session, flags *execFlags) (*job, error) {
	j := &job{Session: sess, flags: flags, console: terminal.NewConsole(sess.Stdin)}
	if flags.report != "" {
		var err error
		if j.report, err = createReport(flags.report); err != nil {
			return nil, err
		}
	}
	j.ctx, j.cancel = context.WithCancelCause(ctx)
	j.relay = startRelay(j.ctx, j.cancel, j.console)
	return j, nil
}

func (j *job) close() {
	j.cancel(nil)
	j.relay.stop()
}

// cause replaces a cancellation by the reason for it.
func (j *job) cause(err error) error {
	if errors.Is(err, context.Canceled) {
		return context.Cause(j.ctx)
	}
	return err
}

// newCmd prepares a command with the given flags applied.
func newCmd(ctx context.Context, sess *session.Session, sandbox *client.Sandbox, flags *execFlags, argv []string) *client.Cmd {
	cmd := sandbox.Command(ctx, argv[0], argv[1:]...)
	cmd.Dir, cmd.Timeout, cmd.User = flags.cwd, flags.timeout, flags.user
	if flags.terminal {
		cmd.Terminal = sess.TerminalSize()
		if term := os.Getenv("TERM"); term != "" {
			cmd.Env = append(cmd.Env, "TERM="+term)
		}
	}
	cmd.Env = append(cmd.Env, flags.env...)
	return cmd
}

// execute runs the command to its end, and restores the terminal before it returns.
func (j *job) execute(sandbox *client.Sandbox, argv []string) jobResult {
	cmd := newCmd(j.ctx, j.Session, sandbox, j.flags, argv)
	cmd.Stdin = j.console.Input()
	cmd.Stdout, cmd.Stderr = j.outputs()
	cmd.MergeStderr = sameFile(j.Stdout, j.Stderr)
	var menu *hotkey.Filter
	if j.flags.hotKey != 0 {
		menu = j.addMenu(sandbox, cmd)
	}
	// Errors come on stdout only where the two streams are one.
	if cmd.Stderr = j.git.Writer(cmd.Stderr); cmd.MergeStderr || j.flags.terminal {
		cmd.Stdout = j.git.Writer(cmd.Stdout)
	}
	if j.flags.terminal {
		// Raw mode comes first, or the first output would be translated twice.
		if err := j.console.MakeRaw(); err != nil {
			return jobResult{err: err}
		}
		defer j.console.Restore()
	}
	if j.plan != nil && j.plan.Spec.GetNetwork().GetAsk() {
		ctx, stop := context.WithCancel(j.ctx)
		var asker sync.WaitGroup
		defer asker.Wait()
		defer stop()
		asker.Go(func() {
			defer j.console.RestoreOnPanic()
			answerAsks(ctx, j.Session, sandbox, j.console, menu)
		})
	}
	if menu != nil {
		// This runs first, since the asker may be waiting for an open menu.
		defer menu.Close()
	}

	j.relay.expect()
	if err := cmd.Start(); err != nil {
		return jobResult{result: cmd.Result, err: j.cause(err)}
	}
	to := recipient{
		signal: cmd.Signal,
		wait:   func(ctx context.Context) (*cordonv1.Result, error) { return sandbox.WaitCommand(ctx, cmd.ID()) },
	}
	if j.flags.terminal {
		to.resize, to.size = cmd.Resize, j.TerminalSize
	}
	j.relay.deliverTo(to)
	return j.await(func() jobResult {
		err := cmd.Wait()
		return jobResult{result: cmd.Result, err: err}
	})
}

// sameFile reports whether two streams lead to one file, pipe or terminal.
func sameFile(a, b io.Writer) bool {
	stat := func(w io.Writer) (info os.FileInfo) {
		if file, ok := w.(*os.File); ok {
			info, _ = file.Stat() // One that is closed is the same as no other.
		}
		return info
	}
	return os.SameFile(stat(a), stat(b))
}

// await returns the result of wait, or the cause of the job's cancellation if that comes
// first. wait cannot return while a write to stdout is blocked, but supctl must.
func (j *job) await(wait func() jobResult) jobResult {
	done := make(chan jobResult, 1)
	go func() {
		defer j.console.RestoreOnPanic()
		done <- wait()
	}()
	select {
	case end := <-done:
		end.err = j.cause(end.err)
		return end
	case <-j.ctx.Done():
		return jobResult{err: context.Cause(j.ctx)}
	}
}

// finish says what went wrong, writes the report and returns supctl's exit.
func (j *job) finish(end jobResult) error {
	code, own := exitCode(end.err)
	for _, err := range []error{own, end.cleanupErr} {
		if err != nil {
			code = cmdline.ExitFailure
			j.Sayf("%v", err)
		}
	}
	if j.report != nil {
		if err := j.report.write(newReport(end, code, errors.Join(own, end.cleanupErr))); err != nil {
			return err
		}
	}
	return cmdline.ExitWith(code)
}

// outputs returns the writers for the command's stdout and stderr.
func (j *job) outputs() (stdout, stderr io.Writer) {
	return outputWriter{j.console.Output(j.Stdout)}, outputWriter{j.console.Output(j.Stderr)}
}

// outputWriter wraps write errors in streamError, to tell them from the supervisor's
// errors.
type outputWriter struct{ io.Writer }

func (w outputWriter) Write(p []byte) (int, error) {
	n, err := w.Writer.Write(p)
	if err != nil {
		err = streamError{err}
	}
	return n, err
}
