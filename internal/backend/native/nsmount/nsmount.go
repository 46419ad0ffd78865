// Package nsmount changes the mounts of a sandbox that is running, for its guard and its
// CA certificate. It runs in the supervisor, as root. It works on descriptors alone, and looks
// up no name that a sandbox has chosen.
package nsmount

import (
	"errors"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/mounts"
	"github.com/cordon/cordon/internal/process/osthread"
)

// moveBeneath is MOVE_MOUNT_BENEATH, from one descriptor to another.
const moveBeneath = 0x200 | unix.MOVE_MOUNT_F_EMPTY_PATH | unix.MOVE_MOUNT_T_EMPTY_PATH

// Target is a file to mount on, and its mount namespace. The kernel refuses a file that is in
// another namespace.
type Target struct {
	Namespace, File *os.File
	// Replace says that File is the root of a mount, which the new mount replaces.
	Replace bool
}

// thread is a throwaway thread that may enter another mount namespace.
type thread struct {
	// descriptors is the supervisor's /proc/self/fd, opened beforehand since a sandbox's mount
	// namespace has no path to it.
	descriptors *os.File
}

// do runs fn on a new thread.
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

func enter(namespace *os.File) error {
	return os.NewSyscallError("setns", unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS))
}

// Attach mounts a detached tree.
func Attach(tree *os.File, to Target) error {
	return do(func(t thread) error { return t.attach(tree, to) })
}

func (t thread) attach(tree *os.File, to Target) error {
	if err := enter(to.Namespace); err != nil {
		return err
	}
	if !to.Replace {
		return mounts.Attach(tree, int(to.File.Fd()))
	}
	if err := checkRemovable(to.File); err != nil {
		return err
	}
	// Before Linux 6.5 this fails, and the guard then unmounts first and asks again.
	if err := unix.MoveMount(int(tree.Fd()), "", int(to.File.Fd()), "", moveBeneath); err != nil {
		return os.NewSyscallError("move_mount", err)
	}
	return t.unmount(to.File)
}

// Show mounts a read-only copy of source, which is in the mount namespace from.
func Show(from, source *os.File, to Target) error {
	return do(func(t thread) error {
		if err := enter(from); err != nil {
			return err
		}
		tree, err := mounts.CloneOne(int(source.Fd()), "", mounts.Restrictions(false))
		if err != nil {
			return err
		}
		defer tree.Close()
		return t.attach(tree, to)
	})
}

// CloneAll returns a detached copy of all the mounts in a mount namespace.
func CloneAll(namespace *os.File) (tree *os.File, err error) {
	err = do(func(thread) error {
		if err := enter(namespace); err != nil {
			return err
		}
		tree, err = mounts.Clone(unix.AT_FDCWD, "/", unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV)
		return err
	})
	return tree, err
}

// Unshow unmounts the mount whose root is at.File.
func Unshow(at Target) error {
	return do(func(t thread) error {
		if err := errors.Join(checkRemovable(at.File), enter(at.Namespace)); err != nil {
			return err
		}
		return t.unmount(at.File)
	})
}

// checkRemovable returns EPERM if the mount's root is a directory, so that a mount such as the one
// that hides a .git is never removed. An erased directory passes, since statx fails on it.
func checkRemovable(root *os.File) error {
	if hasType(root, unix.S_IFDIR) {
		return unix.EPERM
	}
	return nil
}

// IsRegular reports whether a file that a sandbox has opened is a regular file.
func IsRegular(file *os.File) bool { return hasType(file, unix.S_IFREG) }

func hasType(file *os.File, fileType uint16) bool {
	var stat unix.Statx_t
	// Without AT_STATX_DONT_SYNC, an unresponsive filesystem would block this thread.
	return unix.Statx(int(file.Fd()), "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, unix.STATX_TYPE, &stat) == nil && stat.Mode&unix.S_IFMT == fileType
}

func (t thread) unmount(root *os.File) error {
	if err := t.descriptors.Chdir(); err != nil {
		return err
	}
	return os.NewSyscallError("umount", unix.Unmount(strconv.Itoa(int(root.Fd())), unix.MNT_DETACH))
}
