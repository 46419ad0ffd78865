package container

import (
	"fmt"
	"log/slog"
	"os"
	"os/signal"
	"slices"
	"syscall"
	"time"
)

const (
	// A supervisor that crashes this often is left to the runtime, which backs off
	// and shows it to the operator.
	maxCrashes  = 5
	crashWindow = time.Minute
	// panicStatus is what the Go runtime exits with. The supervisor's own errors give 1.
	panicStatus = 2
)

// supervise runs the supervisor as a child, and again after each crash. It returns the
// last exit status. It must run on a locked thread, whose end kills the child.
func supervise(signals <-chan os.Signal, log *slog.Logger) (int, error) {
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, syscall.SIGCHLD)
	defer signal.Stop(exits)
	var crashes []time.Time
	for {
		pid, err := syscall.ForkExec("/proc/self/exe", os.Args, &syscall.ProcAttr{
			Env:   append(os.Environ(), childVariable+"=1"),
			Files: []uintptr{0, 1, 2},
			// With SIGTERM, a teardown would begin as the container is killed, and would lose records.
			Sys: &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL},
		})
		if err != nil {
			return 0, fmt.Errorf("start the supervisor: %w", err)
		}
		ended, stopping := await(pid, signals, exits)
		status := ended.ExitStatus()
		if ended.Signaled() {
			status = 128 + int(ended.Signal())
		}
		if stopping || !ended.Signaled() && status != panicStatus {
			return status, nil
		}
		crashes = append(slices.DeleteFunc(crashes, func(t time.Time) bool { return time.Since(t) > crashWindow }), time.Now())
		if len(crashes) >= maxCrashes {
			log.Error("the supervisor keeps crashing; ending the container", "status", status, "crashes", len(crashes))
			return status, nil
		}
		log.Error("the supervisor crashed; starting another, which adopts the sandboxes", "status", status)
	}
}

// await passes signals on and reaps orphans until pid ends. It also reports
// whether pid had been told to stop.
func await(pid int, signals, exits <-chan os.Signal) (ended syscall.WaitStatus, stopping bool) {
	for {
		select {
		case sig := <-signals:
			stopping = stopping || sig != syscall.SIGHUP
			_ = syscall.Kill(pid, sig.(syscall.Signal)) // An unreaped child of the same user always takes it.
		case <-exits:
			if ended, found := reap(pid); found {
				return ended, stopping
			}
		}
	}
}

// reap collects every child that has ended, since one SIGCHLD may stand for many.
func reap(pid int) (ended syscall.WaitStatus, found bool) {
	for {
		var status syscall.WaitStatus
		child, _ := syscall.Wait4(-1, &status, syscall.WNOHANG, nil) // It fails when there is no child.
		if child <= 0 {
			return ended, found
		}
		if child == pid {
			ended, found = status, true
		}
	}
}
