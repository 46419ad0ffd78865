package git

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"sync/atomic"
	"syscall"

	"golang.org/x/sync/errgroup"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/ipc"
)

// The bounds of one run's helpers together, whose input a workload wrote.
const (
	runMemory   = 2 << 30
	runPids     = 256
	tasksAtOnce = 4
)

// run is the state of one call of apply, or of one helper that keeps the directories in step.
type run struct {
	helper
	dir    string
	owner  caller.Identity
	record record
	// task has the fields that the tasks of all repositories share.
	task gitmsg.Task
	// clones counts the cloned submodules that the helpers have found.
	clones atomic.Int64
}

// newRun opens a sandbox's directory, and makes the cgroup for the helpers. release undoes both.
func (s *Store) newRun(owner caller.Identity, dir string, action gitmsg.Action, ended bool) (r *run, release func(), err error) {
	r = &run{helper: helper{host: &s.host}, dir: dir, owner: owner}
	if r.record, err = readRecord(dir); err != nil {
		return nil, nil, err
	}
	switch action {
	case gitmsg.Accept:
		action, r.record.InPlace, r.record.CopyOnWrite = gitmsg.Export, true, false
	case gitmsg.Repin:
		action, r.record.Sync = gitmsg.Pin, false
	}
	// Until the files are in place, an export leaves the host's branches alone.
	r.task = gitmsg.Task{Action: action, SandboxID: filepath.Base(dir), Run: r.record.Run, Ended: ended, Sync: r.record.Sync && (r.record.InPlace || action != gitmsg.Export)}
	if r.dirs, r.bases, err = openWorkFiles(dir); err != nil {
		return nil, nil, err
	}
	files := ipc.Files{r.dirs, r.bases}
	placement, remove, err := s.host.PlaceHelper(owner.UID, cgroup.Limits{MemoryBytes: runMemory, Pids: runPids})
	if err != nil {
		ipc.CloseAll(files)
		return nil, nil, err
	}
	r.placement = placement
	return r, func() {
		remove()
		ipc.CloseAll(files)
	}, nil
}

// apply applies an action to each repository in a sandbox's directory, which nothing
// else may be exporting or removing. Some work may arrive even if it returns an error.
func (s *Store) apply(ctx context.Context, owner caller.Identity, dir string, action gitmsg.Action, ended bool) (report Report, err error) {
	report.SandboxID = filepath.Base(dir)
	r, release, err := s.newRun(owner, dir, action, ended)
	if err != nil {
		return report, err
	}
	defer release()

	count := len(r.record.Repositories)
	results, failures := make([][]Exported, count), make([]error, count)
	var tasks errgroup.Group
	tasks.SetLimit(tasksAtOnce)
	for n, repository := range r.record.Repositories {
		tasks.Go(func() error {
			results[n], failures[n] = r.visit(ctx, strconv.Itoa(n), repository, "")
			return failures[n]
		})
	}
	failed := tasks.Wait() != nil
	for _, result := range slices.Concat(results...) {
		if report.waiting = report.waiting || result.Waiting; len(result.Refs)+len(result.Changes) > 0 {
			report.Repositories = append(report.Repositories, result)
		}
		report.Notices = append(report.Notices, result.describe(r.task, r.record)...)
		if len(result.Hooks) > 0 {
			report.Notices = append(report.Notices, result.hooksNotice())
		}
	}
	if failed && r.task.Action == gitmsg.Export && ended {
		report.Notices = append(report.Notices, r.ignoreUnchanged(ctx, failures)...)
	}
	return report, cmp.Or(failures...)
}

// visit runs the task on the repository at dirs/dir, and then on the submodules that were
// cloned into it. For a clone, superproject is the worktree above.
func (r *run) visit(ctx context.Context, dir string, repository hostRepository, superproject string) ([]Exported, error) {
	if ctx.Err() != nil {
		return nil, context.Cause(ctx)
	}
	task, name := r.task, cmp.Or(repository.Worktree, repository.Own.Named)
	task.Dir, task.Sync = dir, task.Sync && superproject == ""
	result, err := r.do(ctx, task, repository)
	if err != nil {
		// The helper may have been killed while it held locks, as it is when ctx ends.
		ctx, cancel := context.WithTimeout(context.WithoutCancel(ctx), tidyTimeout)
		defer cancel()
		task.Action = gitmsg.Tidy
		_, _ = r.do(ctx, task, repository) // The next export or discard tidies too.
		return nil, fmt.Errorf("%s: %w", name, err)
	}
	if problem := gitmsg.OneLine(result.Problem); problem != "" {
		err = fmt.Errorf("%s: %s", name, problem)
	}
	results := []Exported{{Worktree: name, Result: result, superproject: superproject}}
	for _, clone := range result.Clones {
		if r.clones.Add(1) > gitmsg.MaxClones {
			return results, fmt.Errorf("more than %d submodules were cloned", gitmsg.MaxClones)
		}
		gitDir := hostPath{Named: path.Join(repository.Own.Named, clone.Dir), Resolved: path.Join(repository.Own.Resolved, clone.Dir)}
		inner := hostRepository{Own: gitDir, Common: gitDir}
		if clone.Worktree != "" && repository.Worktree != "" {
			inner.Worktree = path.Join(repository.Worktree, clone.Worktree)
		}
		more, cloneErr := r.visit(ctx, path.Join(dir, clone.Dir), inner, name)
		results, err = append(results, more...), cmp.Or(err, cloneErr)
	}
	return results, err
}

