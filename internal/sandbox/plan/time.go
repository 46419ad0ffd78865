package plan

import "golang.org/x/sys/unix"

// FileTime returns a lower bound, in Unix nanoseconds, on the time of any file changed from now on.
func FileTime() int64 {
	var now unix.Timespec
	_ = unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now) // It fails only for an unknown clock.
	return now.Nano()
}
