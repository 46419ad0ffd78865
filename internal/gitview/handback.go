package gitview

import (
	"errors"
	"fmt"
	"maps"
	"os"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/gitview/gitdir"
)

// maxRetries is how many refs are tried alone once they have failed together.
const maxRetries = 32

// moved returns the refs of a sandbox's repository that are not where they began,
// and the name of the one that is checked out. The workload's config is not read.
func moved(store Store, number int) (refs gitdir.Refs, current string, err error) {
	text, err := gitdir.Dir{File: store.Bases}.Text(strconv.Itoa(number), 2*gitdir.MaxRefBytes)
	if err != nil {
		return nil, "", err
	}
	dir, err := gitdir.Dir{File: store.Dirs}.Sub(strconv.Itoa(number))
	if err != nil {
		return nil, "", err
	}
	defer dir.Close()
	if refs, err = gitdir.ReadRefs(dir, dir.Has("reftable/tables.list")); err != nil {
		return nil, "", err
	}
	if err := refs.AddWorktreeHeads(dir); err != nil {
		return nil, "", err
	}
	base := gitdir.Unpack(text)
	current, _ = refs.Resolve("HEAD")
	maps.DeleteFunc(refs, func(name, value string) bool {
		// What was fetched can be fetched again, and the other root refs are bookmarks.
		ours := name == "HEAD" || strings.HasPrefix(name, "refs/") && !strings.HasPrefix(name, "refs/remotes/")
		return !ours || !gitdir.IsID(value) || value == base[name]
	})
	return refs, current, nil
}

// changed is the helper's side of Changed.
func changed(store Store, count int) (numbers []int) {
	for n := range count {
		if refs, _, err := moved(store, n); err != nil || len(refs) > 0 {
			numbers = append(numbers, n)
		}
	}
	return numbers
}

// export is the helper's side of Export.
func export(task exportTask, store Store, own, common *os.File) (*Arrival, error) {
	tips, current, err := moved(store, task.Number)
	if err != nil {
		return nil, fmt.Errorf("the sandbox's git directory: %w", err)
	}
	t, err := newTransfer(task, own, common)
	if err != nil {
		return nil, fmt.Errorf("the host's repository: %w", err)
	}
	names := newNamer(task.Prefix, t.known)
	var wanted []Ref
	for _, name := range slices.Sorted(maps.Keys(tips)) {
		ref := Ref{names.choose(name, tips[name]), tips[name]}
		if name == current {
			wanted, current = slices.Insert(wanted, 0, ref), ref.Name
		} else {
			wanted = append(wanted, ref)
		}
	}
	var a Arrival
	if a.Commits, err = t.send(wanted); err != nil && len(wanted) > 1 {
		// One bad branch must not hold back the others.
		if len(wanted) <= maxRetries {
			err = nil
		}
		for _, ref := range wanted[:min(len(wanted), maxRetries)] {
			count, refErr := t.send([]Ref{ref})
			if a.Commits += count; refErr != nil {
				err = errors.Join(err, fmt.Errorf("%s: %w", strings.TrimPrefix(ref.Name, task.Prefix), refErr))
			}
		}
	}
	if err != nil {
		a.Problem = clip(err.Error())
	}
	arrived := slices.DeleteFunc(wanted, func(ref Ref) bool { return t.known[ref.Name] != ref.ID })
	a.Refs = arrived[:min(len(arrived), MaxListedRefs)]
	a.Unlisted = len(arrived) - len(a.Refs)
	if len(arrived) > 0 && arrived[0].Name == current {
		_, head := t.known.Resolve("HEAD")
		a.Continues = head == "" || t.run(t.git(hostObjectsPath, "", "merge-base", "--is-ancestor", head, arrived[0].ID)) == nil
	}
	return &a, nil
}

// namer names a sandbox's refs in the host's repository.
type namer struct {
	prefix string
	// isDir has the names that are taken, as refs or as directories of refs.
	isDir map[string]bool
}

func newNamer(prefix string, existing gitdir.Refs) namer {
	n := namer{prefix, map[string]bool{}}
	for name := range existing {
		if rest, ok := strings.CutPrefix(name, prefix); ok {
			n.take(rest)
		}
	}
	return n
}

func (n namer) take(name string) string {
	n.isDir[name] = false
	for dir := path.Dir(name); dir != "."; dir = path.Dir(dir) {
		n.isDir[dir] = true
	}
	return n.prefix + name
}

// choose keeps a ref's name unless git could not: after a branch "a" has been
// exported, the workload may replace it with "a/b".
func (n namer) choose(name, id string) string {
	rest, inRefs := strings.CutPrefix(name, "refs/")
	clash := n.isDir[rest] || inRefs && rest == "HEAD"
	for dir := path.Dir(rest); dir != "."; dir = path.Dir(dir) {
		isDir, taken := n.isDir[dir]
		clash = clash || taken && !isDir
	}
	if clash {
		rest = strings.ReplaceAll(rest, "/", "-") + "-" + id[:12]
	}
	return n.take(rest)
}
