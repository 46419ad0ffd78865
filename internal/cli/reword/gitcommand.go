package reword

import (
	"cmp"
	"fmt"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/advice"
)

// repository writes the shell commands that move a host's branch or HEAD. A command may be
// pasted long after it was printed, so each first checks that it still applies. If it does not,
// it changes nothing, prints how to merge, and fails.
//
// Its methods take branch names unquoted, and targets, which are commits or refs, quoted.
type repository struct {
	dir string
	// head is the ref that was checked out at the hand-back, "HEAD" if detached, or "" if unknown.
	head string
	// headCommit is where HEAD was then, and branchCommit where the host had the branch that
	// the sandbox ended on. Each is "" if there was none, or if it is unknown.
	headCommit, branchCommit string
	// hasFiles says that the sandbox's files are in the worktree, where they hinder a merge.
	hasFiles bool
}

func newRepository(v advice.Values) repository {
	r := repository{quote(v["worktree"]), v["host_ref"], abbreviate(v["host_commit"]), abbreviate(v["host_branch_commit"]), v["files"] != ""}
	if r.head != "" {
		return r
	}
	// Stored advice may lack host_ref. Unless the sandbox switched, the host was on the sandbox's branch.
	name, isBranch := strings.CutPrefix(v["branch"], v["prefix"]+"heads/")
	if v["same_branch"] == "true" && v["moved_branch"] != "" {
		r.head = "refs/heads/" + v["moved_branch"]
	} else if isBranch && v["moved_to"] == "" && v["switched_to"] == "" {
		r.head = "refs/heads/" + name
	}
	return r
}

func abbreviate(commit string) string { return quote(fmt.Sprintf("%.12s", commit)) }

// branchName returns the host's name for an exported branch, or for a worktree's detached HEAD.
func branchName(ref, prefix string) string {
	name, isBranch := strings.CutPrefix(strings.TrimPrefix(ref, prefix), "heads/")
	if !isBranch {
		return strings.TrimSuffix(name, "/HEAD")
	}
	return name
}

// advance moves the checked-out branch forward to target, and leaves the files alone.
func (r repository) advance(target string) string {
	return r.onHead(target, and(r.sameHead(), r.headWithin(target)), "git reset "+target)
}

// replace resets the checked-out branch to target, which may lack commits that the branch had at the hand-back.
func (r repository) replace(reset, target string) string {
	return r.onHead(target, r.unmoved(target), reset+" "+target)
}

// detach detaches HEAD at target, and leaves the files alone.
func (r repository) detach(target string) string {
	return r.onHead(target, r.unmoved(target), "git update-ref --no-deref HEAD "+target+" && git reset")
}

// follow checks out the branch name at target, and leaves the files alone.
func (r repository) follow(name, target string) string {
	return r.command("your branches have changed; on the one that is to have the work", target,
		and(r.unmoved(target), moveBranch(name, r.branchCommit, target)), "git symbolic-ref HEAD "+quote("refs/heads/"+name)+" && git reset")
}

// merge merges target into the checked-out branch.
func (r repository) merge(target string) string {
	if r.head == "" && !r.hasFiles {
		return "git -C " + r.dir + " merge " + target
	}
	return r.onHead(target, r.sameHead(), r.mergeSteps(target))
}

// switchAndMerge stashes the files, checks out the branch name and merges target into it.
func (r repository) switchAndMerge(name, target string) string {
	if name == "" {
		return r.onHead(target, r.unmoved(target), stashFor(target)+" && git switch --detach "+target)
	}
	check := r.sameHead()
	if r.head == "HEAD" {
		check = r.unmoved(target)
	}
	return r.command("your checkout has changed; on "+quote(name), target, check, and(stashFor(target), "git switch -- "+quote(name), "git merge "+target))
}

// stashFor stashes all that is not committed. It first stages the files that target adds, since
// git stash pop refuses to restore an untracked file over the one that a merge has written.
func stashFor(target string) string {
	return "git diff-tree -r -z --name-only --diff-filter=A HEAD " + target + " -- | git update-index -z --add --remove --stdin && git stash -u"
}

// setBranch makes the branch name at target, or moves it forward if the host had it.
func (r repository) setBranch(name, target string, exists bool) string {
	within := ""
	if exists {
		within = target
	}
	return r.command(quote(name)+" has other commits or is checked out; on it", target, moveBranch(name, within, target), "")
}

// moveBranch sets a branch to target if all its commits are in within. With no within, the branch must be new.
func moveBranch(name, within, target string) string {
	if within == "" {
		return "git branch -- " + quote(name) + " " + target
	}
	return fmt.Sprintf("git merge-base --is-ancestor %s %s && git branch -f -- %s %s", quote("refs/heads/"+name), within, quote(name), target)
}

// sameHead checks that the same branch is checked out, or that HEAD is still detached.
func (r repository) sameHead() string {
	if name, isBranch := strings.CutPrefix(r.head, "refs/heads/"); isBranch {
		return `test "$(git branch --show-current)" = ` + quote(name)
	} else if r.head != "" {
		return "! git symbolic-ref -q HEAD"
	}
	return ""
}

// unmoved checks that the same branch is checked out, and has gained no commit since the hand-back.
func (r repository) unmoved(target string) string {
	return and(r.sameHead(), r.headWithin(cmp.Or(r.headCommit, target)))
}

// headWithin checks that HEAD has no commit that the given one lacks.
func (r repository) headWithin(commit string) string {
	if r.headCommit == "" {
		// The branch may have no commit yet, and merge-base would then fail.
		return `git rev-list -1 --ignore-missing --count HEAD --not ` + commit + ` -- | grep -qx 0`
	}
	return "git merge-base --is-ancestor HEAD " + commit
}

func (r repository) mergeSteps(target string) string {
	if r.hasFiles {
		return stashFor(target) + " && git merge " + target
	}
	return "git merge " + target
}

// onHead is command for an action that needs the same branch to be checked out.
func (r repository) onHead(target, check, action string) string {
	why := "HEAD has moved"
	if name, isBranch := strings.CutPrefix(r.head, "refs/heads/"); isBranch {
		why = quote(name) + " has moved or is not checked out; on it"
	}
	return r.command(why, target, check, action)
}

// command returns one line that runs check and then action, either of which may be empty. If
// check fails, it prints why and how to merge target. A failed action, such as a merge with a
// conflict, is left for git to explain.
func (r repository) command(why, target, check, action string) string {
	line := and("cd "+r.dir, check) + " || ! echo " + quote(fmt.Sprintf("%s, run: cd %s && %s", why, r.dir, r.mergeSteps(target)))
	// The shell groups && and || from the left, and "! echo" fails.
	return "(" + and(line, action) + ")"
}

// and joins the commands that are not empty with &&.
func and(commands ...string) string {
	return strings.Join(slices.DeleteFunc(commands, func(command string) bool { return command == "" }), " && ")
}
