package sandbox

import (
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/gitview"
)

// describe says what a task has brought, and what to do with it.
func (a GitArrival) describe(task gitview.Task, record gitRecord) (notices []string) {
	git, prefix := "git -C "+shellWord(a.Worktree), task.Prefix()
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
	if a.Commits > 0 && len(a.Refs) > 0 {
		say("%s arrived in %s: %s", counted(a.Commits, "new commit", "new commits"), a.Worktree, a.refList())
	} else if len(a.Refs) > 0 {
		say("the sandbox's work is in %s: %s", a.Worktree, a.refList())
	}

	branch, stash := find("heads...", "HEAD", "worktrees/*/HEAD"), find(gitview.StashRef, gitview.StashesRef+"*")
	// Once a change set is applied, the host is as if the workload had written to it. Any
	// other order has git and apply each take the other's work for an edit of the user's.
	hasFiles, there := record.InPlace || record.CopyOnWrite, "already there"
	moved := a.Move != nil && hasFiles
	mustMerge := moved && a.Move.Diverged || !moved && branch != "" && !a.Switched && !a.Rewrites && !a.Continues
	stashed := "whatever was not committed, your own edits and new files too, is then in that stash"
	if record.CopyOnWrite {
		there, stashed = "then there", "your own edits and new files are then in that stash, and what the sandbox did not commit stays in its change set"
		if !mustMerge && (moved || branch != "" || stash != "") {
			say("first bring the sandbox's files to the host, if it has changes left to apply, with `supctl apply %s`", task.SandboxID)
		}
	}
	// Git refuses to merge over files that have been changed, even to the same content.
	switch {
	case moved && mustMerge:
		step := "merge " + a.Move.ID
		if !a.Move.SameBranch && a.Move.Branch != "" {
			step = "switch -- " + shellWord(a.Move.Branch)
		} else if !a.Move.SameBranch {
			step = "switch --detach " + a.Move.ID
		}
		say("the sandbox moved to commit %.12s, and you have committed since; follow it with `%s stash -u && %[2]s %s`; %s", a.Move.ID, git, step, stashed)
	case moved && a.Move.SameBranch:
		say("the sandbox moved your branch to commit %.12s, whose files are %s; follow it with `%s reset %[1]s`", a.Move.ID, there, git)
	case moved && a.Move.Branch == "":
		say("the sandbox checked out commit %.12s, whose files are %s; follow it with `%s update-ref --no-deref HEAD %[1]s && %[3]s reset`", a.Move.ID, there, git)
	case moved:
		say("%s", switchAdvice(git, a.Move.Branch, a.Move.ID, there))
	case branch == "":
	case hasFiles && a.Switched:
		say("%s", switchAdvice(git, strings.TrimPrefix(a.Refs[0].Name, prefix+"heads/"), branch, there))
	case hasFiles && a.Rewrites:
		say("the sandbox rewrote commits of your branch, and its files are %s; replace your commits with `%s reset %s`", there, git, branch)
	case a.Rewrites:
		say("the sandbox rewrote commits of your branch; replace your commits with `%s reset --keep %s`", git, branch)
	case hasFiles && a.Continues:
		say("their files are %s, so put them on your branch with `%s reset %s`", there, git, branch)
	case hasFiles:
		say("stash the changed files and merge, with `%s stash -u && %[1]s merge %s`; %s", git, branch, stashed)
	default:
		say("merge with `%s merge %s`", git, branch)
	}
	if stash != "" {
		apply := git + " stash apply " + stash
		if hasFiles && branch == "" {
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

// switchAdvice says how to check out the branch name at commit without touching the files.
func switchAdvice(git, name, commit, there string) string {
	return fmt.Sprintf("the sandbox switched to the branch %s, whose files are %s; follow it with "+
		"`%s branch -f -- %[1]s %[4]s && %[3]s symbolic-ref HEAD %[5]s && %[3]s reset`", shellWord(name), there, git, commit, shellWord("refs/heads/"+name))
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
