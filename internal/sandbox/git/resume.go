package git

import (
	"context"
	"path"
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
		return false, errdefs.New(errdefs.InvalidArgument, specField, "the workspace's repositories are not those that the sandbox last had; first hand its commits back with %w, or drop them with %w",
			advice.Call("ExportGit", p.ID), advice.CallWith("ExportGit", p.ID, "discard"))
	}
	if err := p.store.host.ReopenWork(dir, p.Owner.UID); err != nil {
		return false, err
	}
	p.dirs = p.store.newDirs(p.ID, p.Owner, p.Spec.Workspace)
	p.dirs.setRecord(record)
	return true, p.mountRepositories(repositories, true)
}
