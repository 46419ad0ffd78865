package sandbox

import (
	"cmp"
	"fmt"
	"time"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/route"
	"github.com/cordon/cordon/internal/sandbox/host"
	"github.com/cordon/cordon/internal/sandbox/plan"
	"github.com/cordon/cordon/internal/sandbox/record"
)

// run is the whole life of a sandbox that this supervisor launches.
func (s *Sandbox) run(cfg *config.Config, secrets []route.Secret, origin Origin) {
	err := origin.memory.Explain(s.launch(cfg, secrets, origin))
	origin.memory = nil // It has the output of commands.
	if err == nil {
		s.network.Serve()
		s.recordLaunch()
		s.serve(cfg)
	} else {
		err = s.failLaunch(err)
	}
	s.runTeardown(err)
}

func (s *Sandbox) recordLaunch() {
	if s.restarted.IsZero() {
		s.events.Record(events.Event{Type: events.Launched, Message: fmt.Sprintf("launched by uid %d", s.owner.UID)})
	} else {
		s.events.Record(events.Event{Type: events.Started, Message: "started again"})
	}
	s.log.Debug("launched", "owner", s.owner.UID, "took", time.Since(s.created))
}

// failLaunch ends the sandbox, and returns the error that the caller is to see.
func (s *Sandbox) failLaunch(err error) error {
	if s.life.Err() != nil {
		return s.notRunning("was ended while it was starting: %w", s.whyEnding())
	}
	if errdefs.ReasonOf(err) == "" {
		s.log.Error("a launch failed", "owner", s.owner.UID, "error", err)
		err = host.ClassifyLaunch(err)
	}
	s.cancel(&record.Ending{Reason: events.LaunchFailed, Message: err.Error(), Advice: advice.Of(err)})
	return err
}

// serve marks the sandbox running, and returns when it is to end. cfg is the config
// that its network has been given.
func (s *Sandbox) serve(cfg *config.Config) {
	s.files = s.openFiles()
	s.mu.Lock()
	if s.state, s.rules = Running, s.network; s.status.Paused {
		s.state = Paused
	}
	idleSince := s.status.IdleSince
	s.mu.Unlock()
	s.lifetime.Start(cmp.Or(s.restarted, s.created), idleSince)
	// A reload that came during the launch passed this sandbox by.
	if s.manager.Config() != cfg {
		s.setOperator(s.life)
	}
	close(s.started)
	defer s.git.WatchClones(s.life)()
	defer s.git.Follow(s.life)()
	defer s.Disk().FollowCounters(s.life, s.commandEnded, s.network.Counters)()

	select {
	case <-s.life.Done():
	case why := <-s.stopAsked:
		s.stopGently(why)
	case <-s.instance.Lost():
		s.log.Warn("lost a sandbox's init", "error", s.instance.Err())
		s.end(events.InitDied, s.instance.Err().Error())
	}
}

// noticeDroppedFiles names what commands have left in a private workspace, which is about to go.
func (s *Sandbox) noticeDroppedFiles() {
	if target := s.spec.Workspace.Target; s.spec.DropsWorkspace() && !s.spec.Keep {
		s.notice(plan.DroppedNotice(target, s.instance.NewFiles(target, plan.DroppedShown)))
	}
}

// finish turns the sandbox into a record that holds nothing.
func (s *Sandbox) finish() {
	s.bucket.Delete(record.SocketEntry)
	s.bucket.Sub(record.NetworkBucket).Clear()
	s.bucket.Sub(record.RoutesBucket).Clear()
	if s.NetnsCookie != 0 {
		s.manager.namespaces.Retire(s.NetnsCookie)
	}
	s.parts = parts{}
	s.commands.Close()

	// No command will need the values again.
	s.mu.Lock()
	s.spec.ForgetValues()
	s.mu.Unlock()
	if len(s.spec.Env)+len(s.spec.Secrets) > 0 {
		s.saveRequest()
	}
	s.retire()
}

// retire records that the sandbox has stopped or ended, and tells those who wait for that.
func (s *Sandbox) retire() {
	state, event := Ended, events.Ended
	if s.Disk().IsKept() {
		state, event = Stopped, events.Stopped
	} else if s.launchError() != nil {
		state = Failed
	}
	// Before its name is free, or a successor could find two sandboxes that have it.
	s.updateStatus(func(st *record.Status) {
		if why := s.why(); st.Ended.IsZero() || event == events.Ended {
			s.events.Record(events.Event{Type: event, Reason: why.Reason, Message: why.Message, Advice: why.Advice})
			s.log.Debug("ended", "reason", why.Reason)
		}
		st.Ended = cmp.Or(st.Ended, time.Now())
	})
	if state == Stopped {
		s.manager.records.Stop(s.id)
	} else {
		s.manager.records.Retire(s.id, s.manager.quotas.EndedBytes())
	}
	s.bucket.Sync()
	s.mu.Lock()
	s.state = state
	s.mu.Unlock()
	if s.lifetime.Stop(); state == Stopped {
		s.lifetime.WatchEndTime()
	}
	s.teardown.Finish()
}
