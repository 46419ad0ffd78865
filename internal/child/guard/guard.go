// Package guard keeps a workload from writing the files that the host obeys (those that its tools
// run or follow, such as git hooks), and from reading the secrets that lie among the host's files.
// It runs in a sandbox's init, as the workload's user.
//
// The host's directories are mounted read-only for the workload. A seccomp filter sends the guard
// each call that could change a file, and the guard makes that call itself, in a second mount
// namespace where they are writable. It reads each path from the caller's memory once, so the path
// cannot change between check and use. A call passed on to the kernel meets the read-only mounts.
//
// A write to an obeyed file is held: it goes to a change set instead, and the supervisor mounts
// that copy over the name, in the workload's namespace alone.
//
// Reads are not trapped. Fanotify asks the guard about the first file that is opened in each
// directory, and about every open in a directory that holds a secret.
package guard

import (
	"os"
	"sync"
	"sync/atomic"
	"time"

	"github.com/cordon/cordon/internal/child/guard/changeset"
	"github.com/cordon/cordon/internal/child/guard/hidden"
	"github.com/cordon/cordon/internal/child/guard/listing"
	"github.com/cordon/cordon/internal/child/guard/recorder"
	"github.com/cordon/cordon/internal/child/guard/rules"
	"github.com/cordon/cordon/internal/child/guard/tracked"
	"github.com/cordon/cordon/internal/child/guard/trapped"
	"github.com/cordon/cordon/internal/child/guard/trees"
	"github.com/cordon/cordon/internal/child/guard/view"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/held"
	"github.com/cordon/cordon/internal/process/harden"
)

// Guard serves one sandbox.
type Guard struct {
	config   guardmsg.Config
	trees    *trees.Set
	started  time.Time
	user     account.User
	uid, gid uint32
	// mountTable polls as ready when the workload's mounts have changed.
	mountTable int
	// opens is the fanotify group that reports the workload's opens, or nil.
	opens *os.File
	// trapCall serves each of the workload's calls in turn.
	trapCall *call
	// helperSocket is where file helpers connect.
	helperSocket *os.File
	// tracers are the threads that read the arguments of calls, which for a non-dumpable
	// process takes a capability.
	tracers harden.Tracers
	// needsReconciling says that there are overrides or hidden paths. It is read without mu.
	needsReconciling atomic.Bool

	// mu makes the guard do one thing at a time, and protects the fields below.
	mu     sync.Mutex
	proc   *trapped.Proc
	view   *view.View
	rules  *rules.Rules
	hidden *hidden.Paths
	// journal is nil unless the sandbox keeps one.
	journal *recorder.Recorder
	// changeSets has the change set of each tree, by its number.
	changeSets []changeset.Set
	// overrides are keyed by their paths.
	overrides map[string]*override
	// indexes reads the git indexes of the overrides' worktrees.
	indexes tracked.Indexes
	// listings is nil without fanotify, and the workload then gets the host's listings.
	listings *listing.Editor
	// ownLinks has the number of names of each file whose hard links the workload has made.
	ownLinks map[guardmsg.FileID]uint32
	// secretFiles may not be opened under any name. plainFiles are known to hold no secret of the host's.
	secretFiles map[guardmsg.FileID]bool
	plainFiles  map[held.Origin]bool
	// secretsHaveLinks says that one of secretFiles has several names, so every open must be checked.
	secretsHaveLinks bool
	// isReconciling says that the goroutine of startReconciling is running.
	isReconciling bool
	// umask is the process's present umask, or -1 if that is not known.
	umask int
	// copies counts the redacted copies that have been made, and gives each its name.
	copies int
}
