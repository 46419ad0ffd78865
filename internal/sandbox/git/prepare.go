package git

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/backend/detached"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
	"github.com/cordon/cordon/internal/sandbox/hostpath"
	"github.com/cordon/cordon/internal/sandbox/plan"
	"github.com/cordon/cordon/internal/sandbox/state"
)

const (
	specField      = spec.WorkspaceField + ".git"
	prepareTimeout = time.Minute
	// maxKept is how many ended sandboxes of one owner may have commits waiting.
	maxKept = 64
)

// planner is the state of one call of Prepare.
type planner struct {
	Launch
	store *Store
	// workspace is empty if there is none, and realPath is its path with links resolved.
	workspace plan.Grant
	realPath  string
	env       gitconfig.Env
	// opened are the host's directories that have been opened, indexed by their handles.
	opened []openedDir
	// requests counts the paths that the helper has asked for.
	requests int
	// child is the helper that makes the view, once it has been begun.
	child *reexec.Begun

	dirs *Dirs
	plan Plan
}

// Prepare plans the mounts that cover the workspace's git directories and bring in the
// owner's git settings. The Dirs need Finish even if there is an error; the Plan then has
// only notices.
func (s *Store) Prepare(ctx context.Context, launch Launch) (*Dirs, Plan, error) {
	p := &planner{Launch: launch, store: s, env: environmentOf(launch.Owner)}
	err := p.prepare(ctx)
	p.child.Stop()
	for _, dir := range p.opened {
		_ = dir.file.Close()
	}
	if err != nil {
		for _, m := range p.plan.Mounts {
			_ = m.File.Close()
		}
		return p.dirs, Plan{Notices: p.plan.Notices}, err
	}
	if w := p.Spec.Workspace; w.Source != "" && w.Git.Commits() && !p.dirs.HandsBack() {
		if p.dirs == nil && !w.ReadOnly && !w.CopyOnWrite {
			p.notice("%s has no .git; a repository that the sandbox makes there is written like any other files", w.Source)
		} else {
			p.notice("%s has no repository that the sandbox can use, so no commits will be handed back", w.Source)
		}
	}
	return p.dirs, p.plan, nil
}

func (p *planner) prepare(ctx context.Context) error {
	hasGit, shared := false, p.Spec.Workspace.Git == spec.GitShared
	if workspace, ok := p.Grants.Workspace(); ok {
		p.workspace = workspace
		hasGit = !errors.Is(unix.Fstatat(int(p.workspace.File.Fd()), ".git", new(unix.Stat_t), unix.AT_SYMLINK_NOFOLLOW), fs.ErrNotExist)
		if !hasGit && !shared {
			// A .git may yet appear before init mounts the workspace.
			p.mask(p.inWorkspace(".git"))
		}
	}
	if !hasGit && !p.needsSettings() {
		return nil
	}
	// The helper starts while its directories are made.
	p.child = beginHelper(func() (reexec.Cgroup, func(), error) {
		placement, err := p.PlaceHelper()
		return reexec.Cgroup(placement), func() { placement.Close() }, err
	}, false)
	if hasGit && !shared {
		return p.prepareDirs(ctx)
	}
	_, err := p.prepareView(ctx, nil, nil)
	return err
}

