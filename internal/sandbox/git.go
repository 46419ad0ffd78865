package sandbox

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/native/rootfs"
	"github.com/cordon/cordon/internal/child/gitview"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
)

const (
	gitField          = spec.WorkspaceField + ".git"
	gitPrepareTimeout = time.Minute
	// laterFiles is room for the trees of the git directories and of the settings, and
	// for what later steps send to init.
	laterFiles = 9
)

type gitParts struct {
	// dir is the sandbox's place in the gitStore, and recorded says that commits
	// in it are owed to the host.
	dir      string
	recorded bool
}

// gitPlanner is the launch step that covers the workspace's git directories, and
// brings in the caller's git settings.
type gitPlanner struct {
	*builder
	// workspace is empty if there is none.
	workspace openGrant
	env       gitview.Env
	// path is the workspace's, without links.
	path string
	// opened are the directories that the helper asked for, in order.
	opened []hostGitDir
}

type hostGitDir struct {
	gitPlace
	file *os.File
}

func (b *builder) planGit() error {
	w, p := b.spec.Workspace, &gitPlanner{builder: b, env: gitEnvironment(b.owner)}
	defer func() {
		for _, dir := range p.opened {
			_ = dir.file.Close()
		}
	}()
	hasGit := false
	if w.Source != "" {
		var stat unix.Stat_t
		p.workspace = b.grants[0]
		hasGit = !errors.Is(unix.Fstatat(int(p.workspace.source.Fd()), ".git", &stat, unix.AT_SYMLINK_NOFOLLOW), fs.ErrNotExist)
		if !hasGit && w.Git != spec.GitShared {
			// One may yet appear before init mounts the workspace.
			p.cover(".git", rootfs.Mount{Kind: rootfs.Mask}, nil)
		}
	}
	var err error
	switch {
	case hasGit && w.Git != spec.GitShared:
		err = p.run()
	case hasGit || p.needsSettings():
		_, err = p.prepare(gitview.Store{})
	}
	if err == nil && w.Source != "" && w.Git == spec.GitPrivate && !b.git.recorded {
		b.notice(w.Source + " has no repository that the sandbox can use, so no commits will be handed back")
	}
	return err
}

// run gives the sandbox git directories of its own.
func (p *gitPlanner) run() (err error) {
	private := p.spec.Workspace.Git == spec.GitPrivate
	if private {
		if err := p.admitPrivate(); err != nil {
			return err
		}
	}
	p.git.dir = p.manager.git.reserve(p.owner.UID, p.id, private)
	p.undo.push("put away the git directories", p.finishGit)
	store, err := p.createGitStore()
	if err != nil {
		return err
	}
	defer closeGitStore(store)

	view, err := p.prepare(store)
	if err != nil || len(view.Repositories) == 0 {
		return err
	}
	if err := p.planRepositories(store, view.Repositories, private); err != nil || !private {
		return err
	}
	return p.record(view.Repositories)
}

// admitPrivate refuses a launch whose commits could not be handed back or kept.
func (p *gitPlanner) admitPrivate() error {
	if _, err := gitview.FindGit(); err != nil {
		return errdefs.New(errdefs.HostUnsupported, gitField, "private needs git to hand commits back, and %w", err)
	}
	kept := p.manager.git.kept(p.owner.UID)
	if len(kept) == 0 {
		return nil
	}
	text := fmt.Sprintf("the commits of %d ended sandboxes are still kept (%s); hand each back with `supctl git export ID`, or drop it with `supctl git discard ID`",
		len(kept), strings.Join(kept, ", "))
	if len(kept) >= maxKeptGit {
		return errdefs.New(errdefs.QuotaExceeded, gitField, "%s", text)
	}
	p.notice(text)
	return nil
}

// prepare runs the helper, and plans all that it asks for but the git directories.
func (p *gitPlanner) prepare(store gitview.Store) (view gitview.View, err error) {
	dirs := gitview.Dirs{Store: store}
	if p.workspace.source != nil {
		if p.path, err = caller.RealPath(p.workspace.source); err != nil {
			return view, err
		}
		if dirs.Workspace, err = p.manager.gitTree(p.workspace.source, false, p.root.Account.UID); err != nil {
			return view, err
		}
		defer dirs.Workspace.Close()
	}
	if dirs.Settings, err = rootfs.Scratch(gitview.SettingsBytes, p.root.Account); err != nil {
		return view, err
	}
	if view, err = p.runHelper(dirs); err != nil {
		return view, errors.Join(err, dirs.Settings.Close())
	}
	for _, text := range view.Notices {
		p.notice(text)
	}
	p.guard.Hold = append(p.guard.Hold, view.Obeyed...)
	for _, name := range view.Nested {
		p.guardConfig.GitDirs = append(p.guardConfig.GitDirs, path.Join(p.workspace.Target, name))
	}
	for _, name := range view.Shadows {
		p.cover(name, rootfs.Mount{Kind: rootfs.Mask}, nil)
	}
	if !view.Settings {
		return view, dirs.Settings.Close()
	}
	return view, p.planSettings(dirs.Settings, view)
}

