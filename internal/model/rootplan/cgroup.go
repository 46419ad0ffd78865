package rootplan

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
