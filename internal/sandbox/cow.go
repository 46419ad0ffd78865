package sandbox

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"sync"
	"time"

	"github.com/cordon/cordon/internal/child/cow"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
)

// settleTimeout bounds how long a teardown looks for changes. After it they are kept unseen.
const settleTimeout = 10 * time.Second

type cowParts struct {
	set *changeSet
	// stopSurvey returns once the survey's helper has gone.
	stopSurvey func()
}

// copyOnWriteTree returns a detached overlay of the workspace, whose upper layer
// is a new change set.
func (b *builder) copyOnWriteTree(g openGrant) (*os.File, error) {
	store := &b.manager.changes
	if err := store.admit(b.owner.UID); err != nil {
		return nil, err
	}
	directory, err := cow.Identify(g.source)
	if err != nil {
		return nil, err
	}
	lower, err := b.grantTree(g)
	if err != nil {
		return nil, err
	}
	defer lower.Close()

	user := identityOf(b.root.Account)
	b.undo.push("settle the changes", b.settleChanges)
	dir := filepath.Join(store.dir, b.id)
	if err := b.beginWork(dir, 0); err != nil {
		return nil, err
	}
	stored, err := cow.Create(dir, cow.Record{
		ID: b.id, Name: b.spec.Name, OwnerUID: b.owner.UID, UID: user.UID, GID: user.GID, Workspace: g.Source, Directory: directory,
		Hold: b.flaggedPatterns(g),
	})
	if err != nil {
		return nil, err
	}
	b.cow.set = store.add(stored, b.Sandbox)
	awaitSurvey, err := b.startSurvey(g)
	if err != nil {
		return nil, err
	}
	overlay, err := stored.Mount(lower, user, b.changesFence())
	if classified, ok := errors.AsType[*errdefs.Error](err); ok {
		classified.Field = spec.WorkspaceField + ".copy_on_write"
	}
	if err == nil {
		awaitSurvey()
	}
	return overlay, err
}

// startSurvey has the workspace's names noted in the background, so that a launch
// does not take longer for a large one. await waits for the first of them.
func (b *builder) startSurvey(g openGrant) (await func(), err error) {
	access, err := b.manager.changeAccess(g.source, identityOf(b.root.Account))
	if err != nil {
		return nil, err
	}
	placement, err := b.cgroup.HelperPlacement()
	if err != nil {
		return nil, errors.Join(err, access.Workspace.Close())
	}
	access.CgroupDir, access.CgroupTasks = placement.Dir, placement.Tasks
	set, log := b.cow.set, b.manager.log
	// Nobody else can have the turn: they wait for the launch first.
	set.turn <- struct{}{}
	ctx, cancel := context.WithCancel(b.life)
	begun, begin := context.WithCancel(b.ctx)
	var running sync.WaitGroup
	running.Go(func() {
		defer begin()
		defer set.release()
		defer access.Workspace.Close()
		defer placement.Close()
		if err := set.Survey(ctx, access, begin); err != nil && ctx.Err() == nil {
			// What it has missed is taken for a conflict when in doubt.
			log.Warn("cannot survey a workspace", "sandbox", set.ID, "error", err)
		}
	})
	b.cow.stopSurvey = func() {
		cancel()
		running.Wait()
	}
	return func() { <-begun.Done() }, nil
}

// settleChanges removes the set if it is certainly empty, and otherwise hands it
// to the store and tells the owner.
func (b *builder) settleChanges(ctx context.Context) error {
	m, set := b.manager, b.cow.set
	dir := filepath.Join(m.changes.dir, b.id)
	if set == nil {
		return m.removeWork(dir)
	}
	if b.cow.stopSurvey != nil {
		b.cow.stopSurvey()
	}
	// Until init has been reaped, a command may still be writing.
	if err := b.stopProcesses(ctx); err != nil {
		return err
	}
	ctx, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	count, err := 0, set.acquire(ctx)
	if err == nil {
		defer set.release()
		if !cow.DropIfUntouched(dir) {
			err = m.withAccess(b.owner, set, func(access cow.Access) (err error) {
				count, err = set.Count(ctx, access)
				return err
			})
		}
	}
	set.live.Store(nil)
	what := fmt.Sprintf("%d changes to %s are", count, set.Workspace)
	switch {
	case err != nil:
		m.log.Debug("cannot count a sandbox's changes", "sandbox", b.id, "error", err)
		what = fmt.Sprintf("any changes to %s are", set.Workspace)
	case count == 0:
		return m.dropChanges(set)
	case count == 1:
		what = fmt.Sprintf("1 change to %s is", set.Workspace)
	}
	m.keepWork(dir)
	b.notice(keptChanges(what, b.id))
	return nil
}

func keptChanges(what, id string) string {
	return fmt.Sprintf("%s kept: review with `supctl diff %[2]s`, then `supctl apply %[2]s` or `supctl discard %[2]s`", what, id)
}

// whileFrozen runs fn while none of the sandbox's commands can. Its context ends
// with the sandbox. It returns errEnded, without running fn, if that has come.
func (s *Sandbox) whileFrozen(ctx context.Context, fn func(context.Context) error) (err error) {
	release, err := s.hold(ctx)
	if err != nil {
		return errEnded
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

var errEnded = errors.New("the sandbox has ended")
