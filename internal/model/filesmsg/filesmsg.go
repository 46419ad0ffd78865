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
	"unicode/utf8"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/descriptor"
)

// Role is the helper's name among the supervisor's children.
const Role = "cordon-files"

// StagedVariable tells a helper in a gVisor sandbox how many staging directories follow its connection among its descriptors.
const StagedVariable = "CORDON_STAGED"

const (
	// MaxPath is the length of the longest path or link target.
	MaxPath = 4095
	// ChunkBytes is the most data that one message announces.
	ChunkBytes = 256 << 10
	// BatchBytes is the size at which a part of a listing is sent.
	BatchBytes = 56 << 10
	// MaxEntries is the most entries of a ReadMany or a WriteMany. Their content is at most ChunkBytes in all.
	MaxEntries = 256
	// MaxAttributeBytes bounds a file's extended attributes, as Attribute.Size counts them.
	MaxAttributeBytes = 8 << 10
	// MaxName is the length of the longest name of a user or a group.
	MaxName = 256
	// MaxWatched is how many directories one watch may cover.
	MaxWatched = 8192
	// TempPrefix begins Request.Temp.
	TempPrefix = ".cordon-"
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
	Sparse        bool   `json:",omitempty"`
	DirectorySize uint64 `json:",omitempty"`
	// Accessed and Changed are the inode's other times.
	Accessed, Changed Time
	// UID and GID are as the sandbox numbers them. Owner and Group are their names, if any.
	UID, GID       uint32
	Owner, Group   string      `json:",omitempty"`
	Attributes     []Attribute `json:",omitempty"`
	MoreAttributes bool        `json:",omitempty"`
}

// Time is a time of a file's, which can be any.
type Time struct {
	Seconds int64
	Nanos   uint32
}

// Attribute is an extended attribute in the namespace "user.". Its name lacks that prefix.
type Attribute struct{ Name, Value []byte }

// Size is what an attribute counts towards MaxAttributeBytes.
func (a Attribute) Size() int { return len(a.Name) + len(a.Value) + 16 }

// EventType says what happened to a file.
type EventType uint8

// The types of event, numbered as in the API.
const (
	Created EventType = iota + 1
	Written
	Removed
	Renamed
	Changed
)

// Event is a change in a watched directory.
type Event struct {
	Type EventType
	// Name is relative to that directory.
	Name []byte
	Info *Info `json:",omitempty"`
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
	// Owner, unless empty, is the USER, USER:GROUP or :GROUP to give it to.
	Owner      string
	Attributes []Attribute
	// Size is the length of a regular file in a WriteMany.
	Size int `json:",omitempty"`
}

// ListOptions widen a listing beyond regular files, and narrow it to Depth levels, unless that is 0.
type ListOptions struct {
	AllTypes bool
	Depth    uint32
}

// IDRange says that the sandbox sees Size of the helper's ids, from Host on, as those from Inside on.
type IDRange struct{ Inside, Host, Size uint32 }

// IDMap converts uids or gids. A nil map leaves each as it is.
type IDMap []IDRange

// ToHost converts an id of the sandbox's, and reports whether it has one.
func (m IDMap) ToHost(id uint32) (int, bool) {
	for _, r := range m {
		if id-r.Inside < r.Size {
			return int(id - r.Inside + r.Host), true
		}
	}
	return int(id), m == nil
}

// ToSandbox returns the id that the sandbox sees for one of the helper's.
func (m IDMap) ToSandbox(id uint32) uint32 {
	for _, r := range m {
		if id-r.Host < r.Size {
			return id - r.Host + r.Inside
		}
	}
	if m == nil {
		return id
	}
	return account.Nobody
}

