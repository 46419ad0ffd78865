package cgroup

import (
	"fmt"
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/cgroups/v3"
	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"
)

// Own returns the group that this process may create groups in: the one it is
// in, or on v2 the parent if that one is called [SupervisorGroup].
func Own() (Group, error) {
	own, _, err := discover("")
	return own, err
}

// discover returns the group at path, or this process's if that is empty, and
// the mount that shows its v2 directory.
func discover(path string) (Group, *mountinfo.Info, error) {
	v1, v2, err := cgroups.ParseCgroupFileUnified("/proc/self/cgroup")
	if err != nil {
		return Group{}, nil, fmt.Errorf("%w: find this process's cgroups: %w", ErrUnsupported, err)
	}
	if path != "" {
		v2 = path
		for controller := range v1 {
			v1[controller] = path
		}
	}
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	if err != nil {
		return Group{}, nil, err
	}
	return locate(v1, v2, slices.DeleteFunc(mounts, isCovered))
}

// locate turns the paths of /proc/self/cgroup into directories.
func locate(v1 map[string]string, v2 string, mounts []*mountinfo.Info) (Group, *mountinfo.Info, error) {
	unified, unifiedMount, ok := resolve(mounts, "", v2)
	if !ok {
		return Group{}, nil, fmt.Errorf("%w: no cgroup2 mount shows this process's group %q; "+
			"mount one (mount -t cgroup2 none DIR), or boot with systemd.unified_cgroup_hierarchy=1", ErrUnsupported, v2)
	}
	if filepath.Base(unified) == SupervisorGroup && unified != unifiedMount.Mountpoint {
		unified = filepath.Dir(unified)
	}
	dirs := map[string]string{}
	for _, controller := range []string{"memory", "pids", "cpu"} {
		dirs[controller] = unified
		if path, onV1 := v1[controller]; onV1 {
			if dirs[controller], _, ok = resolve(mounts, controller, path); !ok {
				return Group{}, nil, fmt.Errorf("%w: no mount of the v1 %s hierarchy shows this process's group %q; "+
					"mount it under /sys/fs/cgroup", ErrUnsupported, controller, path)
			}
		}
	}
	own := Group{Unified: unified, Memory: dirs["memory"], Pids: dirs["pids"], CPU: dirs["cpu"]}
	if own.Memory == own.Pids && !own.memoryOnV2() {
		// Refused forks would be counted per command, and vanish with its group.
		return Group{}, nil, fmt.Errorf("%w: the v1 memory and pids controllers share a hierarchy; "+
			"mount them apart, or use cgroup v2", ErrUnsupported)
	}
	return own, unifiedMount, nil
}

// resolve finds the directory of the group path, in the v1 hierarchy of
// controller or, if that is empty, in the v2 tree. It prefers a writable mount.
func resolve(mounts []*mountinfo.Info, controller, path string) (dir string, found *mountinfo.Info, ok bool) {
	for _, m := range mounts {
		if v2 := m.FSType == "cgroup2"; v2 != (controller == "") || !v2 && !hasOption(m.VFSOptions, controller) {
			continue
		}
		// In a container the mount often shows only a subtree. Both paths are
		// relative to the cgroup namespace, and use ".." for what is outside it.
		rest, beneath := strings.CutPrefix(path+"/", strings.TrimSuffix(m.Root, "/")+"/")
		if path == "" || !beneath || strings.HasPrefix(rest, "../") {
			continue
		}
		if !ok || hasOption(found.Options, "ro") && !hasOption(m.Options, "ro") {
			dir, found, ok = filepath.Join(m.Mountpoint, rest), m, true
		}
	}
	return dir, found, ok
}

func hasOption(options, option string) bool {
	return slices.Contains(strings.Split(options, ","), option)
}

// isCovered reports whether a later mount hides m, so that its mount point leads
// to some other group.
func isCovered(m *mountinfo.Info) bool {
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, m.Mountpoint, unix.AT_NO_AUTOMOUNT, unix.STATX_MNT_ID, &stat)
	return err != nil || stat.Mnt_id != uint64(m.ID) //nolint:gosec // Mount ids are positive.
}

// findParent returns the group to hold an instance: the one at path, as
// /proc/PID/cgroup would show it, or this process's own if path is empty.
//
// Keeping the sandboxes in a separate group lets systemd restart the supervisor: systemd starts a
// service in the top group of its unit, which v2 forbids once that group has given controllers to
// its children.
func findParent(path string) (Group, *mountinfo.Info, error) {
	if path == "" {
		return discover("")
	}
	if !filepath.IsAbs(path) {
		return Group{}, nil, fmt.Errorf("--cgroup: %q is not a path such as /system.slice/cordon-sandboxes.service", path)
	}
	parent, unified, err := discover(filepath.Clean(path))
	if err != nil {
		return Group{}, nil, err
	}
	for _, dir := range parent.Dirs() {
		if !exists(dir + "/cgroup.procs") {
			return Group{}, nil, fmt.Errorf("--cgroup: there is no group %s; give its path as /proc/PID/cgroup shows it", dir)
		}
	}
	// The process that keeps the systemd unit alive must move into a child group.
	occupied, err := parent.Occupied()
	if occupied {
		err = explainDenial(parent.evacuate())
	}
	return parent, unified, err
}
