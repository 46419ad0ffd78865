package sandbox

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/gitview"
)

// describe says what arrived beneath prefix, and what to do with it. inPlace says that
// the workload changed the host's files directly.
func (a GitArrival) describe(prefix string, inPlace bool) (notices []string) {
	git := "git -C " + shellWord(a.Worktree)
	say := func(format string, args ...any) { notices = append(notices, fmt.Sprintf(format, args...)) }
	// find returns the first ref that matches one of the patterns, as a word of a command.
	find := func(patterns ...string) string {
		for _, ref := range a.Refs {
			name := strings.TrimPrefix(ref.Name, prefix)
			if slices.ContainsFunc(patterns, func(pattern string) bool {
				start, open := strings.CutSuffix(pattern, "...")
				matches, _ := path.Match(pattern, name) // The patterns are well formed.
				return matches || open && strings.HasPrefix(name, start)
			}) {
				return shellWord(ref.Name)
			}
		}
		return ""
	}
	if a.Created {
		say("the submodule at %s was cloned in the sandbox, and the host has its repository; to let it fetch from the URL in .gitmodules, "+
			"run `git -C %s submodule init && git -C %[2]s submodule sync`", a.Worktree, shellWord(a.superproject))
	}
	if a.LFSObjects > 0 {
		say("%s arrived in %s", counted(a.LFSObjects, "LFS object", "LFS objects"), a.Worktree)
	}
	if len(a.Refs) == 0 {
		return notices
	}
	if a.Commits == 0 {
		say("the sandbox's work is in %s: %s", a.Worktree, a.refList())
	} else {
		say("%s arrived in %s: %s", counted(a.Commits, "new commit", "new commits"), a.Worktree, a.refList())
	}

	branch := find("heads...", "HEAD", "worktrees/*/HEAD")
	// Git refuses to merge over files that have been changed, even to the same content.
	switch {
	case branch == "":
	case inPlace && a.Switched:
		name := strings.TrimPrefix(a.Refs[0].Name, prefix+"heads/")
		say("the sandbox switched to the branch %s, whose files are already there; follow it with "+
			"`%s branch -f -- %[1]s %[3]s && %[2]s symbolic-ref HEAD %[4]s && %[2]s reset`", shellWord(name), git, branch, shellWord("refs/heads/"+name))
	case inPlace && a.Rewrites:
		say("the sandbox rewrote commits of your branch, and its files are already there; replace your commits with `%s reset %s`", git, branch)
	case a.Rewrites:
		say("the sandbox rewrote commits of your branch; replace your commits with `%s reset --keep %s`", git, branch)
	case inPlace && a.Continues:
		say("their files are already there, so put them on your branch with `%s reset %s`", git, branch)
	case inPlace:
		say("stash the changed files and merge, with `%s stash -u && %[1]s merge %s`; "+
			"whatever was not committed, your own edits and new files too, is then in that stash", git, branch)
	case a.Continues:
		say("merge with `%s merge %s`; or, if their files are there first, as after `supctl apply`, use `%[1]s reset %[2]s`", git, branch)
	default:
		say("merge with `%s merge %s`", git, branch)
	}
	if stash := find(gitview.StashRef, gitview.StashesRef+"*"); stash != "" {
		apply := git + " stash apply " + stash
		if inPlace && branch == "" {
			// The host's index may still have what was stashed, and git would then leave the file as it is.
			apply = git + " reset -q && " + apply
		}
		say("get a stash's changes back with `%s`", apply)
		if find(gitview.StashesRef+"*") != "" {
			say("older stashes may hold uncommitted work of yours: list them all with `%s for-each-ref --sort=-creatordate --format='%%(refname) %%(subject)' %s %s`",
				git, prefix+gitview.StashRef, prefix+gitview.StashesRef)
		}
	}
	if index := find(gitview.IndexRef, "worktrees/*/"+gitview.IndexRef); index != "" {
		say("see what was staged and not committed with `%s show %s`", git, index)
	}
	if lost := find(gitview.LostRef); lost != "" {
		say("list the commits that were amended, reset or dropped with `%s log %s --not --exclude=%[2]s --all`", git, lost)
	}
	return notices
}

func (a GitArrival) refList() string {
	const maxNamed = 4
	var names []string
	for _, ref := range a.Refs[:min(len(a.Refs), maxNamed)] {
		names = append(names, ref.Name)
	}
	list := strings.Join(names, ", ")
	if more := len(a.Refs) + a.Unlisted - len(names); more > 0 {
		list += fmt.Sprintf(" and %d more", more)
	}
	return list
}

func counted(n int, one, many string) string {
	if n == 1 {
		return "1 " + one
	}
	return fmt.Sprint(n, " ", many)
}

// shellWord quotes a word of a command that the user may paste. The workload
// chooses the names of branches, and git allows $ and ; in them.
func shellWord(word string) string {
	if strings.Trim(word, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-") == "" {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}
