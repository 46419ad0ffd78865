package undo

import (
	"cmp"
	"fmt"
	"path"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/undo/snapshot"
)

// Change is one thing that an undo puts back, in the user's terms.
type Change struct {
	// Action is "restore" or "remove".
	Action string `json:"action"`
	// What is a path, or a part of a repository such as "branch main".
	What string `json:"what"`
	// Conflict says why the change needs --force, if it does.
	Conflict string `json:"conflict,omitempty"`
	// Blocked is set if even that is not enough.
	Blocked bool `json:"blocked,omitempty"`

	// GitDir is set for a part of a repository. It is the path that Options.Keep needs to leave that alone.
	GitDir string `json:"-"`
}

// Changes describes a plan. It leaves out git's bookkeeping, and the directories of files that it names.
func Changes(plan *snapshot.Plan) (changes []Change) {
	holdsSteps, seen := map[string]bool{}, map[string]int{}
	for _, step := range plan.Steps {
		holdsSteps[path.Dir(step.Path)] = true
	}
	for _, step := range plan.Steps {
		change := Change{Action: output.Choose(step.To == nil, "remove", "restore"), What: step.Path, Conflict: step.Conflict, Blocked: step.Blocked}
		either := cmp.Or(step.To, step.From)
		switch {
		case step.Whole != "":
			change.What, change.GitDir = "repository "+step.Whole, step.Whole
		case step.GitDir != "":
			change.What, change.GitDir = gitPart(step), output.Choose(path.IsAbs(step.GitDir), ".git", step.GitDir)
			if change.What != "" && step.GitDir != ".git" && !path.IsAbs(step.GitDir) {
				change.What += " of " + step.GitDir
			}
		case either.IsDir() && holdsSteps[step.Path] && step.Conflict == "" && (step.From == nil || step.To == nil):
			continue
		case either.IsDir():
			change.What += "/"
		}
		if at, known := seen[change.What]; known {
			changes[at].Conflict, changes[at].Blocked = cmp.Or(changes[at].Conflict, change.Conflict), changes[at].Blocked || change.Blocked
		} else if change.What != "" {
			seen[change.What], changes = len(changes), append(changes, change)
		}
	}
	return changes
}

// gitPart names the part of a git directory that a step changes, or returns "" for bookkeeping.
func gitPart(step snapshot.Step) string {
	first, _, _ := strings.Cut(step.Name, "/")
	if name, ok := strings.CutPrefix(step.Name, "refs/heads/"); ok {
		return "branch " + name
	} else if name, ok := strings.CutPrefix(step.Name, "refs/tags/"); ok {
		return "tag " + name
	}
	switch first {
	case "HEAD":
		return "HEAD"
	case "index":
		return "the index"
	case "refs":
		return output.Choose(step.Name == "refs/stash", "the stash", step.Name)
	case "objects":
		return "git's objects"
	case "reftable":
		return "the refs"
	case "rebase-merge", "rebase-apply":
		return "a rebase in progress"
	case "MERGE_HEAD":
		return "a merge in progress"
	case "sequencer", "CHERRY_PICK_HEAD", "REVERT_HEAD":
		return "a cherry-pick or revert in progress"
	case "BISECT_START", "BISECT_LOG":
		return "a bisection in progress"
	case "config", "info", "hooks", "shallow":
		return "git's " + step.Name
	}
	if step.Name == "logs/refs/stash" {
		return "the stash"
	}
	return output.Choose(step.Conflict == "", "", "git's "+step.Name)
}

// summarize counts the files among some changes, and names the first parts of repositories.
func summarize(changes []Change) string {
	var parts []string
	for _, change := range changes {
		if change.GitDir != "" {
			parts = append(parts, change.What)
		}
	}
	if files := len(changes) - len(parts); files > 0 {
		parts = slices.Insert(parts, 0, output.Plural(uint64(files), "file"))
	}
	return List(parts)
}

// List joins the first few of some names, and counts the rest.
func List(names []string) string {
	const most = 4
	if len(names) > most {
		names = append(names[:most:most], fmt.Sprintf("%d more", len(names)-most))
	}
	if last := len(names) - 1; last > 0 {
		return strings.Join(names[:last], ", ") + " and " + names[last]
	}
	return strings.Join(names, "")
}

// omitted returns the sorted paths of the entries that were left out for a reason and that pass a test.
func omitted(s *snapshot.Snapshot, why snapshot.Omission, test func(*snapshot.Entry) bool) (names []string) {
	for i := range s.Entries {
		if e := &s.Entries[i]; e.Omitted == why && test(e) {
			names = append(names, e.Path+output.Choose(e.IsDir(), "/", ""))
		}
	}
	slices.Sort(names)
	return names
}

func ignoredTrees(s *snapshot.Snapshot) []string {
	return omitted(s, snapshot.IgnoredByGit, func(e *snapshot.Entry) bool { return e.Ignored })
}

// omissions warns of what a snapshot lacks, apart from ignored directories.
func omissions(s *snapshot.Snapshot, limits snapshot.Limits) (notices []string) {
	size := func(bytes int64) string { return humanize.IBytes(uint64(bytes)) }
	isFile := func(e *snapshot.Entry) bool { return !e.Object }
	add := func(names []string, why string) {
		if len(names) > 0 {
			notices = append(notices, fmt.Sprintf("undo cannot restore %s: %s", List(names), why))
		}
	}
	add(omitted(s, snapshot.TooLarge, isFile), "it saves no file over "+size(limits.File)+" that git does not have")
	add(omitted(s, snapshot.OverBudget, func(e *snapshot.Entry) bool { return e.Ignored }), "it saves at most "+size(limits.IgnoredCopies())+" of ignored files")
	add(omitted(s, snapshot.OverBudget, func(e *snapshot.Entry) bool { return isFile(e) && !e.Ignored }),
		fmt.Sprintf("it saves at most %s and %d files that git does not have", size(limits.Copies), limits.Untracked))
	add(omitted(s, snapshot.Unreadable, isFile), "it could not be read")
	if len(omitted(s, snapshot.OverBudget, func(e *snapshot.Entry) bool { return e.Object })) > 0 {
		notices = append(notices, "undo relies on the repository's own objects, which `git gc` may prune: they are too large to copy, "+
			"and can be linked only if XDG_STATE_HOME is on the project's filesystem")
	}
	return notices
}