func (p *gitPlanner) runHelper(dirs gitview.Dirs) (gitview.View, error) {
	opts, err := p.options()
	if err != nil {
		return gitview.View{}, err
	}
	placement, err := p.cgroup.HelperPlacement()
	if err != nil {
		return gitview.View{}, err
	}
	defer placement.Close()
	helper := p.manager.gitHelper(identityOf(p.root.Account))
	helper.CgroupDir, helper.CgroupTasks = placement.Dir, placement.Tasks

	ctx, cancel := context.WithTimeout(p.ctx, gitPrepareTimeout)
	defer cancel()
	return gitview.Prepare(ctx, helper, opts, dirs, p)
}

func (p *gitPlanner) options() (gitview.Options, error) {
	w := p.spec.Workspace
	opts := gitview.Options{
		Mode: w.Git, Path: p.path, Source: w.Source,
		// All descriptors go to init in one message, and a repository has two.
		MaxRepositories: (ipc.MaxFiles - len(p.planned) - len(p.forInit) - laterFiles) / 2,
		Remapped:        w.CopyOnWrite || p.root.Account.UID == WorkloadID || p.image.root != nil,
		ReadOnly:        w.ReadOnly, CopyOnWrite: w.CopyOnWrite, Image: p.spec.Image != nil, Env: p.env,
	}
	targets := slices.Clone(p.guard.Hidden)
	for _, m := range p.planned {
		targets = append(targets, m.Target)
	}
	for _, target := range targets {
		if name, ok := strings.CutPrefix(target, w.Target+"/"); ok {
			opts.Replaced = append(opts.Replaced, name)
		}
	}
	opts.Hidden = p.redactedNames()
	for _, target := range p.guard.Hidden {
		if name, ok := strings.CutPrefix(target, w.Target+"/"); ok {
			opts.Hidden = append(opts.Hidden, name)
		}
	}
	for _, g := range p.grants {
		resolved, err := caller.RealPath(g.source)
		if err != nil {
			return opts, err
		}
		for _, source := range []string{g.Source, resolved} {
			opts.Grants = append(opts.Grants, spec.Mount{Source: source, Target: g.Target, Writable: g.Writable || g.Field == spec.WorkspaceField})
		}
	}
	return opts, nil
}

// OpenDir serves the helper. A path from it has no more authority than one in the
// request, and within the workspace it follows no link at all.
func (p *gitPlanner) OpenDir(name string) (*os.File, string, error) {
	dir := hostGitDir{gitPlace: gitPlace{Named: name}}
	err := p.owner.WithOpener(p.cfg.SharedRoots, func(opener *caller.Opener) (err error) {
		for _, root := range []string{p.path, p.workspace.Source} {
			if rest, ok := strings.CutPrefix(name, root+"/"); ok && root != "" {
				dir.Named = path.Join(p.workspace.Source, rest)
				dir.file, err = opener.OpenDirIn(p.workspace.source, rest)
				return err
			}
		}
		for _, g := range p.grants {
			if g.Writable || g.Field == spec.WorkspaceField {
				opener.Distrust(g.info)
			}
		}
		dir.file, err = openDir(opener, name)
		return err
	})
	if err != nil {
		return nil, "", err
	}
	var tree *os.File
	if dir.Resolved, err = caller.RealPath(dir.file); err == nil {
		tree, err = p.manager.gitTree(dir.file, false, p.root.Account.UID)
	}
	if err != nil {
		return nil, "", errors.Join(err, dir.file.Close())
	}
	p.opened = append(p.opened, dir)
	return tree, dir.Resolved, nil
}

func openDir(opener *caller.Opener, name string) (*os.File, error) {
	dir, info, err := opener.Open(name)
	if err == nil && !info.IsDir() {
		return nil, errors.Join(fmt.Errorf("%s: %w", name, unix.ENOTDIR), dir.Close())
	}
	return dir, err
}

