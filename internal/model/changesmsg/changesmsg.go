// Package changesmsg holds the messages between the supervisor and the helpers that
// compare, apply and delete a sandbox's changes. It is pure.
package changesmsg

import (
	"time"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/descriptor"
	"github.com/cordon/cordon/internal/model/errdefs"
)

// The helpers' names among the supervisor's children.
const (
	Role        = "cordon-changes"
	RemoverRole = "cordon-discard"
)

const (
	// MaxPatch bounds each side of a patch, and the patch itself, in bytes.
	MaxPatch = 1 << 20
	// MaxReplyBytes holds a patch of MaxPatch bytes, each of which JSON may spell in six.
	MaxReplyBytes = 6*MaxPatch + 64<<10
)

// Op is what a helper is asked to do.
type Op int

const (
	// Survey records which names the workspace's directories hold, so that a file which
	// the host deletes later can be told from one that the sandbox adds. If there are
	// more than a few thousand, it sends an empty Change after the first of them.
	Survey Op = iota
	// Count returns the number of changes, in Summary.Remaining.
	Count
	// Diff sends the selected changes, each directory before what is in it.
	Diff
	// Apply writes the selected changes to the host, or none if any is in conflict.
	Apply
)

// Request is the only message to a helper in Role.
type Request struct {
	Op     Op
	Query  Query
	User   account.User
	Filter []byte

	// Upper is the directory with the sandbox's files, Base the log of what is known of
	// the host's, and Shown the file with the checksums of the last diff.
	Upper, Base, Shown descriptor.FD
	// Target is the host's directory. It is absent if that has gone, which only Diff accepts.
	Target descriptor.FD
	// Other identifies Target if it is not the directory that the sandbox was given.
	Other *Directory

	// ID is the set's id, and Since the time of its creation.
	ID    string
	Since time.Time
	// Precise says that the workspace's filesystem keeps fractions of a second.
	Precise bool
	// Ended says that the sandbox can write no more.
	Ended bool
	// Held says that Upper is laid out as in package held, and is no overlay's layer.
	Held bool
	// Hold has further patterns of files that the host would obey.
	Hold []string
	// Masked are the paths at which the sandbox did not see the host's file. No change to them is applied.
	Masked [][]byte
}

// Reply is a message from a helper in Role. Done or Failure is its last.
type Reply struct {
	Change  *Change  `json:",omitempty"`
	Done    *Summary `json:",omitempty"`
	Failure *Failure `json:",omitempty"`
}

// Failure is why a Request failed.
type Failure struct {
	Reason  errdefs.Reason
	Message string
}

// RemoveRequest asks a helper in RemoverRole to empty the directory Top.
type RemoveRequest struct {
	User   account.User
	Filter []byte
	Top    descriptor.FD
}

// RemoveReply is a message from a helper in RemoverRole. One without Claim is its last.
type RemoveReply struct {
	// Claim has the paths of directories that the helper needs to own: it has no
	// capabilities, and a layer has copies of other users' directories. The
	// supervisor answers with an empty message.
	Claim [][]byte `json:",omitempty"`
	Error string   `json:",omitempty"`
}
