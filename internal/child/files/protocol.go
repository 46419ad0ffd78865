// Package files reads, writes, lists and removes the files of a sandbox, so
// that root never touches one.
//
// The work is done by a helper: this binary, re-executed. It starts as root,
// enters the sandbox's mount namespace, and becomes the workload's user under a
// seccomp filter before it takes a request. It has a pid namespace of its own,
// so the workload cannot see it. [Helper] is its handle in the supervisor, which
// receives bounded messages and bytes from it, and never a descriptor.
package files

import (
	"io/fs"

	"github.com/cordon/cordon/internal/process/harden"
)

const (
	role = "cordon-files"

	// MaxPath is the length of the longest path or link target.
	MaxPath = 4095
	// chunkSize is the most data that one message announces.
	chunkSize = 256 << 10
	// batchBytes is the size at which a part of a listing is sent.
	batchBytes = 56 << 10
	// maxReply holds a batch and one more entry, in JSON.
	maxReply = 128 << 10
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

// Info describes a file. Names are bytes because JSON would mend a string that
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

// Setup tells a helper where to work and as whom.
type Setup struct {
	// Init is the /proc directory of the sandbox's init.
	Init     string
	Identity harden.Identity
	Filter   []byte
	// StagingDirs are directories, open to root only, that the sandbox shows
	// read-only elsewhere. What is written to that place goes to the shelf.
	StagingDirs []string
	// Guarded says that the sandbox has a guard, which writes to the host's directories.
	Guarded bool
}

type op uint8

const (
	opStat op = iota + 1
	opRead
	opList
	opRemove
	opWrite
	// opSweep removes the temporary file of an opWrite whose helper was killed.
	opSweep
)

func (o op) verb() string {
	return [...]string{opStat: "stat", opRead: "read", opList: "list", opRemove: "remove", opWrite: "write", opSweep: "write"}[o]
}

// request starts a call. The helper takes one at a time.
type request struct {
	Op op
	Entry
	ListOptions
	NoFollow, Recursive bool
	// Temp is the name that a write may use in the directory of its file.
	Temp string
}

// piece follows the request to write a regular file. It announces bytes on the
// data socket, or else that there are no more.
type piece struct {
	Bytes int
	End   bool
}

// reply is one of a call's answers. The last has Done set.
type reply struct {
	Infos []Info `json:",omitempty"`
	// Bytes announces so many on the data socket.
	Bytes   int      `json:",omitempty"`
	Done    bool     `json:",omitempty"`
	Failure *failure `json:",omitempty"`
}
