package sandbox

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"time"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/fault"
	"github.com/cordon/cordon/internal/sandbox/command"
	"github.com/cordon/cordon/internal/sandbox/quota"
	"github.com/cordon/cordon/internal/sandbox/record"
)

// adoptTimeout bounds the adoption of one sandbox. Past it, the sandbox is torn down.
const adoptTimeout = 30 * time.Second

// load returns the sandbox that a bucket describes, with none of its parts.
func (m *Manager) load(id string) (*Sandbox, error) {
	bucket := m.host.Keeper.Bucket(id)
	stored, err := record.Load(bucket)
	if err != nil {
		return nil, err
	}
	asked, made, now := stored.Request, stored.Launched, stored.Status
	opts := LaunchOptions{RequestID: asked.RequestID}
	copy(opts.Fingerprint[:], asked.Fingerprint)
	s := newSandbox(m, id, asked.Owner, asked.Spec, opts)
	s.created, s.restarted, s.status, s.Launched = asked.Created, asked.Restarted, now, made

	why := now.Ending
	if stored.WasLaunched {
		s.setAccount(made.Account)
	} else if why == nil || why.Reason != events.NotAdopted {
		if why == nil {
			why = &record.Ending{Reason: events.LaunchFailed, Message: "the supervisor stopped during the launch"}
		}
		if now.Ended.IsZero() {
			// Its client has had no answer, and a retry is to launch afresh.
			s.options = LaunchOptions{}
			s.saveRequest()
		}
		s.launchErr = errdefs.New(errdefs.LaunchFailed, "", "%w", why.Unwrap())
	}
	if why != nil {
		s.cancel(why)
	}
	if err := s.lifelines.Adopt(func(uid uint32) func() { return m.quotas.ChargeDescriptors(uid, 1) }); err != nil {
		s.log.Error("cannot adopt a client's lifeline", "error", err)
	}
	return s, nil
}

// restoreParts takes over what a loaded sandbox holds in the Manager's tables and on
// disk. It comes before the API is served, so that nothing else is given those things.
// A sandbox that cannot be adopted is then torn down like any other.
func (s *Sandbox) restoreParts(cfg *config.Config) {
	m := s.manager
	s.adopted = true
	s.lifetime.AwaitClient(s.lifelines, m.returnGrace)
	s.releaseDescriptors = m.quotas.ChargeDescriptors(s.owner.UID, quota.SandboxDescriptors(&s.spec))
	if s.NetnsCookie != 0 {
		m.namespaces.Add(s.NetnsCookie)
	}
	if disk := s.Disk(); disk != nil && s.Image != "" {
		_ = disk.SetImage(s.spec.Image, s.Image) // If the image is missing, the next snapshot says so.
	} else if s.Image != "" {
		s.image = m.Images.Hold(s.owner.UID, s.Image)
	}
	s.volumes().Hold()
	m.Changes.Adopt(s.id, changeWriter{s})
	s.hasOverlay, s.git = s.spec.Workspace.CopyOnWrite, m.Commits.Adopt(s.id, s.owner, s.spec.Workspace)
	var err error
	if s.instance, err = m.backend.Restore(s.id, s.forBackend(cfg)); err != nil {
		s.failAdoption(fmt.Errorf("read what was kept of it: %w", err))
	}
}

// resume is the rest of the life of a sandbox that an earlier supervisor launched.
func (s *Sandbox) resume(cfg *config.Config, slots quota.Turns) {
	if record.Launches.Exists(s.bucket) {
		done := slots.Take(slotTime)
		s.adopt(cfg)
		done()
	}
	if s.life.Err() == nil {
		s.network.Serve()
		s.setOperator(s.life)
	}
	if s.life.Err() == nil {
		if s.events.Last().Sequence == 0 {
			s.recordLaunch()
		}
		s.events.Record(events.Event{Type: events.Adopted, Message: "a new supervisor has taken over"})
		s.serve(cfg)
	} else if s.launchErr == nil {
		// Unlike a failed launch, it frees no name that a client is about to use
		// again, so nobody need wait for its teardown.
		s.mu.Lock()
		s.state = Ending
		s.mu.Unlock()
		close(s.started)
	}
	s.runTeardown(s.launchErr)
}

