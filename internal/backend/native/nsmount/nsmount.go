// Package nsmount changes the mounts of a sandbox that is running, for its guard. It
// runs in the supervisor, as root. It works on descriptors alone, and looks up no name
// that a sandbox has chosen.
package nsmount

import (
	"errors"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/osthread"
)

const (
	onDescriptors = unix.MOVE_MOUNT_F_EMPTY_PATH | unix.MOVE_MOUNT_T_EMPTY_PATH
	beneath       = 0x200 // MOVE_MOUNT_BENEATH
)

// Target is a file in a mount namespace. The kernel refuses one that is in another.
type Target struct {
	Namespace, File *os.File
	// Replace says that File is the root of a mount which is to go.
	Replace bool
}

// thread may change its mount namespace.
type thread struct {
	// descriptors is the supervisor's /proc/self/fd, which no sandbox shows.
	descriptors *os.File
}

func do(fn func(thread) error) error {
	return osthread.Do(func() error {
		descriptors, err := os.OpenFile("/proc/self/fd", unix.O_PATH, 0)
		if err != nil {
			return err
		}
		defer descriptors.Close()
		if err := unix.Unshare(unix.CLONE_FS); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		return fn(thread{descriptors})
	})
}

func enter(namespace *os.File, kind int) error {
	return os.NewSyscallError("setns", unix.Setns(int(namespace.Fd()), kind))
}

// Attach mounts a detached tree.
func Attach(tree *os.File, to Target) error {
	return do(func(t thread) error { return t.attach(int(tree.Fd()), to) })
}

func (t thread) attach(tree int, to Target) error {
	if err := enter(to.Namespace, unix.CLONE_NEWNS); err != nil {
		return err
	}
	if !to.Replace {
		return os.NewSyscallError("move_mount", unix.MoveMount(tree, "", int(to.File.Fd()), "", onDescriptors))
	}
	if err := checkRemovable(to.File); err != nil {
		return err
	}
	// Before Linux 6.5 this fails, and the two steps must come in the other order.
	if err := unix.MoveMount(tree, "", int(to.File.Fd()), "", onDescriptors|beneath); err != nil {
		return os.NewSyscallError("move_mount", err)
	}
	return t.unmount(to.File)
}

// Show mounts a read-only copy of source, which is in the mount namespace from.
func Show(from, source *os.File, to Target) error {
	return do(func(t thread) error {
		if err := enter(from, unix.CLONE_NEWNS); err != nil {
			return err
		}
		tree, err := cloneReadOnly(int(source.Fd()), "")
		if err != nil {
			return err
		}
		defer unix.Close(tree)
		return t.attach(tree, to)
	})
}

func cloneReadOnly(dir int, name string) (int, error) {
	tree, err := unix.OpenTree(dir, name, unix.AT_EMPTY_PATH|unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return -1, os.NewSyscallError("open_tree", err)
	}
	inert := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV, Propagation: unix.MS_PRIVATE}
	if err := unix.MountSetattr(tree, "", unix.AT_EMPTY_PATH, &inert); err != nil {
		return -1, errors.Join(os.NewSyscallError("mount_setattr", err), unix.Close(tree))
	}
	return tree, nil
}

// Unshow removes the mount whose root is the target.
func Unshow(at Target) error {
	return do(func(t thread) error {
		if err := errors.Join(checkRemovable(at.File), enter(at.Namespace, unix.CLONE_NEWNS)); err != nil {
			return err
		}
		return t.unmount(at.File)
	})
}

// checkRemovable refuses the mount of a directory that exists, such as the cover of a .git.
func checkRemovable(root *os.File) error {
	var stat unix.Statx_t
	// Without the flag, a filesystem that does not answer would hold this thread.
	if unix.Statx(int(root.Fd()), "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &stat) == nil && stat.Mode&unix.S_IFMT == unix.S_IFDIR {
		return unix.EPERM
	}
	return nil
}

func (t thread) unmount(root *os.File) error {
	if err := t.descriptors.Chdir(); err != nil {
		return err
	}
	return os.NewSyscallError("umount", unix.Unmount(strconv.Itoa(int(root.Fd())), unix.MNT_DETACH))
}
