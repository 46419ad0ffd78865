// Package handback moves a sandbox's commits into the host's repository, and manages the
// pins there. It runs in the git helper, as the sandbox's owner, in a root of its own, and
// trusts nothing in the sandbox's git directories.
package handback

import (
	"errors"
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

// maxRetries is how many refs are sent one by one after sending them together has failed.
const maxRetries = 32

// sandboxRepo is one of a sandbox's git directories. Git is never run with its config.
type sandboxRepo struct {
	gitdir.Dir
	// refs are the repository's present refs, and base those that it began with.
	refs, base gitdir.Refs
	// synced is nil unless the repository is kept in step with the host's. base is then what both have had.
	synced *Synced
}

func readSandboxRepo(dirs, bases gitdir.Dir, dir string) (*sandboxRepo, error) {
	w := &sandboxRepo{}
	var err error
	// A clone, whose dir has a slash, began with no refs.
	if !strings.Contains(dir, "/") {
		text, err := bases.Text(dir, 2*gitdir.MaxRefBytes)
		if err != nil {
			return nil, err
		}
		w.base = gitdir.Unpack(text)
	}
	if w.Dir, err = dirs.Sub(dir); err != nil {
		return nil, err
	}
	if w.refs, err = gitdir.ReadRefs(w.Dir, w.Has("reftable/tables.list")); err != nil {
		return nil, err
	}
	return w, w.refs.AddWorktreeHeads(w.Dir)
}

// moved returns the refs to export: those that have changed since the launch.
func (w *sandboxRepo) moved() gitdir.Refs {
	refs := maps.Clone(w.refs)
	maps.DeleteFunc(refs, func(name, value string) bool {
		// Remote-tracking refs and root refs other than HEAD are not exported. sendUnreferenced decides about the commits that only they reach.
		ours := name == "HEAD" || strings.HasPrefix(name, "refs/") && !strings.HasPrefix(name, "refs/remotes/")
		return !ours || !gitmsg.IsID(value) || value == w.base[name]
	})
	return refs
}

// isIdle reports whether there is certainly nothing to hand back.
func (w *sandboxRepo) isIdle() bool {
	isEmpty := func(dir string, except ...string) bool {
		names, err := w.List(dir)
		return err == nil && !slices.ContainsFunc(names, func(name string) bool { return !slices.Contains(except, name) })
	}
	return len(w.moved()) == 0 && isEmpty("objects", "info", "pack") && isEmpty("objects/pack") && isEmpty(lfsObjectsDir) && isEmpty(modulesDir)
}

// FindChanged returns the numbers of the repositories that may have work to hand back.
func FindChanged(dirs, bases gitdir.Dir, count int) (numbers []int) {
	for n := range count {
		if w, err := readSandboxRepo(dirs, bases, strconv.Itoa(n)); err != nil || !w.isIdle() {
			numbers = append(numbers, n)
		}
	}
	return numbers
}

// Run carries out a job. The process must be in the root that EnterRoot builds.
func Run(job Job) (*gitmsg.Result, error) {
	link, err := Open(job)
	if err != nil {
		return nil, err
	}
	return link.Run(nil)
}

// Run carries out the link's job. An export leaves out what synced says that the host has. synced may be nil.
func (l *Link) Run(synced *Synced) (*gitmsg.Result, error) {
	t, task := l.t, l.Task
	if err := t.readKnown(); err != nil {
		return nil, fmt.Errorf("the host's repository: %w", err)
	}
	var result gitmsg.Result
	w, err := readSandboxRepo(l.Dirs, l.Bases, task.Dir)
	if err == nil && synced != nil {
		w.rebase(synced)
	}
	unpin := task.Action == gitmsg.Discard
	switch {
	case err != nil:
		err = fmt.Errorf("the sandbox's git directory: %w", err)
	case task.Action == gitmsg.Pin:
		err = t.pin(w)
	case w.isIdle():
		unpin = unpin || task.Ended
	default:
		result.Clones, err = t.findClones(w)
		if task.Action == gitmsg.Export {
			err = errors.Join(t.handBack(w, &result), err)
			unpin = task.Ended && err == nil
		}
	}
	if err == nil && task.Action == gitmsg.Export && !w.hasSyncedCheckout() {
		result.Move = t.findMove(w, result.Refs)
	}
	if len(result.Refs) > 0 || result.Move != nil {
		t.describeHost(&result)
	}
	if w != nil && task.Action == gitmsg.Export {
		result.Hooks = w.hooks()
	}
	if unpin {
		err = t.unpin()
	}
	if err != nil {
		result.Problem = gitmsg.OneLine(err.Error())
	}
	return &result, nil
}

// handBack sends all of a repository's work, and fills in what has arrived.
func (t *transfer) handBack(w *sandboxRepo, result *gitmsg.Result) (err error) {
	// LFS objects go first, so that no ref ever reaches a pointer whose content is missing.
	if result.LFSObjects, err = t.copyLFS(w); err != nil {
		return err
	}
	if result.Created, err = t.fillClone(w); err != nil {
		return err
	}
	tips := w.moved()
	maps.DeleteFunc(tips, func(name, id string) bool { return strings.HasPrefix(name, "refs/tags/") && t.known[name] == id })
	objects, listErr := t.listOwnObjects()
	for name, id := range w.stashes() {
		// The others are the host's own, which sync shows to the sandbox.
		if listErr != nil || slices.Contains(objects.commits, id) {
			tips[name] = id
		}
	}
	staged, stagedErr := t.commitIndexes(w, objects.blobs)
	for name := range staged {
		delete(tips, name)
	}
	delete(tips, "refs/"+gitmsg.LostRef)

	// With all else in its place, the remaining objects need no ref. A running sandbox may be about to give them one.
	if w.synced != nil && len(tips)+len(staged) == 0 && errors.Join(listErr, stagedErr) == nil && (!t.Ended || t.sendDangling(objects) == nil) {
		return nil
	}

	names := newNamer(t.Prefix(), t.known)
	current, _ := w.refs.Resolve("HEAD")
	wanted, indexes := names.chooseAll(tips, current), names.chooseAll(staged, "")
	exported := t.known[t.Prefix()+strings.TrimPrefix(current, "refs/")]
	result.Commits, err = t.sendEach(wanted)
	if err == nil {
		// The index commits go after the branches: each has its HEAD for a parent, and would fail with it.
		_, err = t.sendEach(indexes)
	}
	if err == nil && listErr == nil {
		result.Lost, err = t.sendUnreferenced(w, objects, names)
	}

	arrived := slices.Concat(wanted, indexes, []gitmsg.Ref{{Name: t.Prefix() + gitmsg.LostRef, ID: t.known[t.Prefix()+gitmsg.LostRef]}})
	arrived = slices.DeleteFunc(arrived, func(ref gitmsg.Ref) bool { return ref.ID == "" || t.known[ref.Name] != ref.ID })
	result.Refs = arrived[:min(len(arrived), gitmsg.MaxListedRefs)]
	result.Unlisted = len(arrived) - len(result.Refs)
	if len(arrived) > 0 && tips[current] != "" && arrived[0] == wanted[0] {
		result.CheckedOut = true
		checkedOut, head := t.known.Resolve("HEAD")
		result.Continues = head == "" || t.run(t.git(t.hostObjects(), "", "merge-base", "--is-ancestor", head, arrived[0].ID)) == nil
		// If the host has added nothing to the branch, it loses no commit by taking the sandbox's version.
		if slices.Contains([]string{"", w.base[current], exported}, t.known[current]) {
			result.Rewrites = checkedOut == current && !result.Continues
			result.Switched = checkedOut != current && strings.HasPrefix(arrived[0].Name, t.Prefix()+"heads/")
		}
	}
	return errors.Join(err, listErr, stagedErr)
}

// sendEach sends refs together, and after a failure one by one, so that one bad branch does not hold back the others.
func (t *transfer) sendEach(refs []gitmsg.Ref) (commits int, err error) {
	if commits, err = t.send(refs); err == nil || len(refs) == 1 {
		return commits, err
	}
	if len(refs) <= maxRetries {
		err = nil
	}
	for _, ref := range refs[:min(len(refs), maxRetries)] {
		count, refErr := t.send([]gitmsg.Ref{ref})
		if commits += count; refErr != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", strings.TrimPrefix(ref.Name, t.Prefix()), refErr))
		}
	}
	return commits, err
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

// choose returns the host's name for a ref. It changes a name that git could not store: after
// a branch "a" has been exported, the workload may replace it with "a/b".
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

// chooseAll names refs, and sorts them, with the one called first at the front.
func (n namer) chooseAll(refs gitdir.Refs, first string) (named []gitmsg.Ref) {
	for _, name := range slices.Sorted(maps.Keys(refs)) {
		at := len(named)
		if name == first {
			at = 0
		}
		named = slices.Insert(named, at, gitmsg.Ref{Name: n.choose(name, refs[name]), ID: refs[name]})
	}
	return named
}
