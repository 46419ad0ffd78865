package view

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/spec"
)

// scratchLFS is git-lfs's storage when the git directory is read-only. Git-lfs writes
// a copy of a file even to find that the file has not changed.
const scratchLFS = "/var/tmp/git-lfs"

// lfsReference returns the path of an empty directory of git objects. When that is an alternate,
// git-lfs takes missing objects from the gitmsg.LFSPath beside it.
func lfsReference(n int) string { return gitmsg.SettingsOf(n) + "/objects" }

// lfsStore is the directory in which the host keeps a repository's LFS objects.
type lfsStore struct {
	path string
	// mounted says that the directory is mounted at gitmsg.LFSPath. writable says that the
	// mount is of its parent, and is writable.
	mounted, writable bool
}

// usesLFS reports whether the filter named lfs is plain git-lfs. An extension is a
// further program, which may encrypt.
func (c hostConfig) usesLFS() bool {
	process, _ := c.last("filter.lfs.process")
	clean, _ := c.last("filter.lfs.clean")
	commands := process.Value + " " + clean.Value
	return (strings.Contains(commands, "git-lfs") || strings.Contains(commands, "git lfs")) &&
		!slices.ContainsFunc(c, func(s setting) bool { return strings.HasPrefix(s.Key, "lfs.extension.") })
}

// findLFS finds a repository's LFS objects, and has them mounted unless the sandbox sees them anyway.
func (p *preparer) findLFS(r *repository) lfsStore {
	usual := lfsStore{path: r.common.path + "/lfs/objects"}
	storage, _ := r.config.last("lfs.storage")
	name, trusted := usual.path, true
	if storage.Value != "" {
		name, trusted = path.Join(gitdir.Resolve(r.common.path, storage.Value), "objects"), storage.trusted
	}
	// People move the LFS directories to a larger disk, and leave a link.
	for _, link := range []string{"lfs", "lfs/objects"} {
		if target, err := r.common.Readlink(link); err == nil && name == usual.path {
			name, trusted = gitdir.Resolve(path.Dir(path.Join(r.common.path, link)), target)+strings.TrimPrefix("lfs/objects", link), false
		}
	}
	if r.uncovered && p.isVisible(name) || name == usual.path && !r.common.Has("lfs/objects") {
		return lfsStore{path: name}
	}
	objects, err := p.openLFS(r, name, trusted)
	if err == nil && len(p.view.LFS)%2 == 0 && p.view.Room(&p.Prepare) <= 0 {
		err = errors.New("there are too many submodules")
	}
	if err != nil {
		p.notice("the LFS objects of %s cannot be read in the sandbox: %v", path.Join(p.Source, r.worktree), err)
		return usual
	}
	if p.WritesHostRepository() && path.Base(name) == "objects" && (trusted || objects.File != nil) {
		// Git-lfs moves new objects in from a directory beside them.
		if storage, err := p.openLFSStorage(path.Dir(name)); err == nil && !spec.Within(p.Path, storage.path) {
			p.view.LFS = append(p.view.LFS, gitmsg.LFSMount{Number: r.number, Handle: storage.handle, Writable: true})
			return lfsStore{path: name, mounted: true, writable: true}
		}
	}
	if objects.File == nil {
		return lfsStore{path: name}
	}
	p.view.LFS = append(p.view.LFS, gitmsg.LFSMount{Number: r.number, Handle: objects.handle})
	inside, inWorkspace := strings.CutPrefix(objects.path, p.Path+"/")
	if inWorkspace && !slices.ContainsFunc(slices.Concat(p.entries, p.gitDirs, p.Replaced, p.view.Shadows), func(dir string) bool { return within(dir, inside) }) {
		p.view.Shadows = append(p.view.Shadows, inside)
	}
	return lfsStore{path: objects.path, mounted: true}
}

