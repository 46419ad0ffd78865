package rootfs

import (
	"errors"
	"fmt"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/mounts"
)

// attacher makes a plan's mounts. Their targets may lie in trees that an
// earlier workload wrote, so it follows no link, and creates nothing there.
type attacher struct {
	account rootplan.Account
	// private has the device numbers of the sandbox's own filesystems.
	private map[uint64]bool
	// workspace is Plan.Workspace, or "" if the root is an image, all of which is writable.
	workspace string
	// keepsOwners says that the root is an image with users of its own.
	keepsOwners bool
}

var errNoTree = errors.New("the plan names a tree that was not sent")

func attachAll(plan rootplan.Plan, files ipc.Files) (err error) {
	a := attacher{account: plan.Account, private: map[uint64]bool{}, keepsOwners: plan.Image != nil && plan.Image.Root}
	// trees has the mounts that init makes itself, at their indexes in plan.Mounts.
	trees := make([]*os.File, len(plan.Mounts))
	defer func() { ipc.CloseAll(trees) }()
	if plan.Image == nil {
		if a.workspace = plan.Workspace; plan.IsLayered() {
			if trees, err = mountPrivate(plan, files); err != nil {
				return fmt.Errorf("the private directories: %w", err)
			}
		}
	}
	for _, dir := range []string{"/", "/tmp", rootplan.RunDir} {
		var stat unix.Stat_t
		if err := unix.Lstat(dir, &stat); err == nil {
			a.private[stat.Dev] = true
		}
	}
	for i, m := range plan.Mounts {
		switch m.Kind {
		case rootplan.Grant:
			err = a.grant(m, files.Get(m.Tree))
		case rootplan.HomeFile:
			if trees[i], err = cloneHomeFile(plan.Account, m.Target, i); err == nil {
				err = a.grant(m, trees[i])
			}
		case rootplan.Private:
			if err = a.privateDir(m); err == nil && trees[i] != nil {
				err = a.grant(m, trees[i])
			}
		case rootplan.Mask:
			err = a.mask(m)
		case rootplan.Hide, rootplan.Protect:
			err = a.cover(m)
		case rootplan.Tmpfs:
			err = a.tmpfs(m, rootplan.TmpfsHandle(i))
		case rootplan.Staged:
			if err = a.staged(m, rootplan.StagingPath(i)); err == nil && plan.Runtime {
				// The guest fills the directory there, and keeps the workload out.
				err = os.Chmod(path.Dir(rootplan.StagingPath(i)), 0o711)
			}
		case rootplan.Link:
			a.link(m, plan.Workspace)
		}
		if target, ok := errors.AsType[*rootplan.TargetError](err); ok && m.Target == plan.Workspace {
			target.Problem += "; or show the workspace elsewhere, as with --workspace DIR:/workspace"
		}
		if err != nil {
			return fmt.Errorf("%s: %w", m.Target, err)
		}
	}
	if plan.Image != nil && plan.Image.Dir != "" {
		// This fails for a path through a link, which usually leads somewhere. If not, each command says so.
		_ = a.privateDir(rootplan.Mount{Kind: rootplan.Private, Target: plan.Image.Dir})
	}
	return nil
}

// grant attaches tree at m's target.
func (a attacher) grant(m rootplan.Mount, tree *os.File) error {
	if tree == nil {
		return errNoTree
	}
	var source unix.Stat_t
	if err := unix.Fstat(int(tree.Fd()), &source); err != nil {
		return err
	}
	target, stat, err := a.walk(m, m.Target, isDir(source))
	if err != nil {
		return err
	}
	defer unix.Close(target)
	switch {
	case isDir(source) && !isDir(stat):
		return badTarget(m, "%s is a file, but the source is a directory", m.Target)
	case !isDir(source) && isDir(stat):
		return badTarget(m, "%s is a directory, but the source is a file", m.Target)
	}
	return mounts.Attach(tree, target)
}

func (a attacher) privateDir(m rootplan.Mount) error {
	target, stat, err := a.walk(m, m.Target, true)
	if err != nil {
		return err
	}
	defer unix.Close(target)
	if !a.private[stat.Dev] || !isDir(stat) {
		return badTarget(m, "%s is taken by a part of the host; choose another place", m.Target)
	}
	// A directory that the host's root does not own is the image's, or is from an earlier run.
	if !m.Writable || a.keepsOwners && stat.Uid != 0 {
		return nil
	}
	return a.giveToWorkload(target, "")
}

