package changes

import (
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/changesmsg"
)

// state is the attributes by which two files are compared. Its zero value stands for no file.
type state struct {
	Mode uint32 `json:"mode,omitempty"`
	Size int64  `json:"size,omitempty"`
	// Sum is the hash of a link's target, or of a file's content once that has been read.
	Sum string `json:"sha256,omitempty"`
}

func (s state) exists() bool     { return s.Mode != 0 }
func (s state) fileType() uint32 { return s.Mode & unix.S_IFMT }
func (s state) perm() uint32     { return s.Mode &^ unix.S_IFMT }
func (s state) isDir() bool      { return s.fileType() == unix.S_IFDIR }
func (s state) isFile() bool     { return s.fileType() == unix.S_IFREG }
func (s state) isLink() bool     { return s.fileType() == unix.S_IFLNK }

// difference is a change at one path. old is the host's file, and new is the sandbox's.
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

func (d *difference) kind() changesmsg.Kind {
	switch {
	case !d.old.exists():
		return changesmsg.Added
	case !d.new.exists():
		return changesmsg.Deleted
	case d.old.fileType() != d.new.fileType():
		return changesmsg.TypeChanged
	case d.old.Size == d.new.Size && d.old.Sum == d.new.Sum && d.old.Mode != d.new.Mode:
		return changesmsg.ModeChanged
	}
	return changesmsg.Modified
}

func (d *difference) change() changesmsg.Change {
	version := func(n node) changesmsg.Version {
		return changesmsg.Version{Mode: n.Mode, Size: n.Size, Target: []byte(n.target)}
	}
	return changesmsg.Change{
		Path: []byte(d.path), Kind: d.kind(), Old: version(d.old), New: version(d.new),
		Conflict: d.conflict, Unsure: d.unsure, Skipped: d.skipped,
	}
}
