// Package mounts makes and attaches detached mounts, and reads the mount table. The
// supervisor uses it as root, and so does a child that builds its root filesystem
// before it gives up privilege.
package mounts

import (
	"errors"
	"fmt"
	"os"
	"strings"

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
	return clone(dir, path, attributes, unix.AT_EMPTY_PATH|unix.AT_RECURSIVE)
}

// CloneOne is Clone without the mounts beneath path.
func CloneOne(dir int, path string, attributes uint64) (*os.File, error) {
	return clone(dir, path, attributes, unix.AT_EMPTY_PATH)
}

func clone(dir int, path string, attributes uint64, flags uint) (*os.File, error) {
	fd, err := unix.OpenTree(dir, path, flags|unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("open_tree", err)
	}
	// A copy starts as a peer of its original: what the sandbox mounted on it
	// would appear on the host, and the host's later mounts inside, writable.
	if err := unix.MountSetattr(fd, "", flags, &unix.MountAttr{Attr_set: attributes, Propagation: unix.MS_PRIVATE}); err != nil {
		_ = unix.Close(fd)
		return nil, os.NewSyscallError("mount_setattr", err)
	}
	return os.NewFile(uintptr(fd), "tree"), nil
}

// Attach mounts a detached tree on the file that target is open on.
func Attach(tree *os.File, target int) error {
	const flags = unix.MOVE_MOUNT_F_EMPTY_PATH | unix.MOVE_MOUNT_T_EMPTY_PATH
	return os.NewSyscallError("move_mount", unix.MoveMount(int(tree.Fd()), "", target, "", flags))
}

// ErrUnknownType marks a type of filesystem that the kernel lacks.
var ErrUnknownType = errors.New("the kernel has no such filesystem")

// New returns a detached mount of a filesystem. Each option is key=value, or a flag.
func New(fsType string, attributes uint64, options ...string) (*os.File, error) {
	config, err := unix.Fsopen(fsType, unix.FSOPEN_CLOEXEC)
	if errors.Is(err, unix.ENODEV) {
		return nil, fmt.Errorf("%s: %w (%w)", fsType, ErrUnknownType, err)
	} else if err != nil {
		return nil, os.NewSyscallError("fsopen "+fsType, err)
	}
	defer unix.Close(config)
	for _, option := range options {
		if key, value, hasValue := strings.Cut(option, "="); hasValue {
			err = unix.FsconfigSetString(config, key, value)
		} else {
			err = unix.FsconfigSetFlag(config, key)
		}
		if err != nil {
			return nil, fmt.Errorf("%s option %s: %w", fsType, option, err)
		}
	}
	if err := unix.FsconfigCreate(config); err != nil {
		return nil, os.NewSyscallError("create "+fsType, err)
	}
	fd, err := unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, int(attributes)) //nolint:gosec // They are a few low bits.
	if err != nil {
		return nil, os.NewSyscallError("fsmount", err)
	}
	return os.NewFile(uintptr(fd), fsType), nil
}

// NewTmpfs returns a detached tmpfs of size bytes that belongs to owner.
func NewTmpfs(size uint64, owner rootplan.Account) (*os.File, error) {
	return New("tmpfs", Restrictions(true), "source=cordon", "mode=755", fmt.Sprint("size=", size),
		fmt.Sprint("nr_inodes=", rootplan.MaxFiles(size)), fmt.Sprint("uid=", owner.UID), fmt.Sprint("gid=", owner.Groups[0].GID))
}
