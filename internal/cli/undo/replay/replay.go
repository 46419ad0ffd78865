// Package replay works out, from a sandbox's journal, what a project would be like if only that sandbox
// had changed it. Wherever the project differs from that, somebody else has been at work. It is pure.
package replay

import (
	"io"
	"iter"
	"path"
	"slices"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/model/journal"
)

// Author says who has changed something during a run.
type Author uint8

// Both is the sum of the other two.
const (
	Sandbox Author = 1 << iota
	Others
	Both = Sandbox | Others
)

// Run is the outcome of a replay.
type Run struct {
	// Git has the authors that the git helper has recorded, by the host's path of a git directory and a name in it.
	Git map[string]map[string]Author
	// Found has each version of a file that a call came upon and that somebody else had written, with its path at the time.
	Found map[journal.Version]string

	root *node
	// files has the file that each inode number last stood for.
	files map[uint64]*file
}

// file is shared by its hard links.
type file struct {
	version journal.Version
	// mixed says that the file has something of somebody else's.
	mixed bool
	// written says that version is from a write, and open that the file has not been closed since.
	written, open bool
	// unlisted marks a directory whose content at the start is unknown.
	unlisted bool
}

// explains reports whether a version is the file's, or one that the workload's writes gave it at about the same
// time. The guard looks at a file while other processes write to it, and misses the last writes of one that is killed.
func (f *file) explains(v journal.Version) bool {
	if f == nil || !f.written || v.Inode != f.version.Inode || v.Mode != f.version.Mode {
		return f == nil && v == journal.Version{} || f != nil && f.version == v
	}
	later := time.Duration(v.Mtime - f.version.Mtime)
	return later > -time.Second && (later <= 10*time.Millisecond || f.open && later < time.Second)
}

// node is a name. One that has been removed stays, with no file.
type node struct {
	file     *file
	children map[string]*node
	// touched says that a call has changed this name or one beneath it. moved says that a directory has
	// been renamed from or to it, and mixed that a call has found somebody else's change there.
	touched, moved, mixed bool
}

// New replays a journal on a project that starts with these paths and versions. start lacks what is in the unlisted directories.
func New(start iter.Seq2[string, journal.Version], unlisted []string, from io.Reader) (*Run, error) {
	r := &Run{Git: map[string]map[string]Author{}, Found: map[journal.Version]string{}, root: &node{}, files: map[uint64]*file{}}
	for name, version := range start {
		r.reach(name, false).file = r.fileOf(version)
	}
	for _, name := range unlisted {
		if n, _ := r.find(name); n != nil && n.file != nil {
			n.file.unlisted = true
		}
	}
	return r, journal.Read(from, r.apply)
}

// fileOf returns the file that has a version, or nil for the zero one.
func (r *Run) fileOf(version journal.Version) *file {
	if version == (journal.Version{}) {
		return nil
	}
	if known := r.files[version.Inode]; known == nil || known.version != version {
		r.files[version.Inode] = &file{version: version}
	}
	return r.files[version.Inode]
}

func (n *node) version() journal.Version {
	if n == nil || n.file == nil {
		return journal.Version{}
	}
	return n.file.version
}

// reach returns the node of a path, and makes it if need be.
func (r *Run) reach(name string, touch bool) *node {
	n := r.root
	for part := range strings.SplitSeq(name, "/") {
		if part != "." {
			if n.children == nil {
				n.children = map[string]*node{}
			}
			if n.children[part] == nil {
				n.children[part] = &node{}
			}
			n = n.children[part]
		}
		n.touched = n.touched || touch
	}
	return n
}

func (r *Run) apply(record journal.Record) {
	switch changes := record.Changes; {
	case len(changes) == 0:
	case record.Kind == journal.Call:
		r.call(changes)
	case record.Kind == journal.Write || record.Kind == journal.Close:
		if f := r.files[changes[0].After.Inode]; f != nil {
			f.version, f.written, f.open = changes[0].After, true, record.Kind == journal.Write
		}
	case record.Kind == journal.Synced || record.Kind == journal.Outside:
		gitDir, author := changes[0].Path, map[journal.Kind]Author{journal.Synced: Sandbox, journal.Outside: Others}[record.Kind]
		// The first round shows the sandbox the stashes and the like that the host had already.
		if author == Others && r.Git[gitDir] == nil && r.Git[path.Dir(path.Dir(gitDir))] == nil {
			return
		}
		if r.Git[gitDir] == nil {
			r.Git[gitDir] = map[string]Author{}
		}
		for _, change := range changes[1:] {
			// Git sets these in passing, as in git stash.
			if change.Path != "ORIG_HEAD" && change.Path != "AUTO_MERGE" {
				r.Git[gitDir][change.Path] |= author
			}
		}
	}
}

// call replays one call. An inode that it found under one name and left under another has been renamed or linked.
func (r *Run) call(changes []journal.Change) {
	nodes, found := make([]*node, len(changes)), map[uint64]node{}
	for i, change := range changes {
		n := r.reach(change.Path, true)
		if !n.file.explains(change.Before) {
			if n.file, n.mixed = r.fileOf(change.Before), true; n.file != nil {
				n.file.mixed = true
			}
			if change.Before.Size > 0 && r.isListed(change.Path) {
				r.Found[change.Before] = path.Clean(change.Path)
			}
		}
		if nodes[i] = n; n.file != nil {
			found[change.Before.Inode] = *n
		}
	}
	for i, change := range changes {
		n := nodes[i]
		source, existed := found[change.After.Inode]
		hasLeft := change.Before.Inode != 0 && slices.ContainsFunc(changes, func(c journal.Change) bool { return c.After.Inode == change.Before.Inode })
		if change.Before.Inode != change.After.Inode && (existed || hasLeft) {
			n.moved, n.children = n.moved || len(n.children)+len(source.children) > 0, source.children
		}
		if n.file = source.file; existed {
			n.file.version, r.files[change.After.Inode] = change.After, n.file
		} else {
			n.file = r.fileOf(change.After)
		}
	}
}

// isListed reports whether a path lies in no unlisted directory.
func (r *Run) isListed(name string) bool {
	n := r.root
	for part := range strings.SplitSeq(path.Dir(name), "/") {
		if n = n.children[part]; n == nil {
			break
		} else if n.file != nil && n.file.unlisted {
			return false
		}
	}
	return true
}

// find returns the node of a path, or nil, and whether a directory above it has been renamed.
func (r *Run) find(name string) (n *node, moved bool) {
	n = r.root
	for part := range strings.SplitSeq(path.Clean(name), "/") {
		if n != nil && part != "." {
			n, moved = n.children[part], moved || n.moved
		}
	}
	return n, moved
}

// Touched reports whether the sandbox has changed a path, or anything beneath it.
func (r *Run) Touched(name string) bool {
	n, moved := r.find(name)
	return moved || n != nil && n.touched
}

// AuthorOf says who has changed a path from one version to another.
func (r *Run) AuthorOf(name string, before, after journal.Version) Author {
	switch n, _ := r.find(name); {
	case n.version() == before && (n == nil || !n.mixed):
		return Others
	case n == nil && after == journal.Version{}:
		// It has gone with a directory that was renamed.
	case n == nil, n.mixed, !n.file.explains(after), n.file != nil && n.file.mixed:
		return Both
	}
	return Sandbox
}