// prepareDirs gives the sandbox git directories of its own.
func (p *planner) prepareDirs(ctx context.Context) error {
	private, begin := p.Spec.Workspace.Git.Commits(), state.BeginWork
	if private {
		if resumed, err := p.resumeDirs(ctx); resumed || err != nil {
			return err
		}
		if err := p.admitPrivate(); err != nil {
			return err
		}
		begin = p.BeginWork
	}
	p.dirs = p.store.newDirs(p.ID, p.Owner, p.Spec.Workspace)
	if private {
		// The helper that pins the commits, or keeps them in step, starts meanwhile too.
		p.dirs.group.Store(p.store.newGroup(p.Owner.UID))
	}
	if err := begin(p.dirs.dir); err != nil {
		return err
	}
	if err := p.store.host.Disks.With(p.dirs.dir, p.createWorkFiles); err != nil {
		return err
	}
	dirs, bases, err := p.store.host.openWorkFiles(p.dirs.dir)
	if err != nil {
		return err
	}
	defer ipc.CloseAll(ipc.Files{dirs, bases})

	repositories, err := p.prepareView(ctx, dirs, bases)
	if err != nil || len(repositories) == 0 {
		p.dirs.takeGroup().close()
		return err
	}
	if err := p.mountRepositories(repositories, private); err != nil || !private {
		return err
	}
	return p.writeRecord(repositories)
}

// admitPrivate refuses a launch whose commits could not be handed back or kept.
func (p *planner) admitPrivate() error {
	if _, err := findGit(); err != nil {
		return errdefs.New(errdefs.HostUnsupported, specField, "this mode needs git to hand commits back, and %w", err)
	}
	// Those that wait for a change set are listed and counted as that.
	switch kept := slices.DeleteFunc(p.store.Kept(p.Owner.UID), func(id string) bool { return p.store.Waits(p.Owner.UID, id) }); {
	case len(kept) >= maxKept:
		return errdefs.New(errdefs.QuotaExceeded, specField, "%w", stillKeptNotice(kept))
	case len(kept) > 0:
		p.notice("%w", stillKeptNotice(kept))
	}
	return nil
}

func (p *planner) createWorkFiles(files string) (err error) {
	for _, name := range []string{files + "/dirs", files + "/bases"} {
		// Readable by all, since a root caller's export may run as another user than its workload did.
		err = errors.Join(err, os.Mkdir(name, 0o755), os.Chmod(name, 0o755), p.chown(name))
	}
	return err
}

// prepareView runs the helper, and plans all of its view but the repositories, which it returns.
func (p *planner) prepareView(ctx context.Context, dirs, bases *os.File) ([]gitmsg.Repository, error) {
	settings, err := detached.Scratch(gitmsg.SettingsBytes, p.Account)
	if err != nil {
		return nil, err
	}
	view, err := p.runHelper(ctx, helper{host: &p.store.host, dirs: dirs, bases: bases}, settings)
	if err != nil {
		return nil, errors.Join(err, settings.Close())
	}
	for _, text := range view.Notices {
		p.notice("%s", gitmsg.OneLine(text))
	}
	p.plan.Obeyed = view.Obeyed
	for _, name := range view.Nested {
		p.plan.GitDirs = append(p.plan.GitDirs, p.inWorkspace(name))
	}
	for _, name := range view.Shadows {
		p.mask(p.inWorkspace(name))
	}
	if !view.Settings {
		return view.Repositories, settings.Close()
	}
	return view.Repositories, p.mountSettings(settings, view)
}

func (p *planner) runHelper(ctx context.Context, h helper, settings *os.File) (view gitmsg.View, err error) {
	request := p.request()
	var files ipc.Files
	request.Settings = files.Add(settings)
	if p.workspace.File != nil {
		workspace, err := h.host.mount(p.workspace.File, false, p.Account.UID)
		if err != nil {
			return view, err
		}
		defer workspace.Close()
		request.Workspace = files.Add(workspace)
	}
	// The helper must be gone before its view is used.
	defer p.child.Stop()

	ctx, cancel := context.WithTimeout(ctx, prepareTimeout)
	defer cancel()
	user := p.Account.User()
	reply, err := h.call(ctx, p.child, gitmsg.Request{User: user, Prepare: request}, files, p.serveOpen)
	if err == nil && !reply.View.Valid(request, len(p.opened)) {
		return view, errBadReply
	}
	return reply.View, err
}

