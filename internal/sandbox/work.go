package sandbox

import (
	"cmp"
	"context"
	"errors"
	"math"
	"os"
	"slices"

	"github.com/dustin/go-humanize"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/child/cow"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/sandbox/disk"
	"github.com/cordon/cordon/internal/sandbox/state"
	"github.com/cordon/cordon/internal/seccomp"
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
func (m *Manager) removeWork(dir string) error {
	if err := state.Abandon(dir); err != nil {
		return err
	}
	if err := m.disks.Remove(dir, m.removeTree); err != nil {
		return err
	}
	return state.RemoveWork(dir, m.removeTree)
}

// openWork takes over the commits and the changes that earlier supervisors have left.
func (m *Manager) openWork(stateDir string, isLive func(id string) bool) error {
	if err := errors.Join(m.openGitStore(stateDir, isLive), m.openChangeStore(stateDir, isLive)); err != nil {
		return err
	}
	if err := m.disks.ShrinkIdle(); err != nil {
		m.log.Warn("cannot free the unused room of kept work", "error", err)
	}
	if err := disk.Available(); err != nil && m.Config().Disks.Enabled {
		m.log.Warn("private git directories and change sets cannot be bounded", "error", err)
	}
	return nil
}

// restoreWork counts a work directory's disk as its owner's.
func (m *Manager) restoreWork(dir string, owner uint32, live bool) {
	if err := m.disks.Restore(dir, owner, live); err != nil {
		m.log.Error("cannot open a sandbox's disk", "dir", dir, "error", err)
	}
}

// keepWork makes an ended sandbox's work durable, and frees the room that it did not use.
func (m *Manager) keepWork(dir string) {
	if err := m.disks.Keep(dir); err != nil {
		m.log.Warn("cannot sync and shrink a sandbox's disk; the next start tries again", "dir", dir, "error", err)
	}
}

// beginWork makes a work directory for the workload to write to, and bounds it. A
// size of 0 is the operator's choice.
func (b *builder) beginWork(dir string, size int64) error {
	if err := state.BeginWork(dir); err != nil || !b.cfg.Disks.Enabled {
		return err
	}
	limits := diskLimits(b.cfg.Disks)
	err := b.manager.disks.Allot(dir, b.owner.UID, disk.Limits{Size: cmp.Or(size, limits.Size), Total: limits.Total})
	if full, ok := errors.AsType[*disk.FullError](err); ok {
		return errdefs.New(errdefs.QuotaExceeded, "", "there is no room for another git directory or change set: yours take %s, and the supervisor's state directory has %s free; "+
			"tear some sandboxes down, apply or discard what `supctl changes` lists, or ask the operator about disks.max_size_per_caller",
			humanize.IBytes(uint64(full.Held)), humanize.IBytes(uint64(full.Free))) //nolint:gosec // They are not negative.
	}
	notice, err := withoutDisks(limits, err)
	if notice != "" && !slices.Contains(b.Info().Notices, notice) {
		b.notice(notice)
	}
	return err
}

// withoutDisks turns disk.ErrUnsupported into a notice, unless the operator has
// asked for limits. Any other error stays as it is.
func withoutDisks(limits disk.Limits, err error) (notice string, _ error) {
	switch {
	case !errors.Is(err, disk.ErrUnsupported):
		return "", err
	case limits != disk.Limits{}:
		return "", errdefs.New(errdefs.HostUnsupported, "", "the operator has set the size of disks, but %w", err)
	}
	return "only the supervisor's free space bounds what is written with --cow or --git private, since " + err.Error(), nil
}

// DescribeDisks says what bounds private git directories and change sets.
func (m *Manager) DescribeDisks() (string, error) {
	disks := m.Config().Disks
	if !disks.Enabled {
		return "the operator has turned them off, so --cow and --git private can fill the state directory", nil
	}
	if err := disk.Available(); err != nil {
		return withoutDisks(diskLimits(disks), err)
	}
	return "loop devices can be had, to bound --cow and --git private", nil
}

func diskLimits(d config.Disks) disk.Limits {
	return disk.Limits{Size: int64(d.Size), Total: int64(d.MaxSizePerCaller)}
}
