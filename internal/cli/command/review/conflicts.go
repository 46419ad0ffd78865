package review

import (
	"context"
	"crypto/sha1" //nolint:gosec // Git names a file's content by its SHA-1.
	"crypto/sha256"
	"fmt"
	"io"
	"os"
	"slices"
	"strconv"
	"strings"
	"syscall"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// clearConflictsWithGit clears each uncertain conflict where the host's file matches git's
// last commit before the launch, or is absent from both. Overwriting such a file loses
// nothing. It returns how many conflicts it has cleared.
func clearConflictsWithGit(ctx context.Context, diff *cordonv1.DiffChangesResponse) (cleared int) {
	if !slices.ContainsFunc(diff.GetChanges(), (*cordonv1.Change).GetConflictUnsure) {
		return 0
	}
	// Without git, a repository or so old a commit, the conflicts stand.
	committed, ok := filesAtLaunch(ctx, diff.GetDirectory(), diff.GetChangeSet())
	root, err := os.OpenRoot(diff.GetDirectory())
	if err != nil {
		return 0
	}
	defer root.Close()
	for _, c := range diff.GetChanges() {
		if id, tracked := committed[changePath(c)]; ok && c.GetConflictUnsure() && tracked == (c.GetHost() != nil) && (!tracked || isObject(root, c, id)) {
			c.Conflict, c.ConflictUnsure = "", false
			cleared++
		}
	}
	return cleared
}

// filesAtLaunch returns, by path within dir, the ids of the objects in the last
// commit before a sandbox's launch. An id is empty if it cannot be told.
func filesAtLaunch(ctx context.Context, dir string, set *cordonv1.ChangeSet) (_ map[string]string, ok bool) {
	git, err := findGit(ctx, dir, set.GetWorkspace())
	if err != nil {
		return nil, false
	}
	launch := strconv.FormatInt(set.GetCreateTime().GetSeconds(), 10)
	commits, err := git.output(ctx, "rev-list", "--first-parent", "--timestamp", "--max-count=16", "--min-age="+launch, "HEAD", "--")
	if err != nil || commits == "" {
		return nil, false
	}
	// A commit from the launch's own second may have come before it or after.
	// So a file counts only if the commits back to an earlier one agree on it.
	ids := map[string]string{}
	for line := range strings.SplitSeq(commits, "\n") {
		second, commit, _ := strings.Cut(line, " ")
		tree, err := git.output(ctx, "ls-tree", "-r", "-t", "-z", commit)
		if err != nil {
			return nil, false
		}
		for entry := range strings.SplitSeq(tree, "\x00") {
			// An entry is "MODE TYPE ID\tPATH".
			head, path, _ := strings.Cut(entry, "\t")
			id := head[strings.LastIndexByte(head, ' ')+1:]
			if newer, seen := ids[path]; seen && newer != id {
				id = ""
			}
			ids[path] = id
		}
		if second != launch {
			break
		}
	}
	return ids, true
}

// isObject reports whether the host's side of c is the file or link that git calls id.
func isObject(root *os.Root, c *cordonv1.Change, id string) bool {
	var content io.Reader
	switch c.GetHost().GetType() {
	case cordonv1.ChangeSide_TYPE_DIRECTORY:
		// What it holds is judged file by file.
		return true
	case cordonv1.ChangeSide_TYPE_SYMLINK:
		content = strings.NewReader(c.GetHost().GetLinkTarget())
	case cordonv1.ChangeSide_TYPE_FILE:
		// Without O_NONBLOCK, a FIFO that has taken the file's place would stall the open.
		file, err := root.OpenFile(changePath(c), os.O_RDONLY|syscall.O_NONBLOCK, 0)
		if err != nil {
			return false
		}
		defer file.Close()
		content = file
	default:
		return false
	}
	hash := sha256.New()
	if len(id) == 2*sha1.Size {
		hash = sha1.New() //nolint:gosec // See the import.
	}
	fmt.Fprintf(hash, "blob %d\x00", c.GetHost().GetSizeBytes())
	_, err := io.Copy(hash, content)
	return err == nil && fmt.Sprintf("%x", hash.Sum(nil)) == id
}
