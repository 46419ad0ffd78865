package cgroup

import (
	"path/filepath"
	"slices"
	"strings"

	"github.com/containerd/cgroups/v3"
	"github.com/moby/sys/mountinfo"

	"github.com/cordon/cordon/internal/model/rootplan"
)

// findHierarchies lists the hierarchies in which runtimes look for their limits, given the
// instance's group. Group is the instance's in each that has it.
func findHierarchies(instance Group) ([]rootplan.Cgroup, error) {
	v1, _, err := cgroups.ParseCgroupFileUnified("/proc/self/cgroup")
	if err != nil {
		return nil, err
	}
	mounts, err := mountinfo.GetMounts(mountinfo.FSTypeFilter("cgroup", "cgroup2"))
	if err != nil {
		return nil, err
	}
	mounts = slices.DeleteFunc(mounts, isCovered)
	var found []rootplan.Cgroup
	add := func(h rootplan.Cgroup) {
		if !slices.ContainsFunc(found, func(other rootplan.Cgroup) bool { return other.Source == h.Source }) {
			found = append(found, h)
		}
	}
	for _, c := range []struct{ name, dir string }{{"memory", instance.Memory}, {"cpu", instance.CPU}, {"pids", instance.Pids}} {
		if len(instance.V1()) == 0 {
			c.name = ""
		} else if c.dir == instance.Unified {
			c.name = "unified"
		}
		for _, m := range mounts {
			if group, ok := strings.CutPrefix(c.dir, m.Mountpoint+"/"); ok {
				add(rootplan.Cgroup{Name: c.name, Source: m.Mountpoint, Group: group})
			}
		}
	}
	// On v1 the JVM ignores every limit unless the first two are mounted as well, and runc insists on the third.
	for _, name := range []string{"cpuacct", "cpuset", "devices"} {
		if _, m, ok := resolve(mounts, name, v1[name]); ok && len(instance.V1()) > 0 {
			add(rootplan.Cgroup{Name: name, Source: m.Mountpoint})
		}
	}
	return found, nil
}

// Hierarchies returns the part of every sandbox's View that a spare can mount.
func (r *Root) Hierarchies() []rootplan.Cgroup { return r.hierarchies }

// View creates the group whose limits the commands share, and returns where it is in each
// hierarchy. Call it once.
func (s *Sandbox) View() ([]rootplan.Cgroup, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.createWork(); err != nil {
		return nil, err
	}
	view := slices.Clone(s.hierarchies)
	owner, id := filepath.Base(s.ownerWork.group.Unified), filepath.Base(s.work.Unified)
	for i, h := range view {
		if h.Group != "" {
			view[i].Group = filepath.Join(h.Group, owner, id)
		}
		if h.Name == "" {
			if err := mkdir(s.work.Unified+"/"+h.Stub(), 0o755); err != nil {
				return nil, err
			}
		}
	}
	return view, nil
}

// repeatLimits writes the sandbox's memory and CPU limits on a leaf. They restrict nothing
// further, but most runtimes read only their own group's. The caller holds mu.
func (s *Sandbox) repeatLimits(leaf Group) error {
	if s.leafLimits == nil {
		limits, err := s.limits(s.work)
		if err != nil {
			return err
		}
		// On v1, commands are in the sandbox's own CPU group.
		if limits.Pids = 0; !exists(leaf.Unified + "/cpu.max") {
			limits.CPUs = 0
		}
		s.leafLimits = &limits
	}
	return s.apply(leaf, *s.leafLimits)
}
