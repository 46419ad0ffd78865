package sandbox

import (
	"context"
	"errors"
	"time"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/fault"
	"github.com/cordon/cordon/internal/sandbox/host"
	"github.com/cordon/cordon/internal/sandbox/kept"
	"github.com/cordon/cordon/internal/sandbox/memory"
	"github.com/cordon/cordon/internal/sandbox/record"
)

// Each run of a kept sandbox is a Sandbox of its own, with the same id and event log. A stopped one
// is a Sandbox that has ended, and whose record is still on the disk.

// stopGrace is how long a kept sandbox's processes have to exit before they are killed.
const stopGrace = 10 * time.Second

// Origin is what a launch goes on from. It is zero for a sandbox that is made from its spec alone.
type Origin struct {
	// Record has the rules and the counters.
	Record kept.Record
	// Snapshot has the files of a fork, and Siblings is how many forks are made of it.
	Snapshot *kept.Snapshot
	Siblings int
	// previous is the run before this one.
	previous *Sandbox
	// memory is nil unless processes go on. filesOnly says that those of the run before do not.
	memory    *memory.Saved
	filesOnly bool
}

// Disk returns the sandbox's directory in that store, or nil.
func (s *Sandbox) Disk() *kept.Disk { return s.manager.Kept.Disk(s.id) }

// claimDisk makes the directory of a new sandbox that needs one.
func (l *launch) claimDisk() (err error) {
	if l.origin.previous == nil && (l.spec.HasDisk() || l.origin.Snapshot != nil) {
		_, err = l.manager.Kept.NewDisk(l.owner.UID, l.id, &l.spec, l.origin.Snapshot)
	}
	return err
}

// writeKept writes the record by which the sandbox can be started again, or forked.
func (l *launch) writeKept(routes []route.Route) error {
	if !l.spec.HasDisk() {
		return nil
	}
	r := l.origin.Record
	r.Created = l.created
	r.SetSecrets(routes, kept.SecretsChange{})
	return l.Disk().Keep(r)
}

// releaseDisk puts a kept sandbox's disk away and records why it stopped. It deletes any other's.
func (s *Sandbox) releaseDisk(context.Context) error {
	disk := s.Disk()
	if r, _ := disk.Record(); !r.Spec.Keep || s.whyEnding().Reason == events.TornDown || r.Run == 0 && s.launchErr != nil {
		return disk.Remove()
	}
	// Neither is tried again: on a host that is full or failing, the sandbox must still be able to stop.
	if err := errors.Join(disk.Close(), fault.At("stop", "close the disk")); err != nil {
		s.noticef("the latest writes to its disk may not have reached the host's: %w", err)
	}
	s.mu.Lock()
	status := record.Status{Notices: s.status.Notices, Advice: s.status.Advice, Ending: s.status.Ending, Ended: time.Now()}
	counters := s.status.Counters
	s.mu.Unlock()
	if err := disk.Update(func(r *kept.Record) {
		if r.Status = status; counters != nil {
			r.Counters = *counters
		}
	}); err != nil {
		s.noticef("its latest counters are not stored: %w", err)
	}
	return nil
}

// stopGently gives a kept sandbox's processes time to exit, and then ends it.
func (s *Sandbox) stopGently(why *record.Ending) {
	ctx, cancel := context.WithTimeout(s.life, stopGrace)
	defer cancel()
	s.freezeMu.Lock()
	defer s.freezeMu.Unlock()
	if err := s.instance.Terminate(ctx); errors.Is(err, context.DeadlineExceeded) {
		s.noticef("some processes were killed, since they had not exited %v after SIGTERM", stopGrace)
	}
	_ = fault.At("stop", "terminate the processes") // There is nothing to fail, but the supervisor can die.
	s.cancel(why)
}

