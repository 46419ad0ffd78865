package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/native/nsmount"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/changes"
)

// Changes returns the store of change sets.
func (m *Manager) Changes() *changes.Store { return m.changes.Store }

// openChangeStore takes over the sets that earlier supervisors have kept.
func (m *Manager) openChangeStore(stateDir string, isLive func(id string) bool) (err error) {
	m.changes.Store, err = changes.Open(stateDir, changes.Host{
		Log: m.log, Filter: m.filters.init, SharedRoots: func() []string { return m.Config().SharedRoots },
		PlaceHelper: m.placeHelper, MapRoot: m.mapRoot, FindSandbox: m.findForChanges,
		RestoreDir: m.restoreWork, KeepDir: m.keepWork, RemoveDir: m.removeWork,
	}, isLive)
	if err == nil {
		m.changes.index()
	}
	return err
}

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
		ID: info.ID, Current: info.State < Ended && info.OwnerUID == viewer.UID && info.Spec.Name == ref,
		CopyOnWrite: info.Spec.Workspace.CopyOnWrite, Guarded: info.Spec.IsGuarded(),
	}, nil
}

// forChanges describes the sandbox for a new set. A diskSize of 0 is the operator's choice.
func (b *builder) forChanges(hold []string, diskSize int64) changes.Sandbox {
	return changes.Sandbox{
		Writer: changeWriter{b.Sandbox}, ID: b.id, Name: b.spec.Name, Owner: b.owner.UID, User: account.User(identityOf(b.root.Account)), Hold: hold,
		MakeDir: func(dir string) error { return b.beginWork(dir, diskSize) },
	}
}

// copyOnWriteTree returns a detached overlay of the workspace, whose upper layer
// is a new change set.
func (b *builder) copyOnWriteTree(g openGrant) (*os.File, error) {
	lower, err := b.grantTree(g)
	if err != nil {
		return nil, err
	}
	defer lower.Close()
	b.undo.push("settle the changes", b.settleChanges)
	return b.manager.changes.NewOverlay(b.ctx, b.forChanges(b.flaggedPatterns(g), 0), changes.Overlay{
		Path: g.Source, Source: g.source, Lower: lower, MapUpper: b.changesFence(), SurveyCgroup: b.cgroup.HelperPlacement, Life: b.life,
	})
}

// settleChanges is the undo of copyOnWriteTree.
func (b *builder) settleChanges(ctx context.Context) error {
	// Until init has been reaped, a command may still be writing.
	if err := b.stopProcesses(ctx); err != nil {
		return err
	}
	notice, err := b.manager.changes.EndOverlay(ctx, b.owner, b.id)
	if notice != "" {
		b.notice(notice)
	}
	return err
}

// attachHeld gives the guard the set for one of its trees.
func (b *builder) attachHeld(number int, to nsmount.Target) error {
	t := b.guard.Trees[number]
	size := cmp.Or(min(int64(b.cfg.Disks.Size), changes.MaxHeldBytes), changes.MaxHeldBytes) //nolint:gosec // The config bounds it.
	tree, err := b.manager.changes.HeldTree(b.forChanges(b.guard.Hold, size), changes.Guarded{
		Number: number, IsWorkspace: t.Workspace, Path: t.Named, Directory: t.Directory, Since: time.Unix(0, b.planTime),
	})
	if err != nil {
		if !slices.ContainsFunc(b.Info().Notices, func(notice string) bool { return strings.Contains(notice, "could not be held") }) {
			b.notice(fmt.Sprintf("a write to %s failed, since it could not be held: %v", t.Named, err))
		}
		return errors.Join(unix.ENOSPC, err)
	}
	defer tree.Close()
	return nsmount.Attach(tree, to)
}

// settleHeld tells the owner what the guard has held. Nothing runs in the sandbox any more.
func (b *builder) settleHeld(ctx context.Context) error {
	for _, notice := range b.manager.changes.EndHeld(ctx, b.owner, b.id, b.git.recorded) {
		b.notice(notice)
	}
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

func (s changeWriter) WhileFrozen(ctx context.Context, fn func(context.Context) error) (err error) {
	release, err := s.hold(ctx)
	if err != nil {
		return s.notRunning("is ending; apply again once it has ended")
	}
	defer release()
	s.freezeMu.Lock()
	defer s.freezeMu.Unlock()
	ctx, done := s.bound(ctx)
	defer done()
	if s.Info().State == Running {
		freezing, cancel := context.WithTimeout(ctx, undoTimeout)
		defer cancel()
		defer func() {
			// Not the call's context: a caller who has gone must not leave it frozen.
			thawing, cancel := context.WithTimeout(context.Background(), undoTimeout)
			defer cancel()
			if thawErr := s.cgroup.Thaw(thawing); err == nil && s.life.Err() == nil {
				err = thawErr
			}
		}()
		err = s.cgroup.Freeze(freezing)
	}
	if err == nil {
		err = fn(ctx)
	}
	if err != nil && s.life.Err() != nil {
		return s.notRunning("ended while its changes were being written; apply again for the rest")
	}
	return err
}
