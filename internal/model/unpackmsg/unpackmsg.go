// Package unpackmsg holds the messages between the supervisor and the helper that
// unpacks an image. It is pure.
package unpackmsg

import (
	"net/netip"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/descriptor"
	"github.com/cordon/cordon/internal/model/httpproxy"
	"github.com/cordon/cordon/internal/model/policy"
)

// Role is the helper's name among the supervisor's children.
const Role = "cordon-image"

// Job is the helper's first message.
type Job struct {
	User   account.User
	Filter []byte
	Limits Limits
	// The image is either in a Registry, or in Source: a file open for reading, or a
	// detached mount of a directory.
	Registry *Registry
	Source   descriptor.FD
}

// Registry is an image in a registry, and the terms on which it may be fetched.
type Registry struct {
	Reference          string
	Username, Password string
	Operator           policy.Operator
	StandIns           netip.Prefix
	Proxy              *httpproxy.Proxy
}

// Limits bound what all the layers of one image hold together.
type Limits struct{ Bytes, Entries uint64 }

// Scratch gives the helper a file that has no name, for the plain copy of a compressed archive.
type Scratch struct{ File descriptor.FD }

// Order answers the Digest, and is sent only if the image is not in the store.
type Order struct {
	// Dir is a detached mount of an empty directory.
	Dir descriptor.FD
	// Room is what the caller's store can still take, in bytes.
	Room uint64
}

// Reply is a message from the helper: Digest first, and after the Order any
// number of Progress and then Done. Error can take the place of each.
type Reply struct {
	// NeedsScratch may come once, before Digest. The answer is a Scratch.
	NeedsScratch bool `json:",omitempty"`

	Digest   string    `json:",omitempty"`
	Progress *Progress `json:",omitempty"`
	Done     *Summary  `json:",omitempty"`
	Error    string    `json:",omitempty"`
	Cause    Cause     `json:",omitempty"`
}

// Cause classifies an Error.
type Cause int

// The causes.
const (
	Unusable Cause = iota
	// Forbidden is a host that the operator's policy keeps from the caller.
	Forbidden
	// NoRoom is an image that would take the caller's store past its limit.
	NoRoom
)

// Progress counts bytes of the source.
type Progress struct{ Done, Total uint64 }

// Summary describes an unpacked image.
type Summary struct {
	Bytes, Entries uint64
	// Unreadable counts what was left out of a directory because the caller
	// cannot read it, and FirstUnreadable names one such entry.
	Unreadable      uint64
	FirstUnreadable string
}

const (
	// MaxText bounds a text, and so keeps a Reply within MaxReplyBytes however JSON escapes it.
	MaxText = 1024
	// MaxReplyBytes bounds a Reply.
	MaxReplyBytes = 8 * MaxText
)
