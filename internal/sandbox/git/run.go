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

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/ipc"
)

const tasksAtOnce = 4

// run is the state of one call of apply, or of one helper that keeps the directories in step.
type run struct {
	helper
	group *group
	// staysForEnd says that the helper which pins the first repository is to stay on standby.
	staysForEnd bool
	dir         string
	owner       caller.Identity
	record      record
	// task has the fields that the tasks of all repositories share.
	task gitmsg.Task
	// clones counts the cloned submodules that the helpers have found.
	clones atomic.Int64
}

// newRun opens a sandbox's directory, for helpers in g. The caller must close the run.
func (s *Store) newRun(g *group, owner caller.Identity, dir string, action gitmsg.Action, ended bool) (r *run, err error) {
	r = &run{helper: helper{host: &s.host}, group: g, dir: dir, owner: owner}
	if r.record, err = readRecord(dir); err != nil {
		return nil, err
	}
	r.staysForEnd = action == gitmsg.Pin && !r.record.Sync
	switch action {
	case gitmsg.Accept:
		action, r.record.InPlace, r.record.CopyOnWrite = gitmsg.Export, true, false
	case gitmsg.Repin:
		action, r.record.Sync = gitmsg.Pin, false
	}
	// Until the files are in place, an export leaves the host's branches alone.
	r.task = gitmsg.Task{Action: action, SandboxID: filepath.Base(dir), Run: r.record.Run, Ended: ended, Sync: r.record.Sync && (r.record.InPlace || action != gitmsg.Export)}
	if r.dirs, r.bases, err = s.host.openWorkFiles(dir); err != nil {
		return nil, err
	}
	return r, nil
}

func (r *run) close() { ipc.CloseAll(ipc.Files{r.dirs, r.bases}) }

// apply applies an action to each repository in a sandbox's directory, which nothing
// else may be exporting or removing. Some work may arrive even if it returns an error.
func (s *Store) apply(ctx context.Context, owner caller.Identity, dir string, action gitmsg.Action, ended bool) (Report, error) {
	return s.applyIn(ctx, nil, owner, dir, action, ended)
}

// applyIn is apply with the helpers of g, or if that is nil of a group of its own.
func (s *Store) applyIn(ctx context.Context, g *group, owner caller.Identity, dir string, action gitmsg.Action, ended bool) (report Report, err error) {
	if g == nil {
		g = s.newGroup(owner.UID)
		defer g.close()
	}
	report.SandboxID = filepath.Base(dir)
	r, err := s.newRun(g, owner, dir, action, ended)
	if err != nil {
		return report, err
	}
	defer r.close()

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
// operator's present policy. It makes no mounts.
func (r *run) openHost(to *destination, task *gitmsg.Task, repository hostRepository) (given access, err error) {
	to.names = &task.Host
	withFiles := r.record.InPlace && (task.Action == gitmsg.Export || task.Action == gitmsg.Attach || task.Dir == "0" && (task.Action == gitmsg.Follow || r.staysForEnd))
	if err := r.owner.WithOpener(r.host.SharedRoots(), func(opener *caller.Opener) error {
		if task.Sync && r.record.Journal != "" {
			journal, _ := opener.OpenToAppend(r.record.Journal, false) // Its owner removes it once the run is over.
			task.Journal = to.mounts.Add(journal)
		}
		return to.open(opener, repository, withFiles)
	}); err != nil {
		return given, err
	}
	if given.user, err = helperUser(r.owner, to.common); err != nil {
		return given, err
	}
	for _, dir := range to.dirs {
		info, err := dir.file.Stat()
		if err != nil {
			return given, err
		}
		given.dirs = append(given.dirs, info)
	}
	task.Git, err = findGit()
	given.git, given.worktree = task.Git, task.Host.Worktree
	return given, err
}

// do runs one task in a helper.
func (r *run) do(ctx context.Context, task gitmsg.Task, repository hostRepository) (*gitmsg.Result, error) {
	var to destination
	defer to.close()
	given, err := r.openHost(&to, &task, repository)
	if err != nil {
		return nil, err
	}
	reply, asked, err := r.askStandby(ctx, task, given)
	if !asked {
		reply, err = r.askNew(ctx, &task, given, &to)
	}
	if err == nil && !reply.Result.Valid(task) {
		return nil, errBadReply
	}
	return reply.Result, err
}

// askStandby has the helper on standby do a task, if there is one that can. One that has died counts as none.
func (r *run) askStandby(ctx context.Context, task gitmsg.Task, given access) (reply gitmsg.Reply, asked bool, err error) {
	if task.Dir != "0" || task.Action != gitmsg.Export || !task.Ended {
		return reply, false, nil
	}
	child := r.group.takeStandby(given)
	if child == nil {
		return reply, false, nil
	}
	defer child.Stop()
	reply, err = ask(ctx, child, gitmsg.Round{Export: true})
	return reply, err == nil || ctx.Err() != nil, err
}

// askNew has a new helper do a task.
func (r *run) askNew(ctx context.Context, task *gitmsg.Task, given access, to *destination) (reply gitmsg.Reply, err error) {
	child := r.group.take()
	if err = r.mountFor(task, to, given.user, true); err == nil {
		reply, err = r.call(ctx, child, gitmsg.Request{User: given.user, Task: task}, to.mounts, nil)
	}
	if err == nil && r.staysForEnd && task.Action == gitmsg.Pin && task.Dir == "0" {
		r.group.keep(child, given)
	} else {
		child.Stop()
	}
	return reply, err
}

// mountFor makes a task's mounts. A helper's first task also has one of the sandbox's git directories.
func (r *run) mountFor(task *gitmsg.Task, to *destination, user account.User, first bool) error {
	if err := to.mount(r.host, user.UID); err != nil || !first {
		return err
	}
	dirs, err := r.host.mountGitDirs(r.dir, ".", false)
	if err == nil {
		task.DirsMount = to.mounts.Add(dirs)
	}
	return err
}

// ignoreUnchanged clears the failures of repositories that have nothing to hand back, whose
// host side need not even exist. It returns a notice of the pins that may be left.
func (r *run) ignoreUnchanged(ctx context.Context, failures []error) (notices []advice.Message) {
	user, err := helperUser(r.owner, r.bases)
	if err != nil {
		return nil
	}
	child := r.group.begin(false)
	defer child.Stop()
	reply, err := r.call(ctx, child, gitmsg.Request{User: user, FindChanged: len(failures)}, nil, nil)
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
