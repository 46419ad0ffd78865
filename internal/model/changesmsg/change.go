package changesmsg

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
	// Unsure marks a conflict that is only suspected: the directory is not the workspace,
	// and the content that the sandbox started from is unknown.
	Unsure bool
	// Skipped says why the change cannot be applied, if it cannot.
	Skipped string
	// Patch is the hunks of a unified diff. NoPatch says why a file has none.
	Patch, NoPatch string
}

// Version is the host's or the sandbox's side of a change. Its zero value stands for no file.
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
	// Remaining counts all the changes that the set still holds.
	Remaining int
	// Unapplied is set if the target directory began empty, and so had no file for one
	// of the deletions. The set is then the only record of that deletion.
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

// Directory identifies a directory, so that a later one at the same path is not
// taken for it. It has no device number, which a reboot may change. It is part of
// a stored format.
type Directory struct {
	Inode uint64 `json:"inode"`
	// Birth is in nanoseconds since 1970, or 0 if the filesystem does not say.
	Birth int64 `json:"birth_ns,omitempty"`
}
