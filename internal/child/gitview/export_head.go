package gitview

import (
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/gitview/gitdir"
)

const (
	branchesPrefix = "refs/heads/"
	maxBranchBytes = 1024
)

// Move is a move of the sandbox's HEAD to a commit that the host had already, as by a
// checkout or a fast-forward. No ref arrives for it, yet the files have changed.
type Move struct {
	// Branch is what the sandbox has checked out, without refs/heads/, or "" if it is detached.
	Branch string
	ID     string
	// SameBranch says that the host has the same checked out.
	SameBranch bool
	// Diverged says that the host has since added commits to Branch which ID lacks.
	Diverged bool
}

func (m *Move) valid() bool { return m == nil || gitdir.IsID(m.ID) && len(m.Branch) <= maxBranchBytes }

// findMove returns nil if HEAD is where it began or where the host's is, or if one of arrived stands for it.
func (t *transfer) findMove(w *work, arrived []Ref) *Move {
	current, id := w.refs.Resolve("HEAD")
	checkedOut, head := t.known.Resolve("HEAD")
	branch, isBranch := strings.CutPrefix(current, branchesPrefix)
	hasArrived := len(arrived) > 0 && arrived[0].ID == id && id != w.base[current] && !strings.HasPrefix(arrived[0].Name, t.Prefix()+"tags/")
	if w.base == nil || id == w.base["HEAD"] || id == head || hasArrived || !isBranch && current != "HEAD" {
		return nil
	}
	m := &Move{ID: id, SameBranch: current == checkedOut}
	if isBranch {
		m.Branch = branch
	}
	if !m.valid() {
		return nil
	}
	// It is only advice, so a failure means that there is none.
	if found, _ := t.existing([]string{id}, "^{commit}"); !slices.Contains(found, id) {
		return nil
	}
	if tip := t.known[current]; gitdir.IsID(tip) && tip != w.base[current] {
		m.Diverged = t.run(t.git(t.hostObjects(), "", "merge-base", "--is-ancestor", tip, id)) != nil
	}
	return m
}