// request describes the launch to the helper, and sets realPath.
func (p *planner) request() *gitmsg.Prepare {
	w := p.Spec.Workspace
	request := &gitmsg.Prepare{
		Mode: w.Git, Sync: w.Git == spec.GitSync && p.syncObstacle() == "", Source: w.Source, ReadOnly: w.ReadOnly, CopyOnWrite: w.CopyOnWrite, Image: p.Spec.Image != nil, Env: p.env,
		Replaced:        namesIn(w.Target, slices.Concat(p.Hidden, p.targets())),
		Hidden:          slices.Concat(p.Redacted(), namesIn(w.Target, p.Hidden)),
		Hold:            p.Hold,
		MaxRepositories: (p.SpareFiles - len(p.plan.Mounts)) / 2,
		Guarded:         p.Spec.IsGuarded() && !w.CopyOnWrite,
		Remapped:        w.CopyOnWrite || p.AsRoot || p.Account.UID == account.WorkloadID,
	}
	for _, g := range p.Grants {
		if g.Field == spec.WorkspaceField {
			p.realPath, request.Path = g.RealPath, g.RealPath
		}
		for _, source := range []string{g.Source, g.RealPath} {
			request.Grants = append(request.Grants, spec.Mount{Source: source, Target: g.Target, Writable: g.MayBeWritten()})
		}
	}
	return request
}

// syncObstacle says why the spec keeps git from being brought in step with the host's, or returns "".
func (p *planner) syncObstacle() string {
	if p.Spec.Workspace.ReadOnly {
		return "the workspace is read-only"
	}
	for _, cover := range slices.Concat(p.Spec.Protect, p.Spec.Hide) {
		if spec.Within(cover, p.inWorkspace(".git")) || spec.Within(p.inWorkspace(".git"), cover) {
			return cover + " is hidden or protected"
		}
	}
	return ""
}

// namesIn returns those of paths that lie beneath dir, relative to dir.
func namesIn(dir string, paths []string) (names []string) {
	for _, p := range paths {
		if name, ok := strings.CutPrefix(p, dir+"/"); ok {
			names = append(names, name)
		}
	}
	return names
}

// mountRepositories mounts the sandbox's git directories, the host's objects, and a cover over each .git.
func (p *planner) mountRepositories(repositories []gitmsg.Repository, writable bool) error {
	dirs, err := p.store.host.mountGitDirs(p.dirs.dir, ".", writable)
	if err != nil {
		return err
	}
	p.attach(gitmsg.DirsPath, dirs, writable)
	for n, r := range repositories {
		if err := p.mountObjects(n, r); err != nil {
			return err
		}
		var cover *os.File
		isFile := r.Pointer && r.Module == ""
		if isFile {
			cover, err = p.mountPointer(n)
		} else {
			cover, err = p.store.host.mountGitDirs(p.dirs.dir, fmt.Sprint(n), writable)
		}
		if err != nil {
			return err
		}
		p.attach(p.inWorkspace(cmp.Or(r.Module, r.Worktree+"/.git")), cover, writable && !isFile)
	}
	return nil
}

// mountObjects mounts the host's whole object directory, so that the host may repack at any time.
func (p *planner) mountObjects(n int, r gitmsg.Repository) error {
	var objects *os.File
	if err := p.Owner.WithOpener(p.SharedRoots, func(opener *caller.Opener) (err error) {
		objects, err = opener.OpenDirIn(p.opened[r.Common].file, "objects")
		return err
	}); err != nil {
		return hostpath.Error(specField, err)
	}
	defer objects.Close()
	tree, err := p.store.host.mount(objects, false, p.Account.UID)
	if err != nil {
		return err
	}
	p.attach(gitmsg.ObjectsPath(n), tree, false)
	if r.HasAlternates {
		p.mask(gitmsg.ObjectsPath(n) + "/info")
	}
	return nil
}

