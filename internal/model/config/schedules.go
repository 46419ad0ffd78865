package config

import (
	"runtime"
	"time"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// Schedules bounds the unattended runs of all callers. docs/schedules.md describes each key.
type Schedules struct {
	Enabled    bool          `yaml:"enabled"`
	MaxRunning int           `yaml:"max_running"`
	MaxRunTime time.Duration `yaml:"max_run_time"`
}

const longestRunTime = 365 * 24 * time.Hour

// defaultSchedules returns the defaults, under which it takes at least four callers to
// fill MaxRunning.
func defaultSchedules() Schedules {
	return Schedules{Enabled: true, MaxRunning: max(16, 2*runtime.NumCPU()), MaxRunTime: 24 * time.Hour}
}

func (s Schedules) check(problems *errdefs.Problems) {
	if s.MaxRunning < 1 {
		problems.Addf("schedules.max_running", "it must be at least 1; enabled: false switches schedules off")
	}
	if s.MaxRunTime <= 0 || s.MaxRunTime > longestRunTime {
		problems.Addf("schedules.max_run_time", "it must be more than 0 and at most %v", longestRunTime)
	}
}
