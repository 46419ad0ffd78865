package reword

import (
	"cmp"
	"fmt"
	"regexp"
	"strings"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// takeCommits returns the git commands that take up a sandbox's work, a sentence for each
// step.
func takeCommits(v advice.Values) (steps []string) {
	say := func(format string, args ...any) { steps = append(steps, fmt.Sprintf(format, args...)) }
	git, branch, commit := "git -C "+quote(v["worktree"]), quote(v["branch"]), abbreviate(v["moved_to"])
	r, tip := newRepository(v), cmp.Or(abbreviate(v["commit"]), branch)
	sayOther := func(ref string, exists bool) {
		name := branchName(ref, v["prefix"])
		say("the sandbox committed on the branch %s; take that branch with `%s`", quote(name), r.setBranch(name, quote(ref), exists))
	}
	hasBranch, hasStash, hasFiles := v["branch"] != "", v["stash"] != "", v["files"] != ""
	switched, rewrites, continues := v["switched_to"] != "", v["rewrites"] == "true", v["continues"] == "true"
	moved, sameBranch := v["moved_to"] != "" && hasFiles, v["same_branch"] == "true"
	// elsewhere says that the sandbox ended on a branch which the host has not checked out.
	name, isBranch := strings.CutPrefix(v["branch"], v["prefix"]+"heads/")
	elsewhere := isBranch && r.head != "" && r.head != "refs/heads/"+name
	mustMerge := moved && v["diverged"] == "true" || !moved && hasBranch && !switched && (elsewhere || !rewrites && !continues)

	// A change set must be applied first, after which the host is as if the workload had written
	// in place. In any other order, git and apply each take the other's work for the user's edits.
	there, stashed := "already there", "whatever was not committed, your own edits and new files too, is then in that stash, and `git stash pop` brings it back"
	if v["files"] == "copy_on_write" {
		there, stashed = "then there", "your own edits and new files are then in that stash, for `git stash pop`, and what the sandbox did not commit stays in its change set"
		if !mustMerge && (moved || hasBranch || hasStash) {
			say("first bring the sandbox's files to the host, if it has changes left to apply, with `supctl apply %s`", quote(v["sandbox"]))
		}
	}
	// Git refuses to merge over files that have been changed, even to the same content.
	switch {
	case moved && mustMerge && sameBranch:
		say("the sandbox moved to commit %s, and you have committed since; follow it with `%s`; %s", commit, r.merge(commit), stashed)
	case moved && mustMerge:
		say("the sandbox moved to commit %s, and you have committed since; follow it with `%s`; %s", commit, r.switchAndMerge(v["moved_branch"], commit), stashed)
	case moved && sameBranch:
		say("the sandbox moved your branch to commit %s, whose files are %s; follow it with `%s`", commit, there, r.replace("git reset", commit))
	case moved && v["moved_branch"] == "":
		say("the sandbox checked out commit %s, whose files are %s; follow it with `%s`", commit, there, r.detach(commit))
	case moved:
		say("the sandbox switched to the branch %s, whose files are %s; follow it with `%s`", quote(v["moved_branch"]), there, r.follow(v["moved_branch"], commit))
	case !hasBranch:
	case hasFiles && switched:
		say("the sandbox switched to the branch %s, whose files are %s; follow it with `%s`", quote(v["switched_to"]), there, r.follow(v["switched_to"], tip))
	case hasFiles && elsewhere:
		say("the sandbox committed on the branch %s, and so have you; stash the changed files, switch and merge, with `%s`; %s", quote(name), r.switchAndMerge(name, branch), stashed)
	case switched || elsewhere:
		sayOther(v["branch"], v["host_branch_commit"] != "")
	case hasFiles && rewrites:
		say("the sandbox rewrote commits of your branch, and its files are %s; replace your commits with `%s`", there, r.replace("git reset", tip))
	case rewrites:
		say("the sandbox rewrote commits of your branch; replace your commits with `%s`", r.replace("git reset --keep", tip))
	case hasFiles && continues:
		say("their files are %s, so put them on your branch with `%s`", there, r.advance(tip))
	case hasFiles:
		say("stash the changed files and merge, with `%s`; %s", r.merge(branch), stashed)
	default:
		say("merge with `%s`", r.merge(branch))
	}
	for ref := range strings.FieldsSeq(v["new_branches"]) {
		sayOther(ref, false)
	}
	for ref := range strings.FieldsSeq(v["moved_branches"]) {
		sayOther(ref, true)
	}
	if v["more_branches"] == "true" {
		say("there are more branches; list them all with `%s for-each-ref %s`", git, quote(v["prefix"]+"heads"))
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

// checkStoredReset rewords a notice that a schedule's run stored with a bare git reset and no
// advice as data, so that its command has the checks too. It returns any other notice as it is.
func checkStoredReset(notice string) string {
	const word = `([\w/.-]+|'(?:[^']|'\\'')*')`
	rest, ok := strings.CutPrefix(notice, "their files are already there, so put them on your branch with `git -C ")
	if !ok {
		return notice
	}
	words := regexp.MustCompile("^" + word + " reset " + word + "`").FindStringSubmatch(rest)
	if words == nil {
		return notice
	}
	unquote := strings.NewReplacer(`'\''`, "'", "'", "").Replace
	ref := unquote(words[2])
	id, _, _ := strings.Cut(strings.TrimPrefix(ref, gitmsg.ExportsPrefix), "/")
	return takeCommits(advice.Values{"worktree": unquote(words[1]), "prefix": gitmsg.Task{SandboxID: id}.Prefix(), "branch": ref, "files": "in_place", "continues": "true"})[0]
}
