package changes

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"time"
	"unsafe"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/maskmsg"
	"github.com/cordon/cordon/internal/sandbox/disk"
)

// overlayOptions keep the upper layer plain, whatever the kernel's defaults: a
// file there is whole and under its own name, a deletion is a 0:0 device, and a
// directory that replaces another has the attribute user.overlay.opaque, which the
// helper can read. The overlay lets no workload forge the device or the attribute.
func overlayOptions(lower string) [][2]string {
	return [][2]string{
		// Relative, so that the sandbox's mount table does not show the state directory.
		{"lowerdir", lower}, {"upperdir", upperDir}, {"workdir", workDir},
		{"redirect_dir", "nofollow"}, {"metacopy", "off"}, {"index", "off"}, {"xino", "off"},
	}
}

// mount returns a detached overlay of the set on workspace, a detached tree that
// is of no use afterwards. mapUpper, unless nil, id-maps the mount of the upper layer.
func (s *set) mount(workspace *os.File, user account.User, mapUpper func(*os.File) error, masks []maskmsg.Mask) (overlay *os.File, err error) {
	// Older kernels take only layers that are attached. The namespace ends with the thread.
	err = disk.Enter(s.dir, func() error {
		if mapUpper != nil {
			if err := enterThrough(mapUpper); err != nil {
				return err
			}
		}
		if err := unix.MoveMount(int(workspace.Fd()), "", unix.AT_FDCWD, lowerDir, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
			return os.NewSyscallError("move_mount", err)
		}
		if err := s.refuseMounts(); err != nil {
			return err
		}
		if err := actAs(user); err != nil {
			return fmt.Errorf("act as uid %d: %w", user.UID, err)
		}
		if err := copyAccess(lowerDir, upperDir); err != nil {
			return fmt.Errorf("copy the workspace's permissions: %w", err)
		}
		lower := lowerDir
		if len(masks) > 0 {
			defer unmountMasks()
			if err := mountMasks(masks); err != nil {
				return err
			}
			lower = maskDir + ":" + lowerDir
		}
		overlay, err = s.makeOverlay(lower)
		return err
	})
	if err == nil {
		awaitTick(s.Created)
	}
	return overlay, err
}

// enterThrough covers the working directory with a mount of itself that prepare
// has set up, and enters that.
func enterThrough(prepare func(*os.File) error) error {
	fd, err := unix.OpenTree(unix.AT_FDCWD, ".", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC)
	if err != nil {
		return os.NewSyscallError("open_tree", err)
	}
	tree := os.NewFile(uintptr(fd), "changes")
	defer tree.Close()
	if err := prepare(tree); err != nil {
		return err
	}
	return errors.Join(unix.MoveMount(fd, "", unix.AT_FDCWD, ".", unix.MOVE_MOUNT_F_EMPTY_PATH), unix.Fchdir(fd))
}

// refuseMounts fails if the workspace has a mount in it, since an overlay would show
// what lies under that mount. It reads this thread's own copy of the workspace's
// mounts, which nobody can change.
func (s *set) refuseMounts() error {
	table, err := os.Open("/proc/thread-self/mountinfo")
	if err != nil {
		return err
	}
	defer table.Close()
	files, err := unix.Getwd()
	if err != nil {
		return os.NewSyscallError("getcwd", err)
	}
	lower := filepath.Join(files, lowerDir)
	beneath, err := mountinfo.GetMountsFromReader(table, func(m *mountinfo.Info) (skip, stop bool) {
		return !strings.HasPrefix(m.Mountpoint, lower+"/"), false
	})
	if err != nil || len(beneath) == 0 {
		return err
	}
	return errdefs.New(errdefs.InvalidArgument, "", "%q is a mount point, and a copy-on-write workspace must be a single mount; unmount it, or choose a directory without one",
		s.Workspace+strings.TrimPrefix(beneath[0].Mountpoint, lower))
}

