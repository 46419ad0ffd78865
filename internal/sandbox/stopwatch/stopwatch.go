// Package stopwatch times the steps of a launch or a teardown, for the debug log. It needs no privilege.
package stopwatch

import (
	"context"
	"fmt"
	"log/slog"
	"strings"
	"time"
)

// A Stopwatch that is nil does nothing.
type Stopwatch struct {
	log  *slog.Logger
	last time.Time
	laps []string
}

// Start returns nil unless log takes debug messages.
func Start(log *slog.Logger) *Stopwatch {
	if !log.Enabled(context.Background(), slog.LevelDebug) {
		return nil
	}
	return &Stopwatch{log: log, last: time.Now()}
}

// Lap ends a step.
func (w *Stopwatch) Lap(step string) {
	if w != nil {
		now := time.Now()
		w.laps, w.last = append(w.laps, fmt.Sprintf("%s %d", step, now.Sub(w.last).Microseconds())), now
	}
}

// Log writes the steps' times.
func (w *Stopwatch) Log(message string) {
	if w != nil {
		w.log.Debug(message, "microseconds", strings.Join(w.laps, ", "))
	}
}
