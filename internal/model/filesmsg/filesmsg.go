// Package filesmsg holds the messages between the supervisor and the helper that
// reads, writes, lists and removes a sandbox's files. It is pure.
//
// The supervisor sends a Setup, and then one Request at a time. A file's content
// travels on a second socket, announced by a Piece or a Reply.
package filesmsg

import (
	"io/fs"
	"slices"
	"time"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/descriptor"
)

// Role is the helper's name among the supervisor's children.
const Role = "cordon-files"

const (
	// MaxPath is the length of the longest path or link target.
	MaxPath = 4095
	// ChunkBytes is the most data that one message announces.
	ChunkBytes = 256 << 10
	// BatchBytes is the size at which a part of a listing is sent.
	BatchBytes = 56 << 10
	// MaxReplyBytes holds a batch and one more entry, in JSON.
	MaxReplyBytes = 128 << 10
)

// Type is what kind of thing a path names.
type Type uint8

// The types, numbered as in the API.
const (
	Regular Type = iota + 1
	Directory
	Symlink
	Special
)

// Info describes a file. Names are bytes because JSON would alter a string that
// is not UTF-8.
type Info struct {
	Path []byte
	Type Type
	Size uint64
	Mode fs.FileMode
	// Seconds and Nanos are the time of the last change to the content.
	Seconds int64
	Nanos   uint32
	Target  []byte `json:",omitempty"`
	// Sparse is set for a regular file with holes.
	Sparse bool `json:",omitempty"`
}

// Entry is something to write.
type Entry struct {
	Path []byte
	Type Type
	// Mode is nil to keep the mode of what is there.
	Mode *fs.FileMode
	// Target is the text of a Symlink.
	Target []byte
	// Sparse has a regular file's blocks of zeros stored as holes.
	Sparse bool
}

// ListOptions widen a listing beyond regular files, and narrow it to one directory.
type ListOptions struct{ AllTypes, Shallow bool }

// Setup tells a helper where to work and as whom.
type Setup struct {
	// Init is the /proc directory of a process whose root and mounts are the sandbox's.
	Init   string
	User   account.User
	Filter []byte
	// StagingDirs are directories, open to root only, that the sandbox shows read-only
	// at another path. A write to that path goes through the staging directory.
	StagingDirs []string
	// Guarded says that the sandbox has a guard, which writes to the host's directories.
	Guarded bool

	// Data is the socket for the content of files.
	Data descriptor.FD
	// Cgroups are the files to which the helper writes in order to join the sandbox's limits.
	Cgroups []descriptor.FD
}

// Op is what a Request asks for.
type Op uint8

// The operations.
const (
	Stat Op = iota + 1
	Read
	List
	Remove
	Write
	// RemoveTemp removes the temporary file of a Write whose helper was killed.
	RemoveTemp
	// Empty removes all that a directory holds.
	Empty
)

// Request starts a call.
type Request struct {
	Op Op
	Entry
	ListOptions
	NoFollow, Recursive bool
	// Temp is the name that a write may use in the directory of its file.
	Temp string
	// FindOwner has the helper do nothing, but name the Owner whose rights the request would need.
	FindOwner bool
}

// Owner is a file's uid and gid on the host.
type Owner struct{ UID, GID int }

// Piece follows the request to write a regular file. It announces bytes on the
// data socket, or else that there are no more.
type Piece struct {
	Bytes int
	End   bool
}

// Reply is one of a call's answers. The last has Done set.
type Reply struct {
	Infos []Info `json:",omitempty"`
	// Bytes announces so many on the data socket.
	Bytes   int      `json:",omitempty"`
	Done    bool     `json:",omitempty"`
	Failure *Failure `json:",omitempty"`
	Owner   *Owner   `json:",omitempty"`
}

// Valid reports whether every number and length in a reply is within its range.
func (r Reply) Valid() bool {
	return r.Bytes >= 0 && r.Bytes <= ChunkBytes && !slices.ContainsFunc(r.Infos, func(i Info) bool {
		return i.Type < Regular || i.Type > Special || i.Mode > fs.ModePerm || i.Nanos >= uint32(time.Second) ||
			max(len(i.Path), len(i.Target)) > MaxPath
	})
}
