// Package guardmsg has the messages that a sandbox's guard exchanges with the
// supervisor, and with the helpers that carry out file calls.
package guardmsg

import (
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/descriptor"
)

// Version names these messages. A guard outlives the release that started it.
const Version = 1

// Places in a sandbox. Only root can enter PrivateDir, and in the guard's mount
// namespace it holds OwnDir, the guard's own files.
const (
	PrivateDir = "/run/cordon/private"
	CallSocket = PrivateDir + "/guard.sock"
	OwnDir     = "/run/cordon/guard"
)

// MaxText is the size of the largest file that the guard parses or redacts.
const MaxText = 1 << 20

// MaxBytes bounds a message.
const MaxBytes = 2 * MaxText

// Config is what the guard of one sandbox does. Its paths are those inside.
type Config struct {
	// Trees are the host's directories.
	Trees []Tree
	// Others are the targets of the mounts that are not trees, which the guard leaves alone.
	// Protected are the parts of trees that are read-only.
	Others, Protected []string
	// Patterns and Paths name files whose writes are held, besides the built-in ones. Paths
	// include all beneath them.
	Patterns, Paths []string
	// Hidden are the paths that must never show what the host has. HiddenFiles are the files that
	// are at those paths at the launch.
	Hidden      []string
	HiddenFiles []FileID
	// Absent are those of Hidden at which the host had nothing at the launch, so that no mount covers them yet.
	Absent []string
	// Linked says that one of HiddenFiles has other hard links.
	Linked bool
	// HasSecrets says that files in the workspace may hold a secret of the supervisor's.
	HasSecrets bool
	// SharedGit says that the workload may read the credentials of the workspace's repositories.
	SharedGit bool
	// GitDirs are nested repositories that are known at the launch.
	GitDirs []string
	// OwnIndex says that the workspace's git index is the sandbox's alone, and ends with it.
	OwnIndex bool
	// Earlier are other sandboxes' sets of held files for the workspace, which the guard takes over.
	Earlier []EarlierSet
	// Supervisor is the guard's connection to the supervisor.
	Supervisor descriptor.FD
	// Fanotify is the group that reports opens, if the host has one to give.
	Fanotify descriptor.FD
	// Journal is the sandbox's journal, and Writes a further group for it. Either may be missing.
	Journal, Writes descriptor.FD
	// Root says that commands are root in a user namespace.
	Root bool
}

// EarlierSet describes another sandbox's set of held files.
type EarlierSet struct {
	// Live says that its sandbox is running.
	Live bool
}

// FileID identifies a file, also as an overlay shows it.
type FileID struct {
	Inode uint64
	// Birth is in nanoseconds, or 0 if the filesystem does not say.
	Birth int64
}

// IDOf returns a file's FileID. STATX_BTIME must have been asked for.
func IDOf(stat *unix.Statx_t) FileID {
	return FileID{stat.Ino, stat.Btime.Sec*1e9 + int64(stat.Btime.Nsec)}
}

// MayHoldKey reports whether a file at the top of a workspace is one in which people keep keys.
func MayHoldKey(name string) bool { return strings.HasPrefix(name, ".env") || name == ".npmrc" }

// Tree is a directory of the host's.
type Tree struct {
	Source, Target string
	// Guarded says that writes go through the guard. Workspace says that the
	// credentials of nested repositories are kept from the workload.
	Guarded, Workspace bool
}

// Op is what the guard asks of the supervisor, which alone can mount.
type Op int

// Each request comes with descriptors, of which the first is the guard's mount namespace.
const (
	// Store attaches the change set of Tree to a directory in that namespace.
	Store Op = iota + 1
	// Show mounts a second file read-only on the first, which is in the workload's namespace.
	Show
	// Erase makes a file in the workload's namespace seem not to exist.
	Erase
	// Unshow removes the mount that an earlier request has made.
	Unshow
	// Redact returns Text with a placeholder for each secret that the supervisor holds.
	Redact
	// WatchReads returns a fanotify group that is asked about the reads on a directory's mount.
	WatchReads
	// OpenEarlier returns the directory of Config.Earlier[Set]. It works only during the launch.
	OpenEarlier
)

// Request is one question from the guard, which waits for each answer.
type Request struct {
	// Epoch is the epoch of the last Reply. A supervisor ignores a request that was meant for an
	// earlier one.
	Epoch uint64
	Op    Op
	Tree  int `json:",omitempty"`
	Set   int `json:",omitempty"`
	// Replace says that the target is a mount, which the new mount replaces in one step.
	Replace bool `json:",omitempty"`
	// Directory says that the target of Erase is a directory.
	Directory bool   `json:",omitempty"`
	Text      []byte `json:",omitempty"`
}

// Reply answers a Request, unless it has a new Epoch. Then it is the greeting of a
// new supervisor, and any open request must be made again.
type Reply struct {
	Epoch uint64
	Errno syscall.Errno `json:",omitempty"`
	Text  []byte        `json:",omitempty"`
}

// Call is a system call that a file helper asks the guard to make. A pointer among its arguments
// is an offset in Memory, and a descriptor is an index of those sent with the Call.
type Call struct {
	Number int
	Args   [6]uint64
	Memory []byte
}

// Result answers a Call, and comes with any descriptor that it has opened.
type Result struct {
	Errno syscall.Errno `json:",omitempty"`
	// Passed says that the call concerns no guarded tree, and the helper is to make it itself.
	Passed bool `json:",omitempty"`
}
