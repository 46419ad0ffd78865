package handback

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"os"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/child/git/gitdir"
	"github.com/cordon/cordon/internal/model/gitmsg"
)

const (
	// maxStashes is how many stashes get a ref each. Older ones go to LostRef.
	maxStashes    = 100
	maxIndexBytes = 1 << 30
)

// idsIn returns the ids that begin the lines of a file, and none if it cannot be read.
func (w *sandboxRepo) idsIn(name string) []string { return w.idsInColumn(name, 0) }

func (w *sandboxRepo) idsInColumn(name string, column int) (ids []string) {
	text, _ := w.Text(name, gitdir.MaxRefBytes)
	for line := range strings.Lines(text) {
		if fields := strings.Fields(line); len(fields) > column && gitmsg.IsID(fields[column]) {
			ids = append(ids, fields[column])
		}
	}
	return ids
}

// worktrees maps each worktree's directory, within the git directory, to the name of its HEAD in refs.
// It leaves out one whose checkout the host has.
func (w *sandboxRepo) worktrees() map[string]string {
	found := map[string]string{}
	if !w.hasSyncedCheckout() {
		found["."] = "HEAD"
	}
	for name := range w.refs {
		if dir := path.Dir(name); path.Dir(dir) == "refs/worktrees" && path.Base(name) == "HEAD" {
			found[strings.TrimPrefix(dir, "refs/")] = name
		}
	}
	return found
}

// stashes returns refs for the stashes below the newest, and for the autostashes of an unfinished
// rebase or merge. Each is named after its id, so a later stash push or drop renames none.
func (w *sandboxRepo) stashes() gitdir.Refs {
	var ids []string
	if w.synced == nil || !w.synced.Stash {
		ids = w.idsInColumn("logs/refs/stash", 1)
	}
	for _, dir := range slices.Sorted(maps.Keys(w.worktrees())) {
		for _, name := range []string{"rebase-merge/autostash", "rebase-apply/autostash", "MERGE_AUTOSTASH"} {
			ids = append(ids, w.idsIn(path.Join(dir, name))...)
		}
	}
	refs := gitdir.Refs{}
	for _, id := range ids[max(len(ids)-maxStashes, 0):] {
		if id != w.refs["refs/stash"] {
			refs["refs/"+gitmsg.StashesRef+id[:12]] = id
		}
	}
	return refs
}

// ownObjects are the objects stored in the sandbox's directory. Listing those, instead of reading
// reflogs and each git command's state files, finds everything that git could have recovered.
type ownObjects struct {
	commits, trees []string
	blobs          map[string]bool
}

func (t *transfer) listOwnObjects() (ownObjects, error) {
	own := ownObjects{blobs: map[string]bool{}}
	list, err := t.output(t.git([]string{t.sandboxObjects}, "", "cat-file", "--batch-all-objects", "--batch-check=%(objectname) %(objecttype)"))
	for line := range strings.SplitSeq(list, "\n") {
		switch id, kind, _ := strings.Cut(line, " "); kind {
		case "commit":
			own.commits = append(own.commits, id)
		case "tree":
			own.trees = append(own.trees, id)
		case "blob":
			own.blobs[id] = true
		}
	}
	return own, err
}

// commitIndexes commits the index of each worktree with staged work, and returns refs for the commits.
// An index counts if it has one of blobs staged, or if HEAD has moved and anything is staged:
// the reset with which the user follows that move empties the host's index.
func (t *transfer) commitIndexes(w *sandboxRepo, blobs map[string]bool) (refs gitdir.Refs, err error) {
	refs = gitdir.Refs{}
	for dir, headName := range w.worktrees() {
		info, statErr := w.Lstat(path.Join(dir, "index"))
		branch, head := w.refs.Resolve(headName)
		moved := w.base != nil && head != w.base[branch]
		if statErr != nil || len(blobs) == 0 && !moved {
			continue
		}
		id, indexErr := t.commitIndex(w, dir, head, func(word string) bool { return moved || blobs[word] }, info.ModTime())
		if indexErr != nil {
			err = errors.Join(err, fmt.Errorf("%s: %w", path.Join(dir, "index"), indexErr))
		} else if id != "" {
			refs[path.Join("refs", dir, gitmsg.IndexRef)] = id
		}
	}
	return refs, err
}

// commitIndex commits an index if matters accepts a word of git's raw diff between head and
// the index. Otherwise it returns "".
func (t *transfer) commitIndex(w *sandboxRepo, dir, head string, matters func(string) bool, when time.Time) (string, error) {
	tree, err := t.indexTree(t.allObjects(), w, dir)
	if err != nil {
		return "", err
	}
	parents, compare := []string{head}, []string{"diff-tree", "-r", head, tree}
	if head == "" {
		parents, compare = nil, []string{"ls-tree", "-r", tree}
	}
	staged, err := t.output(t.git(t.allObjects(), "", compare...))
	if err != nil || !slices.ContainsFunc(strings.Fields(staged), matters) {
		return "", err
	}
	return t.commit(t.allObjects(), tree, parents, when.Unix(), "What was staged in sandbox "+t.SandboxID)
}

