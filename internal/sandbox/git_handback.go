package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/child/gitview"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
)

// The bounds of a hand-back, whose input a workload wrote.
const (
	handBackMemory = 2 << 30
	handBackPids   = 256
	// gitTasksAtOnce is how many of a sandbox's repositories are worked on together.
	gitTasksAtOnce = 4
)

// gitRun applies one action to all of a sandbox's repositories.
type gitRun struct {
	manager *Manager
	owner   caller.Identity
	record  gitRecord
	store   gitview.Store
	task    gitview.Task
	// placement is the helpers' cgroup.
	placement cgroup.Placement
	// clones counts the submodules that the helpers have found.
	clones atomic.Int64
}

// runGit applies an action to each repository in a locked place of the store. Some
// work may arrive even if it returns an error.
func (m *Manager) runGit(ctx context.Context, owner caller.Identity, dir string, action gitview.Action, ended bool) (GitExport, error) {
	export := GitExport{SandboxID: filepath.Base(dir)}
	r := &gitRun{manager: m, owner: owner, task: gitview.Task{Action: action, SandboxID: export.SandboxID, Ended: ended}}
	var err error
	if r.record, err = readGitRecord(dir); err != nil {
		return export, err
	}
	if r.store, err = loadGitStore(dir); err != nil {
		return export, err
	}
	defer closeGitStore(r.store)
	placement, remove, err := m.placeHelper(owner.UID, cgroup.Limits{MemoryBytes: handBackMemory, Pids: handBackPids})
	if err != nil {
		return export, err
	}
	defer remove()
	r.placement = placement

	count := len(r.record.Repositories)
	arrivals, failures := make([][]GitArrival, count), make([]error, count)
	var tasks sync.WaitGroup
	turns := make(chan struct{}, gitTasksAtOnce)
	for n, target := range r.record.Repositories {
		turns <- struct{}{}
		tasks.Go(func() {
			arrivals[n], failures[n] = r.visit(ctx, strconv.Itoa(n), target, "")
			<-turns
		})
	}
	tasks.Wait()
	for _, arrival := range slices.Concat(arrivals...) {
		if len(arrival.Refs) > 0 {
			export.Repositories = append(export.Repositories, arrival)
		}
		export.Notices = append(export.Notices, arrival.describe(r.task, r.record)...)
	}
	if action == gitview.Export && ended {
		export.Notices = append(export.Notices, r.excuseIdle(ctx, failures)...)
	}
	return export, cmp.Or(failures...)
}

// visit works on one repository, and then on the submodules that were cloned into it.
// superproject is the worktree of a clone's.
func (r *gitRun) visit(ctx context.Context, dir string, target gitTarget, superproject string) ([]GitArrival, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	task := r.task
	task.Dir = dir
	arrival, err := r.do(ctx, task, target)
	if err != nil {
		// The helper may have been killed, as it is when ctx ends.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), gitTidyTimeout)
		defer cancel()
		task.Action = gitview.Tidy
		_, _ = r.do(ctx, task, target) // The next export or discard tidies too.
	}
	name := cmp.Or(target.Worktree, target.Own.Named)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	if arrival.Problem != "" {
		err = fmt.Errorf("%s: %s", name, arrival.Problem)
	}
	arrivals := []GitArrival{{Worktree: name, Arrival: arrival, superproject: superproject}}
	for _, clone := range arrival.Clones {
		if r.clones.Add(1) > gitview.MaxClones {
			return arrivals, fmt.Errorf("more than %d submodules were cloned", gitview.MaxClones)
		}
		place := gitPlace{Named: path.Join(target.Own.Named, clone.Dir), Resolved: path.Join(target.Own.Resolved, clone.Dir)}
		inner := gitTarget{Own: place, Common: place}
		if clone.Worktree != "" && target.Worktree != "" {
			inner.Worktree = path.Join(target.Worktree, clone.Worktree)
		}
		more, cloneErr := r.visit(ctx, path.Join(dir, clone.Dir), inner, name)
		arrivals, err = append(arrivals, more...), cmp.Or(err, cloneErr)
	}
	return arrivals, err
}

