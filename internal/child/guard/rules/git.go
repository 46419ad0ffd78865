package rules

import (
	"errors"
	"io/fs"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/trees"
	"github.com/cordon/cordon/internal/model/gitconfig"
	"github.com/cordon/cordon/internal/model/obeyed"
)

// maxIncludeDepth is git's own limit on nested includes.
const maxIncludeDepth = 10

// searchGit adds the files that a repository's config and hooks refer to. name is the entry
// of dir that suggests a repository: .git, or refs for a bare one.
func (r *Rules) searchGit(t *trees.Tree, dir, name string) {
	gitDir := dir
	if name == ".git" {
		gitDir = dir + "/.git"
	} else if t.IsNamedGit(dir) || !t.IsGitDir(dir) {
		return
	}
	// In a linked worktree, the .git file names the worktree's git directory, whose commondir names the shared one.
	for _, pointer := range []string{"", "/commondir"} {
		if text, err := fileops.ReadText(unix.AT_FDCWD, gitDir+pointer); err == nil {
			gitDir = t.PointedTo(gitDir+pointer, text)
		}
		if r.trees.Of(gitDir) != t {
			return
		}
		r.searchConfig(t, dir, gitDir+"/config.worktree", 0)
	}
	r.searchConfig(t, dir, gitDir+"/config", 0)
	r.searchHooks(gitDir + "/hooks")
}

// searchHooks adds the targets of a hooks directory that is a link, and of the links in it.
func (r *Rules) searchHooks(dir string) {
	entries, err := fileops.ReadDir(dir)
	if errors.Is(err, unix.ELOOP) {
		r.addTarget(dir, obeyed.Everything())
	}
	for _, entry := range entries {
		if entry.Type()&fs.ModeSymlink != 0 {
			r.addTarget(dir+"/"+entry.Name(), obeyed.Everything())
		}
	}
}

// searchConfig adds the files that a git config includes, and the hooks, programs and patterns
// that it names.
func (r *Rules) searchConfig(t *trees.Tree, worktree, config string, depth int) {
	text, err := fileops.ReadText(unix.AT_FDCWD, config)
	if errors.Is(err, unix.EINVAL) {
		r.addTarget(config, obeyed.Everything())
	}
	settings, _ := gitconfig.Parse(text) // Git obeys none of a file that it cannot read.
	for _, s := range settings {
		if included := t.Inside(fileops.Parent(config), s.Value); obeyed.IsInclude(s.Key) && s.Value != "" && depth < maxIncludeDepth && r.trees.Of(included) == t {
			if _, known := r.targets[obeyed.Fold(included)]; !known || depth == 0 {
				r.addTarget(included, obeyed.Everything())
				r.searchConfig(t, worktree, included, depth+1)
			}
		}
		hooks, programs := obeyed.GitTargets(s)
		if dir := t.Inside(worktree, hooks); hooks != "" && dir != worktree && r.trees.Of(dir) == t {
			r.addTarget(dir, obeyed.Everything())
			r.searchHooks(dir)
		}
		for _, program := range programs {
			if stat, _ := fileops.Stat(unix.AT_FDCWD, t.Inside(worktree, program)); fileops.Type(&stat) != unix.S_IFDIR {
				r.addTarget(t.Inside(worktree, program), obeyed.Everything())
			}
		}
		for _, pattern := range obeyed.GitPatterns(s) {
			if r.list.Hold(pattern) {
				clear(r.states)
			}
		}
	}
}
