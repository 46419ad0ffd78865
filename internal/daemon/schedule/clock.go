package schedule

import (
	"errors"
	"os"
	"time"

	"golang.org/x/sys/unix"
)

// Clock is a wall clock with one alarm.
type Clock interface {
	Now() time.Time
	// SetAlarm replaces the alarm. The zero time turns it off.
	SetAlarm(at time.Time)
	// Rings delivers once the clock has reached the alarm, however it got there,
	// and whenever the clock is set while the alarm is on.
	Rings() <-chan struct{}
}

// SystemClock is the host's clock. Go's own timers count the time for which the
// machine is awake, and would miss a sleep or a step; the kernel's alarm does not.
type SystemClock struct {
	timer *os.File
	rings chan struct{}
}

// NewSystemClock returns a clock that the caller must close.
func NewSystemClock() (*SystemClock, error) {
	fd, err := unix.TimerfdCreate(unix.CLOCK_REALTIME, unix.TFD_NONBLOCK|unix.TFD_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("timerfd_create", err)
	}
	c := &SystemClock{timer: os.NewFile(uintptr(fd), "alarm"), rings: make(chan struct{}, 1)}
	go func() {
		var expiries [8]byte
		for {
			if _, err := c.timer.Read(expiries[:]); err != nil && !errors.Is(err, unix.ECANCELED) {
				return // closed
			}
			c.ring()
		}
	}()
	return c, nil
}

// Now implements Clock. UTC drops the monotonic reading, by which times would be compared.
func (c *SystemClock) Now() time.Time { return time.Now().UTC() }

// SetAlarm implements Clock.
func (c *SystemClock) SetAlarm(at time.Time) {
	var setting unix.ItimerSpec
	if !at.IsZero() {
		// The kernel takes 0 for off, and refuses less.
		setting.Value = unix.Timespec{Sec: max(at.Unix(), 1), Nsec: int64(at.Nanosecond())}
	}
	raw, _ := c.timer.SyscallConn() // It fails only for a nil file.
	// A closed clock has no alarm to set.
	_ = raw.Control(func(fd uintptr) {
		// ECANCELED means that the alarm is set, and that this call has consumed the notice of
		// a clock change which the reading goroutine would have had.
		if errors.Is(unix.TimerfdSettime(int(fd), unix.TFD_TIMER_ABSTIME|unix.TFD_TIMER_CANCEL_ON_SET, &setting, nil), unix.ECANCELED) {
			c.ring()
		}
	})
}

// Rings implements Clock.
func (c *SystemClock) Rings() <-chan struct{} { return c.rings }

func (c *SystemClock) ring() {
	select {
	case c.rings <- struct{}{}:
	default:
	}
}

// Close ends the alarm.
func (c *SystemClock) Close() error { return c.timer.Close() }
