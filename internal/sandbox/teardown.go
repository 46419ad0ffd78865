package sandbox

import (
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/fault"
)

const (
	// TeardownTimeout is by default how long a caller waits for a sandbox to be
	// removed. It is below the minute that supctl waits for the answer.
	TeardownTimeout = 50 * time.Second
	undoTimeout     = 30 * time.Second
	undoRetry       = 10 * time.Second
)

// undoStack holds what must be reversed. A failed launch and a teardown run the same one.
type undoStack []undo

type undo struct {
	name string
	do   func(context.Context) error
}

// newUndoStack starts with the removal of the record, which is then the last
// thing to go: by it, the next supervisor finds whatever else is left.
func (s *Sandbox) newUndoStack() *undoStack {
	return &undoStack{{"remove the record", s.removeRecord}}
}

func (u *undoStack) push(name string, do func(context.Context) error) {
	*u = append(*u, undo{name, do})
}

// run reverses everything, last first, and tells begin, if not nil, of each step.
// It stops at a step that fails, since what that step has left may still be using
// what was made before it. Another run goes on from there.
func (u *undoStack) run(begin func(step string)) error {
	for i, step := range slices.Backward(*u) {
		if begin != nil {
			begin(step.name)
		}
		// Not the request's context: that one may be why this is happening.
		ctx, cancel := context.WithTimeout(context.Background(), undoTimeout)
		err := fault.At("undo", step.name)
		if err == nil {
			err = step.do(ctx)
		}
		if cancel(); err != nil {
			return fmt.Errorf("%s: %w", step.name, err)
		}
		*u = slices.Delete(*u, i, i+1)
	}
	return nil
}

// undoAll runs the stack until it is empty, and calls failed after each try that fails.
func (s *Sandbox) undoAll(undo *undoStack, failed func()) {
	watch := s.startStopwatch()
	begin := func(step string) {
		watch.lap(s.teardownStep())
		s.undoing.Store(&step)
	}
	for err := undo.run(begin); err != nil; err = undo.run(begin) {
		s.manager.log.Error("cannot remove a sandbox; will try again", "sandbox", s.id, "error", err)
		s.mu.Lock()
		s.setInfo(func() { s.undoErr = err })
		s.mu.Unlock()
		failed()
		s.changed.Raise()
		select {
		case <-s.retry:
		case <-time.After(undoRetry):
		}
	}
	watch.lap(s.teardownStep())
	watch.log("the steps of a teardown")
}

// teardownStep names what the teardown is doing.
func (s *Sandbox) teardownStep() string {
	if step := s.undoing.Load(); step != nil {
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

// waitGone waits for a sandbox that is ending. After a failed try, it waits for one more.
func (s *Sandbox) waitGone(ctx context.Context) error {
	overdue := time.After(s.manager.teardownTimeout)
	for attempted := false; ; attempted = true {
		changed := s.changed.Next()
		s.infoMu.RLock()
		gone, undoErr := s.state >= Ended, s.undoErr
		s.infoMu.RUnlock()
		switch {
		case gone:
			return nil
		case undoErr != nil && attempted:
			return s.teardownIncomplete("cannot " + undoErr.Error())
		case undoErr != nil:
			select {
			case s.retry <- struct{}{}:
			default:
			}
		}
		select {
		case <-changed:
		case <-overdue:
			return s.teardownIncomplete(fmt.Sprintf("after %v, it is still waiting to %s", s.manager.teardownTimeout, s.teardownStep()))
		case <-ctx.Done():
			return ctx.Err()
		}
	}
}

func (s *Sandbox) teardownIncomplete(why string) error {
	return errdefs.New(errdefs.TeardownIncomplete, "",
		"sandbox %s is not removed yet: %s; the supervisor keeps trying, and `supctl teardown %[1]s` waits for it again", s.id, why)
}
