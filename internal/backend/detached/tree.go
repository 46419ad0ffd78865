// Package detached turns open files into detached mounts, which a plan names and a child
// attaches. It runs in the supervisor, as root.
package detached

import (
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/mounts"
)

// Tree returns a detached copy of source and the mounts beneath it. Leaving
// those out would uncover files that they hide from the caller.
func Tree(source *os.File, writable bool) (*os.File, error) {
	return mounts.Clone(int(source.Fd()), "", mounts.Restrictions(writable))
}

// TreeAt is Tree for a path that only root can change.
func TreeAt(path string, writable bool) (*os.File, error) {
	return mounts.Clone(unix.AT_FDCWD, path, mounts.Restrictions(writable))
}

// MapIDs makes a tree's files appear under the owners that userns maps them to.
func MapIDs(tree, userns *os.File) error {
	attr := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_IDMAP, Userns_fd: uint64(userns.Fd())}
	return os.NewSyscallError("mount_setattr", unix.MountSetattr(int(tree.Fd()), "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &attr))
}

// Scratch returns a detached tmpfs that belongs to owner, for a helper to fill.
func Scratch(size uint64, owner rootplan.Account) (*os.File, error) {
	return mounts.NewTmpfs(size, owner)
}

// Seal makes a detached tree read-only.
func Seal(tree *os.File) error {
	readOnly := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}
	return os.NewSyscallError("mount_setattr", unix.MountSetattr(int(tree.Fd()), "", unix.AT_EMPTY_PATH, &readOnly))
}
