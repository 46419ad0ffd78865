package sandbox

import (
	"context"
	"os"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/sandbox/git"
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
		Run: l.origin.Record.Run, Account: l.Account, AsRoot: l.spec.Image != nil && l.spec.Image.Root,
		Hidden: l.Hidden, Hold: l.Hold, Redacted: func() []string { return routes.FilesWithSecrets(l.request, in.Routes) },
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
	l.git, added, err = l.manager.Commits.Prepare(l.ctx, launch)
	l.notice(added.Notices...)
	root.Mounts = append(root.Mounts, added.Mounts...)
	return added, err
}

// finishGit hands the sandbox's commits back, and removes its git directories.
func (s *Sandbox) finishGit(ctx context.Context) error {
	// After a start that has failed, the directories may still have the work of an earlier run.
	notices, err := s.git.Finish(ctx, s.launchError() != nil && s.restarted.IsZero(), s.whyEnding().Reason == events.TornDown)
	s.notice(notices...)
	return err
}
