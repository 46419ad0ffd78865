package cli

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/cordon/cordon/client"
)

const (
	exitCheckFailed = 1
	exitDenied      = 123
	exitFailure     = 125
	exitSignalBase  = 128
)

// exitStatus ends supctl with a code. Whatever there was to say has been said.
type exitStatus int

func (s exitStatus) Error() string { return fmt.Sprintf("exit status %d", int(s)) }

// interrupted is a signal that supctl acted on itself, having no command to pass it to.
type interrupted syscall.Signal

func (i interrupted) Error() string { return "interrupted by " + signalName(syscall.Signal(i)) }

// streamError is a failure to carry a command's output.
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
	case errors.Is(err, exitStatus(exitDenied)):
		return exitDenied, nil
	case wasInterrupted:
		return exitSignalBase + int(signal), nil
	case outputMissing && exited:
		return exitFailure, fmt.Errorf("%w; the command's exit code was %d", missing, exit.ExitCode())
	case outputLost && !errors.Is(lost, syscall.EPIPE):
		return exitFailure, lost
	case outputLost && (!exited || exit.Result.GetSignal() == uint32(syscall.SIGKILL)):
		// Locally, the write that was lost would have raised SIGPIPE.
		return exitSignalBase + int(syscall.SIGPIPE), nil
	case exited:
		return exit.ExitCode(), nil
	default:
		return exitFailure, err
	}
}

// exitWith is the error by which a cobra command ends supctl with code.
func exitWith(code int) error {
	if code == 0 {
		return nil
	}
	return exitStatus(code)
}
