package rootfs

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/mounts"
)

// exposer shows host directories at their own paths, read-only, through
// overlays. Through a read-only bind, a socket could still be connected to and
// a FIFO written; an overlay gives each a new inode, which is not connected to the host's.
type exposer struct {
	plan rootplan.Plan
	// mountPoints are the host's mount points, outermost first.
	mountPoints []string
}

func newExposer(plan rootplan.Plan) (*exposer, error) {
	table, err := os.ReadFile(mounts.Table)
	if err != nil {
		return nil, err
	}
	e := &exposer{plan: plan}
	for line := range strings.Lines(string(table)) {
		e.mountPoints = append(e.mountPoints, mounts.Point(line))
	}
	slices.Sort(e.mountPoints)
	e.mountPoints = slices.Compact(e.mountPoints)
	return e, nil
}

// ownPaths returns the paths at which a sandbox never shows the host's files.
func ownPaths() []string {
	return []string{"/dev", "/etc", "/proc", "/run", "/sys", "/tmp", "/var/run", "/var/tmp"}
}

// expose shows the host's entry at name, if there is one and the sandbox has nothing of its own
// there.
func (e *exposer) expose(name string) error {
	info, err := os.Lstat(name)
	if errors.Is(err, fs.ErrNotExist) || slices.Contains(ownPaths(), name) || e.isTarget(name) {
		return nil
	}
	if err != nil {
		return err
	}
	switch mode := info.Mode(); {
	case mode.IsDir() && e.mustSplit(name, mode):
		return e.split(name)
	case mode.IsDir(), mode.IsRegular():
		if err := create(unix.AT_FDCWD, stage+name, mode.IsDir()); err != nil && !errors.Is(err, unix.EEXIST) {
			return fmt.Errorf("%s: %w", name, err)
		}
		return e.showWithMounts(name)
	case mode.Type() == fs.ModeSymlink:
		target, err := os.Readlink(name)
		if err != nil {
			return err
		}
		return os.Symlink(target, stage+name)
	}
	return nil
}

func (e *exposer) isTarget(name string) bool {
	return slices.ContainsFunc(e.plan.Mounts, func(m rootplan.Mount) bool {
		return m.Target == name && m.Kind != rootplan.Hide && m.Kind != rootplan.Protect
	})
}

// mustSplit reports whether the sandbox needs an entry in dir that the host lacks, such as a
// mount target. Apart from / and /var, only a top-level directory that anyone may list qualifies:
// split lists dir as root, and its copy is open to all.
func (e *exposer) mustSplit(dir string, mode fs.FileMode) bool {
	if dir == "/" || dir == "/var" {
		return true
	}
	return path.Dir(dir) == "/" && mode&0o007 == 0o005 && slices.ContainsFunc(e.plan.Mounts, func(m rootplan.Mount) bool {
		rest, beneath := strings.CutPrefix(m.Target, dir+"/")
		entry, _, _ := strings.Cut(rest, "/")
		if !beneath {
			return false
		}
		_, err := os.Lstat(path.Join(dir, entry))
		return errors.Is(err, fs.ErrNotExist)
	})
}

// split makes dir in the private tmpfs, and exposes its entries one by one.
func (e *exposer) split(dir string) error {
	entries, err := os.ReadDir(dir)
	if err == nil {
		err = os.MkdirAll(stage+dir, 0o755)
	}
	for _, entry := range entries {
		if err == nil {
			err = e.expose(path.Join(dir, entry.Name()))
		}
	}
	return err
}

// showWithMounts shows name and each mount beneath it, since an overlay does not
// include the mounts beneath its layers.
func (e *exposer) showWithMounts(name string) error {
	if err := e.show(name); err != nil {
		return fmt.Errorf("%s: %w", name, err)
	}
	for _, mount := range e.mountPoints {
		if strings.HasPrefix(mount, name+"/") {
			if err := e.show(mount); err != nil {
				return fmt.Errorf("%s: %w", mount, err)
			}
		}
	}
	return nil
}

// show mounts the host's file or directory name at the same path in the stage. It masks what
// cannot be shown, or the workload would see the files that the host's mount hides.
func (e *exposer) show(name string) error {
	// Follow no links: users can mount beneath their own directories, and then replace those with links.
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	restore := actAs(e.plan.Account)
	target, err := unix.Openat2(unix.AT_FDCWD, stage+name, &how)
	source, sourceErr := unix.Openat2(unix.AT_FDCWD, name, &how)
	restore()
	defer unix.Close(source)
	if err != nil {
		return nil // The workload cannot get there either.
	}
	defer unix.Close(target)

	var from, to unix.Stat_t
	if err := unix.Fstat(target, &to); err != nil {
		return err
	}
	if sourceErr == nil && isOrdinaryFilesystem(source) && unix.Fstat(source, &from) == nil {
		switch from.Mode & unix.S_IFMT {
		case unix.S_IFREG:
			return bindOnto(source, "", target, mounts.Restrictions(false))
		case unix.S_IFDIR:
			if overlayOnto(stage+rootplan.RunDir, source, target) == nil {
				return nil
			}
		}
	}
	return maskWithEmpty(stage+rootplan.RunDir, target, isDir(to))
}

// isOrdinaryFilesystem reports whether fd is on an ordinary filesystem, and not one of the kernel's own,
// such as a chroot's /proc.
func isOrdinaryFilesystem(fd int) bool {
	var filesystem unix.Statfs_t
	return unix.Fstatfs(fd, &filesystem) == nil && !slices.Contains([]int64{
		unix.PROC_SUPER_MAGIC, unix.SYSFS_MAGIC, unix.CGROUP_SUPER_MAGIC, unix.CGROUP2_SUPER_MAGIC,
		unix.DEVPTS_SUPER_MAGIC, unix.NSFS_MAGIC, unix.AUTOFS_SUPER_MAGIC,
	}, filesystem.Type)
}

// overlayOnto mounts a read-only overlay of the directory source on target. It changes the working
// directory, and keeps an empty directory in store.
func overlayOnto(store string, source, target int) error {
	// An overlay without an upper layer needs two lower ones.
	empty := store + "/empty-dir"
	if err := create(unix.AT_FDCWD, empty, true); err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	// Layers are named by path, so enter source and name it ".", which nobody can swap for a link.
	if err := unix.Fchdir(source); err != nil {
		return err
	}
	tree, err := mounts.New("overlay", mounts.Restrictions(false), "lowerdir=.:"+empty)
	if err != nil {
		return err
	}
	defer tree.Close()
	return mounts.Attach(tree, target)
}
