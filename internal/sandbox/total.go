package sandbox

import "github.com/cordon/cordon/internal/cgroup"

// TotalUsage returns the time and memory of every sandbox together.
func (m *Manager) TotalUsage() (cgroup.Usage, error) { return m.cgroups.Usage() }
