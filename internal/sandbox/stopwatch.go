package sandbox

import (
	"fmt"
	"log/slog"
	"strings"
	"time"
)

// stopwatch times steps for the debug log. A nil one does nothing.
type stopwatch struct {
	sandbox *Sandbox
	last    time.Time
	laps    []string
}

func (s *Sandbox) startStopwatch() *stopwatch {
	if !s.manager.log.Enabled(s.life, slog.LevelDebug) {
		return nil
	}
	return &stopwatch{sandbox: s, last: time.Now()}
}

func (w *stopwatch) lap(step string) {
	if w != nil {
		now := time.Now()
		w.laps, w.last = append(w.laps, fmt.Sprintf("%s %d", step, now.Sub(w.last).Microseconds())), now
	}
}

func (w *stopwatch) log(message string) {
	if w != nil {
		w.sandbox.log.Debug(message, "microseconds", strings.Join(w.laps, ", "))
	}
}
