package files

import (
	"errors"
	"fmt"
	"os"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

const (
	// tidyGrace is how long a cancelled write has to remove its temporary file.
	tidyGrace = 250 * time.Millisecond
	// sweepTimeout bounds the helper that does so for one that could not.
	sweepTimeout = 5 * time.Second
)

// ErrLost marks a call whose helper died, was stopped, or broke the protocol.
var ErrLost = errors.New("the file helper ended")

// Helper is the supervisor's handle on a helper. It takes one call at a time;
// Stop may come at any moment, and ends the call. Paths are absolute and clean.
type Helper struct {
	setup   Setup
	home    []*os.File
	process *reexec.Process
	data    *os.File
	exited  chan struct{}
	// busy is set from a request until the reply after which another may follow.
	busy bool
	// writing is the write that may have a temporary file.
	writing atomic.Pointer[request]
}

// Start starts a helper in home, a cgroup v2 directory followed by any v1 tasks
// files, which it takes over. The helper then moves itself by writing to each of
// join. The caller must call Stop.
//
// It is not born under the workload's limits, because the supervisor's runtime
// stands still between a fork and its exec: a frozen or throttled group would
// stall every other caller.
func Start(setup Setup, home, join []*os.File) (*Helper, error) {
	h := &Helper{setup: setup, home: home}
	if err := h.start(join); err != nil {
		ipc.CloseAll(home)
		return nil, err
	}
	return h, nil
}

func (h *Helper) start(join []*os.File) error {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	// In the poller, so that Close wakes a call. It cannot fail on a new descriptor.
	_ = unix.SetNonblock(fds[0], true)
	data, peer := os.NewFile(uintptr(fds[0]), "data"), os.NewFile(uintptr(fds[1]), "data")
	defer peer.Close()
	h.process, err = reexec.Start(role, reexec.Options{
		// Without the last setting the runtime keeps the host's cgroup files open.
		Env:         []string{"GOMAXPROCS=1", "GODEBUG=containermaxprocs=0"},
		Cloneflags:  unix.CLONE_NEWPID,
		CgroupDir:   h.home[0],
		CgroupTasks: h.home[1:],
		Limits:      ipc.Limits{Bytes: maxReply},
	})
	if err != nil {
		return errors.Join(err, data.Close())
	}
	if err := h.process.Conn.Send(h.setup, append([]*os.File{peer}, join...)...); err != nil {
		return errors.Join(fmt.Errorf("set up the file helper: %w", err), h.process.Stop(), data.Close())
	}
	h.data, h.exited = data, make(chan struct{})
	go func() {
		_, _ = h.process.Wait() // Stop reads the same result.
		close(h.exited)
	}()
	return nil
}

// Ready reports whether the helper can take another call.
func (h *Helper) Ready() bool {
	select {
	case <-h.exited:
		return false
	default:
		return !h.busy
	}
}

// Stop ends the helper and reaps it. An unfinished write leaves no temporary
// file, unless the helper had to be killed and the sandbox is gone too.
func (h *Helper) Stop() {
	defer ipc.CloseAll(h.home)
	if unfinished := h.halt(); unfinished != nil {
		h.sweep(*unfinished)
	}
}

// halt returns the write that the helper had no chance to undo, if any.
func (h *Helper) halt() *request {
	_, _ = h.process.Conn.Close(), h.data.Close()
	write := h.writing.Load()
	if write != nil {
		select {
		case <-h.exited:
		case <-time.After(tidyGrace):
		}
	}
	h.process.Kill()
	if status, err := h.process.Wait(); err == nil && status.Exited() && status.ExitStatus() == 0 {
		return nil
	}
	return write
}

// sweep uses a helper that is outside the limits, and so neither frozen nor
// short of memory. Failing is usual: mostly the file never had a name.
func (h *Helper) sweep(write request) {
	sweeper := &Helper{setup: h.setup, home: h.home}
	if sweeper.start(nil) != nil {
		return
	}
	defer sweeper.halt()
	defer time.AfterFunc(sweepTimeout, sweeper.process.Kill).Stop()
	write.Op = opSweep
	_ = sweeper.call(write, func(reply) error { return nil })
}
