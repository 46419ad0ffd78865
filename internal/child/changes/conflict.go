package changes

import (
	"io"
	"slices"
)

// What the host may have done to a path.
const (
	hostChanged = "changed on the host"
	hostCreated = "created on the host"
	hostDeleted = "deleted on the host"
)

// A scan reads at most originalsBudget bytes in order to note originals, so that
// deleting a large tree does not hold up a teardown. Each file is charged originalCost bytes extra.
const (
	originalsBudget = 512 << 20
	originalCost    = 16 << 10
)

// findConflict sets d's conflict: what the host has done at its path since the sandbox
// could have seen it. own is the history of the host's directory there, if any.
func (s *scanner) findConflict(at place, name string, d *difference, own history) {
	_, hasAgreed := s.base.agreed[at.path][name]
	switch {
	case s.host.isGone():
	case s.isHeld():
		d.conflict, d.unsure = s.conflictOfHeld(at, name, d)
	case s.base.other != nil && !hasAgreed:
		d.conflict, d.unsure = s.conflictByContent(at, name, d)
	default:
		d.conflict = s.conflictByTimes(at, name, d, own)
		// There is no conflict if the host still has the original: a ctime also changes
		// with a touch, or when another hard link is replaced.
		if original := s.base.originals[d.path]; d.conflict != "" && !hasAgreed && s.hostHas(at, name, d, original) && d.old.Mode == original.Mode {
			d.conflict = ""
		}
	}
}

// conflictByTimes finds a conflict by ctimes and inodes. It serves for the workspace itself,
// and for paths that have been applied.
func (s *scanner) conflictByTimes(at place, name string, d *difference, own history) string {
	n, parent := d.old, at.history
	was, known := s.base.stateOf(d.path)
	existed := was.exists() || !known && s.existed(at, name)
	switch {
	case n.exists() && !existed && (known || parent.names != nil):
		return hostCreated
	case !n.exists() && existed:
		return hostDeleted
	case n.isDir() && own.swapped && s.base.other == nil:
		return "replaced on the host"
	case known && was != n.state:
		return hostChanged
	case known:
		return ""
	case n.exists() && parent.swapped:
		return "its directory may have been replaced on the host"
	case n.exists() && s.base.touched(n):
		return hostChanged
	}
	return ""
}

// conflictByContent finds a conflict by content. It serves for another directory, such as a
// new clone, whose inodes and times say nothing. unsure is as in changesmsg.Change.
func (s *scanner) conflictByContent(at place, name string, d *difference) (conflict string, unsure bool) {
	original := s.base.originals[d.path]
	applied, _ := s.base.workspace.agreedAt(d.path)
	switch {
	case !d.old.exists() && (d.new.isDir() || s.base.beganEmpty || !s.existed(at, name)):
		return "", false
	case !d.old.exists():
		return "missing from this directory", true
	case d.old.isDir() && (d.new.isDir() || applied.isDir() || s.base.listings[d.path] != nil):
		// The directory's contents are checked file by file.
		return "", false
	case s.hostHas(at, name, d, original), s.hostHas(at, name, d, applied):
		return "", false
	case at.history.lacked(name):
		return hostCreated, false
	case original.exists():
		return "not the file that the sandbox started from", false
	}
	return "may not be the file that the sandbox started from", true
}

// existed reports whether the workspace is known to have had name at the launch.
func (s *scanner) existed(at place, name string) bool {
	if at.history.names[name] || s.base.originals[join(at.path, name)].exists() {
		return true
	}
	return !at.history.complete && s.upper.isCopy(at.upper, name)
}

// hostHas reports whether the host has the given file or link at d's path. Of the
// mode only the owner's execute bit counts, since a copy has its maker's umask.
func (s *scanner) hostHas(at place, name string, d *difference, want state) bool {
	const ownerExecutes = 0o100
	if want.Sum == "" || d.old.fileType() != want.fileType() || d.old.Size != want.Size || (d.old.Mode^want.Mode)&ownerExecutes != 0 {
		return false
	}
	if d.old.Sum == "" {
		// A file that cannot be read is taken to differ from every other.
		d.old.state, _ = s.host.read(at.host, name, d.old.state, io.Discard)
	}
	return d.old.Sum == want.Sum
}

// lacksOriginal reports whether the host still has the file or link that the
// sandbox found at d's path, and its content has yet to be noted.
func (b *base) lacksOriginal(d *difference) bool {
	_, hasAgreed := b.agreedAt(d.path)
	return b.other == nil && !hasAgreed && !b.originals[d.path].exists() && d.conflict == "" && d.skipped == "" && (d.old.isFile() || d.old.isLink())
}

// noteOriginals stores the sums of the files that the changes replace, while the workspace
// still has them. An apply to another directory needs these sums to find conflicts.
func (h *helper) noteOriginals(all []*difference) {
	wanted := slices.DeleteFunc(slices.Clone(all), func(d *difference) bool { return !h.base.lacksOriginal(d) })
	var lines []baseLine
	budget := int64(originalsBudget)
	// Edits first: there may be very many deletions, and a clone lacks most of those files.
	for _, edits := range []bool{true, false} {
		for _, d := range wanted {
			cost := originalCost + d.old.stored
			if d.new.exists() != edits || cost > budget {
				continue
			}
			budget -= cost
			original := d.old.state
			err := h.host.in(d.path, func(dir *handle, name string) (err error) {
				if original.Sum == "" {
					original, err = h.host.read(dir, name, original, io.Discard)
				}
				if err != nil {
					return err
				}
				return recheck(dir, name, d.old)
			})
			if err == nil {
				lines = append(lines, baseLine{Path: []byte(d.path), Original: &original})
			}
		}
	}
	// If the sums cannot be stored, the worst result is a needless conflict.
	_ = h.base.add(lines...)
}