// Setup tells a helper where to work and as whom.
type Setup struct {
	// InGuest says that a gVisor sandbox's guest has started the helper as User, with Data as its stdin. Nothing else is then set.
	InGuest bool
	// Init is the /proc directory of a process whose root and mounts are the sandbox's.
	Init   string
	User   account.User
	Filter []byte
	// StagingDirs are directories, open to root only, that the sandbox shows read-only
	// at another path. A write to that path goes through the staging directory.
	StagingDirs []string
	// Guarded says that the sandbox has a guard, which writes to the host's directories.
	Guarded bool
	// UIDs and GIDs are nil unless the sandbox has a user namespace.
	UIDs, GIDs IDMap
	// InotifyUID, unless 0, is the user whose limits in the kernel a Watch counts against.
	InotifyUID int
	// Tree, unless 0, is a copy of the sandbox's mounts, which takes the place of Init. The helper
	// then has user and mount namespaces of its own, and keeps Capabilities there.
	Tree descriptor.FD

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
	Rename
	// Change sets the Mode and the Owner of a file.
	Change
	// Watch is the last request that a helper takes. Its first reply is empty.
	Watch
	// LookUp asks for the Identity of the request's User.
	LookUp
	// CopyACL gives the regular file at Path the ACL of that at NewPath, which it is about to replace.
	CopyACL
	// ReadMany reads those of the request's Entries that it can. One reply announces their content.
	ReadMany
	// WriteMany writes those of the request's Entries that it can. Their content follows as that of one file does.
	WriteMany
)

// Writes reports whether the operation makes files, and so may leave a temporary one.
func (op Op) Writes() bool { return op == Write || op == WriteMany }

// Capabilities are those of the sandbox's root that bear on files.
const Capabilities = 1<<unix.CAP_CHOWN | 1<<unix.CAP_DAC_OVERRIDE | 1<<unix.CAP_FOWNER

// Request starts a call.
type Request struct {
	Op Op
	Entry
	ListOptions
	NoFollow, Recursive bool
	// User, unless empty, is the USER or USER:GROUP to act as. The back end chooses a helper for it,
	// and makes a relative path absolute.
	User    string
	NewPath []byte
	Entries []Entry `json:",omitempty"`
	// Offset and Length, unless 0, narrow a Read.
	Offset, Length uint64
	// Temp is the name that a write may use in the directory of its file.
	Temp string
	// FindOwner has the helper do nothing, but name the Owner whose rights the request would need.
	FindOwner bool
}

// Owner is a file's uid and gid on the host.
type Owner struct{ UID, GID int }

// Identity is a user, with the sandbox's ids. Its primary group comes first.
type Identity struct {
	UID    uint32
	Groups []uint32
	Home   []byte
}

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
	Bytes    int       `json:",omitempty"`
	Done     bool      `json:",omitempty"`
	Failure  *Failure  `json:",omitempty"`
	Owner    *Owner    `json:",omitempty"`
	Events   []Event   `json:",omitempty"`
	Identity *Identity `json:",omitempty"`
	// Sizes has the length of each of the request's Entries that was read or written, by its index.
	Sizes map[uint32]uint32 `json:",omitempty"`
	// Replacing has the paths, in the enclosure, of a file that a helper in gVisor is writing and of the one that it
	// will replace. The helper waits for a Piece, whose End says that the first has the ACL of the second.
	Replacing *[2][]byte `json:",omitempty"`
}

// Valid reports whether every number and length in a reply is within its range.
func (r Reply) Valid() bool {
	return r.Bytes >= 0 && r.Bytes <= ChunkBytes && (r.Replacing == nil || max(len(r.Replacing[0]), len(r.Replacing[1])) <= MaxPath) && !slices.ContainsFunc(r.Infos, Info.isBad) && !slices.ContainsFunc(r.Events, func(e Event) bool {
		return e.Type < Created || e.Type > Changed || len(e.Name) > MaxPath || e.Info != nil && e.Info.isBad()
	}) && (r.Identity == nil || len(r.Identity.Groups) > 0)
}

func (i Info) isBad() bool {
	return i.Type < Regular || i.Type > Special || i.Mode > fs.ModePerm || max(i.Nanos, i.Accessed.Nanos, i.Changed.Nanos) >= uint32(time.Second) ||
		max(len(i.Path), len(i.Target)) > MaxPath || max(len(i.Owner), len(i.Group)) > MaxName ||
		slices.ContainsFunc(i.Attributes, func(a Attribute) bool { return !utf8.Valid(a.Name) })
}
