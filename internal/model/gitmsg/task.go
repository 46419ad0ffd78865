package gitmsg

import (
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/model/descriptor"
)

const (
	// MaxListedRefs is how many refs a Result names.
	MaxListedRefs = 256
	// MaxListedHooks is how many hooks a Result names.
	MaxListedHooks = 16
	// MaxClones is how many submodules that were cloned in a sandbox are handed back.
	MaxClones      = 1024
	maxBranchBytes = 1024
	maxHookBytes   = 255

	// ExportsPrefix begins the name of every ref that an export makes on the host.
	ExportsPrefix = "refs/cordon/"
	// PinsPrefix begins the name of every pin: a ref that keeps the host's git gc from
	// pruning objects that a sandbox uses.
	PinsPrefix = "refs/cordon-pins/"
	// RemovedRef has, in its reflog, the branches, tags and stashes that sandboxes have deleted on the host.
	RemovedRef = ExportsPrefix + "removed"
	// WorktreeKey is the setting that takes the place of core.worktree in a submodule that a workload has moved or cloned.
	// With core.worktree, git would write wherever a link at that place leads, and a running sandbox could still put one there.
	WorktreeKey = "cordon.worktree"
)

// The exported refs that are neither branches nor tags, relative to Task.Prefix.
const (
	// StashRef is the newest stash. The older ones are beneath StashesRef.
	StashRef   = "stash"
	StashesRef = "stashes/"
	// IndexRef is a commit of what was staged.
	IndexRef = "index"
	// LostRef reaches every commit that no other ref does.
	LostRef = "lost-found"
)

// Action is what a Task does to a host's repository. Every action but Pin first removes
// the locks and temporary files that a killed helper of the same sandbox has left.
type Action int

const (
	// Pin makes pins for the objects that the sandbox starts with.
	Pin Action = iota
	// Export checks the sandbox's new objects, adds them to the host's, and makes refs
	// for them. If all arrive and the sandbox has ended, it removes the pins.
	Export
	// Attach makes an empty repository for each Clone that the host lacks. Export also fills it.
	Attach
	// Tidy removes the pins only if the sandbox has ended with nothing to hand back.
	Tidy
	// Discard removes the pins.
	Discard
	// Preview says whether a Sync repository has work that the host lacks, and otherwise is Tidy.
	Preview
	// Forecast lists what an Accept would do to a Sync repository.
	Forecast
	// Accept is Export for a copy-on-write workspace whose changes have been applied. The helper gets it as Export.
	Accept
	// Follow is the action of the tasks that come after Request.Follow.
	Follow
	// Repin is Pin, with no round, for directories that a sandbox has used before. The helper gets it as Pin.
	Repin
)

// Task asks the helper to apply an action to one of a sandbox's repositories.
type Task struct {
	Action    Action
	SandboxID string
	// Run is how many times the sandbox had been started again when it got these directories.
	Run int `json:",omitempty"`
	// Ended says that no workload can write to the repository any more.
	Ended bool
	// Sync says that the repository is kept in step with the host's, so an Export begins by doing that.
	Sync bool `json:",omitempty"`
	// Git is the path of the git program.
	Git string
	// Dir is the git directory in Request.Dirs: a repository's number, followed by a Clone.Dir for a clone.
	Dir string
	// DirsMount is a read-only detached mount of Request.Dirs. Of a helper's tasks, only the first has it.
	DirsMount descriptor.FD
	// Journal is the sandbox's journal, if it has one.
	Journal descriptor.FD
	Host    Destination
}

// Destination is the host's repository. Its descriptors are detached mounts.
type Destination struct {
	// Own and Common are the git directory and the common directory; Own is absent if its
	// linked worktree has been removed. Files is the worktree, if the workload wrote to it
	// in place. The helper uses these three and LFS, and git never sees them.
	Own, Common, Files, LFS descriptor.FD
	// Objects, Refs and the read-only Alternates are mounted for git.
	Objects, Refs descriptor.FD
	Alternates    []descriptor.FD
	// GitDir and Worktree are the host's paths of Own and Files.
	GitDir, Worktree string
	// LFSObjects is the directory for LFS objects, which need not exist yet. It is
	// relative to LFS, or without that to Common.
	LFSObjects string
}

// Prefix returns what the names of the sandbox's exported refs begin with. Directories that
// were made afresh have a prefix of their own, or their refs would replace those of the earlier ones.
func (t Task) Prefix() string {
	if t.Run > 0 {
		return ExportsPrefix + t.SandboxID + "-" + strconv.Itoa(t.Run+1) + "/"
	}
	return ExportsPrefix + t.SandboxID + "/"
}

// PinPrefix returns what the names of the sandbox's pins begin with.
func (t Task) PinPrefix() string { return PinsPrefix + t.SandboxID + "/" }

