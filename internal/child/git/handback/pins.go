package handback

import (
	"cmp"
	"errors"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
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
	var tree string
	var indexErr error
	if w.Has("index") {
		// Each run of git takes milliseconds, and most indexes name their tree. The host may have lost it.
		if index, err := gitdir.ReadIndex(w.Dir, "index", t.host.SHA256()); err == nil && index.Tree() != "" && t.pinAll(w, index.Tree(), false) == nil {
			return nil
		}
		tree, indexErr = t.indexTree(t.hostObjects(), w, ".")
	}
	err := t.pinAll(w, tree, false)
	if err != nil {
		err = t.pinAll(w, tree, true)
	}
	return errors.Join(err, indexErr)
}

// pinAll pins a tree, if there is one, and the sandbox's refs. Git refuses them all if the host lacks
// an object that is to get a ref of its own, unless skipMissing is set.
func (t *transfer) pinAll(w *sandboxRepo, tree string, skipMissing bool) (err error) {
	wanted := append([]string{tree}, w.idsIn("MERGE_HEAD")...)
	for _, name := range slices.SortedFunc(maps.Keys(w.refs), func(a, b string) int { return cmp.Or(pinOrder(a)-pinOrder(b), strings.Compare(a, b)) }) {
		wanted = append(wanted, w.refs[name])
	}
	seen := map[string]bool{}
	wanted = slices.DeleteFunc(wanted, func(id string) (drop bool) {
		drop, seen[id] = seen[id] || !gitmsg.IsID(id), true
		return drop
	})
	if len(wanted) == 0 {
		return nil
	}
	count := min(len(wanted), maxPins)
	pinned := slices.Clone(wanted[:count])
	if skipMissing {
		if pinned, err = t.existing(pinned, ""); err != nil {
			return err
		}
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
	return t.updateRefs(refs)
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
