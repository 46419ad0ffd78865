package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/cordon/cordon/internal/caller"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/gitview"
	"github.com/cordon/cordon/internal/harden"
	"github.com/cordon/cordon/internal/ipc"
)

// The bounds of a hand-back, whose input a workload wrote.
const (
	handBackMemory = 2 << 30
	handBackPids   = 256
)

// handBack exports each repository in a locked place of the store. Some may
// arrive even if it returns an error.
func (m *Manager) handBack(ctx context.Context, owner caller.Identity, dir string) (GitExport, error) {
	export := GitExport{SandboxID: filepath.Base(dir)}
	record, err := readGitRecord(dir)
	if err != nil {
		return export, err
	}
	store, err := loadGitStore(dir)
	if err != nil {
		return export, err
	}
	defer closeGitStore(store)
	placement, remove, err := m.placeHelper(owner.UID, cgroup.Limits{MemoryBytes: handBackMemory, Pids: handBackPids})
	if err != nil {
		return export, err
	}
	defer remove()

	// Most repositories have nothing new, and then the host's need not even exist.
	user, err := handBackUser(owner, store.Bases)
	if err != nil {
		return export, err
	}
	helper := m.gitHelper(user)
	helper.CgroupDir, helper.CgroupTasks = placement.Dir, placement.Tasks
	changed, err := gitview.Changed(ctx, helper, store, len(record.Repositories))
	for _, n := range changed {
		arrival := GitArrival{Worktree: record.Repositories[n].Worktree}
		to := gitDestination{manager: m}
		failure := to.open(owner, record.Repositories[n])
		if helper.User = to.user; failure == nil {
			arrival.Arrival, failure = gitview.Export(ctx, helper, store, n, "refs/cordon/"+export.SandboxID+"/", to.Destination)
		}
		ipc.CloseAll(to.files)
		if failure == nil && len(arrival.Refs) > 0 {
			export.Repositories = append(export.Repositories, arrival)
			export.Notices = append(export.Notices, arrival.describe(record.InPlace)...)
		}
		if failure == nil && arrival.Problem != "" {
			failure = errors.New(arrival.Problem)
		}
		if failure != nil && err == nil {
			err = fmt.Errorf("%s: %w", arrival.Worktree, failure)
		}
	}
	return export, err
}

// handBackUser is the owner, as it is now. Root never runs git: for root it is
// whoever owns dir, and for a directory of root's, the id that stands in for it.
func handBackUser(owner caller.Identity, dir *os.File) (harden.Identity, error) {
	user := harden.Identity{UID: int(owner.UID), GID: int(owner.GID)}
	if owner.IsRoot() {
		info, err := dir.Stat()
		if err != nil {
			return user, err
		}
		stat := info.Sys().(*syscall.Stat_t)
		if user.UID, user.GID = int(stat.Uid), int(stat.Gid); user.GID == 0 {
			user.GID = WorkloadID
		}
	}
	switch {
	case user.UID == 0, user.UID == InitID:
		return harden.Identity{UID: WorkloadID, GID: WorkloadID}, nil
	case owner.IsRoot():
		return user, nil
	}
	for _, gid := range owner.Groups {
		user.Groups = append(user.Groups, int(gid))
	}
	return user, nil
}

// gitDestination is a host repository, opened for one export.
type gitDestination struct {
	gitview.Destination
	manager *Manager
	user    harden.Identity
	// files are to be closed, whether or not open succeeded.
	files []*os.File
}

// open uses the rights that the owner has now, under the operator's present policy.
func (d *gitDestination) open(owner caller.Identity, target gitTarget) error {
	d.Alternates = make([]*os.File, len(target.Alternates))
	err := owner.WithOpener(d.manager.Config().SharedRoots, func(opener *caller.Opener) error {
		return d.openDirs(opener, target)
	})
	if err != nil {
		return err
	}
	if d.user, err = handBackUser(owner, d.Common); err != nil {
		return err
	}
	writable := map[**os.File]bool{&d.Own: false, &d.Common: false, &d.Objects: true, &d.Refs: true, &d.Reftable: true}
	for i := range d.Alternates {
		writable[&d.Alternates[i]] = false
	}
	for dir, write := range writable {
		if *dir == nil {
			continue
		}
		if *dir, err = d.keep(d.manager.gitTree(*dir, write, d.user.UID)); err != nil {
			return err
		}
	}
	return nil
}

func (d *gitDestination) openDirs(opener *caller.Opener, target gitTarget) (err error) {
	if d.Common, err = d.reopen(opener, target.Common); err != nil {
		return err
	}
	if d.Own, err = d.reopen(opener, target.Own); errors.Is(err, fs.ErrNotExist) {
		// A linked worktree has been removed, but its repository is still there.
		d.Own = d.Common
	} else if err != nil {
		return err
	}
	for i, place := range target.Alternates {
		// If one that is gone was needed, git says which object it misses.
		d.Alternates[i], _ = d.reopen(opener, place)
	}
	if d.Objects, err = d.keep(opener.OpenDirIn(d.Common, "objects")); err != nil {
		return err
	}
	if d.Refs, err = d.keep(opener.OpenDirIn(d.Common, "refs")); err != nil {
		return err
	}
	if d.Reftable, err = d.keep(opener.OpenDirIn(d.Common, "reftable")); errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

// reopen refuses a path that has come to lead elsewhere, as it would if some
// workload had put a link in its way.
func (d *gitDestination) reopen(opener *caller.Opener, place gitPlace) (*os.File, error) {
	dir, err := d.keep(openDir(opener, place.Named))
	if err != nil {
		return nil, err
	}
	resolved, err := caller.RealPath(dir)
	if err == nil && resolved != place.Resolved {
		err = fmt.Errorf("%s now leads to %s, and no longer to %s", place.Named, resolved, place.Resolved)
	}
	if err != nil {
		return nil, err
	}
	return dir, nil
}

func (d *gitDestination) keep(file *os.File, err error) (*os.File, error) {
	d.files = append(d.files, file)
	return file, err
}
