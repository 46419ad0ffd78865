package truststore

// This file has what differs inside a gVisor sandbox. There the helper is root to gVisor's kernel, and
// takes the workload's effective ids except while it changes the store or a mount.

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/trustmsg"
)

func (in *installer) prepareInGuest() (err error) {
	if err := os.MkdirAll(trustmsg.Dir, 0o755); err != nil {
		return err
	}
	if in.store, err = os.Open(trustmsg.Dir); err != nil {
		return err
	}
	return errors.Join(unix.Setgroups(in.User.Groups), setEffective(unix.SYS_SETRESGID, in.User.GID), setEffective(unix.SYS_SETRESUID, in.User.UID))
}

// setEffective changes an id of the calling thread alone.
func setEffective(call uintptr, id int) error {
	const keep = ^uintptr(0)
	if _, _, errno := unix.RawSyscall(call, keep, uintptr(id), keep); errno != 0 {
		return errno
	}
	return nil
}

// asStoreOwner runs fn with the right to write the store. Outside a guest the helper always has that.
func (in *installer) asStoreOwner(fn func() error) error {
	if !in.InGuest {
		return fn()
	}
	if err := setEffective(unix.SYS_SETRESUID, 0); err != nil {
		return err
	}
	return errors.Join(fn(), setEffective(unix.SYS_SETRESUID, in.User.UID))
}

// coverInGuest mounts a copy on a file, in place of an earlier copy.
func (in *installer) coverInGuest(name, copied string) error {
	return in.asStoreOwner(func() error {
		var file, store unix.Stat_t
		if unix.Stat(name, &file) == nil && unix.Stat(copied, &store) == nil && file.Dev == store.Dev {
			_ = unix.Unmount(name, unix.MNT_DETACH|unix.UMOUNT_NOFOLLOW) // Otherwise the new copy lies on top.
		}
		return os.NewSyscallError("mount", unix.Mount(copied, name, "", unix.MS_BIND, ""))
	})
}
