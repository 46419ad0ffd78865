package sandbox

import (
	"context"
	"errors"
	"fmt"
	"path/filepath"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/child/gitview"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
)

// An export gets little time at a sandbox's end, where it holds up the teardown,
// and plenty when it is asked for.
const (
	gitTeardownTimeout = 20 * time.Second
	gitExportTimeout   = 30 * time.Minute
	gitTidyTimeout     = 10 * time.Second
)

// GitExport is what the host's repositories have of a sandbox's.
type GitExport struct {
	SandboxID    string
	Repositories []GitArrival
	// Notices tell the user what arrived, and how to merge it.
	Notices []string
}

// GitArrival is what one repository has.
type GitArrival struct {
	// Worktree is its path on the host.
	Worktree string
	*gitview.Arrival
	// superproject is the worktree above a submodule that was cloned in the sandbox.
	superproject string
}

// finishGit is the undo of planGit. Commits that cannot be handed back are kept,
// and the teardown goes on.
func (s *Sandbox) finishGit(ctx context.Context) error {
	// Nothing may write to what is read for the last time, and then removed.
	if err := s.stopProcesses(ctx); err != nil {
		return err
	}
	store, dir := &s.manager.git, s.git.dir
	defer store.retire(dir)
	if !s.git.recorded {
		return s.manager.removeGitDir(dir)
	}
	ctx, cancel := context.WithTimeoutCause(ctx, gitTeardownTimeout, errors.New("it takes longer than a teardown waits"))
	defer cancel()
	unlock, err := store.lock(ctx, dir)
	if err == nil {
		defer unlock()
		var export GitExport
		if s.launchError() != nil {
			export = s.manager.unpinGit(ctx, s.owner, dir)
		} else {
			export, err = s.manager.runGit(ctx, s.owner, dir, gitview.Export, true)
		}
		for _, text := range export.Notices {
			s.notice(text)
		}
	}
	if err != nil {
		s.manager.log.Warn("kept a sandbox's commits", "sandbox", s.id, "owner", s.owner.UID, "dir", dir, "error", err)
		s.notice(keptError(dir, err).Error())
		return nil
	}
	s.git.recorded = false
	return s.manager.removeGitDir(dir)
}

func keptError(dir string, err error) error {
	var first string
	if moved, ok := errors.AsType[movedError](err); ok {
		first = fmt.Sprintf("move the repository back to %.1000s and ", moved.path)
	}
	// The cause is cut short, for the sake of the header that carries the error.
	return errdefs.New(errdefs.ExportFailed, "", "commits could not be handed back (%.2000s); they are kept in %s: "+
		"%stry again with `supctl git export %s`, or drop them with `supctl git discard %[4]s`", err.Error(), dir, first, filepath.Base(dir))
}

// ExportGit hands back the new commits of one of who's sandboxes, which may be
// running, or may have ended under an earlier supervisor.
func (m *Manager) ExportGit(ctx context.Context, who caller.Identity, ref string) (GitExport, error) {
	dir, unlock, err := m.lockGit(ctx, who, ref)
	if err != nil {
		return GitExport{}, err
	}
	defer unlock()
	if err := context.Cause(m.git.open); err != nil {
		return GitExport{}, err
	}
	// Before the export, which misses whatever is committed after it has begun.
	ended := !m.git.isLive(dir)
	export := GitExport{SandboxID: filepath.Base(dir)}
	if hasGitRecord(dir) {
		ctx, cancel := context.WithTimeout(ctx, gitExportTimeout)
		defer cancel()
		defer context.AfterFunc(m.git.open, cancel)()
		if export, err = m.runGit(ctx, who, dir, gitview.Export, ended); err != nil {
			if len(export.Notices) > 0 {
				err = fmt.Errorf("%w; but %.500s", err, export.Notices[0])
			}
			return GitExport{}, keptError(dir, err)
		}
		if ended {
			err = m.removeGitDir(dir)
		}
	}
	if len(export.Notices) == 0 {
		export.Notices = []string{"sandbox " + export.SandboxID + " has no commits left to hand back"}
	}
	return export, err
}

// DiscardGit drops the commits that are kept of one of who's ended sandboxes.
func (m *Manager) DiscardGit(ctx context.Context, who caller.Identity, ref string) (GitExport, error) {
	dir, unlock, err := m.lockGit(ctx, who, ref)
	if err != nil {
		return GitExport{}, err
	}
	defer unlock()
	id := filepath.Base(dir)
	if m.git.isLive(dir) {
		return GitExport{}, errdefs.New(errdefs.InvalidArgument, "discard", "sandbox %s is still using its git directory; tear it down first", id)
	}
	export := GitExport{SandboxID: id}
	if hasGitRecord(dir) {
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), gitTeardownTimeout)
		defer cancel()
		export = m.unpinGit(ctx, who, dir)
	}
	return export, m.removeGitDir(dir)
}

// lockGit locks the place in the store of the sandbox that ref names.
func (m *Manager) lockGit(ctx context.Context, who caller.Identity, ref string) (dir string, unlock func(), err error) {
	s, err := m.Find(who, ref)
	var id string
	switch {
	case errdefs.ReasonOf(err) == errdefs.SandboxNotFound:
		id, err = m.findKept(who, ref, err)
	case err != nil:
	case s.owner.UID != who.UID:
		err = errdefs.New(errdefs.PermissionDenied, "sandbox", "only its owner, uid %d, may have the commits of sandbox %s", s.owner.UID, s.id)
	case s.spec.Workspace.Git != spec.GitPrivate:
		err = errdefs.New(errdefs.InvalidArgument, "sandbox", "sandbox %s was not launched with --git private, so it has no commits of its own", s.id)
	default:
		id, err = s.id, s.WaitStarted(ctx)
	}
	if err != nil {
		return "", nil, err
	}
	dir = filepath.Join(m.git.ownerDir(who.UID), id)
	unlock, err = m.git.lock(ctx, dir)
	return dir, unlock, err
}

// findKept looks among the sandboxes of which only the commits are left.
func (m *Manager) findKept(who caller.Identity, ref string, notFound error) (string, error) {
	var matches []string
	kept := m.git.kept(who.UID)
	for _, id := range kept {
		record, _ := readGitRecord(filepath.Join(m.git.ownerDir(who.UID), id)) // Its id still finds it.
		if record.Name == ref || len(ref) >= minIDPrefix && strings.HasPrefix(id, ref) {
			matches = append(matches, id)
		}
	}
	switch {
	case len(matches) == 1:
		return matches[0], nil
	case len(matches) > 1:
		return "", errdefs.New(errdefs.InvalidArgument, "sandbox", "%q matches %s; give a whole id", ref, strings.Join(matches, ", "))
	case len(kept) > 0:
		return "", errdefs.New(errdefs.SandboxNotFound, "sandbox", "there is no sandbox %.80q; commits are kept of %s", ref, strings.Join(kept, ", "))
	}
	return "", notFound
}
