package trees

import (
	"errors"
	"io/fs"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/model/obeyed"
	"github.com/cordon/cordon/internal/model/redact"
)

// GitRole is what a file is to git.
type GitRole int

const (
	// NoRole is for a file that git does not obey.
	NoRole GitRole = iota
	// GitConfig is a repository's or a worktree's config.
	GitConfig
	// GitPointer is a .git file or a commondir, which names another git directory.
	GitPointer
	// GitHook is a hooks directory, or a file in one.
	GitHook
)

// IsGitDir reports whether git would obey a config in dir, now or once a HEAD is added.
// To git a repository is any directory with objects and refs.
func (t *Tree) IsGitDir(dir string) bool {
	return t.IsNamedGit(dir) || fileops.Exists(dir+"/objects") && fileops.Exists(dir+"/refs")
}

// IsNamedGit reports whether the name of dir on the host is .git.
func (t *Tree) IsNamedGit(dir string) bool {
	if dir == t.Target {
		dir = t.Source
	}
	return obeyed.Fold(path.Base(dir)) == ".git"
}

// GitRole returns what a file in the tree is to git.
func (t *Tree) GitRole(file string) GitRole {
	name := obeyed.Fold(path.Base(file))
	switch {
	case name == ".git", name == "commondir":
		return GitPointer
	case name == "config.worktree", name == "config" && t.IsGitDir(fileops.Parent(file)):
		return GitConfig
	}
	repository := t.HooksOwner(file)
	switch {
	case repository == "", strings.HasSuffix(name, ".sample"):
		return NoRole
	// Source trees have directories with these names too, but no HEAD.
	case name == "hooks", IsHookName(name), t.IsNamedGit(repository), fileops.Exists(repository + "/HEAD"):
		return GitHook
	}
	return NoRole
}

// IsHookName reports whether git runs a hook of that name.
func IsHookName(name string) bool { return slices.Contains(obeyed.HookNames(), obeyed.Fold(name)) }

// HooksOwner returns the git directory whose hooks directory is or holds name, or "".
func (t *Tree) HooksOwner(name string) string { return t.ownerOf("hooks", name) }

// IsGitLog reports whether a file is FETCH_HEAD or a reflog, in which git records commands and
// their URLs.
func (t *Tree) IsGitLog(name string) bool {
	dir, base := fileops.Split(name)
	return base == "FETCH_HEAD" && t.IsGitDir(dir) || strings.Contains(name, "/logs/") && t.ownerOf("logs", name) != ""
}

// ownerOf returns the git directory for which name is at or beneath the entry called part, or "".
func (t *Tree) ownerOf(part, name string) string {
	for name != t.Target {
		dir, base := fileops.Split(name)
		if obeyed.Fold(base) == part && t.IsGitDir(dir) {
			return dir
		}
		name = dir
	}
	return ""
}

// PointedTo returns the directory that a .git file or a commondir names, or "".
func (t *Tree) PointedTo(pointer, text string) string {
	target := strings.TrimPrefix(strings.TrimSuffix(text, "\n"), "gitdir: ")
	if target == "" || strings.ContainsFunc(target, func(r rune) bool { return r < ' ' }) {
		return ""
	}
	if path.IsAbs(target) && !fileops.Within(t.Source, target) {
		return path.Clean(target)
	}
	return t.Inside(fileops.Parent(pointer), target)
}

// HarmlessConfig returns the text to write on the host, and reports whether the config s differs
// from before only in harmless settings.
func HarmlessConfig(gitDir, before string, s *fileops.Handle) (string, bool) {
	after, err := s.Text()
	if err != nil || s.Type() != unix.S_IFREG {
		return "", false
	}
	// Git sets core.worktree in each submodule, but does not need it. It is dropped, since
	// it could point the host's checkout anywhere.
	const worktree = "\tworktree = "
	if strings.Contains(gitDir, "/modules/") && !strings.Contains(before, worktree) {
		lines := slices.DeleteFunc(slices.Collect(strings.Lines(after)), func(line string) bool { return strings.HasPrefix(line, worktree) })
		after = strings.Join(lines, "")
	}
	after = redact.Restore(after, before)
	return after, obeyed.HarmlessChange(before, after)
}

// MayHaveHooks reports whether dir, as a git directory, has a hook, or hooks that cannot be listed.
func MayHaveHooks(dir string) bool {
	hooks, err := fileops.ReadDir(dir + "/hooks")
	return err != nil && !errors.Is(err, unix.ENOENT) && !errors.Is(err, unix.ENOTDIR) ||
		slices.ContainsFunc(hooks, func(e fs.DirEntry) bool { return IsHookName(e.Name()) })
}