// adopt takes over the sandbox's network, instance and commands. It ends the sandbox
// if that cannot be made to run as it did.
func (s *Sandbox) adopt(cfg *config.Config) {
	ctx, cancel := context.WithTimeout(context.Background(), adoptTimeout)
	defer cancel()
	// This ends any wait for a child that does not answer.
	instance := s.instance
	defer context.AfterFunc(ctx, func() {
		s.end(events.NotAdopted, fmt.Sprintf("the next supervisor could not adopt it within %v", adoptTimeout))
		_ = instance.KillAll(ctx)
	})()
	commands, loadErr := s.commands.Load()
	recalled := false
	ifRunning := func(do func() error) func() error {
		return func() error {
			select {
			case <-s.life.Done():
				return nil
			default:
				return do()
			}
		}
	}
	err := fault.Run("adoption", []fault.Step{
		{Name: "settle the saved memory", Do: func() error { return s.Disk().SettleMemory(s.life.Err() != nil && s.whyEnding().Suspended) }},
		{Name: "adopt the broker's socket", Do: s.adoptBrokerSocket},
		// Even a sandbox that has died since has counters to be read.
		{Name: "adopt the network", Do: func() error { return s.adoptNetwork(cfg) }},
		{Name: "adopt init", Do: func() error { return s.adoptInstance(ctx) }},
		// The operator's floor may have gained a rule with a path.
		{Name: "renew the certificate authority", Do: ifRunning(func() error { return s.network.Certify() })},
		{Name: "restore the pause", Do: ifRunning(func() error { return s.restorePause(ctx) })},
		{Name: "read the commands' records", Do: func() error { return loadErr }},
		{Name: "adopt the commands", Do: ifRunning(func() error {
			err := commands.Recall(ctx, instance)
			recalled = err == nil
			return err
		})},
	})
	if err != nil {
		s.failAdoption(err)
	}
	if recalled {
		commands.Resume(s.manager.returnGrace, func() command.Lease { return s.leaseAdopted(instance) })
		return
	}
	// The commands are about to be reported killed, and there may be no init to do it.
	// Calls wait for this, so a process that is stuck is left to the teardown.
	brief, cancel := context.WithTimeout(ctx, slotTime)
	defer cancel()
	_ = instance.KillAll(brief)
	s.resumeEnded(commands)
}

// resumeEnded lists the commands of a sandbox that has no processes any more.
func (s *Sandbox) resumeEnded(commands *command.Saved) {
	commands.Fail(errors.New("the sandbox has ended: " + s.whyEnding().Message))
	commands.Resume(s.manager.returnGrace, func() command.Lease { return s.leaseAdopted(nil) })
}

func (s *Sandbox) failAdoption(err error) {
	if s.life.Err() == nil {
		s.log.Error("cannot adopt a sandbox", "error", err)
	}
	s.end(events.NotAdopted, "the next supervisor could not "+err.Error())
}

func (s *Sandbox) adoptBrokerSocket() error {
	path, hasSocket := s.spec.BrokerSocket()
	if !hasSocket || s.status.Counters != nil {
		return nil
	}
	files, err := s.bucket.Get(record.SocketEntry, nil)
	if err == nil {
		s.broker = s.owner.SocketIn(files[0], filepath.Base(path))
	}
	return err
}

func (s *Sandbox) adoptInstance(ctx context.Context) error {
	err := s.instance.Adopt(ctx, s.network)
	if errors.Is(err, backend.ErrDied) {
		s.end(events.InitDied, err.Error())
		return nil
	}
	return err
}

// restorePause also thaws a sandbox that was frozen only while its changes were applied.
func (s *Sandbox) restorePause(ctx context.Context) error {
	if s.status.Paused {
		return s.instance.Freeze(ctx)
	}
	return s.instance.Thaw(ctx)
}
