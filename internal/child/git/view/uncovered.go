package view

import (
	"path"
	"slices"
	"syscall"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

const (
	// maxSearched bounds the directories that are searched for repositories, and
	// maxSearchedEntries the entries read from each. A launch must not walk a whole tree.
	maxSearched        = 128
	maxSearchedEntries = 256
)

// findUncovered adds the repositories that keep the host's git directory: nested ones near
// the top of the workspace, and in the shared mode all. A repository that is not found
// still gets the user's global settings.
func (p *preparer) findUncovered() {
	queue := []string{"."}
	for i := 0; i < len(queue) && i < maxSearched; i++ {
		dir := queue[i]
		info, err := p.workspace.Lstat(dir)
		if err != nil || p.isReplaced(dir) {
			continue
		}
		// A directory with exactly two links has no subdirectory.
		if p.addUncovered(dir); info.Sys().(*syscall.Stat_t).Nlink == 2 {
			continue
		}
		names, _ := p.workspace.Peek(dir, maxSearchedEntries) // What cannot be listed is not searched.
		for _, entry := range names {
			if entry.IsDir() && entry.Name() != ".git" && entry.Name() != "node_modules" {
				queue = append(queue, path.Join(dir, entry.Name()))
			}
		}
	}
}

// addUncovered adds the repository of a worktree, if it has one, and its submodules.
func (p *preparer) addUncovered(worktree string) {
	entry := path.Join(worktree, ".git")
	info, err := p.workspace.Lstat(entry)
	if err != nil || p.isReplaced(entry) || len(p.repositories) >= gitmsg.MaxCovers ||
		slices.ContainsFunc(p.repositories, func(r *repository) bool { return r.worktree == worktree }) {
		return
	}
	var s *source
	if info.IsDir() {
		// Nothing of this directory is mounted, so the supervisor need not open it.
		var dir gitdir.Dir
		if dir, err = p.workspace.Sub(entry); err == nil {
			own := hostDir{Dir: dir, path: path.Join(p.Path, entry)}
			s, err = load(own, own, false)
		}
	} else {
		s, err = p.locate(worktree, info.Mode())
	}
	// A repository that cannot be loaded is of no use to git in the sandbox either.
	if err != nil {
		return
	}
	if !p.isVisible(s.own.path) {
		if worktree == "." {
			p.notice("the git directory of %s lies outside it; for git to work, add --mount %s:rw, or use --git private", p.Source, s.common.path)
		}
		return
	}
	p.addRepository(worktree, s, true)
	for _, place := range p.submodules(worktree, s) {
		p.addUncovered(place)
	}
}
