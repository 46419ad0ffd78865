package config

import (
	"strings"
	"testing"
)

func TestScheduleKeysKeepEachOthersDefaultsAndRefuseNonsense(t *testing.T) {
	c, err := Parse([]byte("schedules: {max_running: 2}"))
	if want := (Schedules{Enabled: true, MaxRunning: 2, MaxRunTime: defaultSchedules().MaxRunTime}); err != nil || c.Schedules != want {
		t.Errorf("%+v, %v", c, err)
	}
	for text, says := range map[string]string{
		"schedules: {max_running: 0}":     "max_running",
		"schedules: {max_run_time: 0s}":   "max_run_time",
		"schedules: {max_run_time: 3600}": "3600",
		"schedules: {enable: false}":      "enabled",
		"schedules: false":                "line 1",
		"per_caller: {scheduled_runs: 0}": "at least 1",
	} {
		if _, err := Parse([]byte(text)); err == nil || !strings.Contains(err.Error(), says) {
			t.Errorf("%s: %v", text, err)
		}
	}
}
