package handback

import (
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/gitmsg"
)

// describeHost records where the host's HEAD and branches are, so that an advised
// command can tell whether they have moved by the time that it is run.
func (t *transfer) describeHost(result *gitmsg.Result) {
	commitOf := func(name string) string {
		if _, id := t.known.Resolve(name); gitmsg.IsID(id) {
			return id
		}
		return ""
	}
	result.HostHead.Name, _ = t.known.Resolve("HEAD")
	result.HostHead.ID = commitOf("HEAD")
	for i, ref := range result.Refs {
		if branch, ok := strings.CutPrefix(ref.Name, t.Prefix()+"heads/"); ok {
			result.Refs[i].HostID = commitOf("refs/heads/" + branch)
		}
	}
	if m := result.Move; m != nil && m.Branch != "" {
		m.HostID = commitOf("refs/heads/" + m.Branch)
	}
}

// findMove describes a move of the sandbox's HEAD that no exported ref shows. It returns nil
// if HEAD is where it began, is where the host's is, or is the first of arrived.
func (t *transfer) findMove(w *sandboxRepo, arrived []gitmsg.Ref) *gitmsg.Move {
	current, id := w.refs.Resolve("HEAD")
	checkedOut, head := t.known.Resolve("HEAD")
	branch, isBranch := strings.CutPrefix(current, "refs/heads/")
	hasArrived := len(arrived) > 0 && arrived[0].ID == id && id != w.base[current] && !strings.HasPrefix(arrived[0].Name, t.Prefix()+"tags/")
	if w.base == nil || id == w.base["HEAD"] || id == head || hasArrived || !isBranch && current != "HEAD" {
		return nil
	}
	m := &gitmsg.Move{ID: id, SameBranch: current == checkedOut}
	if isBranch {
		m.Branch = branch
	}
	if !m.Valid() {
		return nil
	}
	// A Move only leads to advice, so an error counts as no move.
	if found, _ := t.existing([]string{id}, "^{commit}"); !slices.Contains(found, id) {
		return nil
	}
	if tip := t.known[current]; gitmsg.IsID(tip) && tip != w.base[current] {
		m.Diverged = t.run(t.git(t.hostObjects(), "", "merge-base", "--is-ancestor", tip, id)) != nil
	}
	return m
}