// mountPointer returns a read-only mount of a .git file that points to repository n.
func (p *planner) mountPointer(n int) (*os.File, error) {
	name := fmt.Sprintf("%s/pointer-%d", p.dirs.dir, n)
	if err := errors.Join(os.WriteFile(name, fmt.Appendf(nil, "gitdir: %s/%d\n", gitmsg.DirsPath, n), 0o644), p.chown(name)); err != nil {
		return nil, err
	}
	return detached.TreeAt(name, false)
}

// writeRecord stores where the commits are to go, before any can be made.
func (p *planner) writeRecord(repositories []gitmsg.Repository) error {
	w := p.Spec.Workspace
	record := record{Version: recordVersion, Name: p.Spec.Name, InPlace: p.dirs.inPlace, CopyOnWrite: w.CopyOnWrite, Journal: p.Journal, Run: p.Run}
	obstacle := p.syncObstacle()
	for _, r := range repositories {
		// One helper writes to both sides.
		if user, err := helperUser(p.Owner, p.opened[r.Common].file); err != nil || user.UID != p.Account.UID {
			obstacle = p.opened[r.Common].Named + " belongs to another user than the workload's"
		}
		host := hostRepository{Worktree: path.Join(w.Source, r.Worktree), Own: p.opened[r.Own].hostPath, Common: p.opened[r.Common].hostPath}
		for _, dir := range p.opened {
			if slices.Contains(r.Alternates, dir.Resolved) && !slices.Contains(host.Alternates, dir.hostPath) {
				host.Alternates = append(host.Alternates, dir.hostPath)
			}
		}
		host.LFS = p.locateLFS(r.LFSObjects, host.Common)
		record.Repositories = append(record.Repositories, host)
	}
	if record.Sync = w.Git == spec.GitSync && obstacle == ""; w.Git == spec.GitSync && !record.Sync {
		p.notice("commits will arrive beneath %s, and not on your branches, since %s", gitmsg.Task{SandboxID: p.ID, Run: p.Run}.Prefix(), obstacle)
	}
	p.dirs.setRecord(record)
	return state.CommitWork(p.dirs.dir, record)
}

// locateLFS ties a directory of LFS objects to one that exists now, so that no workload
// can redirect it later. Where that cannot be done, the objects go to git-lfs's default.
func (p *planner) locateLFS(objects string, common hostPath) lfsLocation {
	if rest, ok := strings.CutPrefix(objects, common.Resolved+"/"); ok || objects == "" {
		return lfsLocation{Objects: rest}
	}
	for above, rest := objects, "."; above != "/"; above, rest = path.Dir(above), path.Join(path.Base(above), rest) {
		if tree, err := p.openDir(above); err == nil {
			_ = tree.Close()
			return lfsLocation{Above: p.opened[len(p.opened)-1].hostPath, Objects: rest}
		}
	}
	return lfsLocation{}
}

// attach plans a mount of tree, which the plan takes over.
func (p *planner) attach(target string, tree *os.File, writable bool) {
	p.plan.Mounts = append(p.plan.Mounts, backend.Mount{Mount: rootplan.Mount{Kind: rootplan.Grant, Target: target, Writable: writable, Field: specField}, File: tree})
}

// mask plans an empty cover over whatever is at target.
func (p *planner) mask(target string) {
	p.plan.Mounts = append(p.plan.Mounts, backend.Mount{Mount: rootplan.Mount{Kind: rootplan.Mask, Target: target, Field: specField}})
}

// targets returns the targets of the launch's mounts and of the plan's own.
func (p *planner) targets() []string {
	targets := slices.Clone(p.Mounted)
	for _, m := range p.plan.Mounts {
		targets = append(targets, m.Target)
	}
	return targets
}

func (p *planner) inWorkspace(name string) string { return path.Join(p.workspace.Target, name) }

func (p *planner) notice(format string, args ...any) {
	p.plan.Notices = append(p.plan.Notices, advice.Sprintf(format, args...))
}

// chown gives a file to the workload's user.
func (p *planner) chown(name string) error {
	return os.Chown(name, p.Account.UID, p.Account.Groups[0].GID)
}
