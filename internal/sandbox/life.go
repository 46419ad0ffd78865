package sandbox

import (
	"context"
	"fmt"
	"runtime"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/fault"
)

const (
	launchTimeout = 2 * time.Minute
	// maxReclaiming bounds the ended sandboxes whose cgroups have yet to be removed.
	maxReclaiming = 32
)

// live is the sandbox's whole life.
func (s *Sandbox) live(cfg *config.Config, ahead *spare) {
	undo := s.newUndoStack()
	launchErr := s.launch(cfg, ahead, undo)
	if launchErr == nil {
		s.recordLaunch()
		s.serve(cfg)
	} else {
		launchErr = s.failLaunch(launchErr)
	}
	s.takeDown(undo, launchErr)
}

// takeDown is the end of every life. It returns when nothing is left.
func (s *Sandbox) takeDown(undo *undoStack, launchErr error) {
	// The caller of a failed launch waits for the clean-up, but only as a teardown's does.
	reportFailure := sync.OnceFunc(func() {
		if launchErr != nil {
			close(s.started)
		}
	})
	// Before anything is killed, so that a successor finishes the job for the same reason.
	why := s.endingOf()
	if launchErr == nil {
		s.noticeDroppedFiles()
	}
	s.keep(endingEntry, keptEnding{why.reason, why.message})
	s.mu.Lock()
	s.launchErr = launchErr
	s.setInfo(func() { s.state, s.endMessage = Ending, why.message })
	s.lifetime.stop()
	s.mu.Unlock()
	overdue := time.AfterFunc(s.manager.teardownTimeout, func() {
		s.manager.log.Warn("a teardown is overdue, and goes on", "sandbox", s.id, "step", s.teardownStep())
		reportFailure()
	})
	if s.init != nil {
		s.init.Kill(why)
	}
	// Nothing can take a new hold now, and with init dead the old ones are short.
	s.holders.Wait()
	s.undoAll(undo, reportFailure)
	overdue.Stop()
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
	reportFailure()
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
	state := Running
	if s.kept(pausedEntry, nil) {
		state = Paused
	}
	s.setInfo(func() { s.state, s.rules = state, s.network })
	s.startLifetime()
	s.mu.Unlock()
	// A reload that came during the launch passed this sandbox by.
	if s.manager.Config() != cfg {
		s.setOperator(s.life)
	}
	defer s.countPrivateFiles()()
	close(s.started)
	defer s.watchClones()()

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
	s.bucket.Delete(socketEntry)
	s.bucket.Sub(initBucket).Clear()
	s.bucket.Sub(networkBucket).Clear()
	s.bucket.Sub(routesBucket).Clear()
	// Before its name is free, or a successor could find two sandboxes that have it.
	endTime := time.Now()
	if !s.kept(endedEntry, &endTime) {
		s.keep(endedEntry, endTime)
	}
	s.manager.records.retire(s)

	s.mu.Lock()
	state := Ended
	if s.launchErr != nil {
		state = Failed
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
	s.setInfo(func() { s.state, s.endTime, s.undoErr, s.spec.Env = state, endTime, nil, names })
	if len(names) > 0 {
		s.keepLaunch()
	}
	s.mu.Unlock()
	s.changed.Raise()
}
