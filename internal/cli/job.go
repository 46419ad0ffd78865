package cli

import (
	"context"
	"errors"
	"io"
	"os"
	"sync"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// job is a command in the foreground: supctl lends it its streams, terminal and signals.
type job struct {
	*app
	flags *execFlags
	// ask has held connections put to the user while the command runs.
	ask bool

	// ctx ends if supctl gives up on the command, with the reason as its cause.
	ctx     context.Context
	cancel  context.CancelCauseFunc
	console *console
	relay   *relay
	report  *reportFile
}

// ending is what is known once a job is over.
type ending struct {
	sandboxID string
	result    *cordonv1.Result
	counters  *cordonv1.Counters
	// err is from running the command, and cleanupErr from the calls after it.
	err, cleanupErr error
}

// explain is explainEnd, but silent about a kill that stood in for a broken pipe.
func (e ending) explain(limits *cordonv1.Limits) []string {
	if _, lost := errors.AsType[streamError](e.err); lost && e.result.GetOutcome() == cordonv1.Outcome_OUTCOME_SIGNALED {
		return nil
	}
	return explainEnd(e.result, limits)
}

// newJob fails before anything runs if the report cannot be written. From here
// until close, no signal is lost.
func (a *app) newJob(ctx context.Context, flags *execFlags) (*job, error) {
	j, err := a.newEarlyJob(ctx, flags)
	if err == nil {
		j.relay.awaitCatching()
	}
	return j, err
}

// newEarlyJob is newJob for a caller that awaits the relay itself.
func (a *app) newEarlyJob(ctx context.Context, flags *execFlags) (*job, error) {
	j := &job{app: a, flags: flags, console: newConsole(a.stdin)}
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

// command applies the EXEC flags.
func (a *app) command(ctx context.Context, sandbox *client.Sandbox, flags *execFlags, argv []string) *client.Cmd {
	cmd := sandbox.Command(ctx, argv[0], argv[1:]...)
	cmd.Dir, cmd.Timeout = flags.cwd, flags.timeout
	if flags.terminal {
		cmd.Terminal = a.terminalSize()
		if term := os.Getenv("TERM"); term != "" {
			cmd.Env = append(cmd.Env, "TERM="+term)
		}
	}
	cmd.Env = append(cmd.Env, flags.env...)
	return cmd
}

// execute runs the command to its end. The terminal is as it was when it returns.
func (j *job) execute(sandbox *client.Sandbox, argv []string) ending {
	cmd := j.command(j.ctx, sandbox, j.flags, argv)
	cmd.Stdin = j.console.input()
	cmd.Stdout, cmd.Stderr = j.console.output(j.stdout), j.console.output(j.stderr)
	cmd.MergeStderr = sameFile(j.stdout, j.stderr)
	if j.flags.terminal {
		// Raw mode comes first, or the first output would be translated twice.
		if err := j.console.makeRaw(); err != nil {
			return ending{err: err}
		}
		defer j.console.restore()
	}
	if j.ask {
		ctx, stop := context.WithCancel(j.ctx)
		var asker sync.WaitGroup
		defer asker.Wait()
		defer stop()
		asker.Go(func() {
			defer j.console.restoreOnPanic()
			j.answerAsks(ctx, sandbox, j.console)
		})
	}

	j.relay.expect()
	if err := cmd.Start(); err != nil {
		return ending{result: cmd.Result, err: j.cause(err)}
	}
	to := recipient{
		signal: cmd.Signal,
		wait:   func(ctx context.Context) (*cordonv1.Result, error) { return sandbox.WaitCommand(ctx, cmd.ID()) },
	}
	if j.flags.terminal {
		to.resize = func() error { return cmd.Resize(j.terminalSize()) }
	}
	j.relay.deliverTo(to)
	return j.await(func() ending {
		err := cmd.Wait()
		return ending{result: cmd.Result, err: err}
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

// await returns what wait does, unless the job is cancelled first: wait cannot
// return while a write to stdout is blocked, but supctl must.
func (j *job) await(wait func() ending) ending {
	done := make(chan ending, 1)
	go func() {
		defer j.console.restoreOnPanic()
		done <- wait()
	}()
	select {
	case end := <-done:
		end.err = j.cause(end.err)
		return end
	case <-j.ctx.Done():
		return ending{err: context.Cause(j.ctx)}
	}
}

// finish says what went wrong, writes the report and returns supctl's exit.
func (j *job) finish(end ending) error {
	code, own := exitCode(end.err)
	for _, err := range []error{own, end.cleanupErr} {
		if err != nil {
			code = exitFailure
			j.sayf("%v", err)
		}
	}
	if j.report != nil {
		if err := j.report.write(newReport(end, code, errors.Join(own, end.cleanupErr))); err != nil {
			return err
		}
	}
	return exitWith(code)
}

// markingWriter tells its failures apart from those of the supervisor.
type markingWriter struct{ io.Writer }

func (w markingWriter) Write(p []byte) (int, error) {
	n, err := w.Writer.Write(p)
	if err != nil {
		err = streamError{err}
	}
	return n, err
}
