// Package unpack is the helper that reads an image and writes its files. Every
// archive, manifest and answer of a registry is parsed here and nowhere else.
//
// The helper starts as root, and before it reads any of them becomes the
// caller's user, closed to that user's debuggers and signals, with no
// capability, an empty root and a seccomp filter. The only directory that it
// can write is a detached mount, which has no parent to climb to.
package unpack

import (
	"net/netip"

	"github.com/cordon/cordon/internal/child/gateway"
	"github.com/cordon/cordon/internal/model/policy"
	"github.com/cordon/cordon/internal/process/harden"
)

// Role is the helper's name among the supervisor's children.
const Role = "cordon-image"

// Job is the helper's first message. Unless it has a Registry it comes with
// the source: a file open for reading, or a detached mount of a directory.
type Job struct {
	User     harden.Identity
	Filter   []byte
	Registry *Registry
	Limits   Limits
}

// Registry is an image in a registry, and the terms on which it may be fetched.
type Registry struct {
	Reference          string
	Username, Password string
	Operator           policy.Operator
	StandIns           netip.Prefix
	Proxy              *gateway.Proxy
}

// Limits bound what all the layers of one image hold together.
type Limits struct{ Bytes, Entries uint64 }

// Order answers the Digest, and is sent only if the image is not in the store. It
// comes with a detached mount of an empty directory.
type Order struct {
	// Room is what the caller's store can still take, in bytes.
	Room uint64
}

// Reply is a message from the helper: Digest first, and after the Order any
// number of Progress and then Done. Error can take the place of each.
type Reply struct {
	// NeedsScratch may come once, before Digest. The answer is an empty message
	// with a file that has no name, for the plain copy of a compressed archive.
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

// maxText keeps a Reply within MaxReplyBytes however JSON escapes it.
const (
	maxText = 1024
	// MaxReplyBytes bounds a Reply.
	MaxReplyBytes = 8 * maxText
)

func clip(text string) string { return text[:min(len(text), maxText)] }
