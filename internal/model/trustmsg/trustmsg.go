// Package trustmsg holds the messages between the supervisor and the helper that makes a
// sandbox's programs trust a certificate authority. It is pure.
//
// The supervisor sends one Request. The helper answers with a Reply for each file to cover,
// and waits for a Covered after each. Its last Reply has Done set.
package trustmsg

import (
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/rootplan"
)

const (
	// Role is the helper's name among the supervisor's children.
	Role = "cordon-trust"
	// Dir is the read-only tmpfs in the sandbox that holds the certificates.
	Dir = rootplan.RunDir + "/trust"
	// MountSource is the source of that tmpfs in the mount table. Each cover has it too.
	MountSource = "cordon-trust"
	// MaxCovers bounds the covers of one sandbox.
	MaxCovers = 64
	// MaxReplyBytes bounds a Reply.
	MaxReplyBytes = 1 << 20
)

// Request asks for a sandbox to trust an authority.
type Request struct {
	// Init is the /proc directory of the sandbox's init.
	Init string
	// User and Filter confine the helper.
	User   account.User
	Filter []byte

	// InGuest says that the helper is inside a gVisor sandbox, where it makes its own covers. Init and Filter
	// are then not set, and for an image HostBundle has the host's certificates.
	InGuest    bool
	HostBundle []byte

	// Root is the plan that the sandbox was built from.
	Root rootplan.Plan
	// Workspace is the directory that relative paths in Env start from.
	Workspace string
	// Certificate is the authority's, as PEM.
	Certificate []byte
	// Env has the variables that commands have so far.
	Env map[string]string
}

// Reply is a message from the helper. Unless Done is set, it asks for a cover, and comes with
// two descriptors: a symbolic link in Dir, and the regular file to mount that link on.
type Reply struct {
	Done bool `json:",omitempty"`
	// Error says why the authority could not be installed at all.
	Error string `json:",omitempty"`
	// Env has the variables to set on top of Request.Env.
	Env map[string]string `json:",omitempty"`
	// Skipped names the files that could not be given the authority, and why.
	Skipped string `json:",omitempty"`
}

// Covered answers a request for a cover.
type Covered struct {
	Error string `json:",omitempty"`
}
