package sandbox

import (
	"context"
	"math"
	"os"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/cow"
	"github.com/cordon/cordon/internal/seccomp"
	"github.com/cordon/cordon/internal/state"
)

// The bounds of a helper that deletes a tree.
const (
	removerMemory = 128 << 20
	removerPids   = 32
)

// removeTree deletes what a workload wrote. It is not a caller's to cancel, or
// they could leave files that no quota counts. The helper is in no caller's total:
// one that has used that up must still be able to tear down.
func (m *Manager) removeTree(path string) error {
	filter, err := seccomp.Remover()
	if err != nil {
		return err
	}
	return cow.RemoveTree(context.Background(), path, cow.Remover{UID: WorkloadID, Filter: filter, Place: func() (*os.File, []*os.File, func(), error) {
		// No caller has this uid.
		placement, remove, err := m.placeUnder(cgroup.Owner{UID: math.MaxUint32}, cgroup.Limits{MemoryBytes: removerMemory, Pids: removerPids})
		return placement.Dir, placement.Tasks, remove, err
	}})
}

// removeWork deletes a git directory or a change set that nothing writes to any more.
func (m *Manager) removeWork(dir string) error { return state.RemoveWork(dir, m.removeTree) }
