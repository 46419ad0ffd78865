package changes

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/sandbox/hostpath"
)

// This file has every message of the package that advises on supctl's commands.

// maxHeldNamed is how many held files a notice names.
const maxHeldNamed = 5

// keptNotice tells an owner of an overlay's changes. A count of 0 means that it is unknown.
func keptNotice(r Record, count int) string {
	what := fmt.Sprintf("%d changes to %s are", count, r.Workspace)
	switch count {
	case 0:
		what = fmt.Sprintf("any changes to %s are", r.Workspace)
	case 1:
		what = fmt.Sprintf("1 change to %s is", r.Workspace)
	}
	return fmt.Sprintf("%s kept: review with `supctl diff %[2]s`, then `supctl apply %[2]s` or `supctl discard %[2]s`", what, r.ID)
}

// heldNotice tells an owner of held files. Without names, it does not say which they are.
func heldNotice(r Record, names []string, hasCommits bool) string {
	var quoted []string
	for _, name := range names[:min(len(names), maxHeldNamed)] {
		quoted = append(quoted, fmt.Sprintf("%.200q", name))
	}
	list := strings.Join(quoted, ", ")
	if more := len(names) - len(quoted); more > 0 {
		list += fmt.Sprintf(" and %d more", more)
	}
	notice := fmt.Sprintf("held back from %s, since the host would obey them: changes to %s; review with `supctl diff %[3]s --patch`, then `supctl apply %[3]s` or `supctl discard %[3]s`",
		r.Workspace, cmp.Or(list, "some files"), r.ID)
	if hasCommits {
		notice += "; if the sandbox has committed them, apply before you take its commits"
	}
	return notice
}

func errTooManySets(kept int) error {
	return errdefs.New(errdefs.QuotaExceeded, "", "%d change sets are kept for you, and the limit is %d; apply or discard some of those that `supctl changes` lists", kept, MaxKeptSets)
}

func errTooManyHeld(kept int) error {
	return fmt.Errorf("%d sets of held files are kept for you; apply or discard some of those that `supctl changes` lists", kept)
}

func errAmbiguous(ref string, matches int) error {
	return errdefs.New(errdefs.InvalidArgument, "sandbox", "%q matches %d change sets; give one of the ids that `supctl changes` lists", ref, matches)
}

func errNoSet(ref string) error {
	return errdefs.New(errdefs.SandboxNotFound, "sandbox", "there is no change set %.80q; `supctl changes` lists them", ref)
}

func errKeepsNoChanges(id string) error {
	return errdefs.New(errdefs.InvalidArgument, "sandbox", "sandbox %s has no guarded directory and no copy-on-write workspace; launch one with --cow", id)
}

func errWorkspaceUnreachable(r Record, cause error) error {
	return hostpath.Error(toField, fmt.Errorf("the changes are kept, but their workspace cannot be opened: %w; name a directory for them with `supctl apply %s --to DIR`", cause, r.ID))
}

func errWorkspaceReplaced(r Record) error {
	return errdefs.New(errdefs.Conflict, toField,
		"%s is no longer the directory that sandbox %s was given; to write its changes there or elsewhere, run `supctl apply %[2]s --to DIR`", r.Workspace, r.ID)
}
