package changes

import (
	"cmp"
	"fmt"
	"strings"

	"github.com/cordon/cordon/internal/model/advice"
)

// maxHeldNamed is how many held files a notice names.
const maxHeldNamed = 5

// keptNotice tells an owner of an overlay's changes. A count of 0 means that it is unknown.
func keptNotice(r Record, count int) advice.Message {
	what := fmt.Sprintf("%d changes to %s are", count, r.Workspace)
	switch count {
	case 0:
		what = fmt.Sprintf("any changes to %s are", r.Workspace)
	case 1:
		what = fmt.Sprintf("1 change to %s is", r.Workspace)
	}
	return advice.Sprintf("%s kept: review with %w, then %w or %w", what, advice.Call("DiffChanges", r.ID), advice.Call("ApplyChanges", r.ID), advice.Call("DiscardChanges", r.ID))
}

// commitsWaitNotice tells an owner why an apply has brought no commits.
func commitsWaitNotice(r Record) advice.Message {
	return advice.Sprintf("any commits of the sandbox's arrive once all its changes are in %s, and %w drops them too; to keep them apart from your branches, use %w",
		r.Workspace, advice.Call("DiscardChanges", r.ID), advice.Call("ExportGit", r.ID))
}

// listHeld names the first few of some held files.
func listHeld(names []string) string {
	var quoted []string
	for _, name := range names[:min(len(names), maxHeldNamed)] {
		quoted = append(quoted, fmt.Sprintf("%.200q", name))
	}
	list := strings.Join(quoted, ", ")
	if more := len(names) - len(quoted); more > 0 {
		list += fmt.Sprintf(" and %d more", more)
	}
	return cmp.Or(list, "some files")
}

// takenOverNotice tells an owner that the set id begins with other sandboxes' held files.
func takenOverNotice(id string) advice.Message {
	return advice.Sprintf("this sandbox goes on with the held files that earlier ones left waiting in its workspace; review them with %w", advice.CallWith("DiffChanges", id, "patch"))
}

// unseenNotice tells an owner of held files that a new sandbox has not taken over.
func unseenNotice(r Record, names []string) advice.Message {
	return advice.Sprintf("this sandbox sees your version of %s, and not the one that is held for %s; review that with %w, then %w or %w",
		listHeld(names), r.ID, advice.CallWith("DiffChanges", r.ID, "patch"), advice.Call("ApplyChanges", r.ID), advice.Call("DiscardChanges", r.ID))
}

// heldNotice tells an owner of held files. Without names, it does not say which they are.
func heldNotice(r Record, names []string, hasCommits bool) advice.Message {
	notice := advice.Sprintf("held back from %s, since the host would obey them: changes to %s; review with %w, then %w or %w",
		r.Workspace, listHeld(names), advice.CallWith("DiffChanges", r.ID, "patch"), advice.Call("ApplyChanges", r.ID), advice.Call("DiscardChanges", r.ID))
	if hasCommits {
		notice.Text += "; if the sandbox has committed them, apply before you take its commits"
	}
	return notice
}
