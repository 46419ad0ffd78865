package cgroup

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"github.com/containerd/cgroups/v3"
	"golang.org/x/sys/unix"
)

// Own returns the group that this process may create groups in: the one it is
// in, or on v2 the parent if that one is called [SupervisorGroup].
func Own() (Group, error) {
	own, _, err := discover("")
	return own, err
}

// discover returns the group at path, or this process's if that is empty, and
// the mount that shows its v2 side.
func discover(path string) (Group, mount, error) {
	v1, v2, err := cgroups.ParseCgroupFileUnified("/proc/self/cgroup")
	if err != nil {
		return Group{}, mount{}, fmt.Errorf("%w: find this process's cgroups: %w", ErrUnsupported, err)
	}
	if path != "" {
		v2 = path
		for controller := range v1 {
			v1[controller] = path
		}
	}
	mountinfo, err := os.ReadFile("/proc/self/mountinfo")
	if err != nil {
		return Group{}, mount{}, err
	}
	return locate(v1, v2, slices.DeleteFunc(parseMounts(string(mountinfo)), mount.covered))
}

// locate turns the paths of /proc/self/cgroup into directories.
func locate(v1 map[string]string, v2 string, mounts []mount) (Group, mount, error) {
	unified, unifiedMount, ok := resolve(mounts, "", v2)
	if !ok {
		return Group{}, mount{}, fmt.Errorf("%w: no cgroup2 mount shows this process's group %q; "+
			"mount one (mount -t cgroup2 none DIR), or boot with systemd.unified_cgroup_hierarchy=1", ErrUnsupported, v2)
	}
	if filepath.Base(unified) == SupervisorGroup && unified != unifiedMount.point {
		unified = filepath.Dir(unified)
	}
	dirs := map[string]string{}
	for _, controller := range []string{"memory", "pids", "cpu"} {
		dirs[controller] = unified
		if path, onV1 := v1[controller]; onV1 {
			if dirs[controller], _, ok = resolve(mounts, controller, path); !ok {
				return Group{}, mount{}, fmt.Errorf("%w: no mount of the v1 %s hierarchy shows this process's group %q; "+
					"mount it under /sys/fs/cgroup", ErrUnsupported, controller, path)
			}
		}
	}
	own := Group{Unified: unified, Memory: dirs["memory"], Pids: dirs["pids"], CPU: dirs["cpu"]}
	if own.Memory == own.Pids && !own.memoryOnV2() {
		// Refused forks would be counted per command, and vanish with its group.
		return Group{}, mount{}, fmt.Errorf("%w: the v1 memory and pids controllers share a hierarchy; "+
			"mount them apart, or use cgroup v2", ErrUnsupported)
	}
	return own, unifiedMount, nil
}

// resolve finds the directory of the group path, in the v1 hierarchy of
// controller or, if that is empty, in the v2 tree. It prefers a writable mount.
func resolve(mounts []mount, controller, path string) (dir string, found mount, ok bool) {
	for _, m := range mounts {
		if m.v2 != (controller == "") || !m.v2 && !slices.Contains(m.options, controller) {
			continue
		}
		// In a container the mount often shows only a subtree. Both paths are
		// relative to the cgroup namespace, and use ".." for what is outside it.
		rest, beneath := strings.CutPrefix(path+"/", strings.TrimSuffix(m.root, "/")+"/")
		if path == "" || !beneath || strings.HasPrefix(rest, "../") {
			continue
		}
		if !ok || found.readOnly && !m.readOnly {
			dir, found, ok = filepath.Join(m.point, rest), m, true
		}
	}
	return dir, found, ok
}

// mount is a cgroup line of /proc/self/mountinfo.
type mount struct {
	id           uint64
	root, point  string
	v2, readOnly bool
	options      []string // of the hierarchy; on v1 they include its controllers
}

func parseMounts(mountinfo string) []mount {
	unescape := strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`)
	var mounts []mount
	for line := range strings.SplitSeq(mountinfo, "\n") {
		before, after, _ := strings.Cut(line, " - ")
		head, tail := strings.Split(before, " "), strings.Split(after, " ")
		if len(head) < 6 || len(tail) < 3 || tail[0] != "cgroup" && tail[0] != "cgroup2" {
			continue
		}
		id, err := strconv.ParseUint(head[0], 10, 64)
		if err != nil {
			continue
		}
		mounts = append(mounts, mount{
			id:       id,
			root:     unescape.Replace(head[3]),
			point:    unescape.Replace(head[4]),
			v2:       tail[0] == "cgroup2",
			readOnly: slices.Contains(strings.Split(head[5], ","), "ro"),
			options:  strings.Split(tail[2], ","),
		})
	}
	return mounts
}

// covered reports whether a later mount hides m, so that its mount point leads
// to some other group.
func (m mount) covered() bool {
	var stat unix.Statx_t
	err := unix.Statx(unix.AT_FDCWD, m.point, unix.AT_NO_AUTOMOUNT, unix.STATX_MNT_ID, &stat)
	return err != nil || stat.Mnt_id != m.id
}
