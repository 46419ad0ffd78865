package client

import (
	"context"
	"errors"
	"io"
	"strings"
	"syscall"
	"testing"
	"time"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

func onHost(ctx context.Context, script string) *Cmd {
	return newCmd(ctx, host{}, "sh", []string{"-c", script})
}

func TestAHostCommandGetsItsInputEnvironmentAndDirectory(t *testing.T) {
	cmd := onHost(t.Context(), `cat; echo " $A $PWD"; echo oops >&2; exit 3`)
	cmd.Stdin, cmd.Env, cmd.Dir = strings.NewReader("in"), []string{"A=1", "A=2"}, "/"
	out, err := cmd.Output()
	exit, _ := errors.AsType[*ExitError](err)
	if string(out) != "in 2 /\n" || exit == nil || exit.ExitCode() != 3 || string(exit.Stderr) != "oops\n" {
		t.Errorf("got %q, %v", out, err)
	}
}

func TestAHostCommandEndsAsOneInASandboxWould(t *testing.T) {
	slow := onHost(t.Context(), "sleep 600")
	slow.Timeout = time.Millisecond
	for code, cmd := range map[int32]*Cmd{
		124: slow,
		126: newCmd(t.Context(), host{}, "/dev/null", nil),
		127: newCmd(t.Context(), host{}, "no-such-program", nil),
		143: onHost(t.Context(), "kill $$"),
	} {
		if err := cmd.Run(); err == nil || cmd.Result.GetExitCode() != code {
			t.Errorf("%q: got %v, %v; want %d", cmd.Args, cmd.Result, err, code)
		}
	}
}

func TestAHostCommandWaitsForNeitherStdinNorBackgroundJobs(t *testing.T) {
	stdin, feed := io.Pipe()
	defer feed.Close()
	cmd := onHost(t.Context(), "exec 3<&0; (cat <&3; sleep 1) & head -c 300000 /dev/zero")
	cmd.Stdin = stdin
	if out, err := cmd.Output(); err != nil || len(out) != 300000 {
		t.Errorf("got %d bytes, %v", len(out), err)
	}
}

func TestAHostCommandEndsWithASignalOrItsContext(t *testing.T) {
	ctx, cancel := context.WithCancel(t.Context())
	cancelled, signalled := onHost(ctx, "sleep 600"), onHost(t.Context(), "sleep 600")
	must(t, errors.Join(cancelled.Start(), signalled.Start(), signalled.Signal(syscall.SIGTERM)))
	cancel()
	if err := cancelled.Wait(); !errors.Is(err, context.Canceled) {
		t.Errorf("after the context's end: %v", err)
	}
	if err := signalled.Wait(); signalled.Result.GetOutcome() != cordonv1.Outcome_OUTCOME_SIGNALED {
		t.Errorf("after a signal: %v", err)
	}
}
