package rootfs

import (
	"os"

	"golang.org/x/sys/unix"
)

// Scratch returns a detached tmpfs that belongs to owner, for a helper to fill.
func Scratch(size uint64, owner Account) (*os.File, error) { return newTmpfs(size, owner) }

// Seal makes a detached tree read-only.
func Seal(tree *os.File) error {
	readOnly := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}
	return os.NewSyscallError("mount_setattr", unix.MountSetattr(int(tree.Fd()), "", unix.AT_EMPTY_PATH, &readOnly))
}
