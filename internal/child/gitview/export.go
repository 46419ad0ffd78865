package gitview

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/native/rootfs"
	"github.com/cordon/cordon/internal/child/gitview/gitdir"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
)

// Places in the root of an export's helper. Git sees no more of the host's
// repository than its objects and its refs: neither its config nor its hooks,
// which a workload may have planted along with the whole repository.
const (
	scratchPath     = "/repository"
	hostObjectsPath = "/objects"
	alternatesPath  = "/alternates/"
)

const (
	// MaxListedRefs is how many refs an Arrival names.
	MaxListedRefs = 256
	// MaxClones is how many submodules that were cloned in a sandbox are handed back.
	MaxClones = 1024

	exportsPrefix = "refs/cordon/"
)

// The names, beneath a sandbox's prefix, of the refs that are no branch or tag.
const (
	// StashRef is the newest stash, and the others are beneath StashesRef.
	StashRef   = "stash"
	StashesRef = "stashes/"
	// IndexRef is a commit of what was staged.
	IndexRef = "index"
	// LostRef leads to every commit that no other ref does.
	LostRef = "lost-found"
)

// Action is what a helper does to a host's repository. Each but Pin first removes
// what a killed helper of the same sandbox has left there.
type Action int

const (
	// Pin keeps the host's git from pruning the objects that the sandbox starts with.
	Pin Action = iota
	// Export checks the sandbox's new objects, adds them to the host's, and makes refs
	// for them. If all arrive and the sandbox has ended, it removes the pins.
	Export
	// Attach makes an empty repository for each Clone that the host lacks. Export does too, and fills it.
	Attach
	// Tidy removes the pins only if the sandbox has ended with nothing to hand back.
	Tidy
	// Discard removes the pins.
	Discard
)

// Task is an action on one of a sandbox's repositories.
type Task struct {
	Action    Action
	SandboxID string
	// Dir is the git directory in Store.Dirs: a repository's number, or the Dir of a Clone.
	Dir string
	// Ended says that no workload can write to it any more.
	Ended bool
	// GitDir and Worktree are the host's paths of Destination.Own and Destination.Files.
	GitDir, Worktree string
	// LFSObjects is the host's LFS object directory, which may have yet to be made. It is
	// relative to Destination.LFS, or without that to Destination.Common.
	LFSObjects string
}

// Prefix is what the names of the refs that an export makes begin with.
func (t Task) Prefix() string { return exportsPrefix + t.SandboxID + "/" }

// Destination is the host's side of a task, as detached mounts, which the task uses up.
type Destination struct {
	// Own and Common are the git directories. Files is the worktree, or nil if the workload
	// did not write to it, and LFS may be nil too. The helper uses them, and git never sees them.
	Own, Common, Files, LFS *os.File
	// Objects and Refs are shown to git, and so are Alternates, which are read-only.
	Objects, Refs *os.File
	Alternates    []*os.File
}

// Arrival is what a task did.
type Arrival struct {
	// Commits is how many the host's repository has gained, Lost how many more LostRef
	// has, and LFSObjects how many files its LFS store has.
	Commits, Lost, LFSObjects int
	// Refs are the first of those that the host has of the sandbox, the one that
	// is checked out there first. Unlisted counts the rest.
	Refs     []Ref
	Unlisted int
	// Continues says that the first is checked out in the sandbox, and descends
	// from the host's HEAD.
	Continues bool
	// Rewrites says that it does not, though the host has the same branch checked out, and
	// has added nothing to it: the workload amended, rebased or reset it.
	Rewrites bool
	// Switched says that it is another branch than the host has checked out, to which the host has added nothing.
	Switched bool
	// Move is nil unless the sandbox's HEAD has moved to a commit for which no ref arrived.
	Move *Move
	// Created says that the host's repository is a Clone's, and has just been filled.
	Created bool
	// Clones each need a task of their own.
	Clones []Clone
	// Problem says why some work was left behind, if any was.
	Problem string
}

// Ref is a ref in the host's repository.
type Ref struct{ Name, ID string }

// Clone is a submodule that was cloned in the sandbox.
type Clone struct {
	// Dir is its git directory, relative to its superproject's, both there and on the host.
	Dir string
	// Worktree is relative to the superproject's, and empty if it is not known.
	Worktree string
}

type exportTask struct {
	Task
	Git        string
	Root       rootfs.Plan
	Alternates []string
	// HasFiles and HasLFS say which of those directories are sent.
	HasFiles, HasLFS bool
	// files and lfs are Destination.Files and Destination.LFS, in the helper.
	files, lfs *os.File
}

