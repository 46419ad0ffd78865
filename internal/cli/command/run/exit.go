package run

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/explain"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
)

// interrupted is the error for a signal that ended supctl because no command could take
// it.
type interrupted syscall.Signal

func (i interrupted) Error() string { return "interrupted by " + output.SignalName(syscall.Signal(i)) }

// streamError is a failure to write a command's output to supctl's stdout or stderr.
type streamError struct{ error }

func (e streamError) Unwrap() error { return e.error }

// exitCode maps the error of running a command to supctl's exit code. own is
// the part of the error that is Cordon's failure and not the command's, if any.
func exitCode(err error) (code int, own error) {
	signal, wasInterrupted := errors.AsType[interrupted](err)
	exit, exited := errors.AsType[*client.ExitError](err)
	lost, outputLost := errors.AsType[streamError](err)
	missing, outputMissing := errors.AsType[*client.LostOutputError](err)
	switch {
	case err == nil:
		return 0, nil
	case errors.Is(err, cmdline.ExitStatus(cmdline.ExitDenied)):
		return cmdline.ExitDenied, nil
	case wasInterrupted:
		return cmdline.ExitSignalBase + int(signal), nil
	case outputMissing && exited:
		return cmdline.ExitFailure, fmt.Errorf("%w; the command's exit code was %d", missing, exit.ExitCode())
	case outputLost && !errors.Is(lost, syscall.EPIPE):
		return cmdline.ExitFailure, lost
	case outputLost && (!exited || exit.Result.GetSignal() == uint32(syscall.SIGKILL)):
		// Locally, the write that was lost would have raised SIGPIPE.
		return cmdline.ExitSignalBase + int(syscall.SIGPIPE), nil
	case exited:
		return exit.ExitCode(), nil
	default:
		return cmdline.ExitFailure, err
	}
}

// exitLike explains how a command ended, and ends supctl in the same way.
func exitLike(sess *session.Session, result *cordonv1.Result, err error) error {
	sess.SayAll(explain.End(result, nil))
	code, own := exitCode(err)
	if own != nil {
		return own
	}
	return cmdline.ExitWith(code)
}
