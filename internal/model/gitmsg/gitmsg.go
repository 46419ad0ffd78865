// Package gitmsg defines the messages between the supervisor and the git helper, the
// checks that the supervisor makes of each reply, and the paths in a sandbox that both
// sides rely on. It is pure.
package gitmsg

import (
	"errors"
	"slices"
	"strings"
	"syscall"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/descriptor"
)

// Role is the name under which the supervisor starts the helper.
const Role = "cordon-git"

// MaxTextBytes bounds an error or a notice from the helper.
const MaxTextBytes = 1024

// Request is the first message to a helper. It sets one of Prepare, Task, Follow and FindChanged.
type Request struct {
	User account.User
	// Filter and CommandFilter are the seccomp programs of a workload.
	Filter, CommandFilter []byte
	// Dirs holds the sandbox's git directories, and Bases the refs that each began with.
	// A Prepare has neither unless the workspace's .git is to be covered.
	Dirs, Bases descriptor.FD

	Prepare *Prepare `json:",omitempty"`
	Task    *Task    `json:",omitempty"`
	// Follow starts a helper that keeps this many repositories in step. It asks for each one's Task
	// with an empty Reply, and passes over an empty Task. Then it answers each Round, and once before the first, with Synced.
	Follow int `json:",omitempty"`
	// FindChanged asks which of this many repositories may have work to hand back.
	FindChanged int `json:",omitempty"`
}

// Reply is any message from a helper. A Reply without Open is the helper's last, except after Follow or a Pin.
type Reply struct {
	Open  Open   `json:",omitzero"`
	Error string `json:",omitempty"`
	// View answers Prepare, Result answers Task, and Changed answers FindChanged.
	View    View    `json:",omitzero"`
	Result  *Result `json:",omitempty"`
	Changed []int   `json:",omitempty"`
	Synced  *Synced `json:",omitempty"`
}

// MaxSyncNotices bounds the notices of a Synced or a Result.
const MaxSyncNotices = 16

// Round asks a helper to bring its repositories in step now.
type Round struct {
	// Boundary says that a command is about to start or has just ended, so the helper may wait for git's locks.
	Boundary bool `json:",omitempty"`
	// Report asks for the notices that no earlier Round has had.
	Report bool `json:",omitempty"`
	// Export asks for no round, but for an Export of the first repository, whose sandbox has ended. The
	// Result is the helper's last reply. A helper that has answered a Pin takes this too.
	Export bool `json:",omitempty"`
}

// Synced answers a Round.
type Synced struct {
	Notices []string `json:",omitempty"`
	// Diverged says that the notices name a ref that the user has to merge.
	Diverged bool `json:",omitempty"`
}

// Open asks the supervisor, during a Prepare, to open a host path with the caller's rights.
type Open struct {
	Path string
	// Read asks for the content of a file. Otherwise Path must be a directory.
	Read bool
}

// Opened answers an Open.
type Opened struct {
	// Path has its symbolic links resolved.
	Path string
	Dir  descriptor.FD
	// Handle identifies Dir in the View.
	Handle  int
	Content []byte `json:",omitempty"`
	Error   string
	// Missing says that the Error is for a path that does not exist, and Unshared
	// that it is for one outside the operator's shared roots.
	Missing, Unshared bool
}

// IsAbsent reports whether an error says that nothing exists at a path.
func IsAbsent(err error) bool {
	errno, _ := errors.AsType[syscall.Errno](err)
	return slices.Contains([]syscall.Errno{syscall.ENOENT, syscall.ENOTDIR, syscall.ENAMETOOLONG, syscall.EINVAL}, errno)
}

// OneLine shortens a helper's text to one line of valid UTF-8.
func OneLine(text string) string {
	if len(text) > MaxTextBytes {
		text = text[:MaxTextBytes] + "..."
	}
	return strings.Join(strings.Fields(strings.ToValidUTF8(text, "?")), " ")
}
