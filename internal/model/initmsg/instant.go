package initmsg

import (
	"math"
	"time"

	"golang.org/x/sys/unix"
)

// Instant is a reading of the kernel's monotonic clock. Unlike the one within a
// time.Time, it means the same to every process.
type Instant int64

// Now returns the present Instant.
func Now() Instant {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_MONOTONIC, &now) // Every kernel has this clock.
	return Instant(now.Nano())
}

// Sub returns the time from earlier to i.
func (i Instant) Sub(earlier Instant) time.Duration { return time.Duration(i - earlier) }

// Add returns the Instant d after i, or the last one that there is.
func (i Instant) Add(d time.Duration) Instant { return i + min(Instant(d), math.MaxInt64-i) }
