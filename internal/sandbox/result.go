package sandbox

import (
	"fmt"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/events"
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
	Outcome  Outcome        `json:"outcome"`
	ExitCode int            `json:"exit_code"`
	Signal   unix.Signal    `json:"signal,omitempty"`
	Message  string         `json:"message,omitempty"`
	WallTime time.Duration  `json:"wall_time"`
	Usage    Usage          `json:"usage"`
	Denials  []events.Event `json:"denials,omitempty"`
	Failures []events.Event `json:"failures,omitempty"`
}

// Usage is what a command or a sandbox has used.
type Usage struct {
	cgroup.Usage
	PidLimitHits uint64
}

func timedOut(after time.Duration) Result {
	return Result{Outcome: TimedOut, ExitCode: codeTimedOut, Signal: unix.SIGKILL, Message: fmt.Sprintf("timed out after %v", after)}
}

func killed(message string) Result {
	return Result{Outcome: Signaled, ExitCode: codeSignaled + int(unix.SIGKILL), Signal: unix.SIGKILL, Message: events.Escape(message)}
}

func resultOf(status unix.WaitStatus) Result {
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
