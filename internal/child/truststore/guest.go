package truststore

// This file has what differs inside a gVisor sandbox. There the helper is root to gVisor's kernel, and
// takes the workload's effective ids except while it changes the store or a mount.

import (
	"cmp"
	"errors"
	"io/fs"
	"os"
	"path"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/trustmsg"
)

func (in *installer) prepareInGuest() (err error) {
	if err := os.MkdirAll(trustmsg.Dir, 0o755); err != nil {
		return err
	}
	if in.store, err = os.Open(trustmsg.Dir); err != nil {
		return err
	}
	if in.Root.Image == nil {
		in.note("/etc", in.addToEtcInGuest())
	}
	return errors.Join(unix.Setgroups(in.User.Groups), setEffective(unix.SYS_SETRESGID, in.User.GID), setEffective(unix.SYS_SETRESUID, in.User.UID))
}

// addToEtcInGuest is addToEtc with an overlay of gVisor's own, since gVisor would not see a change to the one beneath.
func (in *installer) addToEtcInGuest() error {
	links := slices.DeleteFunc(in.etcLinks(), func(l link) bool { return !isFree(l) })
	if len(links) == 0 {
		return nil
	}
	// The overlay shows what the host has mounted, but only for reading.
	if slices.ContainsFunc(in.Root.Mounts, func(m rootplan.Mount) bool { return m.Writable && rootplan.IsAtOrBeneath(m.Target, "/etc") }) {
		return errors.New("a writable mount lies in it")
	}
	top, err := os.MkdirTemp(rootplan.RunDir, "etc")
	if err != nil {
		return err
	}
	for _, l := range links {
		if err := cmp.Or(os.MkdirAll(top+path.Dir(l.name), 0o755), os.Symlink(l.target, top+l.name)); err != nil {
			return err
		}
	}
	return os.NewSyscallError("mount", unix.Mount("overlay", "/etc", "overlay", unix.MS_RDONLY|unix.MS_NOSUID, "lowerdir="+top+"/etc:/etc"))
}

// isFree is mayAdd for gVisor, whose overlay shows the mounts beneath /etc too, and which knows no ACLs.
func isFree(l link) bool {
	for name := path.Dir(l.name); name != "/etc"; name = path.Dir(name) {
		info, err := os.Lstat(name)
		if err == nil && (!info.IsDir() || info.Mode()&0o555 != 0o555) || err != nil && (!l.makeDirs || !errors.Is(err, fs.ErrNotExist)) {
			return false
		}
	}
	_, err := os.Lstat(l.name)
	return errors.Is(err, fs.ErrNotExist)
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
