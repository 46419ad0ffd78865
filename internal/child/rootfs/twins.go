package rootfs

import (
	"fmt"
	"io/fs"
	"os"
	"path"

	"golang.org/x/sys/unix"
)

// refuseTwins fails if two files beneath dir differ in their device alone, as those of an overlay without
// xino can. A further overlay shows them on one device, and gVisor would then read the one for the other.
func refuseTwins(dir string) error {
	var filesystem unix.Statfs_t
	if unix.Statfs(dir, &filesystem) != nil || filesystem.Type != unix.OVERLAYFS_SUPER_MAGIC {
		return nil //nolint:nilerr // The overlay fails too, and says why.
	}
	type file struct {
		device uint64
		name   string
	}
	var dirDevice uint64
	byInode := map[uint64]file{}
	return fs.WalkDir(os.DirFS(dir), ".", func(name string, entry fs.DirEntry, _ error) error {
		name = path.Join(dir, name)
		var stat unix.Statx_t
		if unix.Statx(unix.AT_FDCWD, name, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_INO, &stat) != nil {
			return nil //nolint:nilerr // It has gone.
		}
		device, isMount := unix.Mkdev(stat.Dev_major, stat.Dev_minor), name != dir && stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0
		switch other, seen := byInode[stat.Ino]; {
		case isMount && entry.IsDir():
			return fs.SkipDir
		case isMount:
		case entry.IsDir():
			dirDevice = device
		case device == dirDevice:
			// So is every other file's.
			return fs.SkipAll
		case seen && other.device != device:
			return fmt.Errorf("the host's %q and %q have one inode number, and gVisor would take them for one file; use an image, or have the operator mount that overlay with xino=on", other.name, name)
		default:
			byInode[stat.Ino] = file{device, name}
		}
		return nil
	})
}
