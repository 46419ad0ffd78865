package gitdir

import (
	"time"

	"github.com/cordon/cordon/internal/model/gitindex"
)

// The types of an index.
type (
	// Index is a worktree's index.
	Index = gitindex.Index
	// IndexEntry is what the index says of a path.
	IndexEntry = gitindex.Entry
	// IndexChanges maps paths to their new entries.
	IndexChanges = gitindex.Changes
	// Stages are the entries of one path.
	Stages = gitindex.Stages
)

// EmptyIndex returns an index with no entries.
func EmptyIndex(sha256 bool) Index { return gitindex.Empty(sha256) }

// Index reads the worktree's index.
func (r *Repository) Index() (Index, error) { return ReadIndex(r.Own, "index", r.SHA256()) }

// ReadIndex reads an index file, which may be missing.
func ReadIndex(d Dir, name string, sha256 bool) (Index, error) {
	// The time comes first. If the file is replaced meanwhile, git then trusts too few entries and not too many.
	var modified time.Time
	if info, err := d.Lstat(name); err == nil {
		modified = info.ModTime()
	}
	text, err := d.Optional(name, gitindex.MaxBytes)
	if err != nil || modified.IsZero() && text == "" {
		return EmptyIndex(sha256), err
	}
	x, err := gitindex.Parse(text, sha256, func(shared string) (string, error) { return d.Text(shared, gitindex.MaxBytes) })
	if err == nil {
		x.Modified = modified
	}
	return x, err
}
