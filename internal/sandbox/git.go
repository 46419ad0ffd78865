package sandbox

import (
	"context"
	"os"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/sandbox/git"
	"github.com/cordon/cordon/internal/sandbox/registry"
	"github.com/cordon/cordon/internal/sandbox/routes"
	"github.com/cordon/cordon/internal/sandbox/work"
)

// otherFiles is the room, in init's set-up message, for the descriptors that are neither
// in a plan's mounts so far nor a repository's.
const otherFiles = 12

// prepareGit covers the workspace's git directories and brings in the caller's git
// settings. It adds the mounts for that to root, and returns the rest of git's plan.
func (l *launch) prepareGit(in inputs, root *backend.Plan) (added git.Plan, err error) {
	launch := git.Launch{
		ID: l.id, Owner: l.owner, Spec: l.spec, Grants: in.grants, SharedRoots: l.cfg.SharedRoots,
		Account: l.Account, AsRoot: l.spec.Image != nil && l.spec.Image.Root,
		Hidden: l.Hidden, Hold: l.Hold, Redacted: func() []string { return routes.FilesWithSecrets(l.request, in.routes) },
		SpareFiles:  ipc.MaxFiles - len(root.Mounts) - otherFiles,
		PlaceHelper: l.instance.HelperPlacement,
		BeginWork:   func(dir string) error { return l.beginWork(l.cfg, dir, work.GitLimits(l.spec.Workspace.Git)) },
		MountGrant:  func(g spec.Grant, source *os.File) (*os.File, error) { return l.instance.GrantTree(source, g) },
	}
	if root.Journal != nil {
		launch.Journal = l.spec.Workspace.Journal
	}
	for _, m := range root.Mounts {
		launch.Mounted = append(launch.Mounted, m.Target)
	}
	l.git, added, err = l.manager.git.Prepare(l.ctx, launch)
	l.notice(added.Notices...)
	root.Mounts = append(root.Mounts, added.Mounts...)
	return added, err
}

// finishGit hands the sandbox's commits back, and removes its git directories.
func (s *Sandbox) finishGit(ctx context.Context) error {
	notices, err := s.git.Finish(ctx, s.launchError() != nil)
	s.notice(notices...)
	return err
}

// ExportGit hands back the new commits of one of who's sandboxes, which may be
// running, or may have ended under an earlier supervisor.
func (m *Manager) ExportGit(ctx context.Context, who caller.Identity, ref string) (git.Report, error) {
	id, err := m.findCommits(ctx, who, ref)
	if err != nil {
		return git.Report{}, err
	}
	return m.git.Export(ctx, who, id)
}

// DiscardGit drops the kept commits of one of who's ended sandboxes.
func (m *Manager) DiscardGit(ctx context.Context, who caller.Identity, ref string) (git.Report, error) {
	id, err := m.findCommits(ctx, who, ref)
	if err != nil {
		return git.Report{}, err
	}
	return m.git.Discard(ctx, who, id)
}

// findCommits returns the id of the sandbox that ref names, if who may have its commits.
func (m *Manager) findCommits(ctx context.Context, who caller.Identity, ref string) (string, error) {
	s, err := m.Find(who, ref)
	if errdefs.ReasonOf(err) == errdefs.SandboxNotFound {
		if id, err := m.git.Find(who.UID, ref, registry.MinIDPrefix); id != "" || err != nil {
			return id, err
		}
	}
	switch {
	case err != nil:
		return "", err
	case s.owner.UID != who.UID:
		return "", errdefs.New(errdefs.PermissionDenied, "sandbox", "only its owner, uid %d, may have the commits of sandbox %s", s.owner.UID, s.id)
	case !s.spec.Workspace.Git.Commits():
		return "", errdefs.New(errdefs.InvalidArgument, "sandbox", "sandbox %s was not launched with %w, so it has no commits of its own", s.id, work.PrivateGit)
	}
	return s.id, s.WaitStarted(ctx)
}
