// Package rootfs builds a sandbox's root filesystem. The supervisor turns the
// caller's open paths into detached mounts with Tree; init, still root and
// before any workload exists, calls Build in its new mount namespace. It
// imports only the standard library and x/sys, and not path/filepath: Go
// initialises that after protobuf, which init would then have to wait for.
//
// The root is one private tmpfs. Its top belongs to root, so the workload can
// write only in /tmp, /var/tmp, /dev/shm, /run, its home and writable grants.
// With an image, that tmpfs is the upper layer of an overlay, all of which the
// workload can write.
package rootfs

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"
)

// RunDir belongs to root inside the sandbox and holds what Cordon puts there.
const RunDir = "/run/cordon"

// Plan describes a root filesystem.
type Plan struct {
	Account  Account
	Hostname string
	// Resolver is the address of the DNS server.
	Resolver string
	// PrivateBytes bounds the private files that are in no Tmpfs.
	PrivateBytes uint64
	// Full shows all of the host's files, and not only its system directories.
	Full bool
	// Image, unless nil, takes the place of the host's directories.
	Image *Image
	// Workspace is the target of a workspace that is shown at its host path.
	Workspace string
	// Mounts are made in order, so a parent must come before what lies in it.
	Mounts []Mount
	// Env has variables that commands need in this root.
	Env map[string]string `json:",omitempty"`
}

// Account is the workload's user.
type Account struct {
	Name   string
	UID    int
	Groups []Group // the primary group first
	// Home is private to the sandbox.
	Home string
	// HomeFiles are the files that Home begins with, by their paths in it.
	HomeFiles map[string]string `json:",omitempty"`
}

// Group is one of the workload's groups.
type Group struct {
	Name string
	GID  int
}

// GIDs returns the ids of the account's groups.
func (a Account) GIDs() []int {
	gids := make([]int, len(a.Groups))
	for i, g := range a.Groups {
		gids[i] = g.GID
	}
	return gids
}

// Kind says what a Mount puts at its target.
type Kind int

const (
	// Grant attaches the next of the trees given to Build.
	Grant Kind = iota
	// Private makes an empty directory.
	Private
	// Mask hides what is at the target, if anything, under an empty read-only
	// file or directory.
	Mask
	// Hide is a Mask whose target must exist, and cannot then be moved.
	Hide
	// Protect makes the target read-only, and keeps it from being moved.
	Protect
	// Tmpfs mounts a new tmpfs of Size bytes.
	Tmpfs
	// Staged shows an empty directory read-only. It can be filled at StagingPath.
	Staged
	// Link makes a symbolic link to Plan.Workspace, unless the target is the host's or taken.
	Link
)

// StagingPath is where the Staged mount at an index of Plan.Mounts can be written. The
// directory above it is closed to all but root.
func StagingPath(index int) string { return fmt.Sprintf("%s/shelves/%d", RunDir, index) }

// Mount is one addition to the standard root.
type Mount struct {
	Kind   Kind
	Target string
	// Writable says how a Grant's tree was made, or that a Private directory
	// belongs to the workload.
	Writable bool
	Size     uint64
	// Field names the part of the request that asked for it.
	Field string
}

// TargetError is a Mount whose target the caller chose badly.
type TargetError struct {
	Field   string
	Problem string
}

func (e *TargetError) Error() string { return e.Field + ": " + e.Problem }

// Tree returns a detached copy of source and the mounts beneath it. Leaving
// those out would uncover files that they hide from the caller.
func Tree(source *os.File, writable bool) (*os.File, error) {
	return cloneTree(int(source.Fd()), "", restrictions(writable))
}

// MapIDs makes a tree's files appear under the owners that userns maps them to.
func MapIDs(tree, userns *os.File) error {
	attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(userns.Fd())}
	return os.NewSyscallError("mount_setattr", unix.MountSetattr(int(tree.Fd()), "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &attr))
}

func restrictions(writable bool) uint64 {
	if writable {
		return unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV
	}
	return unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_RDONLY
}

func cloneTree(dir int, path string, attributes uint64) (*os.File, error) {
	const recursive = unix.AT_EMPTY_PATH | unix.AT_RECURSIVE
	fd, err := unix.OpenTree(dir, path, recursive|unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return nil, fmt.Errorf("open_tree: %w", err)
	}
	// A copy starts as a peer of its original: what the sandbox mounted on it
	// would appear on the host, and the host's later mounts inside, writable.
	if err := unix.MountSetattr(fd, "", recursive, &unix.MountAttr{Attr_set: attributes, Propagation: unix.MS_PRIVATE}); err != nil {
		_ = unix.Close(fd)
		return nil, fmt.Errorf("mount_setattr: %w", err)
	}
	return os.NewFile(uintptr(fd), "tree"), nil
}
