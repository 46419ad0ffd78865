package rootfs

import (
	"errors"
	"os"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/mounts"
)

// cover hides or protects a path. Every movable directory on the way to it
// becomes a mount point, which cannot be renamed: otherwise the workload could
// move the parent aside and put a file of its own in the protected place.
func (a attacher) cover(m rootplan.Mount) error {
	fd, stat, err := a.lookup(unix.AT_FDCWD, "/", 0)
	if err != nil {
		return err
	}
	defer func() { _ = unix.Close(fd) }()
	walked := ""
	for name := range strings.SplitSeq(strings.TrimPrefix(m.Target, "/"), "/") {
		walked += "/" + name
		parent, parentStat := fd, stat
		fd, stat, err = a.lookup(parent, name, unix.O_NOFOLLOW)
		pins := !a.private[parentStat.Dev] || isMovable(parent, parentStat, stat)
		if walked == m.Target {
			pins = m.Kind == rootplan.Protect
		}
		if err == nil && stat.Mode&unix.S_IFMT != unix.S_IFLNK && pins {
			fd, stat, err = a.pin(parent, name, fd, stat)
		}
		_ = unix.Close(parent)
		switch {
		case errors.Is(err, unix.ENOENT):
			return badTarget(m, "%s does not exist in the sandbox; only what exists can be covered", walked)
		case err != nil:
			return badTarget(m, "%s: %v", walked, err)
		case stat.Mode&unix.S_IFMT == unix.S_IFLNK:
			return badTarget(m, "%s is a symbolic link; name the place that it leads to", walked)
		}
	}
	if m.Kind == rootplan.Hide {
		return maskWithEmpty(rootplan.RunDir, fd, isDir(stat))
	}
	// Make the mount read-only in place: a recursive bind for each of many nested paths would double the mounts each time.
	readOnly := unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}
	return os.NewSyscallError("mount_setattr", unix.MountSetattr(fd, "", unix.AT_EMPTY_PATH|unix.AT_RECURSIVE, &readOnly))
}

// pin makes dir, which is name in parent, a mount point, so that it cannot be renamed. It takes
// ownership of dir, and returns a descriptor of the mount.
func (a attacher) pin(parent int, name string, dir int, stat unix.Stat_t) (int, unix.Stat_t, error) {
	var info unix.Statx_t
	err := unix.Statx(dir, "", unix.AT_EMPTY_PATH|unix.AT_STATX_DONT_SYNC, 0, &info)
	if err == nil && info.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 {
		return dir, stat, nil
	}
	if err == nil {
		err = bindOnto(dir, "", dir, 0)
	}
	_ = unix.Close(dir)
	if err != nil {
		return -1, stat, err
	}
	if a.private[stat.Dev] {
		return openPath(parent, name, unix.O_NOFOLLOW)
	}
	return a.lookup(parent, name, unix.O_NOFOLLOW)
}

// maskWithEmpty covers target with an empty file or directory, kept in store.
func maskWithEmpty(store string, target int, directory bool) error {
	empty := store + "/empty-file"
	if directory {
		empty = store + "/empty-dir"
	}
	if err := create(unix.AT_FDCWD, empty, directory); err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	return bindOnto(unix.AT_FDCWD, empty, target, mounts.Restrictions(false))
}

func bindOnto(dir int, source string, target int, attributes uint64) error {
	tree, err := mounts.Clone(dir, source, attributes)
	if err != nil {
		return err
	}
	defer tree.Close()
	return mounts.Attach(tree, target)
}
