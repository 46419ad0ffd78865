// Package maskmsg has the messages between the supervisor and the helper that finds a
// workspace's secrets, for a sandbox whose overlay must not contain them. It is pure.
package maskmsg

import (
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/descriptor"
	"github.com/cordon/cordon/internal/model/guardmsg"
)

// Role is the helper's name among the supervisor's children.
const Role = "cordon-mask"

// MaxBytes bounds a message.
const MaxBytes = 2 * guardmsg.MaxText

// Request is the first message to the helper.
type Request struct {
	User      account.User
	Filter    []byte
	Workspace descriptor.FD
	// Hidden are paths in the workspace.
	Hidden []string
	// RefuseTwins asks for Reply.Twins.
	RefuseTwins bool
}

// Reply is a message from the helper. One with neither Mask nor Redact is its last.
type Reply struct {
	Mask *Mask `json:",omitempty"`
	// Redact is a text that may hold a secret of the supervisor's, which answers with a Redacted.
	Redact []byte `json:",omitempty"`
	// Twins are the paths of two files that have the same inode number on different devices.
	Twins *[2][]byte `json:",omitempty"`
	Error string     `json:",omitempty"`
}

// Redacted answers Reply.Redact.
type Redacted struct{ Text []byte }

// Mask is what the sandbox is to see in place of a file.
type Mask struct {
	// Path is in the workspace.
	Path []byte
	// Absent makes the file seem not to exist. Otherwise it has Text and the permissions in Mode.
	Absent bool
	Text   []byte
	Mode   uint32
}
