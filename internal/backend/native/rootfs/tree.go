// Package rootfs is the supervisor's part in making a sandbox's root filesystem, and runs
// as root. It turns the caller's open paths into the detached mounts that a rootplan.Plan
// names, and watches the parts of the host that spare roots are made from. A child
// builds the root itself.
package rootfs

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
