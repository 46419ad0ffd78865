package git

import (
	"cmp"
	"context"
	"errors"
	"path"
	"path/filepath"
	"slices"

	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

// scratchBytes bounds the git directories that are made only to learn the rest of a view.
const scratchBytes = 1 << 30

// resumeDirs gives a kept sandbox the git directories that its last run has left, if it has.
func (p *planner) resumeDirs(ctx context.Context) (resumed bool, _ error) {
	dir := p.store.dirOf(p.Owner.UID, p.ID)
	unlock, err := p.store.lock(ctx, dir)
	if err != nil {
		return false, err
	}
	defer unlock()
	if !hasRecord(dir) {
		return false, nil
	}
	record, err := readRecord(dir)
	if err != nil {
		return false, err
	}
	scratch := make(ipc.Files, 2)
	defer ipc.CloseAll(scratch)
	for i := range scratch {
		if scratch[i], err = detached.Scratch(scratchBytes, p.Account); err != nil {
			return false, err
		}
	}
	repositories, err := p.prepareView(ctx, scratch[0], scratch[1])
	if err != nil {
		return false, err
	}
	if !slices.EqualFunc(repositories, record.Repositories, func(now gitmsg.Repository, before hostRepository) bool {
		return path.Join(p.Spec.Workspace.Source, now.Worktree) == before.Worktree && p.opened[now.Common].Resolved == before.Common.Resolved
	}) {
		return false, errdefs.New(errdefs.InvalidArgument, specField, "the workspace's repositories are not those that the sandbox last had; hand its commits back with %w, if you want them, and then drop its git directories with %w",
			advice.Call("ExportGit", p.ID), advice.CallWith("ExportGit", p.ID, "discard"))
	}
	if err := p.store.host.ReopenWork(dir, p.Owner.UID); err != nil {
		return false, err
	}
	p.dirs = p.store.newDirs(p.ID, p.Owner, p.Spec.Workspace)
	p.dirs.setRecord(record)
	p.dirs.resumed = true
	return true, p.mountRepositories(repositories, true)
}

// resumes reports whether dir is the private directory of a kept sandbox, which lasts until the teardown.
// One that is kept in step lasts only while the host lacks some of its work.
func (s *Store) resumes(dir string) bool {
	if !s.host.IsKept(filepath.Base(dir)) {
		return false
	}
	record, err := readRecord(dir)
	return err == nil && !record.Sync
}

// hasEnded reports whether no sandbox writes to dir, now or later.
func (s *Store) hasEnded(dir string) bool { return !s.isLive(dir) && !s.resumes(dir) }

// FinishStopped is Dirs.Finish for a stopped sandbox that has been torn down. Commits that cannot be handed back stay in the store.
func (s *Store) FinishStopped(ctx context.Context, owner uint32, id string) []advice.Message {
	dir := s.dirOf(owner, id)
	if !hasRecord(dir) || s.Waits(owner, id) {
		return nil
	}
	ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), teardownTimeout)
	defer cancel()
	// The caller may be an admin, and after a reboot nothing else has the owner's groups.
	who, err := readOwner(dir)
	if who == nil {
		return []advice.Message{advice.Sprintf("%w", keptError(dir, cmp.Or(err, errors.New("its owner's groups are not known"))))}
	}
	report, err := s.export(ctx, *who, id, gitmsg.Export)
	if err != nil {
		return []advice.Message{advice.Sprintf("%w", err)}
	}
	return report.Notices
}