// IsPin reports whether a ref is a pin of any sandbox.
func IsPin(ref string) bool { return strings.HasPrefix(ref, PinsPrefix) }

// IsID reports whether text is a SHA-1 or SHA-256 object id.
func IsID(text string) bool {
	return (len(text) == 40 || len(text) == 64) && strings.TrimLeft(text, "0123456789abcdef") == ""
}

func isOptionalID(text string) bool { return text == "" || IsID(text) }

// Result says what a Task did.
type Result struct {
	// Commits, Lost and LFSObjects count what the host has gained: commits that the sandbox's
	// refs reach, commits that only LostRef reaches, and LFS objects.
	Commits, Lost, LFSObjects int
	// Refs are the sandbox's exported refs, its checked-out branch first. Unlisted counts those beyond MaxListedRefs.
	Refs     []Ref
	Unlisted int
	// CheckedOut says that Refs[0] is checked out in the sandbox.
	CheckedOut bool
	// HostHead is the branch that the host has checked out, or "HEAD" if that is detached, and
	// its commit, if it has one. It is set only with Refs or Move.
	HostHead Ref
	// Continues says that Refs[0] is checked out in the sandbox, and descends from the host's HEAD.
	Continues bool
	// Rewrites says that the workload amended, rebased or reset the branch that the host
	// has checked out, and that the host has added nothing to that branch.
	Rewrites bool
	// Switched says that the sandbox is on another branch than the host, and that the host has added nothing to it.
	Switched bool
	// Move is nil unless the sandbox's HEAD has moved to a commit for which no ref was exported.
	Move *Move
	// Created says that the host's repository was made for a Clone, and has just been filled.
	Created bool
	// Clones each need a Task of their own.
	Clones []Clone
	// Hooks are the names of the hooks that the workload wrote. No hook is handed back.
	Hooks []string
	// Waiting answers Preview: the host lacks some of the sandbox's work.
	Waiting bool `json:",omitempty"`
	// Changes answer Forecast.
	Changes []Change `json:",omitempty"`
	// Notices say what a Sync task has carried, and what it has not.
	Notices []string `json:",omitempty"`
	// Problem says why some work was left behind, if any was.
	Problem string
}

// Valid reports whether a result is within its bounds, and names only the task's own refs.
func (r *Result) Valid(t Task) bool {
	return r != nil && min(r.Commits, r.Lost, r.LFSObjects, r.Unlisted) >= 0 && (r.Move == nil || r.Move.Valid()) &&
		len(r.Refs) <= MaxListedRefs && all(r.Refs, func(ref Ref) bool {
		return strings.HasPrefix(ref.Name, t.Prefix()) && IsID(ref.ID) && isOptionalID(ref.HostID)
	}) &&
		len(r.HostHead.Name) <= maxBranchBytes && isOptionalID(r.HostHead.ID) &&
		len(r.Hooks) <= MaxListedHooks && all(r.Hooks, func(name string) bool { return len(name) <= maxHookBytes }) &&
		len(r.Notices) <= MaxSyncNotices && len(r.Changes) <= MaxListedRefs+1 && len(r.Clones) <= MaxClones && all(r.Clones, Clone.Valid)
}

// Change is one thing that a sandbox's work does to the host's repository. The API's GitChange describes the fields.
type Change struct {
	Kind, Name, How, Detail string
	Gained, Lost            uint32
}

// Ref is a ref in the host's repository.
type Ref struct {
	Name, ID string
	// HostID is, for an exported branch, the commit of the host's branch of that name, if there is one.
	HostID string `json:",omitempty"`
}

// Move is a move of the sandbox's HEAD to a commit that the host had already, as by a
// checkout or a fast-forward. No ref is exported for it, yet the files have changed.
type Move struct {
	// Branch is what the sandbox has checked out, without refs/heads/, or "" if HEAD is detached.
	Branch string
	ID     string
	// HostID is the commit of the host's Branch, if there is one.
	HostID string
	// SameBranch says that the host has Branch checked out too.
	SameBranch bool
	// Diverged says that the host has since added commits to Branch which ID lacks.
	Diverged bool
}

// Valid reports whether the move's fields are well formed.
func (m *Move) Valid() bool {
	return IsID(m.ID) && isOptionalID(m.HostID) && len(m.Branch) <= maxBranchBytes
}

// Clone is a submodule that was cloned in the sandbox.
type Clone struct {
	// Dir is its git directory, relative to its superproject's, in the sandbox and on the host.
	Dir string
	// Worktree is relative to the superproject's worktree, and empty if it is not known.
	Worktree string
}

// Valid reports whether the clone's paths stay within its superproject.
func (c Clone) Valid() bool {
	return IsPlainPath(c.Dir) && strings.HasPrefix(c.Dir, "modules/") && (c.Worktree == "" || IsPlainPath(c.Worktree))
}