// indexTree writes the tree of the index in one of w's directories. The sides of a
// conflict, which a tree has no place for, become PATH~1 to PATH~3.
func (t *transfer) indexTree(objects []string, w *sandboxRepo, dir string) (string, error) {
	names, err := w.List(dir)
	for _, name := range names {
		if err == nil && (name == "index" || strings.HasPrefix(name, "sharedindex.")) {
			err = t.copyToScratch(w.Dir, path.Join(dir, name))
		}
	}
	if err != nil {
		return "", err
	}
	writeTree := func() (string, error) { return t.output(t.git(objects, "", "write-tree", "--missing-ok")) }
	tree, err := writeTree()
	if err == nil {
		return tree, nil
	}
	unmerged, listErr := t.output(t.git(objects, "", "ls-files", "--unmerged", "-z"))
	if listErr != nil || unmerged == "" {
		return "", err
	}
	var edits strings.Builder
	for entry := range strings.SplitSeq(unmerged, "\x00") {
		info, name, _ := strings.Cut(entry, "\t")
		if f := strings.Fields(info); len(f) == 3 {
			mode, id, stage := f[0], f[1], f[2]
			fmt.Fprintf(&edits, "0 %s\t%s\x00%s %[1]s\t%[2]s~%[4]s\x00", id, name, mode, stage)
		}
	}
	if err := t.run(t.git(objects, edits.String(), "update-index", "-z", "--index-info")); err != nil {
		return "", err
	}
	return writeTree()
}

func (t *transfer) copyToScratch(dir gitdir.Dir, name string) error {
	from, info, err := dir.Open(name, maxIndexBytes)
	if err != nil {
		return err
	}
	defer from.Close()
	to, err := os.Create(path.Join(t.scratch, path.Base(name)))
	if err != nil {
		return err
	}
	_, err = io.CopyN(to, from, info.Size())
	return errors.Join(err, to.Close())
}

// sendUnreferenced hands back the objects that no exported ref reaches, and returns the number of
// commits among them. The commits go beneath LostRef. Blobs get no ref, so the host's git
// prunes them when it would prune its own.
func (t *transfer) sendUnreferenced(w *sandboxRepo, own ownObjects, names namer) (int, error) {
	// What was fetched from one of the user's remotes is not the sandbox's work. Any other remote may have been a clone inside.
	var upstream []string
	for remote := range t.host.Config.Subsections("remote", "url") {
		for name, id := range w.refs {
			if strings.HasPrefix(name, "refs/remotes/"+remote+"/") && gitmsg.IsID(id) {
				upstream = append(upstream, id)
			}
		}
	}
	count, err := t.sendLost(own.commits, upstream, names)
	if err != nil {
		// Try again without the fetched commits, which may be shallow or fail the checks. The user can fetch them again.
		fetched := append(w.idsIn("FETCH_HEAD"), w.idsIn("shallow")...)
		for name, id := range w.refs {
			if strings.HasPrefix(name, "refs/remotes/") && gitmsg.IsID(id) {
				fetched = append(fetched, id)
			}
		}
		if count, err = t.sendLost(own.commits, fetched, names); err != nil {
			return 0, fmt.Errorf("%s: %w", gitmsg.LostRef, err)
		}
	}
	arrived, err := t.existing(slices.Collect(maps.Keys(own.blobs)), "")
	for _, id := range arrived {
		delete(own.blobs, id)
	}
	if err == nil && len(own.blobs) > 0 {
		err = t.copyObjects(revisions(slices.Collect(maps.Keys(own.blobs)), nil), "")
	}
	return count, err
}

// sendLost adds to LostRef those of commits that neither the host's refs nor except lead to.
func (t *transfer) sendLost(commits, except []string, names namer) (int, error) {
	if len(commits) == 0 {
		return 0, nil
	}
	held := maps.Clone(t.known)
	// Other sandboxes' refs do not count, since the user may remove them.
	maps.DeleteFunc(held, func(name, _ string) bool {
		return strings.HasPrefix(name, gitmsg.ExportsPrefix) && !strings.HasPrefix(name, t.Prefix())
	})
	input := revisions(commits, held)
	for _, id := range except {
		input += "^" + id + "\n"
	}
	list, err := t.output(t.git(t.allObjects(), input, "rev-list", "--parents", "--ignore-missing", "--stdin"))
	if err != nil || list == "" {
		return 0, err
	}
	var tips []string
	isParent := map[string]bool{}
	for line := range strings.Lines(list) {
		ids := strings.Fields(line)
		tips = append(tips, ids[0])
		for _, id := range ids[1:] {
			isParent[id] = true
		}
	}
	count := len(tips)
	tips = slices.DeleteFunc(tips, func(id string) bool { return isParent[id] })
	if earlier := t.known[t.Prefix()+gitmsg.LostRef]; gitmsg.IsID(earlier) {
		tips = append(tips, earlier)
	}
	id, err := t.join(t.allObjects(), tips, time.Now().Unix(), "Commits that no ref of sandbox "+t.SandboxID+" led to")
	if err == nil {
		_, err = t.send([]gitmsg.Ref{{Name: names.choose("refs/"+gitmsg.LostRef, id), ID: id}})
	}
	if err != nil {
		return 0, err
	}
	return count, nil
}
