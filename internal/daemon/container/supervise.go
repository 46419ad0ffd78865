package container

import (
	"errors"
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

// parent runs one supervisor at a time. Its methods must be called on one locked thread,
// whose end kills the child.
type parent struct {
	log   *slog.Logger
	exits <-chan os.Signal
	// releases is nil if the child is this same program.
	releases *releases
	// pid is 0 while there is no child.
	pid     int
	crashes []time.Time
}

// supervise runs the supervisor as a child, and again after each crash. It returns the
// last exit status.
func supervise(signals <-chan os.Signal, releases *releases, log *slog.Logger) (int, error) {
	exits := make(chan os.Signal, 1)
	signal.Notify(exits, syscall.SIGCHLD)
	defer signal.Stop(exits)
	p := &parent{log: log, exits: exits, releases: releases}
	var offers <-chan offer
	if releases != nil {
		offers = releases.offers
	}
	if err := p.start(); err != nil {
		return 0, err
	}
	for stopping := false; ; {
		select {
		case sig := <-signals:
			if stopping = stopping || sig != syscall.SIGHUP; stopping && p.pid == 0 {
				return 0, nil
			}
			p.pass(sig.(syscall.Signal))
		case o := <-offers:
			if stopping {
				o.answer(errors.New("the supervisor's container is stopping"))
			} else {
				o.answer(p.replace(o.release))
			}
		case <-exits:
			ended, found := p.reap()
			if !found {
				continue
			}
			status := statusOf(ended)
			if stopping || !ended.Signaled() && status != panicStatus || p.keepsCrashing(status) {
				return status, nil
			}
			log.Error("the supervisor crashed; starting another, which adopts the sandboxes", "status", status)
			if err := p.start(); err != nil {
				return 0, err
			}
		}
	}
}

func (p *parent) start() error {
	if p.releases == nil {
		return p.fork("/proc/self/exe", os.Args)
	}
	p.startCurrent()
	return nil
}

// fork starts a child, with extra as its descriptors from 3 on.
func (p *parent) fork(program string, args []string, extra ...uintptr) (err error) {
	p.pid, err = syscall.ForkExec(program, args, &syscall.ProcAttr{
		Env:   append(os.Environ(), childVariable+"=1"),
		Files: append([]uintptr{0, 1, 2}, extra...),
		// With SIGTERM, a teardown would begin as the container is killed, and would lose records.
		Sys: &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL},
	})
	if err != nil {
		return fmt.Errorf("start the supervisor %s: %w", program, err)
	}
	return nil
}

// pass gives the child a signal that the container got.
func (p *parent) pass(sig syscall.Signal) {
	if p.releases != nil && sig != syscall.SIGHUP {
		sig = syscall.SIGUSR1 // At SIGTERM an installed supervisor leaves the sandboxes to its successor.
	}
	p.kill(sig)
}

func (p *parent) kill(sig syscall.Signal) {
	if p.pid != 0 {
		_ = syscall.Kill(p.pid, sig) // An unreaped child of the same user always takes it.
	}
}

// keepsCrashing counts a crash, and reports whether it is one too many.
func (p *parent) keepsCrashing(status int) bool {
	p.crashes = append(slices.DeleteFunc(p.crashes, func(t time.Time) bool { return time.Since(t) > crashWindow }), time.Now())
	if len(p.crashes) < maxCrashes {
		return false
	}
	p.log.Error("the supervisor keeps crashing; ending the container", "status", status, "crashes", len(p.crashes))
	return true
}

// reap collects every process that has ended, since one SIGCHLD may stand for many. It reports
// whether the supervisor was among them.
func (p *parent) reap() (ended syscall.WaitStatus, found bool) {
	for {
		var status syscall.WaitStatus
		child, _ := syscall.Wait4(-1, &status, syscall.WNOHANG, nil) // It fails when there is no child.
		if child <= 0 {
			return ended, found
		}
		if child == p.pid {
			ended, found, p.pid = status, true, 0
		}
	}
}

func statusOf(ended syscall.WaitStatus) int {
	if ended.Signaled() {
		return 128 + int(ended.Signal())
	}
	return ended.ExitStatus()
}
