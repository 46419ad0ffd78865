// Package view generates what a sandbox sees of the host's git: a copy of each git
// directory without its secrets, and the user's settings in a form that works inside.
// It runs in the git helper, as the workload's user, and reads files that an earlier
// workload may have written.
package view

import (
	"errors"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/child/git/twoway"
	"github.com/cordon/cordon/internal/model/gitmsg"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
)

// preparer is the state of one Prepare. The helper's exit closes the files that it opens.
type preparer struct {
	gitmsg.Prepare
	supervisor                       *ipc.Conn
	settings, workspace, dirs, bases gitdir.Dir

	view gitmsg.View
	// entries are the .git entries seen so far. gitDirs are the git directories in the
	// workspace to which they point.
	entries, gitDirs []string
	// budget is how many more bytes may be copied.
	budget int64

	// files are the host's files that have been asked for, by name.
	files map[string]*hostFile
	// repositories are those whose settings are known.
	repositories []*repository
	// copies are the user's ignore and attributes files that have been copied to the settings.
	// saved counts the bytes of the filtered files copied there.
	copies []*hostFile
	saved  int64
	// starts describe the git directories that are to be kept in step with the host's.
	starts []twoway.Start
}

// Prepare serves request.Prepare. It asks the supervisor for the host's paths that it needs.
func Prepare(supervisor *ipc.Conn, request gitmsg.Request, files ipc.Files) (gitmsg.View, error) {
	p := &preparer{Prepare: *request.Prepare, supervisor: supervisor, budget: maxCopyBytes, files: map[string]*hostFile{}}
	p.settings.File, p.workspace.File = files.Get(p.Settings), files.Get(p.Workspace)
	p.dirs.File, p.bases.File = files.Get(request.Dirs), files.Get(request.Bases)
	if p.dirs.File != nil {
		if _, err := p.visit(".", p.Mode != spec.GitHidden); err != nil {
			return gitmsg.View{}, err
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
	// From here on, Replaced lists everything that the workload must not see.
	p.Replaced = slices.Concat(covered, p.view.Shadows)
	if p.workspace.File != nil {
		p.findUncovered()
	}
	movable, err := p.makeModuleDirs()
	err = errors.Join(err, p.writeSettings())
	// Last, since the record covers the hooks.
	for _, start := range p.starts {
		start.Anonymous = p.lacksIdentity(start.Number)
		if start.Held = slices.Concat(p.Hold, p.view.Obeyed); start.Number == "0" {
			start.Movable = movable
		}
		err = errors.Join(err, twoway.Begin(start))
	}
	return p.view, err
}

// visit plans a cover for the .git of a worktree and of each submodule: a generated git directory
// if show is set and that is possible, or else an empty one. It reports whether the worktree's
// own .git got no git directory. An error means that a .git could stay uncovered.
func (p *preparer) visit(worktree string, show bool) (shadowed bool, err error) {
	entry := path.Join(worktree, ".git")
	replaced := slices.ContainsFunc(p.Replaced, func(dir string) bool { return within(dir, entry) })
	info, err := p.workspace.Lstat(entry)
	switch {
	case gitmsg.IsAbsent(err), err != nil && replaced, slices.Contains(p.entries, entry):
		return false, nil
	case err != nil:
		// One workload could remove a directory's search permission, and the next restore it.
		return false, fmt.Errorf("%s/%w; it cannot be covered until the directories above it can be searched", p.Source, err)
	}
	if p.entries = append(p.entries, entry); len(p.entries) > gitmsg.MaxCovers || !gitmsg.IsLocal(entry) {
		return false, fmt.Errorf("the workspace has more than %d submodules, or one more than %d directories deep", gitmsg.MaxCovers, gitmsg.MaxDepth)
	}
	show = show && !replaced

	var taken *snapshot
	s, problem := p.locate(worktree, info.Mode())
	switch {
	case !show && problem == nil:
		p.noteObeyed(worktree, s, p.readConfig(worktree, s, false))
	case !show:
	case problem != nil:
	case p.view.Room(&p.Prepare) <= 0:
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
	settings := gitmsg.SettingsOf(taken.number)
	return false, p.write(taken, include(settings+"/"+inheritedFile)+p.config(s, taken, incomplete)+include(settings+"/config"))
}

func (p *preparer) notice(format string, args ...any) {
	text := gitmsg.OneLine(fmt.Sprintf(format, args...))
	switch count := len(p.view.Notices); {
	case count > gitmsg.MaxNotices || slices.Contains(p.view.Notices, text):
		return
	case count == gitmsg.MaxNotices:
		text = "there are further problems with the workspace's repositories"
	}
	p.view.Notices = append(p.view.Notices, text)
}

// isReplaced reports whether the sandbox sees something else at a path in the
// workspace. It ignores case, as the workspace's filesystem may.
func (p *preparer) isReplaced(name string) bool {
	return slices.ContainsFunc(p.Replaced, func(dir string) bool { return within(strings.ToLower(dir), strings.ToLower(name)) })
}

// isWritable reports whether a host path is in a grant that workloads may write.
func (p *preparer) isWritable(hostPath string) bool {
	return slices.ContainsFunc(p.Grants, func(g spec.Mount) bool { return g.Writable && spec.Within(g.Source, hostPath) })
}

// isVisible reports whether the sandbox sees what the host has at a path.
func (p *preparer) isVisible(hostPath string) bool {
	name, inWorkspace := strings.CutPrefix(hostPath, p.Path+"/")
	return p.InSandbox(hostPath) != "" && (!inWorkspace || !p.isReplaced(name))
}
