// Package mounts makes and attaches detached mounts, and reads the mount table. The
// supervisor uses it as root, and so does a child that builds its root filesystem
// before it gives up privilege.
package mounts

import (
	"fmt"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
)

// Restrictions returns the attributes of every mount that a sandbox gets: no set-user-id
// programs, no devices, and no writing unless writable.
func Restrictions(writable bool) uint64 {
	if writable {
		return unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV
	}
	return unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_RDONLY
}

// Clone returns a detached copy of path in dir and of the mounts beneath it, with
// attributes set on each. An empty path stands for dir itself.
func Clone(dir int, path string, attributes uint64) (*os.File, error) {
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

// Attach mounts a detached tree on the file that target is open on.
func Attach(tree *os.File, target int) error {
	const flags = unix.MOVE_MOUNT_F_EMPTY_PATH | unix.MOVE_MOUNT_T_EMPTY_PATH
	return os.NewSyscallError("move_mount", unix.MoveMount(int(tree.Fd()), "", target, "", flags))
}

// NewTmpfs returns a detached tmpfs of size bytes that belongs to owner.
func NewTmpfs(size uint64, owner rootplan.Account) (*os.File, error) {
	config, err := unix.Fsopen("tmpfs", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("fsopen", err)
	}
	defer unix.Close(config)
	options := map[string]any{
		"source": "cordon", "mode": "755", "size": size, "nr_inodes": rootplan.MaxFiles(size), "uid": owner.UID, "gid": owner.Groups[0].GID,
	}
	for key, value := range options {
		if err := unix.FsconfigSetString(config, key, fmt.Sprint(value)); err != nil {
			return nil, fmt.Errorf("set the %s of a tmpfs: %w", key, err)
		}
	}
	if err := unix.FsconfigCreate(config); err != nil {
		return nil, os.NewSyscallError("fsconfig", err)
	}
	fd, err := unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, int(Restrictions(true)))
	if err != nil {
		return nil, os.NewSyscallError("fsmount", err)
	}
	return os.NewFile(uintptr(fd), "tmpfs"), nil
}