// actAs gives this thread user's ids for files, and leaves it root's capabilities.
// An overlay checks the workload against each file's mode and ACL, and then acts
// as its mounter. That takes capabilities; but as uid 0 it would also be root to
// a file server, and could fill the blocks that a disk reserves for root.
func actAs(user account.User) error {
	header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
	var held [2]unix.CapUserData
	if err := unix.Capget(&header, &held[0]); err != nil {
		return err
	}
	groups := make([]uint32, len(user.Groups))
	for i, gid := range user.Groups {
		groups[i] = uint32(gid)
	}
	// A raw call, since the library's would change every thread.
	if _, _, errno := unix.RawSyscall(unix.SYS_SETGROUPS, uintptr(len(groups)), uintptr(unsafe.Pointer(unsafe.SliceData(groups))), 0); errno != 0 {
		return errno
	}
	return errors.Join(unix.Setfsgid(user.GID), unix.Setfsuid(user.UID), unix.Capset(&header, &held[0]))
}

// copyAccess copies a directory's owner, mode and ACLs. An overlay checks access to its
// top directory against the upper layer alone.
func copyAccess(from, to string) error {
	var stat unix.Stat_t
	if err := unix.Stat(from, &stat); err != nil {
		return err
	}
	value := make([]byte, 64<<10)
	for _, acl := range []string{"system.posix_acl_access", "system.posix_acl_default"} {
		n, err := unix.Getxattr(from, acl, value)
		if err == nil {
			err = unix.Setxattr(to, acl, value[:n], 0)
		} else if isUnset(err) {
			// One may have been inherited from the state directory.
			if err = unix.Removexattr(to, acl); isUnset(err) {
				err = nil
			}
		}
		if err != nil {
			return fmt.Errorf("%s: %w", acl, err)
		}
	}
	return errors.Join(unix.Chown(to, int(stat.Uid), int(stat.Gid)), unix.Chmod(to, stat.Mode&^unix.S_IFMT))
}

func isUnset(err error) bool { return errors.Is(err, unix.ENODATA) || errors.Is(err, unix.EOPNOTSUPP) }

func (s *set) makeOverlay(layers string) (*os.File, error) {
	// Without user.* attributes the kernel would mount all the same, and then fail to delete directories.
	if err := unix.Setxattr(workDir, "user.cordon", nil, 0); err != nil {
		return nil, errdefs.New(errdefs.HostUnsupported, "", "the supervisor's state directory takes no user.* attributes (%w); put --state-dir on ext4, XFS or Btrfs", err)
	}
	var lower unix.Statfs_t
	if err := unix.Statfs(lowerDir, &lower); err != nil {
		return nil, err
	}
	attributes := unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV
	if lower.Flags&unix.ST_NOEXEC != 0 {
		attributes |= unix.MOUNT_ATTR_NOEXEC
	}

	config, err := unix.Fsopen("overlay", unix.FSOPEN_CLOEXEC)
	if err != nil {
		return nil, os.NewSyscallError("fsopen overlay", err)
	}
	defer unix.Close(config)
	err = unix.FsconfigSetFlag(config, "userxattr")
	for _, option := range overlayOptions(layers) {
		err = errors.Join(err, unix.FsconfigSetString(config, option[0], option[1]))
	}
	if err == nil {
		err = unix.FsconfigCreate(config)
	}
	if err != nil {
		return nil, errdefs.New(errdefs.HostUnsupported, "",
			"the kernel refuses an overlay of %s (%w), and its log says why; the supervisor's --state-dir must be on a local filesystem that is no overlay itself", s.Workspace, err)
	}
	fd, err := unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, attributes)
	if err != nil {
		return nil, os.NewSyscallError("fsmount", err)
	}
	return os.NewFile(uintptr(fd), "overlay"), nil
}

// awaitTick waits until the clock that stamps files has passed t. It lags by up
// to a tick, and until then a write on the host would seem to precede t.
func awaitTick(t time.Time) {
	// The bound is for a clock that has just been set back.
	for range 100 {
		var now unix.Timespec
		if unix.ClockGettime(unix.CLOCK_REALTIME_COARSE, &now) != nil || now.Nano() > t.UnixNano() {
			return
		}
		time.Sleep(500 * time.Microsecond)
	}
}
