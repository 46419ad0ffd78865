package sandbox

import (
	"context"
	"errors"
	"os"
	"path"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/command"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

// Commands returns the commands on record, oldest first.
func (s *Sandbox) Commands() []*command.Command { return s.commands.List() }

// Command returns the command with an id.
func (s *Sandbox) Command(id string) (*command.Command, error) { return s.commands.Find(id) }

// Exec starts a command that is killed if ctx ends first. The caller must call Collect.
func (s *Sandbox) Exec(ctx context.Context, c spec.Command) (*command.Attachment, error) {
	return s.Start(ctx, c, command.StartOptions{})
}

// Start waits out the launch, and then is [command.Table.Start].
func (s *Sandbox) Start(ctx context.Context, c spec.Command, opts command.StartOptions) (*command.Attachment, error) {
	if err := s.WaitStarted(ctx); err != nil {
		return nil, err
	}
	attachment, err := s.commands.Start(ctx, c, opts)
	if errors.Is(err, command.ErrCannotStart) && s.life.Err() != nil {
		return nil, s.hasEnded()
	}
	return attachment, err
}

// KeepLifeline takes over conn, which is uid's, as a lifeline for subject.
func (s *Sandbox) KeepLifeline(uid uint32, subject string, conn *os.File) error {
	release, err := s.manager.TakeDescriptors(uid, 1)
	if err != nil {
		return errors.Join(err, conn.Close())
	}
	return s.lifelines.Keep(uid, subject, conn, release)
}

// admitCommand checks the sandbox's state and its owner's quotas, and holds the sandbox for a command.
func (s *Sandbox) admitCommand(ctx context.Context, c spec.Command) (command.Admission, error) {
	if err := s.checkGrowth(); err != nil {
		return command.Admission{}, err
	}
	release, err := s.holdConfined(ctx)
	if err != nil {
		return command.Admission{}, err
	}
	releaseQuota, err := s.manager.quotas.TakeCommand(s.owner.UID)
	if err != nil {
		release()
		return command.Admission{}, err
	}
	s.git.SyncBeforeCommand(s.life)
	user, dir := s.Account.User(), c.Cwd
	if !c.CwdFromHome || path.IsAbs(dir) {
		dir = s.Resolve(&s.spec, dir)
	}
	return command.Admission{
		Lease: s.lease(s.instance, release, releaseQuota), Owner: stdio.Owner{UID: user.UID, GID: user.GID},
		Program: initmsg.Program{
			Argv: c.Argv, Env: spec.Environment(s.BaseEnvironment(&s.spec, c), s.Env, s.spec.Env, s.secretsEnvironment(), c.Env), Dir: dir, Terminal: c.Terminal != nil, User: c.User,
		},
	}, nil
}

// leaseAdopted holds the sandbox for a command that runs already, and so is counted but never refused.
func (s *Sandbox) leaseAdopted(runner backend.Runner) command.Lease {
	s.holders.Add(1)
	return s.lease(runner, s.holders.Done, s.manager.quotas.ChargeCommand(s.owner.UID))
}

func (s *Sandbox) lease(runner backend.Runner, releaseHold, releaseQuota func()) command.Lease {
	idle := s.markBusy()
	return command.Lease{
		Runner: runner, FlushEvents: func() { s.network.Sync(s.life) },
		SyncGit: func() advice.Message { return s.git.SyncAfterCommand(s.life) },
		Release: func() {
			select {
			case s.commandEnded <- struct{}{}:
			default:
			}
			idle()
			releaseHold()
		}, ReleaseQuota: releaseQuota,
	}
}
