package git

import (
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// This file has all the text that tells a user which commands to run.

const keptWarning = "a sandbox's commits are kept until its owner runs `supctl git export`"

func stillKeptNotice(ids []string) string {
	return fmt.Sprintf("the commits of %d ended sandboxes are still kept (%s); hand each back with `supctl git export ID`, or drop it with `supctl git discard ID`",
		len(ids), strings.Join(ids, ", "))
}

// keptError explains a failed export of the sandbox whose directory is dir.
func keptError(dir string, err error) error {
	var first string
	if moved, ok := errors.AsType[movedError](err); ok {
		first = fmt.Sprintf("move the repository back to %.1000s and ", moved.path)
	}
	// The cause is cut short, since a gRPC header carries the error.
	return errdefs.New(errdefs.ExportFailed, "", "commits could not be handed back (%.2000s); they are kept in %s: "+
		"%stry again with `supctl git export %s`, or drop them with `supctl git discard %[4]s`", err.Error(), dir, first, filepath.Base(dir))
}

func notPinnedNotice(cause error) string {
	return fmt.Sprintf("do not prune the repository while the sandbox runs, since its commits could not be pinned (%v)", cause)
}

func pinsLeftNotice(id string, cause error) string {
	return fmt.Sprintf("the sandbox's pins could not be removed (%v); if the repository still exists, run "+
		"`git for-each-ref --format='delete %%(refname)' %s | git update-ref --stdin` in it", cause, gitmsg.Task{SandboxID: id}.PinPrefix())
}

// describe returns notices that say what arrived in a repository, and how to take it up.
func (e Exported) describe(task gitmsg.Task, record record) (notices []string) {
	git, prefix := "git -C "+ShellWord(e.Worktree), task.Prefix()
	say := func(format string, args ...any) { notices = append(notices, fmt.Sprintf(format, args...)) }
	// find returns the first ref that matches one of the patterns, as a word of a command.
	find := func(patterns ...string) string {
		for _, ref := range e.Refs {
			name := strings.TrimPrefix(ref.Name, prefix)
			if slices.ContainsFunc(patterns, func(pattern string) bool {
				start, open := strings.CutSuffix(pattern, "...")
				matches, _ := path.Match(pattern, name) // The patterns are well formed.
				return matches || open && strings.HasPrefix(name, start)
			}) {
				return ShellWord(ref.Name)
			}
		}
		return ""
	}
	if e.Created {
		say("the submodule at %s was cloned in the sandbox, and the host has its repository; to let it fetch from the URL in .gitmodules, "+
			"run `git -C %s submodule init && git -C %[2]s submodule sync`", e.Worktree, ShellWord(e.superproject))
	}
	if e.LFSObjects > 0 {
		say("%s arrived in %s", counted(e.LFSObjects, "LFS object", "LFS objects"), e.Worktree)
	}
	if e.Commits > 0 && len(e.Refs) > 0 {
		say("%s arrived in %s: %s", counted(e.Commits, "new commit", "new commits"), e.Worktree, e.refList())
	} else if len(e.Refs) > 0 {
		say("the sandbox's work is in %s: %s", e.Worktree, e.refList())
	}

	branch, stash := find("heads...", "HEAD", "worktrees/*/HEAD"), find(gitmsg.StashRef, gitmsg.StashesRef+"*")
	// A change set must be applied first, after which the host is as if the workload had written
	// in place. In any other order, git and apply each take the other's work for the user's edits.
	hasFiles, there := record.InPlace || record.CopyOnWrite, "already there"
	moved := e.Move != nil && hasFiles
	mustMerge := moved && e.Move.Diverged || !moved && branch != "" && !e.Switched && !e.Rewrites && !e.Continues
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
		step := "merge " + e.Move.ID
		if !e.Move.SameBranch && e.Move.Branch != "" {
			step = "switch -- " + ShellWord(e.Move.Branch)
		} else if !e.Move.SameBranch {
			step = "switch --detach " + e.Move.ID
		}
		say("the sandbox moved to commit %.12s, and you have committed since; follow it with `%s stash -u && %[2]s %s`; %s", e.Move.ID, git, step, stashed)
	case moved && e.Move.SameBranch:
		say("the sandbox moved your branch to commit %.12s, whose files are %s; follow it with `%s reset %[1]s`", e.Move.ID, there, git)
	case moved && e.Move.Branch == "":
		say("the sandbox checked out commit %.12s, whose files are %s; follow it with `%s update-ref --no-deref HEAD %[1]s && %[3]s reset`", e.Move.ID, there, git)
	case moved:
		say("%s", switchAdvice(git, e.Move.Branch, e.Move.ID, there))
	case branch == "":
	case hasFiles && e.Switched:
		say("%s", switchAdvice(git, strings.TrimPrefix(e.Refs[0].Name, prefix+"heads/"), branch, there))
	case hasFiles && e.Rewrites:
		say("the sandbox rewrote commits of your branch, and its files are %s; replace your commits with `%s reset %s`", there, git, branch)
	case e.Rewrites:
		say("the sandbox rewrote commits of your branch; replace your commits with `%s reset --keep %s`", git, branch)
	case hasFiles && e.Continues:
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
		if find(gitmsg.StashesRef+"*") != "" {
			say("older stashes may hold uncommitted work of yours: list them all with `%s for-each-ref --sort=-creatordate --format='%%(refname) %%(subject)' %s %s`",
				git, prefix+gitmsg.StashRef, prefix+gitmsg.StashesRef)
		}
	}
	if index := find(gitmsg.IndexRef, "worktrees/*/"+gitmsg.IndexRef); index != "" {
		say("see what was staged and not committed with `%s show %s`", git, index)
	}
	if lost := find(gitmsg.LostRef); lost != "" {
		say("list the commits that were amended, reset or dropped with `%s log %s --not --exclude=%[2]s --all`", git, lost)
	}
	return notices
}

// switchAdvice says how to check out the branch name at commit without touching the files.
func switchAdvice(git, name, commit, there string) string {
	return fmt.Sprintf("the sandbox switched to the branch %s, whose files are %s; follow it with "+
		"`%s branch -f -- %[1]s %[4]s && %[3]s symbolic-ref HEAD %[5]s && %[3]s reset`", ShellWord(name), there, git, commit, ShellWord("refs/heads/"+name))
}

func (e Exported) refList() string {
	const maxNamed = 4
	var names []string
	for _, ref := range e.Refs[:min(len(e.Refs), maxNamed)] {
		names = append(names, ref.Name)
	}
	list := strings.Join(names, ", ")
	if more := len(e.Refs) + e.Unlisted - len(names); more > 0 {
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

// ShellWord quotes a word of a command that the user may paste. The workload
// chooses the names of branches, and git allows $ and ; in them.
func ShellWord(word string) string {
	if strings.Trim(word, "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789/._-") == "" {
		return word
	}
	return "'" + strings.ReplaceAll(word, "'", `'\''`) + "'"
}
