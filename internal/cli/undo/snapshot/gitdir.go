package snapshot

import (
	"cmp"
	"crypto/sha1" //nolint:gosec // Git names its objects with it.
	"crypto/sha256"
	"errors"
	"io"
	"maps"
	"math"
	"os"
	"path"
	"slices"
	"strings"
	"sync/atomic"

	"golang.org/x/sync/errgroup"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// gitDir is what a scan has learnt of a git directory.
type gitDir struct {
	path string
	// common is the git directory that has the objects and the config. Only a linked worktree's is another.
	common *gitDir
	// length is the length of the objects' sums.
	length int
	// index has the index and its shared indexes, by name.
	index   map[string]*Entry
	exclude *Entry
	// borrows is set if some objects are in another repository, and incomplete if some were not saved.
	borrows, incomplete bool
}

// isSavedPart reports whether a directory at the top of a git directory is saved. The others are
// caches, or belong to other programs.
func isSavedPart(name string) bool {
	return slices.Contains([]string{"refs", "reftable", "logs", "info", "hooks", "branches", "rr-cache",
		"rebase-merge", "rebase-apply", "sequencer", "objects", "modules", "worktrees"}, name)
}

// isSharedPart reports whether a name at the top of a repository's git directory belongs to its linked worktrees too.
func isSharedPart(name string) bool {
	return slices.Contains([]string{"refs", "packed-refs", "reftable", "logs", "info", "config", "shallow", "objects", "worktrees"}, name)
}

// target returns the path that a file such as .git or gitdir in the directory from names, as in an Entry.
func (s *Snapshot) target(from, text string) string {
	onHost := path.Clean(text)
	if !path.IsAbs(onHost) {
		onHost = path.Join(realPath(s.Root, from), text)
	}
	if rest, ok := beneath(s.Root, onHost); ok {
		return rest
	}
	if onHost == s.Root {
		return "."
	}
	return onHost
}

// outsideGitDir records the project's git directory if it lies outside the project. A workload
// could have written the .git file, so that directory must point back to the project.
func (c *scan) outsideGitDir(top *dir) {
	if len(c.earlier) > 0 {
		c.taken.Outside, c.taken.OwnGitDir = c.earlier[0].Outside, c.earlier[0].OwnGitDir
	} else if named, ok := strings.CutPrefix(top.text(".git"), "gitdir: "); ok {
		own := c.taken.target(".", named)
		if !path.IsAbs(own) {
			return
		}
		d, err := openTop(own, own, 0)
		if err != nil {
			return
		}
		defer d.close()
		if c.taken.target(own, d.text("gitdir")) == ".git" && path.Base(path.Dir(own)) == "worktrees" {
			c.taken.Outside, c.taken.OwnGitDir = path.Dir(path.Dir(own)), own
		} else if named := cmp.Or(setting(d, "core.worktree"), setting(d, gitmsg.WorktreeKey)); named != "" && c.taken.target(own, named) == "." {
			c.taken.Outside, c.taken.OwnGitDir = own, own
		}
	}
	if c.taken.Outside == "" {
		return
	}
	d, err := openTop(c.taken.Outside, c.taken.Outside, toList)
	if err != nil {
		c.fail(err)
		return
	}
	defer d.close()
	names, err := d.names(math.MaxInt64)
	c.check(err)
	if c.taken.Outside != c.taken.OwnGitDir {
		names = slices.DeleteFunc(names, func(name string) bool { return !isSharedPart(name) })
		if !gitconfig.IsTrue(setting(d, "core.bare")) {
			c.noteBranches(d, d.path)
		}
	}
	c.add(ownEntry(d))
	c.gitDirectory(d, names, nil, 0)
}

// setting returns the last value of a key in a git directory's config, without its includes.
func setting(d *dir, key string) string { return lastValue(d.text("config"), key) }

func lastValue(config, key string) (value string) {
	settings, _ := gitconfig.Parse(config) // Git refuses such a repository too.
	for _, s := range settings {
		if s.Key == key {
			value = s.Value
		}
	}
	return value
}

// noteBranches records the branches that another worktree, whose git directory is d, is working on.
func (c *scan) noteBranches(d *dir, common string) {
	branches := []string{strings.TrimPrefix(d.text("HEAD"), "ref: "), d.text("rebase-merge/head-name"), d.text("rebase-apply/head-name")}
	var log Entry
	if logs, err := d.open("logs", toList); err == nil {
		log, _ = logs.stat("HEAD")
		logs.close()
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.taken.Activity += log.Stamp.Size
	for _, branch := range branches {
		if strings.HasPrefix(branch, "refs/") {
			c.taken.Elsewhere = append(c.taken.Elsewhere, join(common, branch))
		}
	}
}

// enterRepository records the .git in d if that is a directory, and returns the working tree
// that starts at d. It returns outer if the .git leads to no git directory of the snapshot's.
func (c *scan) enterRepository(d *dir, outer worktree) worktree {
	own := join(d.path, ".git")
	if e, _ := d.stat(".git"); e.IsDir() {
		c.part(d, e, 0, func(sub *dir, names []string) { c.gitDirectory(sub, names, nil, 0) })
	} else if named, ok := strings.CutPrefix(d.text(".git"), "gitdir: "); ok {
		own = c.taken.target(d.path, named)
	}
	c.mu.Lock()
	g := c.gitDirs[own]
	c.mu.Unlock()
	if g == nil {
		return outer
	}
	tree := worktree{length: g.common.length, rules: c.newRules(d.path, g.common.exclude)}
	objects := c.objectDirs(c.taken.Root, g.common.path, !g.common.incomplete)
	// If git cannot read the index, no file is tracked, and so each is copied.
	if g.index["index"] != nil {
		if listing, err := c.listIndex(c.ctx, tree.length, g.index, objects); err == nil {
			tree.tracked = parseIndex(listing, d.path)
		}
	}
	if !g.common.borrows {
		tree.repository, tree.objects = g.common.path, objects
	}
	return tree
}

// part records a directory within a git directory, and calls visit unless it is omitted.
func (c *scan) part(parent *dir, e Entry, depth int, visit func(*dir, []string)) {
	if old := c.before(e.Path); old.IsDir() && old.omitted() {
		e.Omitted = old.Omitted
	} else if depth > maxDepth {
		e.Omitted = OverBudget
	} else {
		c.enter(parent, &e, math.MaxInt64, visit)
	}
	if e.omitted() {
		c.add(e)
	}
}

// contents records the files in a directory within a git directory, and returns them. It calls
// subdirectory for each directory. Git's lock files are left out.
func (c *scan) contents(d *dir, names []string, subdirectory func(name string, e Entry)) map[string]*Entry {
	files := map[string]*Entry{}
	for _, name := range names {
		e, err := d.stat(name)
		switch {
		case err != nil || c.ctx.Err() != nil:
			c.check(err)
		case e.IsDir():
			subdirectory(name, e)
		case strings.HasSuffix(name, ".lock") || name == "gc.pid":
		case c.leaf(d, &e, worktree{length: sha1.Size}):
			files[name] = &e
			c.add(e)
		}
	}
	return files
}

// plainPart records a directory within a git directory with all that it holds, and returns its own files.
func (c *scan) plainPart(parent *dir, e Entry, depth int) (files map[string]*Entry) {
	c.part(parent, e, depth, func(d *dir, names []string) {
		files = c.contents(d, names, func(_ string, e Entry) { c.plainPart(d, e, depth+1) })
	})
	return files
}

// gitDirectory records the named parts of a git directory. common is set if it is a linked worktree's.
func (c *scan) gitDirectory(d *dir, names []string, common *gitDir, depth int) {
	g := &gitDir{path: d.path, common: common, length: sha1.Size}
	if common == nil {
		g.common = g
	}
	if setting(d, "extensions.objectformat") == "sha256" {
		g.length = sha256.Size
	}
	g.index = c.contents(d, names, func(name string, e Entry) {
		switch {
		case !isSavedPart(name):
			e.Omitted = IgnoredByGit
			c.add(e)
		case name == "objects":
			c.part(d, e, depth+1, func(objects *dir, names []string) { c.objectFiles(objects, names, g) })
		case name == "modules":
			c.modules(d, e, depth+1)
		case name == "worktrees":
			c.part(d, e, depth+1, func(worktrees *dir, names []string) { c.linkedWorktrees(worktrees, names, g, depth+2) })
		case name == "info":
			g.exclude = c.plainPart(d, e, depth+1)["exclude"]
		default:
			c.plainPart(d, e, depth+1)
		}
	})
	maps.DeleteFunc(g.index, func(name string, _ *Entry) bool { return !isIndexFile(name) })
	c.mu.Lock()
	defer c.mu.Unlock()
	c.gitDirs[g.path] = g
	c.taken.GitDirs = append(c.taken.GitDirs, g.path)
}

// modules records a directory of submodules' git directories. A submodule's name may have slashes.
func (c *scan) modules(parent *dir, e Entry, depth int) {
	c.part(parent, e, depth, func(d *dir, names []string) {
		if slices.Contains(names, "HEAD") && slices.Contains(names, "objects") {
			c.gitDirectory(d, names, nil, depth)
		} else {
			c.contents(d, names, func(_ string, e Entry) { c.modules(d, e, depth+1) })
		}
	})
}

// linkedWorktrees records the git directories of the linked worktrees that lie in the project. Of
// the others it notes only the branches.
func (c *scan) linkedWorktrees(d *dir, names []string, common *gitDir, depth int) {
	c.contents(d, names, func(name string, e Entry) {
		if old := c.before(e.Path); old.IsDir() || !path.IsAbs(c.taken.target(e.Path, d.text(name+"/gitdir"))) {
			c.part(d, e, depth, func(own *dir, names []string) { c.gitDirectory(own, names, common, depth) })
		} else if other, err := d.open(name, toList); err == nil {
			defer other.close()
			c.noteBranches(other, common.path)
		}
	})
}

// objectFiles records a git directory's loose objects and packs, and gives the store a link to each.
func (c *scan) objectFiles(objects *dir, names []string, g *gitDir) {
	var directories errgroup.Group
	directories.SetLimit(cap(c.workers))
	var incomplete atomic.Bool
	c.contents(objects, names, func(name string, e Entry) {
		if name == "info" {
			g.borrows = c.plainPart(objects, e, maxDepth-1)["alternates"] != nil
			return
		}
		if len(name) != 2 && name != "pack" {
			return
		}
		directories.Go(func() error {
			if !c.objectDirectory(objects, e) {
				incomplete.Store(true)
			}
			return nil
		})
	})
	_ = directories.Wait() // Errors end the scan through fail.
	g.incomplete = incomplete.Load()
}

// objectDirectory records one directory of object files, and reports whether each was saved.
func (c *scan) objectDirectory(objects *dir, e Entry) (complete bool) {
	d, err := objects.open(path.Base(e.Path), toList)
	if err != nil {
		return false
	}
	defer d.close()
	entries, complete := []Entry{e}, true
	c.check(d.list(func(name string, inode uint64) bool {
		if !isObjectFile(name) {
			return true
		}
		e := Entry{Path: join(d.path, name), Mode: unix.S_IFREG | 0o444, Stamp: Stamp{Inode: inode}, Object: true}
		if old := c.latest().at(e.Path); old == nil || old.omitted() {
			if e.Omitted, err = c.keepObject(d, name); err != nil {
				c.check(err)
				return true
			}
		}
		entries, complete = append(entries, e), complete && !e.omitted()
		return c.ctx.Err() == nil
	}))
	c.add(entries...)
	return complete
}

// isObjectFile reports whether a name is a loose object's, or that of a part of a pack that git cannot do without.
func isObjectFile(name string) bool {
	if rest, inPack := strings.CutPrefix(name, "pack-"); inPack || strings.HasPrefix(name, "loose-") {
		return slices.Contains([]string{".pack", ".idx", ".promisor", ".mtimes"}, path.Ext(rest))
	}
	return strings.Trim(name, "0123456789abcdef") == ""
}

// keepObject gives the store a hard link to an object file, or a copy if no link can be made.
func (c *scan) keepObject(d *dir, name string) (Omission, error) {
	kept := c.objectPath(join(d.path, name))
	e, err := d.stat(name)
	if err != nil || !e.is(unix.S_IFREG) {
		return Unreadable, err
	}
	if err = unix.Linkat(d.fd, name, unix.AT_FDCWD, kept, 0); errors.Is(err, unix.ENOENT) {
		if err := os.MkdirAll(path.Dir(kept), 0o700); err != nil {
			return Saved, err
		}
		err = unix.Linkat(d.fd, name, unix.AT_FDCWD, kept, 0)
	}
	if _, statErr := os.Lstat(kept); err == nil || statErr == nil {
		return Saved, nil
	}
	if c.objects.Add(e.Stamp.Size) > c.Limits.Objects {
		c.objects.Add(-e.Stamp.Size)
		return OverBudget, nil
	}
	file, _, err := d.openFile(name)
	if errors.Is(err, unix.EACCES) {
		return Unreadable, nil
	} else if err != nil {
		return Saved, err
	}
	// Between two os.Files, the kernel copies, and shares the blocks where it can.
	source := os.NewFile(uintptr(file), name)
	defer source.Close()
	draft, err := os.CreateTemp(c.path(scratchDir), "")
	if err != nil {
		return Saved, err
	}
	_, err = io.CopyN(draft, source, e.Stamp.Size)
	if err := errors.Join(err, draft.Chmod(0o444), draft.Close()); err != nil {
		return Saved, err
	}
	return Saved, os.Rename(draft.Name(), kept)
}
