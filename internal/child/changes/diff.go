package changes

import (
	"bytes"
	"crypto/sha256"
	"fmt"
	"io"
	"slices"
	"unicode/utf8"

	"github.com/rogpeppe/go-internal/diff"

	"github.com/cordon/cordon/internal/model/changesmsg"
	"github.com/cordon/cordon/internal/model/redact"
)

func (h *helper) diff(all []*difference, query changesmsg.Query) (changesmsg.Summary, error) {
	selected := choose(all, query.Paths)
	for _, d := range selected {
		var patch, noPatch string
		if query.Patch {
			patch, noPatch = h.patch(d)
		}
		h.readNew(d)
		change := d.change()
		change.Flags = h.flagsOf(d.path, d.new)
		if change.Patch, change.NoPatch = patch, noPatch; h.host.isGone() {
			change.Old = changesmsg.Version{}
		}
		if err := h.emit(change); err != nil {
			return changesmsg.Summary{}, err
		}
	}
	h.noteShown(selected)
	return changesmsg.Summary{Digest: h.digest(selected), Remaining: len(all)}, nil
}

// choose returns the differences at or beneath paths, and the directories that
// must be made to hold them.
func choose(all []*difference, paths []string) []*difference {
	if len(paths) == 0 {
		return all
	}
	asked, needed := map[string]bool{}, map[string]bool{}
	for _, path := range paths {
		asked[path] = true
	}
	var chosen []*difference
	for _, d := range slices.Backward(all) {
		wanted := needed[d.path] && !d.old.isDir()
		for path := d.path; path != "" && !wanted; path, _ = split(path) {
			wanted = asked[path]
		}
		if wanted {
			dir, _ := split(d.path)
			needed[dir], chosen = true, append(chosen, d)
		}
	}
	slices.Reverse(chosen)
	return chosen
}

// readNew computes the sum of the sandbox's file, unless that has been done. An apply
// writes only content with that sum.
func (h *helper) readNew(d *difference) {
	if d.new.isFile() && d.new.Sum == "" && d.skipped == "" {
		if err := h.upper.readPath(d.path, &d.new, io.Discard); err != nil {
			d.skipped = unreadable(err)
		}
	}
}

// digest identifies what applying these differences would write, and which of the
// host's own changes it would overwrite.
func (h *helper) digest(differences []*difference) string {
	hash := sha256.New()
	for _, d := range differences {
		if h.readNew(d); d.skipped != "" {
			continue
		}
		fmt.Fprintf(hash, "%q %o %s\n", d.path, d.new.Mode, d.new.Sum)
		if d.conflict != "" {
			fmt.Fprintf(hash, "over %d %d\n", d.old.inode, d.old.ctime)
		}
	}
	// Do not shorten the hash: the workload controls both the reviewed content and any
	// substitute, so it could search for a collision.
	return fmt.Sprintf("%x", hash.Sum(nil))
}

// patch returns the hunks of a change, or why there are none. It stores in d the
// sum of exactly the bytes that it compared, so that the digest covers what was shown.
func (h *helper) patch(d *difference) (hunks, whyNot string) {
	hasOld := d.old.isFile() && !h.host.isGone()
	if !hasOld && !d.new.isFile() {
		return "", ""
	}
	if hasOld && h.masked[d.path] {
		return "", "secret"
	}
	if hasOld && d.old.Size > changesmsg.MaxPatch || d.new.Size > changesmsg.MaxPatch {
		return "", "too large"
	}
	var before, after bytes.Buffer
	if hasOld && h.host.readPath(d.path, &d.old, &before) != nil || d.new.isFile() && h.upper.readPath(d.path, &d.new, &after) != nil {
		return "", "unreadable"
	}
	if _, hasSecrets := h.originOf(d); hasSecrets {
		before = *bytes.NewBufferString(asShown(before.String(), after.String(), redact.Restore(after.String(), before.String())))
	}
	isText := func(b []byte) bool { return utf8.Valid(b) && bytes.IndexByte(b, 0) < 0 }
	switch {
	case bytes.Equal(before.Bytes(), after.Bytes()):
		return "", ""
	case !isText(before.Bytes()) || !isText(after.Bytes()):
		return "", "binary"
	}
	const headerLines = 3
	body := bytes.SplitN(diff.Diff("a", before.Bytes(), "b", after.Bytes()), []byte("\n"), headerLines+1)[headerLines]
	if len(body) > changesmsg.MaxPatch {
		return "", "too large"
	}
	return string(body), ""
}
