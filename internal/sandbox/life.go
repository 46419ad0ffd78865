package sandbox

import (
	"context"
	"errors"
	"fmt"
	"runtime"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/config"
	"github.com/cordon/cordon/internal/errdefs"
	"github.com/cordon/cordon/internal/events"
	"github.com/cordon/cordon/internal/fault"
)

const (
	launchTimeout = 2 * time.Minute
	undoTimeout   = 30 * time.Second
	undoRetry     = 10 * time.Second
	// maxReclaiming bounds the ended sandboxes whose cgroups have yet to be removed.
	maxReclaiming = 32
)

// undoStack holds what must be reversed. A failed launch and a teardown run the same one.
type undoStack []undo

type undo struct {
	name string
	do   func(context.Context) error
}

func (u *undoStack) push(name string, do func(context.Context) error) {
	*u = append(*u, undo{name, do})
}

// run reverses everything, last first, and keeps what failed for another run.
func (u *undoStack) run(watch *stopwatch) error {
	defer watch.log("the steps of a teardown")
	var errs []error
	for i, step := range slices.Backward(*u) {
		// Not the request's context: that one may be why this is happening.
		ctx, cancel := context.WithTimeout(context.Background(), undoTimeout)
		err := fault.At("undo", step.name)
		if err == nil {
			err = step.do(ctx)
		}
		if err != nil {
			errs = append(errs, fmt.Errorf("%s: %w", step.name, err))
		} else {
			*u = slices.Delete(*u, i, i+1)
		}
		cancel()
		watch.lap(step.name)
	}
	return errors.Join(errs...)
}

// live is the sandbox's whole life.
func (s *Sandbox) live(cfg *config.Config, ahead *spare) {
	var undo undoStack
	launchErr := s.launch(cfg, ahead, &undo)
	if launchErr == nil {
		s.recordLaunch()
		s.serve(cfg)
	} else {
		launchErr = s.failLaunch(launchErr)
	}
	s.takeDown(&undo, launchErr)
}

// takeDown is the end of every life. It returns when nothing is left.
func (s *Sandbox) takeDown(undo *undoStack, launchErr error) {
	// Before anything is killed, so that a successor finishes the job for the same reason.
	why := s.endingOf()
	s.keep(endingEntry, keptEnding{why.reason, why.message})
	s.mu.Lock()
	s.state, s.launchErr, s.endMessage = Ending, launchErr, why.message
	s.lifetime.stop()
	s.mu.Unlock()
	if s.init != nil {
		s.init.Kill(why)
	}
	// Nothing can take a new hold now, and with init dead the old ones are short.
	s.holders.Wait()

	reported := launchErr == nil
	for err := undo.run(s.startStopwatch()); err != nil; err = undo.run(nil) {
		s.manager.log.Error("cannot remove a sandbox; will try again", "sandbox", s.id, "error", err)
		s.mu.Lock()
		s.undoErr = fmt.Errorf("remove sandbox %s: %w", s.id, err)
		s.mu.Unlock()
		if !reported {
			reported = true
			close(s.started)
		}
		s.changed.Raise()
		select {
		case <-s.retry:
		case <-time.After(undoRetry):
		}
	}
	_ = fault.At("end", "nothing runs") // There is nothing to fail, but the supervisor can die.
	groups := s.cgroup
	if groups != nil {
		defer s.manager.reclaiming.Add(-1)
		// Past this many, the owner waits, and its quota stays taken.
		if s.manager.reclaiming.Add(1) > maxReclaiming {
			s.removeCgroups(groups)
			groups = nil
		}
	}
	s.finish()
	if !reported {
		close(s.started)
	}
	if groups != nil {
		runtime.Gosched()
		s.removeCgroups(groups)
	}
}

// removeCgroups usually comes after the caller has its answer, since they are empty and
// take longer to remove than all the rest. What a crash leaves, the next start sweeps.
func (s *Sandbox) removeCgroups(groups *cgroup.Sandbox) {
	for pause := undoRetry / 128; ; pause = min(2*pause, undoRetry) {
		ctx, cancel := context.WithTimeout(context.Background(), undoTimeout)
		err := fault.At("reclaim", "remove the cgroups")
		if err == nil {
			err = groups.Destroy(ctx)
		}
		if cancel(); err == nil {
			return
		}
		s.manager.log.Error("cannot remove a sandbox's cgroups; will try again", "sandbox", s.id, "error", err)
		time.Sleep(pause)
	}
}

func (s *Sandbox) recordLaunch() {
	s.events.Record(events.Event{Type: events.Launched, Message: fmt.Sprintf("launched by uid %d", s.owner.UID)})
	s.manager.log.Debug("launched", "sandbox", s.id, "owner", s.owner.UID, "took", time.Since(s.created))
}

// serve marks the sandbox running, and returns when it is to end.
func (s *Sandbox) serve(cfg *config.Config) {
	s.mu.Lock()
	s.state, s.rules = Running, s.network
	if s.kept(pausedEntry, nil) {
		s.state = Paused
	}
	s.startLifetime()
	s.mu.Unlock()
	// A reload that came during the launch passed this sandbox by.
	if s.manager.Config() != cfg {
		s.setOperator(s.life)
	}
	close(s.started)

	select {
	case <-s.life.Done():
	case <-s.init.Lost():
		s.manager.log.Warn("lost a sandbox's init", "sandbox", s.id, "error", s.init.Err())
		s.end(events.InitDied, s.init.Err().Error())
	}
}

// failLaunch returns the error that the caller is to see.
func (s *Sandbox) failLaunch(err error) error {
	if s.life.Err() != nil {
		return s.notRunning("was ended while it was starting: " + s.endingOf().message)
	}
	if errdefs.ReasonOf(err) == "" {
		s.manager.log.Error("a launch failed", "sandbox", s.id, "owner", s.owner.UID, "error", err)
		err = classifyLaunchError(err)
	}
	s.end(events.LaunchFailed, err.Error())
	return err
}

// stopProcesses returns once nothing runs in the sandbox.
func (s *Sandbox) stopProcesses(ctx context.Context) error {
	if s.init == nil {
		return s.cgroup.Kill(ctx)
	}
	return s.init.Stop()
}

// finish turns the sandbox into a record that holds nothing.
func (s *Sandbox) finish() {
	why := s.endingOf()
	s.events.Record(events.Event{Type: events.Ended, Reason: why.reason, Message: why.message})
	s.manager.log.Debug("ended", "sandbox", s.id, "reason", why.reason)
	s.shelf.Delete(socketEntry)
	s.shelf.Sub(initShelf).Clear()
	s.shelf.Sub(networkShelf).Clear()
	s.shelf.Sub(routesShelf).Clear()
	// Before its name is free, or a successor could find two sandboxes that have it.
	endTime := time.Now()
	if !s.kept(endedEntry, &endTime) {
		s.keep(endedEntry, endTime)
	}
	s.manager.records.retire(s)

	s.mu.Lock()
	s.state, s.endTime, s.undoErr = Ended, endTime, nil
	if s.launchErr != nil {
		s.state = Failed
	}
	if s.cookie != 0 {
		s.manager.namespaces.retire(s.cookie)
	}
	s.parts = parts{}
	s.commands.dropOutput()
	// The values may be secrets, and no command will need them again.
	names := make(map[string]string, len(s.spec.Env))
	for name := range s.spec.Env {
		names[name] = ""
	}
	if s.spec.Env = names; len(names) > 0 {
		s.keepLaunch()
	}
	s.mu.Unlock()
	s.changed.Raise()
}