// Stop ends a kept sandbox's run, and waits until only its files are left, and unless filesOnly, any saved memory. It can be repeated.
func (s *Sandbox) Stop(ctx context.Context, filesOnly bool) error {
	if err := s.WaitStarted(ctx); err != nil {
		return err
	} else if !s.Disk().IsKept() {
		return s.notKept()
	}
	const asked = "a caller asked for that"
	if filesOnly {
		s.end(events.StopAsked, asked)
	} else if err := s.suspend(ctx, events.StopAsked, asked); err != nil {
		return err
	}
	return s.waitGone(ctx)
}

func (s *Sandbox) notKept() error {
	if s.life.Err() != nil {
		return s.hasEnded()
	}
	return errdefs.New(errdefs.InvalidArgument, "sandbox", "sandbox %s was not launched with %w, so its files would be lost; freeze it with %w, or end it with %w",
		s.id, advice.Field("keep", ""), advice.Call("Pause", s.id), advice.Call("Teardown", s.id))
}

// Restart starts a stopped sandbox again, for its owner, and returns the new run. One that is running is returned as it is.
func (s *Sandbox) Restart(ctx context.Context, who caller.Identity, given kept.Given) (*Sandbox, error) {
	if who.UID != s.owner.UID {
		return nil, errdefs.New(errdefs.PermissionDenied, "sandbox", "only its owner, uid %d, may start sandbox %s", s.owner.UID, s.id)
	}
	if err := s.WaitStarted(ctx); err != nil || s.life.Err() == nil && !s.stopping.Load() {
		return s, err
	}
	if err := s.waitGone(ctx); err != nil {
		return nil, err
	}
	next, err := s.beginNextRun(who, given)
	if err == nil {
		err = next.WaitStarted(ctx)
	}
	if err != nil {
		return nil, err
	}
	return next, next.launchError()
}

func (s *Sandbox) beginNextRun(who caller.Identity, given kept.Given) (_ *Sandbox, err error) {
	s.nextMu.Lock()
	defer s.nextMu.Unlock()
	if s.next != nil {
		return s.next, nil
	} else if s.currentState() != Stopped {
		return nil, s.hasEnded()
	}
	// First, so that no supervisor takes a start that fails for a first launch, and deletes the disk.
	if err := s.Disk().Update(func(r *kept.Record) { r.Run++ }); err != nil {
		return nil, host.ClassifyLaunch(err)
	}
	r, _ := s.Disk().Record()
	r.OwnRules = r.OwnRules || given.Network != nil
	sp, err := r.SpecWith(s.id, given, nil)
	if err == nil {
		s.next, _, err = s.manager.start(who, sp, LaunchOptions{RequestID: s.options.RequestID, Fingerprint: s.options.Fingerprint, Origin: Origin{Record: r, previous: s, filesOnly: given.FilesOnly}})
	}
	if err == nil {
		s.lifetime.Stop()
	}
	return s.next, err
}

// deleteStopped ends a sandbox whose run is over, if it is still kept.
func (s *Sandbox) deleteStopped(ctx context.Context) error {
	s.nextMu.Lock()
	defer s.nextMu.Unlock()
	if s.next != nil {
		return s.next.Teardown(ctx)
	} else if s.currentState() != Stopped {
		return nil
	}
	return s.deleteDisk(ctx, tornDown)
}

// deleteDisk ends a stopped sandbox. The caller holds nextMu.
func (s *Sandbox) deleteDisk(ctx context.Context, why string) error {
	if err := s.Disk().Remove(); err != nil {
		return errdefs.New(errdefs.TeardownIncomplete, "", "cannot delete the disk of sandbox %s: %w", s.id, err)
	}
	s.updateStatus(func(st *record.Status) {
		st.Ending, st.Ended, s.launchErr = &record.Ending{Reason: events.TornDown, Message: why}, time.Time{}, nil
	})
	s.notice(s.manager.Commits.FinishStopped(ctx, s.owner.UID, s.id)...)
	s.retire()
	return nil
}
