package sandbox

import (
	"context"
	"fmt"
	"sync"
	"sync/atomic"
	"time"

	"github.com/jpillora/backoff"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/fault"
	"github.com/cordon/cordon/internal/sandbox/record"
)

const (
	// TeardownTimeout is by default how long a caller waits for a sandbox to be
	// removed. It is below the minute that supctl waits for the answer.
	TeardownTimeout = 50 * time.Second
	// stepTimeout ends the context of one step of a teardown, and retryEvery spaces out the tries of one that fails.
	stepTimeout = 30 * time.Second
	retryEvery  = 10 * time.Second
	// maxDestroying bounds the ended sandboxes whose cgroups have yet to be removed.
	maxDestroying = 32
	destroyStep   = "remove the cgroups"
)

// teardownProgress is how far a sandbox's removal has got.
type teardownProgress struct {
	// step names what is being done, and failure is that step's latest error, or nil.
	step    atomic.Pointer[string]
	failure atomic.Pointer[error]
	// changed is raised after each failure, and at the end.
	changed events.Signal
	// retry asks for the next try now.
	retry chan struct{}
}

type undoStep struct {
	name string
	// needed says that the part which the step undoes is there.
	needed bool
	do     func(context.Context) error
}

// undoSteps is the one list that undoes a launch or an adoption, however far it got.
// Each step may rely on those before it, and can be repeated.
func (s *Sandbox) undoSteps() []undoStep {
	always := func(release func()) func(context.Context) error {
		return func(context.Context) error { release(); return nil }
	}
	return []undoStep{
		// Until this is done, a command may still be writing and sending.
		{"stop init", true, s.instance.Stop},
		{"settle the held files", len(s.Trees) > 0 || s.adopted, s.settleHeld},
		{"remove the network", s.network != nil, s.removeNetwork},
		{"put away the git directories", s.git != nil, s.finishGit},
		{"settle the changes", s.hasOverlay, s.settleOverlay},
		{"release the image", s.image != nil, always(func() { s.image.Release() })},
		{"empty the cgroups", true, s.instance.Release},
		{"release the volumes", len(s.spec.Volumes) > 0, always(func() { s.volumes().Release(s.launchErr != nil) })},
		{"close the broker's directory", s.broker != nil, func(context.Context) error { return s.broker.Close() }},
		{"release the descriptor quota", s.releaseDescriptors != nil, always(s.releaseDescriptors)},
		// Last, since by this record the next supervisor finds whatever else is left.
		{"remove the record", true, func(context.Context) error { return s.manager.host.Records.Remove(s.id) }},
	}
}

// runTeardown is the end of every sandbox's life. It returns when nothing is left, not even the
// cgroups; those who wait for the teardown are normally released before that.
func (s *Sandbox) runTeardown(launchErr error) {
	// The caller of a failed launch waits for the clean-up, until a step fails or for at most teardownTimeout.
	reportFailure := sync.OnceFunc(func() {
		if launchErr != nil {
			close(s.started)
		}
	})
	why, instance := s.whyEnding(), s.instance
	if launchErr == nil {
		s.noticeDroppedFiles()
	}
	// Before anything is killed, so that a successor finishes the job for the same reason.
	s.updateStatus(func(st *record.Status) { st.Ending, s.state, s.launchErr = why, Ending, launchErr })
	s.lifetime.Stop()
	s.bucket.Sync()
	overdue := time.AfterFunc(s.manager.teardownTimeout, func() {
		s.log.Warn("a teardown is overdue, and goes on", "step", s.teardown.currentStep())
		reportFailure()
	})
	instance.Kill(why)
	// Wait for the calls that are using the sandbox's parts. No new one can start, and the kill soon ends the rest.
	s.holders.Wait()
	s.undo(reportFailure)
	_ = fault.At("end", "nothing runs") // There is nothing to fail, but the supervisor can die.

	// The cgroups usually go after the caller has its answer. If too many are
	// waiting for that, the caller waits instead, and its quota stays taken.
	defer s.manager.destroying.Add(-1)
	if s.manager.destroying.Add(1) > maxDestroying {
		s.teardown.step.Store(new(destroyStep))
		s.destroy(instance)
	} else {
		defer s.destroy(instance)
	}
	overdue.Stop()
	s.finish()
	reportFailure()
}

// undo does each of undoSteps until it works, and calls failed after each try that fails.
func (s *Sandbox) undo(failed func()) {
	t, watch := &s.teardown, s.startStopwatch()
	defer watch.log("the steps of a teardown")
	for _, step := range s.undoSteps() {
		if !step.needed {
			continue
		}
		t.step.Store(&step.name)
		for err := try("undo", step); err != nil; err = try("undo", step) {
			s.log.Error("cannot remove a sandbox; will try again", "error", err)
			t.failure.Store(new(err))
			failed()
			t.changed.Raise()
			select {
			case <-t.retry:
			case <-time.After(retryEvery):
			}
		}
		t.failure.Store(nil)
		watch.lap(step.name)
	}
}

// try does a step once. It uses a fresh context, since a cancelled request may have caused the teardown.
func try(phase string, step undoStep) error {
	ctx, cancel := context.WithTimeout(context.Background(), stepTimeout)
	defer cancel()
	return fault.Run(phase, []fault.Step{{Name: step.name, Do: func() error { return step.do(ctx) }}})
}

// destroy removes an instance's empty cgroups. It tries until it succeeds.
// After a crash, the next supervisor removes them.
func (s *Sandbox) destroy(instance backend.Instance) {
	pauses := backoff.Backoff{Min: retryEvery / 128, Max: retryEvery}
	for step := (undoStep{name: destroyStep, do: instance.Destroy}); ; time.Sleep(pauses.Duration()) {
		err := try("destroy", step)
		if err == nil {
			return
		}
		s.log.Error("cannot remove a sandbox's cgroups; will try again", "error", err)
	}
}

func (t *teardownProgress) currentStep() string {
	if step := t.step.Load(); step != nil {
		return *step
	}
	return "end the calls in progress"
}

// Teardown ends the sandbox and waits until nothing of it is left but empty cgroups.
// If that fails or takes too long, the record stays and the removal goes on.
func (s *Sandbox) Teardown(ctx context.Context) error {
	s.end(events.TornDown, "it was torn down")
	return s.waitGone(ctx)
}

// waitGone waits for a sandbox that is ending. If the last try has failed, it waits for one more.
func (s *Sandbox) waitGone(ctx context.Context) error {
	t, overdue := &s.teardown, time.After(s.manager.teardownTimeout)
	incomplete := func(why string) error {
		return errdefs.New(errdefs.TeardownIncomplete, "",
			"sandbox %s is not removed yet: %s; the supervisor keeps trying, and %w waits for it again", s.id, why, advice.Call("Teardown", s.id))
	}
	for tried := false; ; tried = true {
		changed := t.changed.Next()
		switch failure := t.failure.Load(); {
		case s.currentState() >= Ended:
			return nil
		case failure != nil && tried:
			return incomplete("cannot " + (*failure).Error())
		case failure != nil:
			select {
			case t.retry <- struct{}{}:
			default:
			}
		}
		select {
		case <-changed:
		case <-overdue:
			return incomplete(fmt.Sprintf("after %v, it is still waiting to %s", s.manager.teardownTimeout, t.currentStep()))
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}