// openLFS opens a directory of LFS objects, and returns an empty hostDir if it does not exist yet.
// Unless the path is trusted, the directory must have git-lfs's layout.
func (p *preparer) openLFS(r *repository, name string, trusted bool) (hostDir, error) {
	answer, objects, err := p.ask(gitmsg.Open{Path: name})
	if answer.Missing {
		if trusted {
			return hostDir{}, nil
		}
		if _, err := p.openLFSStorage(path.Dir(name)); err != nil || path.Base(name) == "objects" {
			return hostDir{}, err
		}
	}
	if err != nil {
		return hostDir{}, err
	}
	switch above := path.Dir(path.Dir(objects.path)); {
	case trusted:
	case !holdsLFSObjects(objects):
		return hostDir{}, fmt.Errorf("%s holds something else", objects.path)
	case above != r.common.path && p.isGitDir(above):
		return hostDir{}, fmt.Errorf("%s belongs to another repository", objects.path)
	}
	return objects, nil
}

// openLFSStorage opens a directory that holds nothing but what git-lfs keeps.
func (p *preparer) openLFSStorage(name string) (hostDir, error) {
	storage, err := p.open(name)
	if err != nil {
		return storage, err
	}
	names, err := storage.List(".")
	known := []string{"bad", "cache", "incomplete", "lockcache.db", "logs", "objects", "tmp"}
	if slices.ContainsFunc(names, func(entry string) bool { return !slices.Contains(known, entry) }) {
		err = fmt.Errorf("%s is not git-lfs's storage", storage.path)
	}
	return storage, err
}

// isGitDir reports whether a host directory is a git directory. One that cannot be opened
// counts as such, unless it is outside the operator's shared roots.
func (p *preparer) isGitDir(name string) bool {
	answer, dir, err := p.ask(gitmsg.Open{Path: name})
	if err != nil {
		return !answer.Unshared
	}
	return dir.Has("HEAD")
}

// holdsLFSObjects reports whether a directory is laid out as ab/cd/abcd…, going by
// the first entry at each level.
func holdsLFSObjects(objects hostDir) bool {
	dir := "."
	for _, digits := range []int{2, 2, 64} {
		names, err := objects.List(dir)
		names = slices.DeleteFunc(names, func(name string) bool { return dir == "." && name == "logs" })
		if err != nil || slices.ContainsFunc(names, func(name string) bool { return len(name) != digits || strings.Trim(name, "0123456789abcdef") != "" }) {
			return false
		}
		if len(names) == 0 {
			return path.Base(objects.path) == "objects"
		}
		dir = path.Join(dir, names[0])
	}
	return true
}

// shareLFS makes the mount point, or the link, for the host's LFS objects. In an uncovered
// repository it also tells git-lfs where to keep new objects.
func (p *preparer) shareLFS(r *repository, config gitdir.Config) error {
	if r.lfs.path == "" {
		return nil
	}
	storage, _ := r.config.last("lfs.storage")
	visible := r.uncovered && p.isVisible(r.lfs.path)
	switch {
	case !r.uncovered:
	case p.ReadOnly:
		config["lfs.storage"] = scratchLFS
	case r.lfs.writable:
		config["lfs.storage"] = path.Dir(gitmsg.LFSPath(r.number))
	case !visible || !p.isWritable(r.lfs.path):
		config["lfs.storage"] = "cordon-lfs"
		p.notice("new LFS objects of %s go to %s/cordon-lfs/objects; to have them go to the usual place, add --mount %s:rw",
			path.Join(p.Source, r.worktree), r.common.path, path.Dir(r.lfs.path))
	case storage.Value != "":
		config["lfs.storage"] = path.Dir(p.InSandbox(r.lfs.path))
	}
	if !r.lfs.mounted && !visible {
		return nil
	}
	number := strconv.Itoa(r.number)
	err := errors.Join(p.settings.Mkdir(number), p.settings.Mkdir(number+"/objects"), p.settings.Mkdir(number+"/lfs"))
	if r.lfs.mounted {
		return errors.Join(err, p.settings.Mkdir(number+"/lfs/objects"))
	}
	return errors.Join(err, unix.Symlinkat(p.InSandbox(r.lfs.path), int(p.settings.Fd()), number+"/lfs/objects"))
}
