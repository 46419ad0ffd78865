package truststore

// This file has the helper's work as root. It follows no link, and reads no file.

import (
	"errors"
	"fmt"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/trustmsg"
	"github.com/cordon/cordon/internal/process/mounts"
)

// maxStoreBytes bounds trustmsg.Dir. A distribution's bundle and keystores come to under 1 MiB.
const maxStoreBytes = 16 << 20

// openStore returns a writable mount of trustmsg.Dir. The first call for a sandbox makes the directory.
func openStore(owner account.User) (*os.File, error) {
	parent, err := openDir(unix.AT_FDCWD, rootplan.RunDir, 0)
	if err != nil {
		return nil, err
	}
	defer unix.Close(parent)
	name := path.Base(trustmsg.Dir)
	if err := unix.Mkdirat(parent, name, 0o755); err != nil && !errors.Is(err, unix.EEXIST) {
		return nil, err
	}
	// This fails with EXDEV once the store is mounted.
	if bare, err := openDir(parent, name, unix.RESOLVE_NO_XDEV); err == nil {
		defer unix.Close(bare)
		tree, err := mounts.New("tmpfs", mounts.Restrictions(false), "source="+trustmsg.MountSource, "mode=755", "nr_inodes=512",
			fmt.Sprint("size=", maxStoreBytes), fmt.Sprint("uid=", owner.UID), fmt.Sprint("gid=", owner.GID))
		if err != nil {
			return nil, err
		}
		if err := errors.Join(mounts.Attach(tree, bare), tree.Close()); err != nil {
			return nil, err
		}
	} else if !errors.Is(err, unix.EXDEV) {
		return nil, err
	}
	store, err := mounts.CloneOne(parent, name, 0)
	if err != nil {
		return nil, err
	}
	writable := unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY}
	return store, os.NewSyscallError("mount_setattr", unix.MountSetattr(int(store.Fd()), "", unix.AT_EMPTY_PATH, &writable))
}

func openDir(dir int, name string, resolve uint64) (int, error) {
	return unix.Openat2(dir, name, &unix.OpenHow{Flags: unix.O_RDONLY | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS | resolve})
}

// A link is a symbolic link to add beneath /etc.
type link struct {
	name, target string
	// makeDirs says to make the directories above the link. Otherwise it is added only if they exist.
	makeDirs bool
}

// addToEtc adds links to the /etc of a root that shows the host's files. That /etc is a read-only
// overlay whose top layer lies beneath it, in the root's own tmpfs. A mount could not add a name,
// and a second overlay would hide the mounts in /etc.
func addToEtc(links []link) error {
	etc, err := openDir(unix.AT_FDCWD, "/etc", 0)
	if err != nil {
		return err
	}
	defer unix.Close(etc)
	// The remount below would make any other filesystem read-only, on the host too.
	var filesystem unix.Statfs_t
	if err := unix.Fstatfs(etc, &filesystem); err != nil || filesystem.Type != unix.OVERLAYFS_SUPER_MAGIC || filesystem.Flags&unix.ST_RDONLY == 0 {
		return errors.Join(errors.New("/etc is not the sandbox's overlay"), err)
	}
	tmpfs, err := mounts.CloneOne(unix.AT_FDCWD, "/", 0)
	if err != nil {
		return err
	}
	defer tmpfs.Close()
	added := false
	for _, l := range links {
		if !mayAdd(etc, l) {
			continue
		}
		if err := makeLink(int(tmpfs.Fd()), l); err != nil {
			return fmt.Errorf("%s: %w", l.name, err)
		}
		added = true
	}
	if !added {
		return nil
	}
	// A remount makes the overlay forget what it has looked up, apart from directories that are in use.
	return os.NewSyscallError("remount /etc", unix.Mount("", "/etc", "", unix.MS_REMOUNT|unix.MS_RDONLY|unix.MS_NOSUID|unix.MS_NODEV, ""))
}

// mayAdd reports whether a link's name is free, and its directories can be repeated in the top layer.
// There a directory would hide a link of the host's, and its permissions would replace the host's.
func mayAdd(etc int, l link) bool {
	names := strings.Split(strings.TrimPrefix(l.name, "/etc/"), "/")
	for n := 1; n < len(names); n++ {
		dir, err := openDir(etc, path.Join(names[:n]...), unix.RESOLVE_NO_XDEV)
		if err != nil {
			return l.makeDirs && errors.Is(err, unix.ENOENT)
		}
		var stat unix.Stat_t
		_, aclErr := unix.Fgetxattr(dir, "system.posix_acl_access", nil)
		if errors.Join(unix.Fstat(dir, &stat), unix.Close(dir)) != nil || stat.Mode&0o555 != 0o555 || aclErr == nil {
			return false
		}
	}
	return errors.Is(unix.Fstatat(etc, path.Join(names...), new(unix.Stat_t), unix.AT_SYMLINK_NOFOLLOW), unix.ENOENT)
}

// makeLink makes a link, and the directories above it, in the root's tmpfs. Only root can write its /etc.
func makeLink(tmpfs int, l link) error {
	names := strings.Split(l.name[1:], "/")
	for n := 1; n < len(names); n++ {
		if err := unix.Mkdirat(tmpfs, path.Join(names[:n]...), 0o755); err != nil && !errors.Is(err, unix.EEXIST) {
			return err
		}
	}
	if err := unix.Symlinkat(l.target, tmpfs, l.name[1:]); !errors.Is(err, unix.EEXIST) {
		return err
	}
	return nil
}
