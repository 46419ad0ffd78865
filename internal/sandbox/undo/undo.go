// Package undo carries out the steps that remove a sandbox, each until it works, and tells those
// who wait how far it has got. It needs no privilege itself.
package undo

import (
	"context"
	"fmt"
	"log/slog"
	"sync/atomic"
	"time"

	"github.com/jpillora/backoff"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/fault"
	"github.com/cordon/cordon/internal/sandbox/stopwatch"
)

const (
	// StepTimeout ends the context of one try of a step.
	StepTimeout = 30 * time.Second
	// retryEvery spaces out the tries of a step that fails.
	retryEvery = 10 * time.Second
)

// A Step undoes one part of a sandbox. It can be repeated.
type Step struct {
	Name string
	// Needed says that the part is there.
	Needed bool
	Do     func(context.Context) error
}

// If returns a step that is needed if its part is there.
func If(needed bool, name string, do func(context.Context) error) Step { return Step{name, needed, do} }

// try does a step once. It uses a fresh context, since a cancelled request may have caused the teardown.
func (s Step) try(phase string) error {
	ctx, cancel := context.WithTimeout(context.Background(), StepTimeout)
	defer cancel()
	return fault.Run(phase, []fault.Step{{Name: s.Name, Do: func() error { return s.Do(ctx) }}})
}

// Progress is how far a sandbox's removal has got.
type Progress struct {
	log *slog.Logger
	// step names what is being done, and failure is that step's latest error, or nil.
	step    atomic.Pointer[string]
	failure atomic.Pointer[error]
	done    atomic.Bool
	// changed is raised after each failure, and at the end.
	changed events.Signal
	// retry asks for the next try now.
	retry chan struct{}
}

// New returns the Progress of a removal that has not begun.
func New(log *slog.Logger) *Progress { return &Progress{log: log, retry: make(chan struct{}, 1)} }

// Run does each step that is needed until it works, and calls failed after each try that fails.
func (p *Progress) Run(steps []Step, failed func()) {
	watch := stopwatch.Start(p.log)
	defer watch.Log("the steps of a teardown")
	for _, step := range steps {
		if !step.Needed {
			continue
		}
		p.step.Store(&step.Name)
		for err := step.try("undo"); err != nil; err = step.try("undo") {
			p.log.Error("cannot remove a sandbox; will try again", "error", err)
			p.failure.Store(new(err))
			failed()
			p.changed.Raise()
			select {
			case <-p.retry:
			case <-time.After(retryEvery):
			}
		}
		p.failure.Store(nil)
		watch.Lap(step.Name)
	}
}

// Destroy calls destroy, which removes an instance's empty cgroups, until it succeeds. Nobody is told of a failure.
func (p *Progress) Destroy(destroy func(context.Context) error) {
	step, pauses := Step{Name: "remove the cgroups", Do: destroy}, backoff.Backoff{Min: retryEvery / 128, Max: retryEvery}
	p.step.Store(&step.Name)
	for err := step.try("destroy"); err != nil; err = step.try("destroy") {
		p.log.Error("cannot remove a sandbox's cgroups; will try again", "error", err)
		time.Sleep(pauses.Duration())
	}
}

// Finish releases those who wait.
func (p *Progress) Finish() {
	p.done.Store(true)
	p.changed.Raise()
}

// Step names what is being done.
func (p *Progress) Step() string {
	if step := p.step.Load(); step != nil {
		return *step
	}
	return "end the calls in progress"
}

// Wait waits for Finish, for at most timeout. If the last try of a step has failed, it waits for
// one more. Unless the removal has finished or ctx has ended, it says why not.
func (p *Progress) Wait(ctx context.Context, timeout time.Duration) (whyNot string, _ error) {
	overdue := time.After(timeout)
	for tried := false; ; tried = true {
		changed := p.changed.Next()
		switch failure := p.failure.Load(); {
		case p.done.Load():
			return "", nil
		case failure != nil && tried:
			return "cannot " + (*failure).Error(), nil
		case failure != nil:
			select {
			case p.retry <- struct{}{}:
			default:
			}
		}
		select {
		case <-changed:
		case <-overdue:
			return fmt.Sprintf("after %v, it is still waiting to %s", timeout, p.Step()), nil
		case <-ctx.Done():
			return "", ctx.Err()
		}
	}
}
