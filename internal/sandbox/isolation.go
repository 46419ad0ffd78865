package sandbox

import (
	"context"
	"errors"
	"strings"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/advice"
)

// Verdict says that a sandbox is confined, or why that is not known.
type Verdict int

// The verdicts, numbered as in the API.
const (
	Confined Verdict = iota
	NoSuchSandbox
	StillStarting
	LaunchFailed
	HasEnded
	ReadBackFailed
	Mismatch
)

// Isolation is a report on a sandbox's confinement.
type Isolation struct {
	Reason  Verdict
	Message string
	Advice  []advice.Advice
	// Mechanisms is nil if they could not be read.
	Mechanisms *Mechanisms
}

// Mechanisms are what the kernel says of a sandbox.
type Mechanisms struct {
	backend.Confinement
	Network egress.Report
}

// Isolation reads the sandbox's confinement back from the kernel and compares
// it with the spec. It does not wait for a launch.
func (s *Sandbox) Isolation(ctx context.Context) Isolation {
	if !s.hasStarted() {
		return Isolation{Reason: StillStarting, Message: "the sandbox is still starting"}
	}
	release, err := s.hold(context.WithoutCancel(ctx))
	switch {
	case s.launchError() != nil:
		return Isolation{Reason: LaunchFailed, Message: err.Error(), Advice: advice.Of(err)}
	case err != nil:
		return Isolation{Reason: HasEnded, Message: err.Error()}
	}
	defer release()
	return s.readBack()
}

// readBack makes the report, and by it decides whether commands may run. The sandbox must be held.
func (s *Sandbox) readBack() (report Isolation) {
	confinement, differences, err := s.instance.Inspect()
	network, networkErr := s.network.Inspect()
	if err = errors.Join(err, networkErr); err != nil {
		report = Isolation{Reason: ReadBackFailed, Message: "cannot read the sandbox's state from the kernel: " + err.Error()}
	} else {
		report.Mechanisms = &Mechanisms{*confinement, network}
		if differences = append(differences, network.Mismatches...); len(differences) > 0 {
			report.Reason, report.Message = Mismatch, strings.Join(differences, "; ")
		}
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unconfined = report.Reason != Confined
	return report
}

// holdConfined is hold for a command or a file call: the sandbox must be neither paused
// nor unconfined. It goes by the isolation report, so the two cannot disagree.
func (s *Sandbox) holdConfined(ctx context.Context) (release func(), err error) {
	if release, err = s.hold(ctx); err != nil {
		return nil, err
	}
	s.mu.Lock()
	paused, unconfined := s.state == Paused, s.unconfined
	s.mu.Unlock()
	if paused {
		err = s.notRunning("is paused; resume it first")
	} else if unconfined || s.instance.MayBeUnconfined() {
		if report := s.readBack(); report.Reason != Confined {
			err = s.notRunning("may not be confined: %s", report.Message)
		}
	}
	if err != nil {
		release()
		return nil, err
	}
	return release, nil
}
