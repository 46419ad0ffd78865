package sandbox

import (
	"context"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/sandbox/isolation"
)

// Isolation reads the sandbox's confinement back from the kernel and compares
// it with the spec. It does not wait for a launch.
func (s *Sandbox) Isolation(ctx context.Context) isolation.Report {
	if !s.hasStarted() {
		return isolation.Report{Reason: isolation.StillStarting, Message: "the sandbox is still starting"}
	}
	release, err := s.hold(context.WithoutCancel(ctx))
	switch {
	case s.launchError() != nil && s.currentState() != Stopped:
		return isolation.Report{Reason: isolation.LaunchFailed, Message: err.Error(), Advice: advice.Of(err)}
	case err != nil:
		return isolation.Report{Reason: isolation.HasEnded, Message: err.Error()}
	}
	defer release()
	return s.readBack()
}

// readBack makes the report, and by it decides whether commands may run. The sandbox must be held.
func (s *Sandbox) readBack() isolation.Report {
	report := isolation.Read(s.instance, s.network)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.unconfined = report.Reason != isolation.Confined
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
		if report := s.readBack(); report.Reason != isolation.Confined {
			err = s.notRunning("may not be confined: %s", report.Message)
		}
	}
	if err != nil {
		release()
		return nil, err
	}
	return release, nil
}
