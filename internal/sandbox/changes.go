package sandbox

import (
	"cmp"
	"context"
	"errors"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/changes"
	"github.com/cordon/cordon/internal/sandbox/disk"
	"github.com/cordon/cordon/internal/sandbox/plan"
	"github.com/cordon/cordon/internal/sandbox/record"
)

func (m *Manager) findForChanges(ctx context.Context, viewer caller.Identity, ref string) (changes.Found, error) {
	s, err := m.Find(viewer, ref)
	if err == nil {
		err = s.WaitStarted(ctx)
	}
	if err != nil {
		return changes.Found{}, err
	}
	info := s.Info()
	return changes.Found{
		ID: info.ID, Current: !info.State.IsOver() && info.OwnerUID == viewer.UID && info.Spec.Name == ref,
		CopyOnWrite: info.Spec.Workspace.CopyOnWrite, Guarded: info.Spec.IsGuarded(),
	}, nil
}

// forChanges describes the sandbox for a new set. A diskSize of 0 is the operator's choice.
func (s *Sandbox) forChanges(cfg *config.Config, hold []string, diskSize int64) changes.Sandbox {
	stored, _ := s.Disk().Record()
	return changes.Sandbox{
		Writer: changeWriter{s}, ID: s.id, Run: stored.Run, Name: s.spec.Name, Owner: s.owner.UID, User: s.Account.User(), Hold: hold,
		MakeDir: func(dir string) error { return s.beginWork(cfg, dir, disk.Limits{Size: diskSize}) },
	}
}

// beginWork makes a directory for the sandbox's commits or changes.
func (s *Sandbox) beginWork(cfg *config.Config, dir string, limits disk.Limits) error {
	notice, err := s.manager.Dirs.Begin(dir, s.owner.UID, cfg.Disks, limits)
	s.notice(notice)
	return err
}

// settleOverlay keeps a copy-on-write workspace's changes, unless there are none.
func (s *Sandbox) settleOverlay(ctx context.Context) error {
	notice, err := s.manager.Changes.EndOverlay(ctx, s.owner, s.id)
	s.notice(notice)
	return err
}

// identify pairs the guard's trees with what a change set needs in order to find their directories again.
func identify(directories plan.Grants, guard *plan.Guard) (trees []record.HostTree, _ error) {
	for i, g := range directories {
		directory, err := changes.Identify(g.File)
		if err != nil {
			return nil, err
		}
		trees = append(trees, record.HostTree{Tree: guard.Trees[i], Named: g.Source, Directory: directory})
	}
	return trees, nil
}

// heldTree returns the store for the files that the guard holds back from s.Trees[n].
func (s *Sandbox) heldTree(cfg *config.Config, n int) (*os.File, error) {
	t := s.Trees[n]
	size := cmp.Or(min(int64(cfg.Disks.Size), changes.MaxHeldBytes), changes.MaxHeldBytes) //nolint:gosec // The config bounds it.
	tree, err := s.manager.Changes.HeldTree(s.forChanges(cfg, s.Hold, size), changes.Guarded{
		Number: n, IsWorkspace: t.Workspace, Path: t.Named, Directory: t.Directory, Since: time.Unix(0, s.PlanTime),
	})
	if err == nil {
		return tree, nil
	}
	const failure = "could not be held"
	if !slices.ContainsFunc(s.Info().Notices, func(notice string) bool { return strings.Contains(notice, failure) }) {
		s.noticef("a write to %s failed, since it %s: %w", t.Named, failure, err)
	}
	return nil, errors.Join(unix.ENOSPC, err)
}

// offerEarlier lets the guard take over the held files that wait for the workspace, if the workload
// can commit there. The launch calls finish once the guard has started, or has failed to.
func (l *launch) offerEarlier(guard *guardmsg.Config) (finish func()) {
	guard.OwnIndex = l.git.HandsBack() && !l.git.InStep()
	n := slices.IndexFunc(l.Trees, func(t record.HostTree) bool { return t.Workspace })
	ownOnly := !l.git.HandsBack() && !guard.SharedGit
	if n < 0 || ownOnly && l.restarted.IsZero() {
		return func() {}
	}
	t := l.Trees[n]
	sets := l.manager.Changes.LockEarlier(l.ctx, l.forChanges(l.cfg, nil, 0), changes.Guarded{Path: t.Named, Directory: t.Directory}, t.Guarded, ownOnly)
	guard.Earlier = sets.Sets
	l.earlier.Store(&sets)
	return func() { l.notice(l.earlier.Swap(nil).Finish(l.ctx, l.owner)...) }
}

// settleHeld tells the owner what the guard has held.
func (s *Sandbox) settleHeld(ctx context.Context) error {
	s.notice(s.manager.Changes.EndHeld(ctx, s.owner, s.id, s.git.HandsBack() && !s.git.InStep())...)
	return nil
}

// changeWriter is a Sandbox as a changes.Writer.
type changeWriter struct{ *Sandbox }

func (s changeWriter) AwaitStable(ctx context.Context) error {
	if err := s.WaitStarted(ctx); err != nil || s.life.Err() == nil {
		return err
	}
	return s.waitGone(ctx)
}

func (s changeWriter) WhileFrozen(ctx context.Context, do func(context.Context) error) error {
	release, err := s.hold(ctx)
	if err != nil {
		return s.notRunning("is ending; apply again once it has ended")
	}
	defer release()
	if err = s.whileFrozen(ctx, do); err != nil && s.life.Err() != nil {
		return s.notRunning("ended while its changes were being written; apply again for the rest")
	}
	return err
}
