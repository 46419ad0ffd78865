// Package stores opens all that outlives a sandbox in the state directory. It runs in the supervisor, as root.
package stores

import (
	"context"
	"errors"
	"path/filepath"

	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/changes"
	"github.com/cordon/cordon/internal/sandbox/git"
	"github.com/cordon/cordon/internal/sandbox/host"
	"github.com/cordon/cordon/internal/sandbox/image"
	"github.com/cordon/cordon/internal/sandbox/kept"
	"github.com/cordon/cordon/internal/sandbox/volume"
	"github.com/cordon/cordon/internal/sandbox/work"
)

// Stores are one supervisor's.
type Stores struct {
	Dirs    *work.Dirs
	Commits *git.Store
	Changes *changes.Store
	Images  *image.Store
	Volumes *volume.Store
	Kept    *kept.Store
}

// Supervisor is what the stores need from theirs.
type Supervisor struct {
	*host.Host
	Config      func() *config.Config
	FindSandbox func(ctx context.Context, viewer caller.Identity, ref string) (changes.Found, error)
	// Transient says that the state directory ends with the supervisor.
	Transient bool
}

// Open takes over the commits, the changes, the images, the disks and the volumes that earlier supervisors have left.
func (s *Stores) Open(stateDir string, m Supervisor, isLive func(id string) bool) error {
	s.Dirs = &work.Dirs{Log: m.Log, Place: m.PlaceOwnHelper}
	s.Dirs.Disks.Log = m.Log
	sharedRoots := func() []string { return m.Config().SharedRoots }
	reopen := func(dir string, owner uint32) error { return s.Dirs.Reopen(dir, owner, m.Config().Disks) }
	var errs [3]error
	s.Commits, errs[0] = git.Open(stateDir, git.Host{
		Log: m.Log, SharedRoots: sharedRoots, Filter: m.Filters.Helper, CommandFilter: m.Filters.Command,
		MapRoot: m.RootMap.Apply, PlaceHelper: m.PlaceHelper, IsKept: func(id string) bool { return s.Kept.Disk(id).IsKept() },
		Disks: &s.Dirs.Disks, RestoreWork: s.Dirs.Restore, KeepWork: s.Dirs.Keep, RemoveWork: s.Dirs.Remove, ReopenWork: reopen,
	}, isLive)
	s.Changes, errs[1] = changes.Open(stateDir, changes.Host{
		Log: m.Log, SharedRoots: sharedRoots, Filter: m.Filters.Helper, MapRoot: m.RootMap.Apply, PlaceHelper: m.PlaceHelper,
		FindSandbox: m.FindSandbox, Commits: s.Commits, RestoreDir: s.Dirs.Restore, KeepDir: s.Dirs.Keep, RemoveDir: s.Dirs.Remove, ReopenDir: reopen,
	}, isLive)
	s.Images, errs[2] = image.Open(filepath.Join(stateDir, "images"), m.Log)
	if err := errors.Join(errs[:]...); err != nil {
		return err
	}
	s.Kept = kept.Open(stateDir, kept.Host{Log: m.Log, Config: m.Config, Pool: &s.Dirs.Disks, Images: s.Images, PlaceHelper: m.PlaceHelper, Transient: m.Transient}, isLive)
	s.Volumes = volume.Open(stateDir, volume.Host{Log: m.Log, Config: m.Config, Pool: &s.Dirs.Disks, RemoveTree: s.Dirs.RemoveTree, KeptUsers: s.Kept.UsersOf, Transient: m.Transient})
	s.Dirs.Tidy(m.Config().Disks)
	return nil
}