// FindGit returns the git that exports run: the first on the PATH that lies in
// one of the host's system directories, which are all that a helper sees.
func FindGit() (string, error) {
	for _, dir := range append(filepath.SplitList(os.Getenv("PATH")), "/usr/bin") {
		git, err := filepath.EvalSymlinks(filepath.Join(dir, "git"))
		if err == nil && slices.ContainsFunc([]string{"/usr", "/bin", "/opt", "/nix/store", "/gnu/store"}, func(system string) bool { return spec.Within(system, git) }) {
			return git, nil
		}
	}
	return "", errors.New("the supervisor finds no git in the host's system directories")
}

// Changed returns the numbers of the repositories, of count in store, that may
// have something to hand back.
func Changed(ctx context.Context, h Helper, store Store, count int) ([]int, error) {
	r, err := run(ctx, job{Helper: h, Changed: count}, []*os.File{store.Dirs, store.Bases}, nil)
	if len(r.Changed) > count || slices.ContainsFunc(r.Changed, func(n int) bool { return n < 0 || n >= count }) {
		return nil, ipc.ErrProtocol
	}
	return r.Changed, err
}

// Do carries out a task in a helper.
func Do(ctx context.Context, h Helper, store Store, what Task, to Destination) (*Arrival, error) {
	git, err := FindGit()
	if err != nil {
		return nil, err
	}
	dirs, err := store.Tree(".", false)
	if err != nil {
		return nil, err
	}
	defer dirs.Close()
	task := &exportTask{Task: what, Git: git, HasFiles: to.Files != nil, HasLFS: to.LFS != nil, Root: rootfs.Plan{
		Account:  rootfs.Account{Name: "cordon", UID: h.User.UID, Groups: []rootfs.Group{{Name: "cordon", GID: h.User.GID}}, Home: "/home/cordon"},
		Hostname: "cordon", Resolver: "127.0.0.1", PrivateBytes: maxIndexBytes * 2,
		Mounts: []rootfs.Mount{{Kind: rootfs.Private, Target: scratchPath, Writable: true}},
	}}
	trees := map[string]*os.File{DirsPath: dirs, hostObjectsPath: to.Objects, scratchPath + "/refs": to.Refs}
	for i, tree := range to.Alternates {
		task.Alternates = append(task.Alternates, alternatesPath+strconv.Itoa(i))
		trees[task.Alternates[i]] = tree
	}
	files := []*os.File{store.Dirs, store.Bases, to.Own, to.Common, to.Files, to.LFS}
	files = slices.DeleteFunc(files, func(file *os.File) bool { return file == nil })
	for target, tree := range trees {
		if tree == nil {
			continue
		}
		// The kernel keeps git from following links, even ones made while it runs.
		inert := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_NOSYMFOLLOW | unix.MOUNT_ATTR_NOEXEC}
		if err := unix.MountSetattr(int(tree.Fd()), "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &inert); err != nil {
			return nil, os.NewSyscallError("mount_setattr", err)
		}
		task.Root.Mounts, files = append(task.Root.Mounts, rootfs.Mount{Kind: rootfs.Grant, Target: target}), append(files, tree)
	}
	r, err := run(ctx, job{Helper: h, Export: task}, files, nil)
	if err != nil {
		return nil, err
	}
	a := r.Arrival
	if a == nil || min(a.Commits, a.Lost, a.LFSObjects, a.Unlisted) < 0 || len(a.Refs) > MaxListedRefs || len(a.Clones) > MaxClones || !a.Move.valid() ||
		slices.ContainsFunc(a.Refs, func(ref Ref) bool { return !strings.HasPrefix(ref.Name, what.Prefix()) || !gitdir.IsID(ref.ID) }) ||
		slices.ContainsFunc(a.Clones, func(c Clone) bool { return !c.valid() }) {
		return nil, fmt.Errorf("%w: the git helper's answer is out of bounds", ipc.ErrProtocol)
	}
	a.Problem = clip(a.Problem)
	return a, nil
}

func (t *exportTask) enterRoot(files []*os.File) error {
	// A helper that was started by hand would otherwise take the host's root away.
	if os.Getpid() != 1 {
		return errors.New("not in namespaces of its own")
	}
	if t.HasFiles {
		t.files, files = files[0], files[1:]
	}
	if t.HasLFS {
		t.lfs, files = files[0], files[1:]
	}
	return rootfs.Build(t.Root, files)
}
