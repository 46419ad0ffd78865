package rootplan

import "strings"

// CgroupDir is where a sandbox reads its limits.
const CgroupDir = "/sys/fs/cgroup"

// Cgroup is one of the host's cgroup hierarchies.
type Cgroup struct {
	// Name is its directory in CgroupDir. It is empty if cgroup v2 is the only one.
	Name string
	// Source is its mount point on the host.
	Source string
	// Group is the path from Source to the group of the sandbox's commands, or empty if they have none there.
	Group string
}

// Stub returns the first name in Group. Where cgroup v2 is alone, the sandbox's group has an
// empty child of that name, as a mount point.
func (c Cgroup) Stub() string {
	first, _, _ := strings.Cut(c.Group, "/")
	return first
}