func (p *gitPlanner) planRepositories(store gitview.Store, repositories []gitview.Repository, writable bool) error {
	dirs, err := store.Tree(".", writable)
	if err != nil {
		return err
	}
	p.plan(rootfs.Mount{Kind: rootfs.Grant, Target: gitview.DirsPath, Writable: writable, Field: gitField}, dirs)
	for n, r := range repositories {
		if err := p.planObjects(n, r); err != nil {
			return err
		}
		m := rootfs.Mount{Kind: rootfs.Grant, Writable: writable && !r.Pointer}
		tree, err := p.entryTree(store, n, r.Pointer, m.Writable)
		if err != nil {
			return err
		}
		p.cover(path.Join(r.Worktree, ".git"), m, tree)
	}
	return nil
}

// planObjects shows the host's objects as a whole directory, in which the host
// may repack as it likes.
func (p *gitPlanner) planObjects(n int, r gitview.Repository) error {
	var objects *os.File
	if err := p.owner.WithOpener(p.cfg.SharedRoots, func(opener *caller.Opener) (err error) {
		objects, err = opener.OpenDirIn(p.opened[r.Common].file, "objects")
		return err
	}); err != nil {
		return pathError(gitField, err)
	}
	defer objects.Close()
	tree, err := p.manager.gitTree(objects, false, p.root.Account.UID)
	if err != nil {
		return err
	}
	p.plan(rootfs.Mount{Kind: rootfs.Grant, Target: gitview.ObjectsPath(n), Field: gitField}, tree)
	if r.Borrows {
		p.plan(rootfs.Mount{Kind: rootfs.Mask, Target: gitview.ObjectsPath(n) + "/info", Field: gitField}, nil)
	}
	return nil
}

// entryTree mounts what takes the place of repository n's .git: its directory, or
// where the host has a file, a file that points to it.
func (p *gitPlanner) entryTree(store gitview.Store, n int, pointer, writable bool) (*os.File, error) {
	if !pointer {
		return store.Tree(strconv.Itoa(n), writable)
	}
	name, user := fmt.Sprintf("%s/pointer-%d", p.git.dir, n), identityOf(p.root.Account)
	if err := errors.Join(os.WriteFile(name, []byte(gitview.Pointer(n)), 0o644), os.Chown(name, user.UID, user.GID)); err != nil {
		return nil, err
	}
	return rootfs.TreeAt(name, writable)
}

// cover plans a mount at a path in the workspace.
func (p *gitPlanner) cover(name string, m rootfs.Mount, tree *os.File) {
	m.Target, m.Field = path.Join(p.workspace.Target, name), gitField
	p.plan(m, tree)
}

// record writes down where the commits are to go, before any can be made.
func (p *gitPlanner) record(repositories []gitview.Repository) error {
	w := p.spec.Workspace
	record := gitRecord{Name: p.spec.Name, InPlace: !w.ReadOnly && !w.CopyOnWrite, CopyOnWrite: w.CopyOnWrite}
	for _, r := range repositories {
		target := gitTarget{Worktree: path.Join(w.Source, r.Worktree), Own: p.opened[r.Own].gitPlace, Common: p.opened[r.Common].gitPlace}
		for _, dir := range p.opened {
			if slices.Contains(r.Alternates, dir.Resolved) && !slices.Contains(target.Alternates, dir.gitPlace) {
				target.Alternates = append(target.Alternates, dir.gitPlace)
			}
		}
		target.LFS = p.placeLFS(r.LFSObjects, target.Common)
		record.Repositories = append(record.Repositories, target)
	}
	p.git.recorded = true
	return record.write(p.git.dir)
}

func (m *Manager) gitHelper(user harden.Identity) gitview.Helper {
	return gitview.Helper{User: user, Filter: m.filters.init, CommandFilter: m.filters.command}
}

// gitTree returns a detached mount of a host directory, as uid is to see it.
func (m *Manager) gitTree(dir *os.File, writable bool, uid int) (*os.File, error) {
	tree, err := rootfs.Tree(dir, writable)
	if err != nil || uid != WorkloadID {
		return tree, err
	}
	// Unmapped, it can still be read as far as anybody can.
	if err := m.mapRoot(tree); err != nil && writable {
		return nil, errors.Join(fmt.Errorf("%s cannot be id-mapped: %w", dir.Name(), err), tree.Close())
	}
	return tree, nil
}
