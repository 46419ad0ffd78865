// Package container is the first process of a container that runs the supervisor.
// It makes writable the two parts of /proc and /sys that the supervisor needs,
// and then stays as its parent. It runs as root, and reads nothing from callers
// or workloads.
//
// The supervisor is not PID 1 itself because the kernel kills a pid namespace
// with its first process: a crash would take the keeper and every sandbox along.
// For the same reason a new image cannot replace a running container. So the parent can
// instead run the supervisors that other containers [Install] in a shared directory.
package container

import (
	"errors"
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"syscall"
	"time"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/process/osthread"
)

const childVariable = "CORDON_CONTAINER_PREPARED"

// IsChild reports whether Run started this process.
func IsChild() bool { return os.Getenv(childVariable) != "" }

// Run runs this process's command line as a child, again after each crash, and
// returns the status to exit with. It reaps every child of the process.
// Unless releasesDir is empty, the child's program and config are those installed there.
func Run(releasesDir string, log *slog.Logger) (status int, err error) {
	if uid := os.Geteuid(); uid != 0 {
		return 0, fmt.Errorf("the container runs as uid %d; the supervisor needs 0 (runAsUser: 0)", uid)
	}
	// The number is the kernel's PROC_PID_INIT_INO. In the host's pid namespace, the other
	// processes of this cgroup are not the container's, and must not be moved.
	if ns, _ := os.Readlink("/proc/self/ns/pid"); ns == "pid:[4026531836]" {
		return 0, errors.New("this is the host's pid namespace; on a host, leave the flag out, and in a Pod, leave out hostPID")
	}
	// Signals are caught first, or a stop that comes during the set-up would be lost.
	signals := make(chan os.Signal, 8)
	signal.Notify(signals, syscall.SIGTERM, syscall.SIGINT, syscall.SIGUSR1, syscall.SIGHUP)
	defer signal.Stop(signals)
	signal.Notify(make(chan os.Signal, 1), syscall.SIGPIPE)

	var installed *releases
	if releasesDir != "" {
		if installed, err = openReleases(releasesDir); err != nil {
			return 0, err
		}
	}
	// The child inherits the thread's mounts. Probes and `kubectl exec` keep the
	// runtime's.
	err = osthread.Do(func() (err error) {
		if err = prepareMounts(); err == nil {
			status, err = supervise(signals, installed, log)
		}
		return err
	})
	return status, err
}

// BorrowCgroup is called by the child. On cgroup v2 it moves the container's processes,
// such as its parent and any probe, out of the way of the sandboxes' groups.
func BorrowCgroup() (giveBack func() error, err error) {
	own, err := cgroup.Own()
	if err != nil {
		return nil, err
	}
	// A runtime may put a probe in the cgroup before the pid namespace, and
	// between the two it cannot be moved.
	const attempts, pause = 20, 50 * time.Millisecond
	for range attempts {
		if giveBack, err = own.Borrow(); err == nil {
			break
		}
		time.Sleep(pause)
	}
	return giveBack, err
}
