package cgroup

import (
	"fmt"
	"path/filepath"
)

// findParent returns the group to hold an instance: the one at path, as
// /proc/PID/cgroup would show it, or this process's own if path is empty.
//
// A group apart from the supervisor's lets systemd restart the supervisor. It
// starts a service in the top group of its unit, which v2 forbids once that
// group has given controllers to its children.
func findParent(path string) (Group, mount, error) {
	if path == "" {
		return discover("")
	}
	if !filepath.IsAbs(path) {
		return Group{}, mount{}, fmt.Errorf("--cgroup: %q is not a path such as /system.slice/cordon-sandboxes.service", path)
	}
	parent, unified, err := discover(filepath.Clean(path))
	if err != nil {
		return Group{}, mount{}, err
	}
	for _, dir := range parent.Dirs() {
		if !exists(dir + "/cgroup.procs") {
			return Group{}, mount{}, fmt.Errorf("--cgroup: there is no group %s; give its path as /proc/PID/cgroup shows it", dir)
		}
	}
	// The process that keeps the unit alive is in the way.
	occupied, err := parent.Occupied()
	if occupied {
		err = explainDenial(parent.divide())
	}
	return parent, unified, err
}
