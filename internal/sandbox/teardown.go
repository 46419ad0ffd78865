package sandbox

import (
	"context"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/fault"
	"github.com/cordon/cordon/internal/sandbox/record"
	"github.com/cordon/cordon/internal/sandbox/undo"
)

const (
	// TeardownTimeout is by default how long a caller waits for a sandbox to be
	// removed. It is below the minute that supctl waits for the answer.
	TeardownTimeout = 50 * time.Second
	stepTimeout     = undo.StepTimeout
	// maxDestroying bounds the ended sandboxes whose cgroups have yet to be removed.
	maxDestroying = 32
	tornDown      = "it was torn down"
)

// undoSteps is the one list that undoes a launch or an adoption, however far it got.
// Each step may rely on those before it, and can be repeated.
func (s *Sandbox) undoSteps() []undo.Step {
	always := func(release func()) func(context.Context) error {
		return func(context.Context) error { release(); return nil }
	}
	return []undo.Step{
		// Until this is done, a command may still be writing and sending.
		undo.If(true, "stop init", s.instance.Stop),
		undo.If(len(s.Trees) > 0 || s.adopted, "settle the held files", s.settleHeld),
		undo.If(s.network != nil, "remove the network", s.removeNetwork),
		undo.If(s.git != nil, "put away the git directories", s.finishGit),
		undo.If(s.hasOverlay, "settle the changes", s.settleOverlay),
		undo.If(s.image != nil, "release the image", always(func() { s.image.Release() })),
		undo.If(true, "empty the cgroups", s.instance.Release),
		undo.If(len(s.spec.Volumes) > 0, "release the volumes", always(func() { s.volumes().Release(s.launchErr != nil) })),
		undo.If(s.Disk() != nil, "put away the disk", s.releaseDisk),
		undo.If(s.broker != nil, "close the broker's directory", func(context.Context) error { return s.broker.Close() }),
		undo.If(s.releaseDescriptors != nil, "release the descriptor quota", always(s.releaseDescriptors)),
		// Last, since by this record the next supervisor finds whatever else is left.
		undo.If(true, "remove the record", func(context.Context) error { return s.manager.host.Records.Remove(s.id) }),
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
		s.log.Warn("a teardown is overdue, and goes on", "step", s.teardown.Step())
		reportFailure()
	})
	instance.Kill(why)
	// Wait for the calls that are using the sandbox's parts. No new one can start, and the kill soon ends the rest.
	s.holders.Wait()
	s.teardown.Run(s.undoSteps(), reportFailure)
	_ = fault.At("end", "nothing runs") // There is nothing to fail, but the supervisor can die.

	// The cgroups usually go after the caller has its answer. If too many are
	// waiting for that, the caller waits instead, and its quota stays taken. A kept sandbox's next run needs their names.
	defer s.manager.destroying.Add(-1)
	if s.manager.destroying.Add(1) > maxDestroying || s.spec.Keep {
		s.teardown.Destroy(instance.Destroy)
	} else {
		defer s.teardown.Destroy(instance.Destroy)
	}
	overdue.Stop()
	s.finish()
	reportFailure()
}

// Teardown ends the sandbox and waits until nothing of it is left but empty cgroups.
// If that fails or takes too long, the record stays and the removal goes on.
func (s *Sandbox) Teardown(ctx context.Context) error {
	s.end(events.TornDown, tornDown)
	if err := s.waitGone(ctx); err != nil {
		return err
	}
	return s.deleteStopped(ctx)
}

// waitGone waits for a sandbox that is ending. If the last try has failed, it waits for one more.
func (s *Sandbox) waitGone(ctx context.Context) error {
	whyNot, err := s.teardown.Wait(ctx, s.manager.teardownTimeout)
	if whyNot != "" {
		return errdefs.New(errdefs.TeardownIncomplete, "",
			"sandbox %s is not removed yet: %s; the supervisor keeps trying, and %w waits for it again", s.id, whyNot, advice.Call("Teardown", s.id))
	}
	return err
}
