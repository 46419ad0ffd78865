package command

import (
	"cmp"
	"errors"
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/refusal"
	"github.com/cordon/cordon/internal/model/spec"
)

// Outcome is how a command ended.
type Outcome int

// The outcomes, numbered as in the API.
const (
	Exited Outcome = iota + 1
	Signaled
	TimedOut
	OutOfMemory
	StartFailed
)

const (
	codeTimedOut = 124
	codeSignaled = 128
)

// Result is how a command ended. It is part of a stored format.
type Result struct {
	Outcome  Outcome         `json:"outcome"`
	ExitCode int             `json:"exit_code"`
	Signal   unix.Signal     `json:"signal,omitempty"`
	Message  string          `json:"message,omitempty"`
	WallTime time.Duration   `json:"wall_time"`
	Usage    backend.Usage   `json:"usage"`
	Denials  []events.Event  `json:"denials,omitempty"`
	Failures []events.Event  `json:"failures,omitempty"`
	Advice   []advice.Advice `json:"advice,omitempty"`
}

// resultOf makes a result of what backend.Process.Wait has returned.
func (o *origin) resultOf(exit backend.Exit, err error) (r Result) {
	failure, startFailed := errors.AsType[*initmsg.StartError](err)
	switch {
	case startFailed:
		r = Result{Outcome: StartFailed, ExitCode: failure.Code, Message: events.Escape(failure.Message)}
	case errors.Is(err, backend.ErrTimedOut):
		r = Result{Outcome: TimedOut, ExitCode: codeTimedOut, Signal: unix.SIGKILL, Message: fmt.Sprintf("timed out after %v", o.Timeout)}
	case err != nil:
		r = Result{Outcome: Signaled, ExitCode: codeSignaled + int(unix.SIGKILL), Signal: unix.SIGKILL, Message: events.Escape(err.Error())}
	default:
		r = resultOfStatus(exit.Status)
		if r.ExitCode != 0 {
			r.explain(refusal.Explain(exit.Refused))
		}
	}
	r.WallTime = cmp.Or(exit.At, initmsg.Now()).Sub(o.Began)
	return r
}

// explain adds to the result's message, unless why is empty.
func (r *Result) explain(why advice.Message) {
	if r.Message != "" && why.Text != "" {
		r.Message += "; "
	}
	r.Message, r.Advice = r.Message+why.Text, append(r.Advice, why.Advice...)
}

func resultOfStatus(status unix.WaitStatus) Result {
	if status.Exited() {
		return Result{Outcome: Exited, ExitCode: status.ExitStatus()}
	}
	sig := unix.Signal(status & 0x7f)
	message := "signal: " + sig.String()
	if sig == unix.SIGSYS {
		message += "; " + spec.FilterAdvice
	}
	return Result{Outcome: Signaled, ExitCode: codeSignaled + int(sig), Signal: sig, Message: message}
}

// addUsage also names the limit that explains a failure.
func (r *Result) addUsage(u backend.ProcessUsage) {
	r.Usage = u.Usage
	switch {
	case r.ExitCode == 0 || r.Outcome == TimedOut:
	case u.OutOfMemory != "":
		r.Outcome, r.Message = OutOfMemory, u.OutOfMemory
	case u.OutOfPids != "" && r.Outcome != Signaled:
		r.Message = u.OutOfPids
	}
}
