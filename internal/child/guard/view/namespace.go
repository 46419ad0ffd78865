package view

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/model/guardmsg"
)

// SetReadOnly sets or clears the read-only flag of the mount at target. Unless id is 0, it fails
// with ESTALE if that mount has another id.
func SetReadOnly(target string, id uint64, change unix.MountAttr, flags uint) error {
	fd, err := fileops.OpenPath(unix.AT_FDCWD, target, unix.O_NOFOLLOW)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	var stat unix.Statx_t
	if err := unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_MNT_ID, &stat); err != nil || id != 0 && stat.Mnt_id != id {
		return errors.Join(err, unix.ESTALE)
	}
	return os.NewSyscallError("mount_setattr", unix.MountSetattr(fd, "", flags|unix.AT_EMPTY_PATH, &change))
}

// Enter moves this thread to a copy of the mount namespace, without the
// guard's files. It returns the root directory there.
func Enter() (root int, err error) {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return -1, os.NewSyscallError("unshare", err)
	}
	if err := unix.Unmount(guardmsg.OwnDir, unix.MNT_DETACH); err != nil {
		return -1, os.NewSyscallError("umount", err)
	}
	return unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
}
