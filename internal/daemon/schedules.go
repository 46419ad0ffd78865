package daemon

import (
	"errors"
	"fmt"
	"log/slog"

	"github.com/cordon/cordon/internal/daemon/schedule"
	"github.com/cordon/cordon/internal/daemon/server"
	"github.com/cordon/cordon/internal/daemon/unattended"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/sandbox"
)

// schedules is the supervisor's scheduler. A transient supervisor's is nil, and does nothing.
type schedules struct {
	scheduler *schedule.Scheduler
	clock     *schedule.SystemClock
}

func openSchedules(stateDir string, log *slog.Logger) (*schedules, error) {
	clock, err := schedule.NewSystemClock()
	if err != nil {
		return nil, err
	}
	scheduler, err := schedule.Open(stateDir, clock, log)
	if err != nil {
		return nil, errors.Join(fmt.Errorf("--state-dir: %w", err), clock.Close())
	}
	return &schedules{scheduler, clock}, nil
}

func (s *schedules) start(manager *sandbox.Manager, srv *server.Server, socket string) {
	if s == nil {
		return
	}
	runner := unattended.NewRunner(manager, socket)
	srv.OfferSchedules(s.scheduler, runner)
	s.scheduler.Start(server.ScheduleRunner(runner), scheduleLimits(manager.Config()))
}

func (s *schedules) apply(cfg *config.Config) {
	if s != nil {
		s.scheduler.SetLimits(scheduleLimits(cfg))
	}
}

// stop starts no further run, and returns a function that waits for those under way.
func (s *schedules) stop() (wait func()) {
	if s == nil {
		return func() {}
	}
	_ = s.clock.Close() // It holds nothing that could be lost.
	return s.scheduler.Stop()
}

func scheduleLimits(cfg *config.Config) schedule.Limits {
	return schedule.Limits{
		Off: !cfg.Schedules.Enabled, Running: cfg.Schedules.MaxRunning,
		PerOwner: cfg.PerCaller.Schedules, RunningPerOwner: cfg.PerCaller.ScheduledRuns,
	}
}