// openHost opens the host's repository for a task, with the rights that the owner has now, under the
// operator's present policy. It returns the user that the helper is to run as.
func (r *run) openHost(to *destination, task *gitmsg.Task, repository hostRepository) (user account.User, err error) {
	to.names = &task.Host
	withFiles := r.record.InPlace && (task.Action == gitmsg.Export || task.Action == gitmsg.Attach || task.Action == gitmsg.Follow && task.Dir == "0")
	if err := r.owner.WithOpener(r.host.SharedRoots(), func(opener *caller.Opener) error {
		if task.Sync && r.record.Journal != "" {
			journal, _ := opener.OpenToAppend(r.record.Journal, false) // Its owner removes it once the run is over.
			task.Journal = to.mounts.Add(journal)
		}
		return to.open(opener, repository, withFiles)
	}); err != nil {
		return user, err
	}
	if user, err = helperUser(r.owner, to.common); err != nil {
		return user, err
	}
	if task.Git, err = findGit(); err != nil {
		return user, err
	}
	return user, to.mount(r.host, user.UID)
}

// do runs one task in a helper.
func (r *run) do(ctx context.Context, task gitmsg.Task, repository hostRepository) (*gitmsg.Result, error) {
	var to destination
	defer to.close()
	user, err := r.openHost(&to, &task, repository)
	if err != nil {
		return nil, err
	}
	dirs, err := mountGitDirs(r.dir, ".", false)
	if err != nil {
		return nil, err
	}
	task.DirsMount = to.mounts.Add(dirs)
	reply, err := r.call(ctx, gitmsg.Request{User: user, Task: &task}, to.mounts, nil)
	if err == nil && !reply.Result.Valid(task) {
		return nil, errBadReply
	}
	return reply.Result, err
}

// ignoreUnchanged clears the failures of repositories that have nothing to hand back, whose
// host side need not even exist. It returns a notice of the pins that may be left.
func (r *run) ignoreUnchanged(ctx context.Context, failures []error) (notices []advice.Message) {
	user, err := helperUser(r.owner, r.bases)
	if err != nil {
		return nil
	}
	reply, err := r.call(ctx, gitmsg.Request{User: user, FindChanged: len(failures)}, nil, nil)
	if err != nil || len(reply.Changed) > len(failures) || slices.ContainsFunc(reply.Changed, func(n int) bool { return n < 0 || n >= len(failures) }) {
		return nil
	}
	for n, failure := range failures {
		_, gone := errors.AsType[movedError](failure)
		switch {
		case failure == nil || slices.Contains(reply.Changed, n):
		case !r.task.Sync:
			notices, failures[n] = []advice.Message{pinsLeftNotice(r.task.SandboxID, failure)}, nil
		case gone:
			// While the repository is there, a mere checkout is work to be carried too.
			failures[n] = nil
		}
	}
	return notices
}

// helperUser returns the user that a helper runs as: the sandbox's owner. Root never runs
// git, so for root it is the owner of dir, and WorkloadID if that is root too.
func helperUser(owner caller.Identity, dir *os.File) (account.User, error) {
	user := account.User{UID: int(owner.UID), GID: int(owner.GID)}
	if owner.IsRoot() {
		info, err := dir.Stat()
		if err != nil {
			return user, err
		}
		stat := info.Sys().(*syscall.Stat_t)
		user.UID, user.GID = int(stat.Uid), cmp.Or(int(stat.Gid), account.WorkloadID)
	} else {
		for _, gid := range owner.Groups {
			user.Groups = append(user.Groups, int(gid))
		}
	}
	if user.UID == 0 || user.UID == account.InitID {
		return account.User{UID: account.WorkloadID, GID: account.WorkloadID}, nil
	}
	return user, nil
}
