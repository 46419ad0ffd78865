package reword

import (
	"fmt"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// takeCommits returns the git commands that take up a sandbox's work, a sentence for each
// step.
func takeCommits(v advice.Values) (steps []string) {
	say := func(format string, args ...any) { steps = append(steps, fmt.Sprintf(format, args...)) }
	git, branch, commit := "git -C "+quote(v["worktree"]), quote(v["branch"]), quote(v["moved_to"])
	hasBranch, hasStash, hasFiles := v["branch"] != "", v["stash"] != "", v["files"] != ""
	switched, rewrites, continues := v["switched_to"] != "", v["rewrites"] == "true", v["continues"] == "true"
	moved, sameBranch := v["moved_to"] != "" && hasFiles, v["same_branch"] == "true"
	mustMerge := moved && v["diverged"] == "true" || !moved && hasBranch && !switched && !rewrites && !continues

	// A change set must be applied first, after which the host is as if the workload had written
	// in place. In any other order, git and apply each take the other's work for the user's edits.
	there, stashed := "already there", "whatever was not committed, your own edits and new files too, is then in that stash"
	if v["files"] == "copy_on_write" {
		there, stashed = "then there", "your own edits and new files are then in that stash, and what the sandbox did not commit stays in its change set"
		if !mustMerge && (moved || hasBranch || hasStash) {
			say("first bring the sandbox's files to the host, if it has changes left to apply, with `supctl apply %s`", quote(v["sandbox"]))
		}
	}
	// saySwitch says how to check out the branch name at commit without touching the files.
	saySwitch := func(name, commit string) {
		say("the sandbox switched to the branch %s, whose files are %s; follow it with "+
			"`%s branch -f -- %[1]s %[4]s && %[3]s symbolic-ref HEAD %[5]s && %[3]s reset`", quote(name), there, git, commit, quote("refs/heads/"+name))
	}
	// Git refuses to merge over files that have been changed, even to the same content.
	switch {
	case moved && mustMerge:
		step := "merge " + commit
		if !sameBranch && v["moved_branch"] != "" {
			step = "switch -- " + quote(v["moved_branch"])
		} else if !sameBranch {
			step = "switch --detach " + commit
		}
		say("the sandbox moved to commit %.12s, and you have committed since; follow it with `%s stash -u && %[2]s %s`; %s", commit, git, step, stashed)
	case moved && sameBranch:
		say("the sandbox moved your branch to commit %.12s, whose files are %s; follow it with `%s reset %[1]s`", commit, there, git)
	case moved && v["moved_branch"] == "":
		say("the sandbox checked out commit %.12s, whose files are %s; follow it with `%s update-ref --no-deref HEAD %[1]s && %[3]s reset`", commit, there, git)
	case moved:
		saySwitch(v["moved_branch"], commit)
	case !hasBranch:
	case hasFiles && switched:
		saySwitch(v["switched_to"], branch)
	case hasFiles && rewrites:
		say("the sandbox rewrote commits of your branch, and its files are %s; replace your commits with `%s reset %s`", there, git, branch)
	case rewrites:
		say("the sandbox rewrote commits of your branch; replace your commits with `%s reset --keep %s`", git, branch)
	case hasFiles && continues:
		say("their files are %s, so put them on your branch with `%s reset %s`", there, git, branch)
	case hasFiles:
		say("stash the changed files and merge, with `%s stash -u && %[1]s merge %s`; %s", git, branch, stashed)
	default:
		say("merge with `%s merge %s`", git, branch)
	}
	if hasStash {
		apply := git + " stash apply " + quote(v["stash"])
		if hasFiles && !hasBranch {
			// The host's index may still have what was stashed, and git would then leave the file as it is.
			apply = git + " reset -q && " + apply
		}
		say("get a stash's changes back with `%s`", apply)
	}
	if v["older_stash"] != "" {
		say("older stashes may hold uncommitted work of yours: list them all with `%s for-each-ref --sort=-creatordate --format='%%(refname) %%(subject)' %s %s`",
			git, quote(v["prefix"]+gitmsg.StashRef), quote(v["prefix"]+gitmsg.StashesRef))
	}
	if v["index"] != "" {
		say("see what was staged and not committed with `%s show %s`", git, quote(v["index"]))
	}
	if v["lost"] != "" {
		say("list the commits that were amended, reset or dropped with `%s log %s --not --exclude=%[2]s --all`", git, quote(v["lost"]))
	}
	return steps
}