// link makes a symbolic link to the workspace at m's target, and ignores failures. It makes none
// in a directory of the host's, which has the host's own link already.
func (a attacher) link(m rootplan.Mount, to string) {
	parent := unix.AT_FDCWD
	if dir := path.Dir(m.Target); dir != "/" {
		fd, stat, err := a.walk(m, dir, true)
		if err != nil {
			return
		}
		defer unix.Close(fd)
		if parent, m.Target = fd, path.Base(m.Target); !a.private[stat.Dev] {
			return
		}
	}
	_ = unix.Symlinkat(to, parent, m.Target)
}

func (a attacher) mask(m rootplan.Mount) error {
	parent, _, err := a.walk(m, path.Dir(m.Target), true)
	if err != nil {
		return err
	}
	defer unix.Close(parent)
	target, stat, err := a.lookup(parent, path.Base(m.Target), unix.O_NOFOLLOW)
	if errors.Is(err, unix.ENOENT) {
		return nil
	}
	if err != nil {
		return badTarget(m, "%s: %v", m.Target, err)
	}
	defer unix.Close(target)
	return maskWithEmpty(rootplan.RunDir, target, isDir(stat))
}

// tmpfs mounts a new tmpfs at m's target, and again at handle. It uses only descriptors, because
// the caller can rename the target from outside. A lookup by path could then take a host filesystem
// for a private one, in which root creates entries and gives them to the workload.
func (a attacher) tmpfs(m rootplan.Mount, handle string) error {
	target, stat, err := a.walk(m, m.Target, true)
	if err != nil {
		return err
	}
	defer unix.Close(target)
	if !isDir(stat) {
		return badTarget(m, "%s is not a directory", m.Target)
	}
	tree, err := mounts.NewTmpfs(m.Size, a.account)
	if err != nil {
		return err
	}
	defer tree.Close()
	if err := unix.Fstat(int(tree.Fd()), &stat); err != nil {
		return err
	}
	a.private[stat.Dev] = true
	if err := mounts.Attach(tree, target); err != nil {
		return err
	}
	return mountHandle(int(tree.Fd()), "", handle)
}

// staged makes the directory store, which the workload's user owns, and shows it read-only at m's
// target.
func (a attacher) staged(m rootplan.Mount, store string) error {
	if err := errors.Join(os.MkdirAll(path.Dir(store), 0o700), ensureDir(store), a.giveToWorkload(unix.AT_FDCWD, store)); err != nil {
		return err
	}
	tree, err := mounts.Clone(unix.AT_FDCWD, store, mounts.Restrictions(false))
	if err != nil {
		return err
	}
	defer tree.Close()
	return a.grant(m, tree)
}

// walk opens target, and creates any missing part of it that lies in a private filesystem. It
// pins the directories above the mount (makes them mount points): otherwise the workload could
// move one aside, mount and all, and put files of its own at that path.
func (a attacher) walk(m rootplan.Mount, target string, wantDir bool) (int, unix.Stat_t, error) {
	fd, stat, err := a.lookup(unix.AT_FDCWD, "/", 0)
	if err != nil {
		return -1, stat, err
	}
	walked := ""
	for name := range strings.SplitSeq(strings.TrimPrefix(target, "/"), "/") {
		walked += "/" + name
		parent, parentStat := fd, stat
		fd, stat, err = a.descend(parent, parentStat, walked, wantDir || walked != target)
		if err == nil && walked != m.Target && m.Kind == rootplan.Grant && wantDir {
			err = a.letSearch(parent, name, stat)
		}
		if err == nil && walked != m.Target && m.Kind != rootplan.Private && m.Kind != rootplan.Link && isDir(stat) && isMovable(parent, parentStat, stat) {
			fd, stat, err = a.pin(parent, name, fd, stat)
		}
		_ = unix.Close(parent)
		switch {
		case errors.Is(err, unix.ENOENT):
			return -1, stat, badTarget(m, "%s does not exist, and would have to be made on the host; create it first", walked)
		case err != nil:
			return -1, stat, badTarget(m, "%s: %v", walked, err)
		case stat.Mode&unix.S_IFMT == unix.S_IFLNK:
			_ = unix.Close(fd)
			return -1, stat, badTarget(m, "%s is a symbolic link; name the place that it leads to", walked)
		}
	}
	return fd, stat, nil
}

