package git

import (
	"errors"
	"fmt"
	"path"
	"path/filepath"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

func stillKeptNotice(ids []string) advice.Message {
	return advice.Sprintf("the commits of %d ended sandboxes are still kept (%s); hand each back with %w, or drop it with %w",
		len(ids), strings.Join(ids, ", "), advice.Call("ExportGit", ""), advice.CallWith("ExportGit", "", "discard"))
}

// keptError explains a failed export of the sandbox whose directory is dir.
func keptError(dir string, err error) error {
	var first string
	if moved, ok := errors.AsType[movedError](err); ok {
		first = fmt.Sprintf("move the repository back to %.1000s and ", moved.path)
	}
	// The cause is cut short, since a gRPC header carries the error.
	return errdefs.New(errdefs.ExportFailed, "", "commits could not be handed back (%.2000w); they are kept in %s: %stry again with %w, or drop them with %w",
		advice.Sprintf("%w", err), dir, first, advice.Call("ExportGit", filepath.Base(dir)), advice.CallWith("ExportGit", filepath.Base(dir), "discard"))
}

// notAcceptedError explains a failure to bring a sandbox's commits with its changes.
func notAcceptedError(id string, err error) error {
	return errdefs.New(errdefs.ExportFailed, "", "the files have been written, but the commits could not follow (%.2000w); try again with %w, or have them put beneath %s with %w",
		advice.Sprintf("%w", err), advice.Call("ApplyChanges", id), gitmsg.ExportsPrefix, advice.Call("ExportGit", id))
}

func pinsLeftNotice(id string, cause error) advice.Message {
	return advice.Sprintf("the sandbox's pins could not be removed (%v); if the repository still exists, run "+
		"`git for-each-ref --format='delete %%(refname)' %s | git update-ref --stdin` in it", cause, gitmsg.Task{SandboxID: id}.PinPrefix())
}

// describe returns notices that say what arrived in a repository, and how to take it up.
func (e Exported) describe(task gitmsg.Task, record record) (notices []advice.Message) {
	say := func(format string, args ...any) { notices = append(notices, advice.Sprintf(format, args...)) }
	for _, text := range e.Notices {
		say("%s", gitmsg.OneLine(text))
	}
	if e.Created {
		say("the submodule at %s was cloned in the sandbox, and the host has its repository; to let it fetch from the URL in .gitmodules, run %w",
			e.Worktree, advice.New(advice.SyncSubmodule, fmt.Sprintf("git's submodule init and submodule sync in %q", e.superproject), advice.Values{"superproject": e.superproject}))
	}
	if e.LFSObjects > 0 {
		say("%s arrived in %s", counted(e.LFSObjects, "LFS object"), e.Worktree)
	}
	if e.Commits > 0 && len(e.Refs) > 0 {
		say("%s arrived in %s: %s", counted(e.Commits, "new commit"), e.Worktree, e.refList())
	} else if len(e.Refs) > 0 {
		say("the sandbox's work is in %s: %s", e.Worktree, e.refList())
	}

	prefix := task.Prefix()
	values := advice.Values{
		"sandbox": task.SandboxID, "worktree": e.Worktree, "prefix": prefix, "rewrites": fmt.Sprint(e.Rewrites), "continues": fmt.Sprint(e.Continues),
		"host_ref": e.HostHead.Name, "host_commit": e.HostHead.ID, "index": e.find(prefix, gitmsg.IndexRef, "worktrees/*/"+gitmsg.IndexRef),
		"stash": e.find(prefix, gitmsg.StashRef, gitmsg.StashesRef+"*"), "older_stash": e.find(prefix, gitmsg.StashesRef+"*"), "lost": e.find(prefix, gitmsg.LostRef),
	}
	e.addBranches(values, prefix)
	const reset = "reset to what it had checked out, but only if your branch is still checked out and has not moved, and otherwise stash and merge"
	how := "merge any branch"
	if record.CopyOnWrite {
		values["files"], how = "copy_on_write", "apply its changes and "+reset
	} else if record.InPlace {
		values["files"], how = "in_place", "its files are already there, so "+reset
	}
	if e.Switched && len(e.Refs) > 0 {
		values["switched_to"] = strings.TrimPrefix(e.Refs[0].Name, prefix+"heads/")
	}
	if m := e.Move; m != nil {
		values["moved_to"], values["moved_branch"], values["same_branch"], values["diverged"] = m.ID, m.Branch, fmt.Sprint(m.SameBranch), fmt.Sprint(m.Diverged)
		values["host_branch_commit"] = m.HostID
	} else if len(e.Refs) == 0 {
		return notices
	}
	return append(notices, advice.New(advice.TakeCommits, fmt.Sprintf("take the sandbox's work up in %s with git: %s; any stashes under %s may hold work of yours", e.Worktree, how, prefix), values))
}

// addBranches adds the values for the branch that the sandbox has checked out, and for its others.
func (e Exported) addBranches(values advice.Values, prefix string) {
	const maxOthers = 8
	var added, moved []string
	for i, ref := range e.Refs {
		name := strings.TrimPrefix(ref.Name, prefix)
		isWorktree, _ := path.Match("worktrees/*/HEAD", name) // The pattern is well formed.
		switch {
		case !strings.HasPrefix(name, "heads/") && name != "HEAD" && !isWorktree:
		case i == 0 && e.CheckedOut:
			values["branch"], values["commit"], values["host_branch_commit"] = ref.Name, ref.ID, ref.HostID
		case ref.HostID == ref.ID:
		case len(added)+len(moved) == maxOthers:
			values["more_branches"] = "true"
		case ref.HostID == "":
			added = append(added, ref.Name)
		default:
			moved = append(moved, ref.Name)
		}
	}
	values["new_branches"], values["moved_branches"] = strings.Join(added, " "), strings.Join(moved, " ")
}

func (e Exported) hooksNotice() advice.Message {
	return advice.Sprintf("the git hooks that the sandbox wrote for %s are not handed back, and end with it: %s", e.Worktree, strings.Trim(fmt.Sprintf("%q", e.Hooks), "[]"))
}

// find returns the first ref whose name after prefix matches one of the patterns, or "".
func (e Exported) find(prefix string, patterns ...string) string {
	for _, ref := range e.Refs {
		name := strings.TrimPrefix(ref.Name, prefix)
		if slices.ContainsFunc(patterns, func(pattern string) bool {
			matches, _ := path.Match(pattern, name) // The patterns are well formed.
			return matches
		}) {
			return ref.Name
		}
	}
	return ""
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

func counted(n int, noun string) string {
	if n == 1 {
		return "1 " + noun
	}
	return fmt.Sprint(n, " ", noun, "s")
}
