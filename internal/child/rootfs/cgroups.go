package rootfs

import (
	"errors"
	"fmt"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/mounts"
)

// A runtime finds its limits by appending its path in /proc/self/cgroup to a mount point that
// /proc/self/mountinfo gives for the hierarchy. A sandbox has no cgroup namespace to shorten that
// path (see cgroup.Sandbox.InitPlacement), and the JVM cannot use a mount of part of a hierarchy.
// So each hierarchy is mounted whole, for the mount table's sake, and then covered with a tree
// in which only the sandbox's own group is at its path.

// mountHierarchies mounts the hierarchies. No workload may run before showOwnCgroups has covered them.
func mountHierarchies(hierarchies []rootplan.Cgroup) error {
	for _, h := range hierarchies {
		target := path.Join(stage, rootplan.CgroupDir, h.Name)
		if err := os.MkdirAll(target, 0o755); err != nil {
			return err
		}
		if err := bind(h.Source, target, mounts.Restrictions(false)); err != nil {
			return fmt.Errorf("%s: %w", h.Source, err)
		}
	}
	return nil
}

// showOwnCgroups covers the hierarchies, and shows the sandbox's group in each, read-only.
func showOwnCgroups(hierarchies []rootplan.Cgroup) error {
	if len(hierarchies) == 0 {
		return nil
	}
	groups := make([]*os.File, len(hierarchies))
	defer ipc.CloseAll(groups)
	for i, h := range hierarchies {
		if h.Group == "" {
			continue
		}
		var err error
		if groups[i], err = mounts.CloneOne(unix.AT_FDCWD, path.Join(rootplan.CgroupDir, h.Name, h.Group), mounts.Restrictions(false)); err != nil {
			return err
		}
	}
	if hierarchies[0].Name == "" {
		return showUnified(hierarchies[0], groups[0])
	}
	return fillReadOnlyTmpfs(rootplan.CgroupDir, func() (err error) {
		for i, h := range hierarchies {
			err = errors.Join(err, showGroup(h, groups[i]))
		}
		return err
	})
}

// showUnified puts the group itself at the top, since programs tell cgroup v2 by the type of
// the filesystem there. The group's full path is a link back to the top.
func showUnified(h rootplan.Cgroup, group *os.File) error {
	if err := attachAt(group, rootplan.CgroupDir); err != nil {
		return err
	}
	return fillReadOnlyTmpfs(path.Join(rootplan.CgroupDir, h.Stub()), func() error {
		link := path.Join(rootplan.CgroupDir, h.Group)
		return errors.Join(os.MkdirAll(path.Dir(link), 0o755), os.Symlink(rootplan.CgroupDir, link))
	})
}

func fillReadOnlyTmpfs(dir string, fill func() error) error {
	if err := unix.Mount("cordon", dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "mode=755"); err != nil {
		return err
	}
	if err := fill(); err != nil {
		return err
	}
	return os.NewSyscallError("mount_setattr", unix.MountSetattr(unix.AT_FDCWD, dir, 0, &unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}))
}

func attachAt(tree *os.File, target string) error {
	return os.NewSyscallError("move_mount", unix.MoveMount(int(tree.Fd()), "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH))
}

// showGroup makes a hierarchy's directory, and attaches group in it unless that is nil.
func showGroup(h rootplan.Cgroup, group *os.File) error {
	top := path.Join(rootplan.CgroupDir, h.Name)
	if err := os.MkdirAll(path.Join(top, h.Group), 0o755); err != nil || group == nil {
		return err
	}
	err := attachAt(group, path.Join(top, h.Group))
	for _, name := range topFiles(h.Name) {
		err = errors.Join(err, os.Symlink(path.Join(h.Group, name), path.Join(top, name)))
	}
	return err
}

// topFiles are the files that scripts read at the top of a v1 hierarchy, where a container has its own group.
func topFiles(hierarchy string) []string {
	switch hierarchy {
	case "memory":
		return []string{"memory.limit_in_bytes", "memory.usage_in_bytes", "memory.max_usage_in_bytes", "memory.stat"}
	case "cpu":
		return []string{"cpu.cfs_quota_us", "cpu.cfs_period_us", "cpu.stat"}
	case "pids":
		return []string{"pids.max", "pids.current"}
	}
	return nil
}