// letSearch lets everybody pass through an entry of dir, if it is a directory of one of an image's other
// users. The guard and the file helper reach a mounted directory as the workload's user, with no capability.
func (a attacher) letSearch(dir int, name string, entry unix.Stat_t) error {
	if !a.private[entry.Dev] || !isDir(entry) || entry.Uid == 0 || int(entry.Uid) == a.account.UID || entry.Mode&0o011 == 0o011 {
		return nil
	}
	return unix.Fchmodat(dir, name, entry.Mode&0o7777|0o011, 0)
}

// isMovable reports whether the workload might be able to rename an entry of dir. A needless pin
// would cost a mount, and keep files from being renamed across it.
func isMovable(dir int, dirStat, entry unix.Stat_t) bool {
	var filesystem unix.Statfs_t
	if unix.Fstatfs(dir, &filesystem) == nil && filesystem.Flags&unix.ST_RDONLY != 0 {
		return false
	}
	closed := dirStat.Mode&(unix.S_IWGRP|unix.S_IWOTH) == 0 || dirStat.Mode&unix.S_ISVTX != 0 && entry.Uid == 0
	return dirStat.Uid != 0 || !closed
}

// descend opens the last name of walked, which lies in dir. In a private filesystem it creates the
// name first.
func (a attacher) descend(dir int, dirStat unix.Stat_t, walked string, wantDir bool) (int, unix.Stat_t, error) {
	name := path.Base(walked)
	if !a.private[dirStat.Dev] {
		return a.lookup(dir, name, unix.O_NOFOLLOW)
	}
	err := create(dir, name, wantDir)
	if err == nil && (dirStat.Uid != 0 || dirStat.Mode&unix.S_IWOTH != 0) && !a.isAboveWorkspace(walked) {
		// Give the new entry to the workload: a mount at ~/.cache/x must not leave ~/.cache owned by root.
		err = a.giveToWorkload(dir, name)
	}
	if err != nil && !errors.Is(err, unix.EEXIST) {
		return -1, dirStat, err
	}
	// An image's directory may be closed to all but its own user, and the sandbox's root.
	return openPath(dir, name, unix.O_NOFOLLOW)
}

// isAboveWorkspace reports whether a private directory stands for one of the host's above the
// workspace. Such a directory stays root's, so that a write to ../x fails and is not silently
// lost. Directories in which tools keep caches are excepted.
func (a attacher) isAboveWorkspace(dir string) bool {
	inHome, _ := strings.CutPrefix(dir, a.account.Home+"/")
	return strings.HasPrefix(a.workspace, dir+"/") && !strings.HasPrefix(inHome, ".") && inHome != "go"
}

// lookup opens name with the workload's rights. With root's rights, the error for a mount target
// would tell the caller what exists in directories that the caller cannot search.
func (a attacher) lookup(dir int, name string, flags int) (int, unix.Stat_t, error) {
	defer actAs(a.account)()
	return openPath(dir, name, flags)
}

func openPath(dir int, name string, flags int) (int, unix.Stat_t, error) {
	var stat unix.Stat_t
	fd, err := unix.Openat(dir, name, flags|unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return -1, stat, err
	}
	if err := unix.Fstat(fd, &stat); err != nil {
		_ = unix.Close(fd)
		return -1, stat, err
	}
	return fd, stat, nil
}

// actAs gives this thread the account's access to files until restore is called. setfsuid cannot
// report a failure, but needs only the capabilities that giving up root needs next.
func actAs(a rootplan.Account) (restore func()) {
	_, _ = unix.Setfsgid(a.Groups[0].GID), unix.Setfsuid(a.UID)
	return func() { _, _ = unix.Setfsuid(0), unix.Setfsgid(0) }
}

func (a attacher) giveToWorkload(dir int, name string) error {
	return unix.Fchownat(dir, name, a.account.UID, a.account.Groups[0].GID, unix.AT_EMPTY_PATH|unix.AT_SYMLINK_NOFOLLOW)
}

func create(dir int, name string, directory bool) error {
	if directory {
		return unix.Mkdirat(dir, name, 0o755)
	}
	return unix.Mknodat(dir, name, unix.S_IFREG|0o644, 0)
}

func isDir(stat unix.Stat_t) bool { return stat.Mode&unix.S_IFMT == unix.S_IFDIR }

func badTarget(m rootplan.Mount, format string, args ...any) error {
	return &rootplan.TargetError{Field: m.Field, Problem: fmt.Sprintf(format, args...)}
}
