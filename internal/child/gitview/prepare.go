package gitview

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/gitview/gitdir"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
)

// preparer is the helper's side of Prepare. What it opens is closed by its exit.
type preparer struct {
	Options
	supervisor                       *ipc.Conn
	settings, workspace, dirs, bases gitdir.Dir

	view View
	// entries are the .git entries seen so far, and gitDirs what they lead to.
	entries, gitDirs []string
	// budget is how many more bytes may be copied.
	budget int64

	// files are the host's files that have been asked for, by name.
	files map[string]*hostFile
	// repositories are those whose settings are known.
	repositories []*repository
	// copies are the user's files that are in the settings, and saved the bytes of
	// filtered files that are.
	copies []*hostFile
	saved  int64
}

// prepare takes the files of a Dirs, in their order.
func prepare(supervisor *ipc.Conn, opts Options, files []*os.File) (View, error) {
	p := &preparer{Options: opts, supervisor: supervisor, budget: maxCopyBytes, files: map[string]*hostFile{}}
	for i, dir := range []*gitdir.Dir{&p.settings, &p.workspace, &p.dirs, &p.bases}[:len(files)] {
		dir.File = files[i]
	}
	if p.dirs.File != nil {
		if _, err := p.visit(".", opts.Mode != spec.GitHidden); err != nil {
			return View{}, err
		}
	}
	slices.Sort(p.gitDirs)
	covered := slices.Concat(p.entries, p.Replaced)
	for _, dir := range p.gitDirs {
		// A cover beneath dir leaves its config open, so dir is shadowed even though
		// that cover then has no target, and fails the launch.
		if !slices.ContainsFunc(covered, func(other string) bool { return within(other, dir) }) {
			p.view.Shadows, covered = append(p.view.Shadows, dir), append(covered, dir)
		}
	}
	// From here on it is known what the workload must not see.
	p.Replaced = slices.Concat(covered, p.view.Shadows)
	if p.workspace.File != nil {
		p.findUncovered()
	}
	err := p.writeSettings()
	return p.view, err
}

// visit covers the .git of a worktree and those of its submodules, and reports
// whether its own was shadowed. An error means that something could stay uncovered.
func (p *preparer) visit(worktree string, show bool) (shadowed bool, err error) {
	entry := path.Join(worktree, ".git")
	replaced := slices.ContainsFunc(p.Replaced, func(dir string) bool { return within(dir, entry) })
	info, err := p.workspace.Lstat(entry)
	switch {
	case isAbsent(err), err != nil && replaced, slices.Contains(p.entries, entry):
		return false, nil
	case err != nil:
		// One workload could close a directory, and the next open it again.
		return false, fmt.Errorf("%s/%w; it cannot be covered until the directories above it can be searched", p.Source, err)
	}
	if p.entries = append(p.entries, entry); len(p.entries) > maxCovers || !isInside(entry) {
		return false, fmt.Errorf("the workspace has more than %d submodules, or one more than %d directories deep", maxCovers, maxDepth)
	}
	show = show && !replaced

	var taken *snapshot
	s, problem := p.locate(worktree, info.Mode())
	switch {
	case !show && problem == nil:
		p.noteObeyed(worktree, s, p.readConfig(worktree, s, false))
	case !show:
	case problem != nil:
	case p.view.room(p.Options) <= 0:
		problem = errors.New("there are too many submodules to show")
	default:
		if taken, problem = p.read(worktree, s); taken != nil {
			r := p.addRepository(worktree, s, false)
			p.view.Repositories[taken.number].LFSObjects, taken.hasLFS = r.lfs.path, r.lfs.mounted
		}
	}
	if taken == nil && !replaced {
		p.view.Shadows = append(p.view.Shadows, entry)
		if show {
			p.notice("%s is shadowed by an empty one: %v", path.Join(p.Source, entry), problem)
		}
	}

	incomplete := false
	for _, place := range p.submodules(worktree, s) {
		shadowed, err := p.visit(place, taken != nil)
		if err != nil {
			return false, err
		}
		incomplete = incomplete || shadowed
	}
	if taken == nil {
		return true, nil
	}
	return false, p.write(taken, p.config(s, taken, incomplete)+include(settingsOf(taken.number)+"/config"))
}

// isAbsent reports whether an error says that there is nothing at a path, short
// of following a link.
func isAbsent(err error) bool {
	errno, _ := errors.AsType[unix.Errno](err)
	return slices.Contains([]unix.Errno{unix.ENOENT, unix.ENOTDIR, unix.ENAMETOOLONG, unix.EINVAL}, errno)
}

func (p *preparer) notice(format string, args ...any) {
	text := clip(fmt.Sprintf(format, args...))
	switch count := len(p.view.Notices); {
	case count > maxNotices || slices.Contains(p.view.Notices, text):
		return
	case count == maxNotices:
		text = "there are further problems with the workspace's repositories"
	}
	p.view.Notices = append(p.view.Notices, text)
}

// isReplaced reports whether the sandbox sees something else at a path in the
// workspace. It ignores case, as the workspace's filesystem may.
func (p *preparer) isReplaced(name string) bool {
	return slices.ContainsFunc(p.Replaced, func(dir string) bool { return within(strings.ToLower(dir), strings.ToLower(name)) })
}

// isVisible reports whether the sandbox sees what the host has at a path.
func (p *preparer) isVisible(hostPath string) bool {
	name, inWorkspace := strings.CutPrefix(hostPath, p.Path+"/")
	return p.granted(hostPath) != "" && (!inWorkspace || !p.isReplaced(name))
}
