package sandbox

import (
	"errors"
	"path/filepath"

	"github.com/cordon/cordon/internal/sandbox/changes"
	"github.com/cordon/cordon/internal/sandbox/git"
	"github.com/cordon/cordon/internal/sandbox/image"
	"github.com/cordon/cordon/internal/sandbox/kept"
	"github.com/cordon/cordon/internal/sandbox/volume"
	"github.com/cordon/cordon/internal/sandbox/work"
)

// openStores takes over the commits, the changes, the images and the volumes that earlier supervisors have left.
func (m *Manager) openStores(stateDir string, isLive func(id string) bool) error {
	m.work = &work.Dirs{Log: m.log, Place: m.host.PlaceOwnHelper}
	sharedRoots := func() []string { return m.Config().SharedRoots }
	reopen := func(dir string, owner uint32) error { return m.work.Reopen(dir, owner, m.Config().Disks) }
	var errs [3]error
	m.git, errs[0] = git.Open(stateDir, git.Host{
		Log: m.log, SharedRoots: sharedRoots, Filter: m.host.Filters.Helper, CommandFilter: m.host.Filters.Command,
		MapRoot: m.host.RootMap.Apply, PlaceHelper: m.host.PlaceHelper, IsKept: func(id string) bool { return m.kept.Disk(id).IsKept() },
		RestoreWork: m.work.Restore, KeepWork: m.work.Keep, RemoveWork: m.work.Remove, ReopenWork: reopen,
	}, isLive)
	m.changes, errs[1] = changes.Open(stateDir, changes.Host{
		Log: m.log, SharedRoots: sharedRoots, Filter: m.host.Filters.Helper, MapRoot: m.host.RootMap.Apply, PlaceHelper: m.host.PlaceHelper,
		FindSandbox: m.findForChanges, Commits: m.git, RestoreDir: m.work.Restore, KeepDir: m.work.Keep, RemoveDir: m.work.Remove, ReopenDir: reopen,
	}, isLive)
	m.images, errs[2] = image.Open(filepath.Join(stateDir, "images"), m.log)
	if err := errors.Join(errs[:]...); err != nil {
		return err
	}
	m.kept = kept.Open(stateDir, kept.Host{Log: m.log, Config: m.Config, Pool: &m.work.Disks, Images: m.images, PlaceHelper: m.host.PlaceHelper, Transient: m.transient}, isLive)
	m.volumes = volume.Open(stateDir, volume.Host{Log: m.log, Config: m.Config, Pool: &m.work.Disks, RemoveTree: m.work.RemoveTree, KeptUsers: m.kept.UsersOf, Transient: m.transient})
	m.work.Tidy(m.Config().Disks)
	return nil
}

// DescribeDisks says what bounds private git directories and change sets.
func (m *Manager) DescribeDisks() (string, error) { return work.Describe(m.Config().Disks) }
