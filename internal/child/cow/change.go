package cow

import "golang.org/x/sys/unix"

// Kind is what happened to a path.
type Kind int

// The kinds, numbered as in the API.
const (
	Added Kind = iota + 1
	Modified
	Deleted
	ModeChanged
	TypeChanged
)

// Change is one path at which the sandbox's workspace differs from the host's.
type Change struct {
	// Path is relative to the workspace. Like Target, it need not be UTF-8.
	Path     []byte
	Kind     Kind
	Old, New Version
	// Flags say why the host might execute or obey the file.
	Flags []string
	// Conflict says what the host has done to the path meanwhile, if anything.
	Conflict string
	// Unsure is set for a conflict in another directory that no content has shown.
	Unsure bool
	// Skipped says why the change cannot be applied, if it cannot.
	Skipped string
	// Patch is the hunks of a unified diff. NoPatch says why a file has none.
	Patch, NoPatch string
}

// Version is one side of a change. Its zero value stands for no file.
type Version struct {
	// Mode is the type and the permissions, as in st_mode.
	Mode   uint32
	Size   int64
	Target []byte
}

// Summary ends the answer to a diff or an apply.
type Summary struct {
	// Digest identifies the changes that a diff reported.
	Digest string
	// Applied and Skipped count among the changes that an apply was asked for.
	Applied, Skipped int
	// Remaining counts all that the set still holds.
	Remaining int
	// Unapplied is set if a deletion met nothing in a directory that began empty.
	// The set then knows more than that directory does.
	Unapplied bool
}

// Query selects changes, and says what to do with them.
type Query struct {
	// Paths are clean and relative to the workspace. None selects everything.
	Paths []string
	// Patch asks a diff for the content.
	Patch bool
	// Digest, unless empty, is what a diff must give for an apply to go ahead.
	Digest string
	// Force lets an apply overwrite the host's own changes.
	Force bool
}

// state is all that counts when two files are compared. Its zero value stands for no file.
type state struct {
	Mode uint32 `json:"mode,omitempty"`
	Size int64  `json:"size,omitempty"`
	// Sum is of a link's target, or of a file's content once that has been read.
	Sum string `json:"sha256,omitempty"`
}

func (s state) exists() bool     { return s.Mode != 0 }
func (s state) fileType() uint32 { return s.Mode & unix.S_IFMT }
func (s state) perm() uint32     { return s.Mode &^ unix.S_IFMT }
func (s state) isDir() bool      { return s.fileType() == unix.S_IFDIR }
func (s state) isFile() bool     { return s.fileType() == unix.S_IFREG }
func (s state) isLink() bool     { return s.fileType() == unix.S_IFLNK }

// difference is a change as the helper holds it.
type difference struct {
	path              string
	old, new          node
	conflict, skipped string
	unsure            bool
}

// removes reports whether what the host has must be deleted, and not just replaced.
func (d *difference) removes() bool {
	return d.old.exists() && (!d.new.exists() || d.old.isDir() != d.new.isDir())
}

func (d *difference) kind() Kind {
	switch {
	case !d.old.exists():
		return Added
	case !d.new.exists():
		return Deleted
	case d.old.fileType() != d.new.fileType():
		return TypeChanged
	case d.old.Size == d.new.Size && d.old.Sum == d.new.Sum && d.old.Mode != d.new.Mode:
		return ModeChanged
	}
	return Modified
}

func (d *difference) change() Change {
	version := func(n node) Version { return Version{Mode: n.Mode, Size: n.Size, Target: []byte(n.target)} }
	return Change{
		Path: []byte(d.path), Kind: d.kind(), Old: version(d.old), New: version(d.new),
		Conflict: d.conflict, Unsure: d.unsure, Skipped: d.skipped,
	}
}
