package gitindex

import (
	"fmt"
	"maps"
	"path"
	"slices"
	"strconv"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/model/obeyed"
	"golang.org/x/sys/unix"
)

// Skip sets an entry's skip-worktree bit, with which git neither reads nor writes its file.
func (e *Entry) Skip() { e.extendedFlags |= skipWorktree }

// Skipped reports whether an entry's skip-worktree bit is set.
func (e Entry) Skipped() bool { return e.extendedFlags&skipWorktree != 0 }

// Directory reports whether the entry stands for a whole directory of a sparse index.
func (e Entry) Directory() bool { return e.Mode() == unix.S_IFDIR }

// Bare returns the entry without the bits that make git overlook its file.
func (e Entry) Bare() Entry {
	e.flags, e.extendedFlags = e.flags&stageBits, e.extendedFlags&intentToAdd
	return e
}

// Unverified returns the entry without what git knew of its file, so that git compares the content.
func (e Entry) Unverified() Entry {
	zeros := strings.Repeat("\x00", statBytes)
	e.statAndID = zeros[:modeAt] + e.statAndID[modeAt:modeAt+4] + zeros[modeAt+4:] + e.statAndID[statBytes:]
	return e
}

// Valid reports whether git could have made an entry, on any filesystem. Git checks a
// path when it is added, and afterwards writes a file wherever the index says.
func (e Entry) Valid() bool {
	const submodule = unix.S_IFDIR | unix.S_IFLNK
	name, hasSlash := strings.CutSuffix(e.Path, "/")
	if hasSlash != e.Directory() || !slices.Contains([]uint32{unix.S_IFREG | 0o644, unix.S_IFREG | 0o755, unix.S_IFLNK, submodule, unix.S_IFDIR}, e.Mode()) {
		return false
	}
	for part := range strings.SplitSeq(name, "/") {
		if part == "" || part == "." || part == ".." {
			return false
		}
		// Windows also splits at a backslash, and takes what follows a colon for a stream's name.
		for piece := range strings.SplitSeq(part, `\`) {
			piece, _, _ = strings.Cut(piece, ":")
			if piece = obeyed.Fold(piece); piece == ".git" || piece == "git~1" || e.Mode() == unix.S_IFLNK && (piece == ".gitmodules" || strings.HasPrefix(piece, "gitmod~")) {
				return false
			}
		}
	}
	return strings.Trim(e.ID(), "0") != ""
}

// Stages are the entries of one path: one, or up to three for a conflict, or none.
type Stages []Entry

// Equal reports whether both stage the same content, with the same skip-worktree and intent-to-add bits.
func (s Stages) Equal(other Stages) bool {
	return slices.EqualFunc(s, other, func(a, b Entry) bool {
		return a.statAndID[statBytes:] == b.statAndID[statBytes:] && a.Mode() == b.Mode() &&
			(a.flags^b.flags)&stageBits == 0 && a.extendedFlags == b.extendedFlags
	})
}

// String returns a text that is the same for Stages that are Equal.
func (s Stages) String() string {
	var text strings.Builder
	for _, e := range s {
		fmt.Fprintf(&text, "%o:%s:%x:%x,", e.Mode(), e.ID(), e.flags&stageBits, e.extendedFlags)
	}
	return text.String()
}

// Changes maps paths to their new entries.
type Changes map[string]Stages

// from returns the entries whose paths do not sort before name.
func (x Index) from(name string) []Entry {
	at, _ := slices.BinarySearchFunc(x.Entries, name, func(e Entry, name string) int { return strings.Compare(e.Path, name) })
	return x.Entries[at:]
}

// cutStages splits off the leading entries that are for name.
func cutStages(entries []Entry, name string) (Stages, []Entry) {
	count := 0
	for count < len(entries) && entries[count].Path == name {
		count++
	}
	return entries[:count:count], entries[count:]
}

// At returns the entries of a path.
func (x Index) At(name string) Stages {
	stages, _ := cutStages(x.from(name), name)
	return stages
}

// Since returns the changes that lead from base to x.
func (x Index) Since(base Index) Changes {
	changes := Changes{}
	for now, before := x.Entries, base.Entries; len(now)+len(before) > 0; {
		var name string
		if len(before) == 0 || len(now) > 0 && now[0].Path <= before[0].Path {
			name = now[0].Path
		} else {
			name = before[0].Path
		}
		var current, old Stages
		current, now = cutStages(now, name)
		if old, before = cutStages(before, name); !current.Equal(old) {
			changes[name] = current
		}
	}
	return changes
}

// Refreshed returns those of x's entries whose files have been written again with the same content,
// as other has seen. Each has what other knows of its file, and keeps its own bits.
func (x Index) Refreshed(other Index) Changes {
	changes, now := Changes{}, time.Now()
	rest := other.Entries
	for _, e := range x.Entries {
		for len(rest) > 0 && rest[0].Path < e.Path {
			rest = rest[1:]
		}
		if len(rest) == 0 || rest[0].Path != e.Path || rest[0].statAndID == e.statAndID {
			continue
		}
		if seen := rest[0]; e.Merged() && !e.Submodule() && !e.Skipped() && (Stages{e}).Equal(Stages{seen}) && seen.Modified().After(e.Modified()) && seen.Modified().Before(now) {
			e.statAndID = seen.statAndID
			changes[e.Path] = Stages{e}
		}
	}
	return changes
}

// With returns the index after changes.
func (x Index) With(changes Changes) Index {
	if len(changes) == 0 {
		return x
	}
	entries, rest := make([]Entry, 0, len(x.Entries)+len(changes)), x
	stale := map[string]bool{".": true}
	for _, name := range slices.Sorted(maps.Keys(changes)) {
		after := rest.from(name)
		entries = append(append(entries, rest.Entries[:len(rest.Entries)-len(after)]...), changes[name]...)
		_, rest.Entries = cutStages(after, name)
		for dir := path.Clean(name); !stale[dir]; dir = path.Dir(dir) {
			stale[dir] = true
		}
	}
	x.Entries, x.extensions = append(entries, rest.Entries...), maps.Clone(x.extensions)
	if x.extensions == nil {
		x.extensions = map[string]string{}
	}
	var trees strings.Builder
	in := indexReader{rest: x.extensions["TREE"]}
	if x.copyTrees(&trees, &in, ".", stale); in.err == nil {
		x.extensions["TREE"] = trees.String()
	} else {
		delete(x.extensions, "TREE")
	}
	if slices.ContainsFunc(x.Entries, Entry.Directory) {
		x.extensions["sdir"] = ""
	} else {
		delete(x.extensions, "sdir")
	}
	return x
}

// copyTrees copies one node of git's cache of trees, with those beneath it, and marks the stale ones as unknown.
func (x Index) copyTrees(out *strings.Builder, in *indexReader, parent string, stale map[string]bool) {
	name := in.name()
	entries, subtrees, _ := strings.Cut(in.take(strings.IndexByte(in.rest, '\n')), " ")
	in.take(1)
	count, err := strconv.Atoi(subtrees)
	dir, id := parent+"/"+name, ""
	if err != nil || len(dir) > unix.PathMax {
		in.err = errBadIndex
	}
	if !strings.HasPrefix(entries, "-") {
		id = in.take(x.idBytes())
	}
	if stale[path.Clean(dir)] {
		entries, id = "-1", ""
	}
	out.WriteString(name + "\x00" + entries + " " + subtrees + "\n" + id)
	for ; count > 0 && in.err == nil; count-- {
		x.copyTrees(out, in, dir, stale)
	}
}

// Clashes reports whether a path is both a file and a directory, or lies beneath an entry,
// within one stage. Git never writes such an index.
func (x Index) Clashes(name string) bool {
	for _, e := range x.At(name) {
		sameStage := func(other Entry) bool { return other.Path != name && (other.flags^e.flags)&stageBits == 0 }
		dir := strings.TrimSuffix(name, "/") + "/"
		for _, beneath := range x.from(dir) {
			if !strings.HasPrefix(beneath.Path, dir) {
				break
			} else if sameStage(beneath) {
				return true
			}
		}
		for above := path.Clean(name); above != "." && above != "/"; above = path.Dir(above) {
			if slices.ContainsFunc(x.At(above), sameStage) || slices.ContainsFunc(x.At(above+"/"), sameStage) {
				return true
			}
		}
	}
	return false
}
