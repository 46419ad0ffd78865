// Package unpackmsg holds the messages between the supervisor and the helpers for images. It is pure.
//
// A pull takes two helpers. The reader has the caller's rights and the network, and sends each
// layer down a pipe as a checked tar stream. The writer has neither, and makes the files.
package unpackmsg

import (
	"errors"
	"fmt"
	"net/netip"
	"path"
	"strings"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/descriptor"
	"github.com/cordon/cordon/internal/model/httpproxy"
	"github.com/cordon/cordon/internal/model/policy"
)

// Role is the name, among the supervisor's children, of the helper that reads or pushes an image.
const Role = "cordon-image"

// Confinement is what a helper makes of itself before it reads anything.
type Confinement struct {
	User account.User
	// Capabilities, unless 0, say that the helper was started in a user namespace in which the stored
	// ids start at 0. It keeps them there, and becomes its nobody in place of User.
	Capabilities uint64
	Filter       []byte
}

// Job is the reader's first message.
type Job struct {
	Confinement
	Limits Limits
	// The image is either in a Registry, or in Source: a file open for reading, or a
	// detached mount of a directory.
	Registry *Registry
	Source   descriptor.FD
	// Stored says that Source is a sandbox's root, whose files have the stored ids. All of it must be read.
	Stored bool
	// Push, unless nil, turns the job around: the directory Source goes to Registry, with this config.
	Push *Config
}

// Registry is an image in a registry, and the terms on which it may be reached.
type Registry struct {
	Reference          string
	Username, Password string
	Operator           policy.Operator
	StandIns           netip.Prefix
	Proxy              *httpproxy.Proxy
	// PublicOnly refuses every private and loopback address, the registry's too.
	PublicOnly bool
}

// Limits bound what all the layers of one image hold together.
type Limits struct{ Bytes, Entries uint64 }

// TooMany is the error for an image that has more than l.Entries.
func (l Limits) TooMany() error {
	return fmt.Errorf("the image has more than %d entries, the operator's images.max_entries", l.Entries)
}

// TooLarge is the error for an image that has more than l.Bytes.
func (l Limits) TooLarge() error {
	return fmt.Errorf("the image unpacks to more than %d bytes, the operator's images.max_size", l.Bytes)
}

// Config is the part of an image's config that is kept.
type Config struct {
	// Env has entries of the form NAME=value.
	Env        []string `json:"env,omitempty"`
	WorkingDir string   `json:"working_dir,omitempty"`
	// Labels has only those that start with LabelPrefix, once it has been pulled.
	Labels map[string]string `json:"labels,omitempty"`
}

// LabelPrefix starts the labels that a pull keeps. Others can be large, and nothing reads them.
const LabelPrefix = "cordon."

// Check fails if the config is too large, or could not be given to a command.
func (c Config) Check() error {
	size := len(c.WorkingDir)
	for _, entry := range c.Env {
		if size += len(entry); strings.Index(entry, "=") < 1 || strings.Contains(entry, "\x00") {
			return fmt.Errorf("its environment has %.100q, which is not NAME=value", entry)
		}
	}
	labels := 0
	for key, value := range c.Labels {
		labels += len(key) + len(value) + 1
	}
	switch dir := c.WorkingDir; {
	case size > MaxConfigBytes:
		return fmt.Errorf("its environment has %d bytes; at most %d", size, MaxConfigBytes)
	case labels > MaxLabelBytes:
		return fmt.Errorf("its labels have %d bytes; at most %d", labels, MaxLabelBytes)
	case dir != "" && (dir != path.Join("/", dir) || len(dir) > MaxText || strings.Contains(dir, "\x00")):
		return fmt.Errorf("its working directory %.100q is not a clean, absolute path of at most %d bytes", dir, MaxText)
	}
	return nil
}

// Manifest describes an image that has been found.
type Manifest struct {
	Digest string
	// Layers has the digest of each layer's tar stream, lowest first. There is at least one.
	Layers []string
	Config Config
}

// Scratch gives the reader a file that has no name, for the plain copy of a compressed archive.
type Scratch struct{ File descriptor.FD }

// Order asks the reader for a layer.
type Order struct {
	// Layer is an index in Manifest.Layers.
	Layer int
	// Stream is the pipe to the writer.
	Stream descriptor.FD
	// CheckOnly, in place of Stream, has the layer read and checked against its digest, and sent nowhere.
	CheckOnly bool
}

// Reply is a message from a helper. The reader sends Found, and after each Order any number of
// Progress and then Read. For a push it sends Progress and then Pushed. The writer sends Written.
// Error can take the place of each.
type Reply struct {
	// NeedsScratch may come once, before Found. The answer is a Scratch.
	NeedsScratch bool `json:",omitempty"`

	Found    *Manifest   `json:",omitempty"`
	Progress *Progress   `json:",omitempty"`
	Read     *Unreadable `json:",omitempty"`
	Written  *Summary    `json:",omitempty"`
	// Pushed is the digest of the manifest.
	Pushed string `json:",omitempty"`
	Error  string `json:",omitempty"`
	Cause  Cause  `json:",omitempty"`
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

// The errors that have a Cause of their own.
var (
	ErrForbidden = errors.New("the operator's policy forbids it")
	ErrNoRoom    = errors.New("it does not fit in your share of the store")
)

// Failure returns the reply for err, with text in place of its own.
func Failure(err error, text string) Reply {
	reply := Reply{Error: Clip(text)}
	if errors.Is(err, ErrForbidden) {
		reply.Cause = Forbidden
	} else if errors.Is(err, ErrNoRoom) {
		reply.Cause = NoRoom
	}
	return reply
}

// Progress counts bytes of the source.
type Progress struct{ Done, Total uint64 }

// Unreadable counts what was left out of a directory because the caller cannot read it.
type Unreadable struct {
	Count uint64
	// First names one such entry.
	First string
}

const (
	// MaxText bounds an error or a path in a Reply.
	MaxText = 1024
	// MaxConfigBytes bounds the texts of a Config together.
	MaxConfigBytes = 256 << 10
	// MaxLabelBytes bounds the labels that are kept. A snapshot's labels and annotations fit.
	MaxLabelBytes = 320 << 10
	// MaxLayers bounds Manifest.Layers. Docker allows 127.
	MaxLayers = 1024
	// MaxReplyBytes bounds a Reply, however JSON escapes it.
	MaxReplyBytes = 8 * (MaxConfigBytes + MaxLabelBytes)
)

// Clip cuts a text to MaxText.
func Clip(text string) string { return text[:min(len(text), MaxText)] }
