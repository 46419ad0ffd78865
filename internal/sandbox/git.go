package sandbox

import (
	"context"
	"os"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/sandbox/git"
)

// laterFiles is the room, in init's set-up message, for the mounts of the git directories
// and the git settings, and for what later steps send.
const laterFiles = 9

func (m *Manager) openGitStore(stateDir string, isLive func(id string) bool) (err error) {
	m.git.Store, err = git.Open(stateDir, git.Host{
		Log: m.log, SharedRoots: func() []string { return m.Config().SharedRoots },
		Filter: m.filters.init, CommandFilter: m.filters.command,
		WorkloadID: WorkloadID, InitID: InitID, MapRoot: m.mapRoot,
		PlaceHelper: m.placeHelper, PathError: pathError,
		RestoreWork: m.restoreWork, KeepWork: m.keepWork, RemoveWork: m.removeWork,
	}, isLive)
	return err
}

func (m *Manager) tidyGit() { m.lives.Go(m.git.Tidy) }

// planGit is the launch step that covers the workspace's git directories, and
// brings in the caller's git settings.
func (b *builder) planGit() error {
	launch := git.Launch{
		ID: b.id, Owner: b.owner, Spec: b.spec, SharedRoots: b.cfg.SharedRoots,
		Account: b.root.Account, AsRoot: b.image.root != nil,
		Hidden: b.guard.Hidden, Redacted: b.redactedNames,
		SpareFiles:  ipc.MaxFiles - len(b.planned) - len(b.forInit) - laterFiles,
		PlaceHelper: b.cgroup.HelperPlacement,
		BeginWork:   func(dir string) error { return b.beginWork(dir, 0) },
		MountGrant: func(g spec.Grant, source *os.File) (*os.File, error) {
			return b.grantTree(openGrant{Grant: g, source: source})
		},
	}
	for _, g := range b.grants {
		launch.Grants = append(launch.Grants, git.Grant{Grant: g.Grant, File: g.source, Info: g.info})
	}
	for _, m := range b.planned {
		launch.Mounted = append(launch.Mounted, m.Target)
	}
	dirs, plan, err := b.manager.git.Prepare(b.ctx, launch)
	if dirs != nil {
		b.git = gitParts{dirs: dirs, recorded: dirs.HandsBack()}
		b.undo.push("put away the git directories", b.finishGit)
	}
	b.noticeEach(plan.Notices)
	for _, m := range plan.Mounts {
		b.plan(m.Mount, m.File)
	}
	b.root.Account.HomeFiles, b.root.Env = plan.HomeFiles, plan.Env
	b.guard.Hold = append(b.guard.Hold, plan.Obeyed...)
	b.guardConfig.GitDirs = append(b.guardConfig.GitDirs, plan.GitDirs...)
	return err
}

func (b *builder) pinGit() error {
	notices, err := b.gitDirs().Pin(b.ctx)
	b.noticeEach(notices)
	return err
}

func (s *Sandbox) watchClones() (stop func()) { return s.gitDirs().WatchClones(s.life) }

// finishGit undoes planGit and pinGit.
func (s *Sandbox) finishGit(ctx context.Context) error {
	// Nothing may write to the git directories while they are exported and removed.
	if err := s.stopProcesses(ctx); err != nil {
		return err
	}
	notices, err := s.gitDirs().Finish(ctx, s.launchError() != nil)
	s.git.recorded = s.gitDirs().HandsBack()
	s.noticeEach(notices)
	return err
}

func (s *Sandbox) noticeEach(notices []string) {
	for _, text := range notices {
		s.notice(text)
	}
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
		if id, err := m.git.Find(who.UID, ref, minIDPrefix); id != "" || err != nil {
			return id, err
		}
	}
	switch {
	case err != nil:
		return "", err
	case s.owner.UID != who.UID:
		return "", errdefs.New(errdefs.PermissionDenied, "sandbox", "only its owner, uid %d, may have the commits of sandbox %s", s.owner.UID, s.id)
	case s.spec.Workspace.Git != spec.GitPrivate:
		return "", errdefs.New(errdefs.InvalidArgument, "sandbox", "sandbox %s was not launched with --git private, so it has no commits of its own", s.id)
	}
	return s.id, s.WaitStarted(ctx)
}
