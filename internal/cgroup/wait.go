package cgroup

import (
	"context"
	"errors"
	"fmt"
	"time"

	"github.com/jpillora/backoff"
	"golang.org/x/sys/unix"
)

// rechecks returns the backoff for polling a group. The kernel delays a cgroup.events notification
// that comes within 10 ms of the last, which is usual for a short command, so the first pause is
// well below that. The longest bounds how late a cancelled context is noticed.
func rechecks() *backoff.Backoff {
	return &backoff.Backoff{Min: 100 * time.Microsecond, Max: 20 * time.Millisecond}
}

// await waits until key has the value want in the cgroup.events of dir.
func await(ctx context.Context, dir, key string, want uint64) error {
	path := dir + "/cgroup.events"
	fd, err := open(path, unix.O_RDONLY)
	if err != nil {
		return err
	}
	defer closeFD(fd)
	for pauses := rechecks(); ; {
		text, err := readFD(fd)
		if err != nil {
			return pathError("read", path, err)
		}
		if got, err := parseKey(text, key); err != nil || got == want {
			return pathError("parse", path, err)
		}
		if err := ctx.Err(); err != nil {
			return fmt.Errorf("wait for %q in %s: %w", fmt.Sprint(key, " ", want), path, err)
		}
		timeout := unix.NsecToTimespec(pauses.Duration().Nanoseconds())
		fds := []unix.PollFd{{Fd: int32(fd), Events: unix.POLLPRI}} //nolint:gosec // A descriptor is a C int.
		if _, err := unix.Ppoll(fds, &timeout, nil); err != nil && !errors.Is(err, unix.EINTR) {
			return pathError("poll", path, err)
		}
	}
}

// rekillInterval is how long kill waits before it signals again. Older kernels
// can miss a child that is being forked at the moment of cgroup.kill.
const rekillInterval = 100 * time.Millisecond

// kill ends every process in the v2 group dir and beneath it, frozen or not,
// and waits until none is left. The signal is sent even if ctx is already done.
//
// The group must take no new process afterwards: some kernels compare the kill
// count of the parent's group with that of the target of CLONE_INTO_CGROUP, and
// kill the child if the two differ.
func kill(ctx context.Context, dir string) error {
	for {
		err := write(dir+"/cgroup.kill", "1")
		if err == nil {
			round, cancel := context.WithTimeout(ctx, rekillInterval)
			err = await(round, dir, "populated", 0)
			cancel()
		}
		if gone(err) {
			return nil
		}
		if !errors.Is(err, context.DeadlineExceeded) || ctx.Err() != nil {
			return err
		}
	}
}
