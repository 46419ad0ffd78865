package run

import (
	"context"
	"errors"
	"fmt"
	"io"
	"strings"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/explain"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
)

var errDetached = errors.New("detached")

type attachFlags struct {
	stdin                      bool
	stdoutOffset, stderrOffset uint64
}

// AttachCommand returns `supctl attach`.
func AttachCommand(sess *session.Session) *cobra.Command {
	cmd := &cobra.Command{
		Use:   "attach [ID [COMMAND]] [flags]",
		Short: "Go back to a detached agent, or show a detached command's output",
		Long: `With no COMMAND, attach puts the agent in sandbox ID on this terminal, and takes
it from any other. With no ID either, it picks your only detached agent.

With a COMMAND, it replays what a detached command has written, follows it to its
end, and exits with its code. The last 1 MiB of each stream is kept; a line on
stderr marks where older bytes were dropped.

Interrupting attach leaves the command running. With --stdin on a command that
has a terminal, every key goes to the command; type Ctrl-P Ctrl-Q to leave.`,
		Example: `  supctl attach
  supctl attach dev $build
  supctl attach dev $build --stdout-offset $(wc -c <build.log) >>build.log
  supctl attach dev $(supctl exec dev --detach -t -- bash) --stdin`,
		SuggestFor: []string{"logs"},
		Args:       cmdline.Operands("[ID]", "[COMMAND]"),
	}
	var flags attachFlags
	cmd.Flags().BoolVarP(&flags.stdin, "stdin", "i", false, "pass stdin on; its end is the end of the command's input")
	cmd.Flags().Uint64Var(&flags.stdoutOffset, "stdout-offset", 0, "skip the first `N` bytes of stdout")
	cmd.Flags().Uint64Var(&flags.stderrOffset, "stderr-offset", 0, "skip the first `N` bytes of stderr")
	cmd.RunE = func(cmd *cobra.Command, args []string) error {
		if len(args) < 2 {
			return attachToRun(cmd.Context(), sess, strings.Join(args, ""))
		}
		j, err := newJob(cmd.Context(), sess, &execFlags{})
		if err != nil {
			return err
		}
		defer j.close()
		end := j.attach(sess.Client.Sandbox(args[0]), args[1], flags)
		if errors.Is(end.err, errDetached) {
			sess.Sayf("detached; the command is still running")
			return nil
		}
		sess.SayAll(explain.Denials(end.result.GetDenials(), explain.Remedies{Supctl: sess.Supctl(), Sandbox: args[0]}))
		return exitLike(sess, end.result, end.err)
	}
	return cmd
}

// attach follows a detached command until it ends or the user detaches.
func (j *job) attach(sandbox *client.Sandbox, id string, flags attachFlags) jobResult {
	at := sandbox.Attach(j.ctx, id)
	at.StdoutOffset, at.StderrOffset = flags.stdoutOffset, flags.stderrOffset
	at.Stdout, at.Stderr = j.outputs()
	at.Dropped = func(stream string, n uint64) {
		_, _ = fmt.Fprintf(j.Stderr, "supctl: [%s of %s dropped here]%s", output.Plural(n, "byte"), stream, j.console.Newline())
	}
	var to recipient
	if flags.stdin {
		at.Stdin = j.console.Input()
		// Raw mode must be set before the replay starts, so the record is read first.
		onTerminal, err := hasTerminal(j.ctx, sandbox, id)
		if err == nil && onTerminal && j.console.IsTerminal() {
			at.Stdin = &detachKeys{r: at.Stdin, detach: func() { j.cancel(errDetached) }}
			to.resize, to.size = at.Resize, j.TerminalSize
			err = j.console.MakeRaw()
			defer j.console.Restore()
		}
		if err != nil {
			return jobResult{err: j.cause(err)}
		}
	}
	if err := at.Start(); err != nil {
		return jobResult{err: j.cause(err)}
	}
	j.relay.deliverTo(to)
	j.relay.resizeSoon()
	return j.await(func() jobResult {
		err := at.Wait()
		return jobResult{result: at.Result, err: err}
	})
}

func hasTerminal(ctx context.Context, sandbox *client.Sandbox, id string) (bool, error) {
	commands, err := sandbox.Commands(ctx)
	for _, c := range commands {
		if c.GetId() == id {
			return c.GetTerminal(), nil
		}
	}
	return false, err
}

// detachKeys passes keys on, except for Ctrl-P followed by Ctrl-Q.
type detachKeys struct {
	r      io.Reader
	detach func()
	// held means that the last key was Ctrl-P, and has not been passed on.
	held bool
}

func (d *detachKeys) Read(p []byte) (int, error) {
	const ctrlP, ctrlQ = 0x10, 0x11
	// Leave room in p for a Ctrl-P that was held back.
	keys := make([]byte, max(len(p)-1, 0))
	n, err := d.r.Read(keys)
	out := p[:0]
	for _, key := range keys[:n] {
		if d.held && key == ctrlQ {
			// No error, since that would end the command's input.
			d.detach()
			return len(out), nil
		}
		if d.held {
			out = append(out, ctrlP)
		}
		if d.held = key == ctrlP; !d.held {
			out = append(out, key)
		}
	}
	return len(out), err
}
