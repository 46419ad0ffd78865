package handback

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/model/gitmsg"
)

const (
	// maxPins is how many objects get a ref each, since each ref is a file. The rest become the
	// parents of one pinned commit, which has the drawback of showing in git log --all.
	maxPins = 256
)

// pin makes refs on the host for everything that the sandbox's refs and index reach.
// No workload has run yet, so those are still copies of the host's.
func (t *transfer) pin(w *sandboxRepo) error {
	var wanted []string
	var indexErr error
	if w.Has("index") {
		var tree string
		if tree, indexErr = t.indexTree(t.hostObjects(), w, "."); indexErr == nil {
			wanted = append(wanted, tree)
		}
	}
	wanted = append(wanted, w.idsIn("MERGE_HEAD")...)
	for _, name := range slices.SortedFunc(maps.Keys(w.refs), func(a, b string) int { return cmp.Or(pinOrder(a)-pinOrder(b), strings.Compare(a, b)) }) {
		wanted = append(wanted, w.refs[name])
	}
	seen := map[string]bool{}
	wanted = slices.DeleteFunc(wanted, func(id string) (drop bool) {
		drop, seen[id] = seen[id] || !gitmsg.IsID(id), true
		return drop
	})
	if len(wanted) == 0 {
		return indexErr
	}
	count := min(len(wanted), maxPins)
	pinned, err := t.existing(wanted[:count], "")
	if err != nil {
		return err
	}
	rest, err := t.existing(wanted[count:], "^{commit}")
	if len(rest) > 0 {
		var joined string
		slices.Sort(rest)
		joined, err = t.join(t.hostObjects(), slices.Compact(rest), 0, "Keep the commits that a Cordon sandbox borrows")
		pinned = append(pinned, joined)
	}
	if err != nil {
		return err
	}
	var refs []gitmsg.Ref
	for n, id := range pinned {
		refs = append(refs, gitmsg.Ref{Name: fmt.Sprint(t.PinPrefix(), n), ID: id})
	}
	return errors.Join(t.updateRefs(refs), indexErr)
}

// pinOrder puts tags before remote-tracking refs, since only a ref of its own keeps a tag object.
func pinOrder(name string) int {
	return slices.IndexFunc([]string{"refs/tags/", "refs/remotes/"}, func(prefix string) bool { return strings.HasPrefix(name, prefix) })
}

// existing returns the ids of those objects that the host has, after peeling each by suffix.
func (t *transfer) existing(ids []string, suffix string) ([]string, error) {
	if len(ids) == 0 {
		return nil, nil
	}
	input := strings.Join(ids, suffix+"\n") + suffix + "\n"
	answers, err := t.output(t.git(t.hostObjects(), input, "cat-file", "--buffer", "--batch-check=%(objectname) %(objecttype)"))
	var found []string
	for line := range strings.SplitSeq(answers, "\n") {
		if id, kind, _ := strings.Cut(line, " "); gitmsg.IsID(id) && kind != "missing" {
			found = append(found, id)
		}
	}
	return found, err
}

func (t *transfer) unpin() error {
	if err := t.deleteRefs(t.PinPrefix()); err != nil {
		return fmt.Errorf("cannot remove %s: %w", t.PinPrefix(), err)
	}
	return nil
}