func (r *gitRun) do(ctx context.Context, task gitview.Task, target gitTarget) (*gitview.Arrival, error) {
	to := gitDestination{manager: r.manager, withFiles: r.record.InPlace && (task.Action == gitview.Export || task.Action == gitview.Attach)}
	defer func() { ipc.CloseAll(to.files) }()
	if err := to.open(r.owner, target); err != nil {
		return nil, err
	}
	task.GitDir, task.Worktree, task.LFSObjects = target.Own.Resolved, to.worktree, target.LFS.Objects
	return gitview.Do(ctx, r.helper(to.user), r.store, task, to.Destination)
}

// excuseIdle clears the failures of repositories that have nothing to hand back, for
// which the host's need not even exist. It returns notices of the pins that may be left.
func (r *gitRun) excuseIdle(ctx context.Context, failures []error) (notices []string) {
	if cmp.Or(failures...) == nil {
		return nil
	}
	user, err := handBackUser(r.owner, r.store.Bases)
	var changed []int
	if err == nil {
		changed, err = gitview.Changed(ctx, r.helper(user), r.store, len(failures))
	}
	for n, failure := range failures {
		if err == nil && failure != nil && !slices.Contains(changed, n) {
			notices, failures[n] = []string{pinsNotice(r.task, failure)}, nil
		}
	}
	return notices
}

func (r *gitRun) helper(user harden.Identity) gitview.Helper {
	helper := r.manager.gitHelper(user)
	helper.CgroupDir, helper.CgroupTasks = r.placement.Dir, r.placement.Tasks
	return helper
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

// gitDestination is a host repository, opened for one task.
type gitDestination struct {
	gitview.Destination
	manager *Manager
	// withFiles asks for Destination.Files.
	withFiles bool
	user      harden.Identity
	// worktree is its path without links, if it exists.
	worktree string
	// files are to be closed, whether or not open succeeded.
	files []*os.File
}

// open uses the rights that the owner has now, under the operator's present policy.
func (d *gitDestination) open(owner caller.Identity, target gitTarget) error {
	d.Destination = gitview.Destination{Alternates: make([]*os.File, len(target.Alternates))}
	err := owner.WithOpener(d.manager.Config().SharedRoots, func(opener *caller.Opener) error {
		d.openWorktree(opener, target.Worktree)
		return d.openDirs(opener, target)
	})
	if err != nil {
		return err
	}
	if d.user, err = handBackUser(owner, d.Common); err != nil {
		return err
	}
	writable := map[**os.File]bool{&d.Own: true, &d.Common: true, &d.Files: true, &d.LFS: true, &d.Objects: true, &d.Refs: true}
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

// openWorktree cannot fail, since commits need no worktree. Wherever its path has come
// to lead, a helper changes only a .git that points into a sandbox.
func (d *gitDestination) openWorktree(opener *caller.Opener, name string) {
	d.worktree = name
	if name == "" {
		return
	}
	dir, err := d.keep(openDir(opener, name))
	if err != nil {
		return
	}
	if resolved, err := caller.RealPath(dir); err == nil {
		d.worktree = resolved
	}
	if d.withFiles {
		d.Files = dir
	}
}

func (d *gitDestination) openDirs(opener *caller.Opener, target gitTarget) (err error) {
	if d.Common, err = d.reopen(opener, target.Common); errors.Is(err, fs.ErrNotExist) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, errLeadsElsewhere) {
		return movedError{err, strings.TrimSuffix(target.Common.Resolved, "/.git")}
	} else if err != nil {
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
	if target.LFS.Above != (gitPlace{}) {
		if d.LFS, err = d.reopen(opener, target.LFS.Above); err != nil {
			return err
		}
	}
	if d.Objects, err = d.keep(opener.OpenDirIn(d.Common, "objects")); err != nil {
		return err
	}
	d.Refs, err = d.keep(opener.OpenDirIn(d.Common, "refs"))
	return err
}

var errLeadsElsewhere = errors.New("now leads to")

// movedError says that a repository is no longer at the path that it had at the launch.
type movedError struct {
	error
	path string
}

func (e movedError) Unwrap() error { return e.error }

// reopen refuses a path that has come to lead elsewhere, as it would if some
// workload had put a link in its way.
func (d *gitDestination) reopen(opener *caller.Opener, place gitPlace) (*os.File, error) {
	dir, err := d.keep(openDir(opener, place.Named))
	if err != nil {
		return nil, err
	}
	resolved, err := caller.RealPath(dir)
	if err == nil && resolved != place.Resolved {
		err = fmt.Errorf("%s %w %s, and no longer to %s", place.Named, errLeadsElsewhere, resolved, place.Resolved)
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
