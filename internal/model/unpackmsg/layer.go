package unpackmsg

import (
	"path"

	"github.com/cordon/cordon/internal/model/descriptor"
)

// WriterRole is the name, among the supervisor's children, of the helper that writes a layer.
const WriterRole = "cordon-layer"

// The directories of a stored layer.
const (
	// FilesDir has the layer's files, and overlayfs whiteouts for what it deletes.
	FilesDir = "files"
	// PlainDir has a plain copy of each entry of FilesDir that is not plain. A plain entry belongs
	// to id 0 and has no setuid or setgid bit, and if it is a directory its owner has every right.
	// A sandbox with only one user has this above FilesDir, so that every file is that user's.
	PlainDir = "plain"
	// DevicesDir has an empty file, named by the hash of its path, for each device that was left out.
	DevicesDir = "devices"
)

// WriterJob is the writer's only message. Without Capabilities, it writes only plain entries.
type WriterJob struct {
	Confinement
	Limits Limits
	// Used is what the layers below count against Limits, and Room what the caller's store can still take.
	Used Summary
	Room uint64
	// Stream is a pipe that carries a tar stream.
	Stream descriptor.FD
	// Dir is a detached mount of the layer's directory, and Lower are those of the layers below, topmost first.
	Dir   descriptor.FD
	Lower []descriptor.FD
	// Finish says that no other stream will be applied to Dir, and Sync that Dir is the image's last.
	Finish, Sync bool
}

// Summary describes what the writer has made.
type Summary struct {
	Bytes, Entries uint64
	// CopiedBytes is the size of PlainDir.
	CopiedBytes uint64
	// LostXattrs counts the extended attributes that the store's filesystem did not take.
	LostXattrs uint64
}

const (
	// MaxDepth keeps a tree removable, since removal takes a descriptor for each level.
	MaxDepth = 128
	// MaxLinks bounds the symbolic links on the way to an entry.
	MaxLinks = 40
	// WhiteoutPrefix starts the name of a tar entry that deletes a lower layer's file.
	WhiteoutPrefix = ".wh."
	// LiteralRecord is a PAX record that marks an entry as a file, though its name starts with WhiteoutPrefix.
	LiteralRecord = "CORDON.literal"
	// XattrRecord starts the PAX record of an extended attribute.
	XattrRecord = "SCHILY.xattr."
)

// Inside makes a tar entry's name clean and relative to the archive's root, which ".." cannot leave.
func Inside(name string) string { return path.Join(".", path.Clean("/"+name)) }
