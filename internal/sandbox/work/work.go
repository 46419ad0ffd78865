// Package work makes, bounds and removes work directories: the places in the state
// directory where a sandbox's commits or changes are kept. It runs in the supervisor, as root.
package work

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"log/slog"

	"github.com/dustin/go-humanize"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/advice"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/reexec"
	"github.com/cordon/cordon/internal/sandbox/changes"
	"github.com/cordon/cordon/internal/sandbox/disk"
	"github.com/cordon/cordon/internal/sandbox/state"
)

// The bounds of a helper that deletes a tree.
const (
	removerMemory = 128 << 20
	removerPids   = 32
)

// The settings that need a work directory, as advice names them.
var (
	CopyOnWrite = advice.Field("workspace.copy_on_write", "")
	PrivateGit  = advice.Field("workspace.git", "private")
)

// Dirs is all the work directories of one supervisor.
type Dirs struct {
	Log *slog.Logger
	// Place makes the cgroups for a helper that deletes a tree.
	Place func(cgroup.Limits) (_ cgroup.Placement, remove func(), _ error)
	// Disks has the images of the directories.
	Disks disk.Pool
}

// GitLimits returns the limits for a sandbox's git directories. With sync they hold only the commits and fetches
// of one run, and reserving room takes a launch about a millisecond for each GiB.
func GitLimits(mode spec.GitMode) disk.Limits {
	if mode == spec.GitSync {
		return disk.Limits{Enough: 4 << 30}
	}
	return disk.Limits{}
}

// Begin makes a directory for a workload to write to, on a disk of bounded size. What
// limits leaves at 0 is the operator's choice. The notice says if there is no such bound.
func (d *Dirs) Begin(dir string, owner uint32, cfg config.Disks, limits disk.Limits) (notice advice.Message, _ error) {
	if err := state.BeginWork(dir); err != nil || !cfg.Enabled {
		return notice, err
	}
	limits.Size, limits.Total = cmp.Or(limits.Size, int64(cfg.Size)), int64(cfg.MaxSizePerCaller) //nolint:gosec // The config bounds them.
	err := d.Disks.Allot(dir, owner, limits)
	return withoutDisks(cfg, explainFull(err))
}

// Reopen lets a kept sandbox that starts again write to a directory that it has left.
func (d *Dirs) Reopen(dir string, owner uint32, cfg config.Disks) error {
	return explainFull(d.Disks.Reopen(dir, owner, int64(cfg.MaxSizePerCaller))) //nolint:gosec // The config bounds it.
}

func explainFull(err error) error {
	if full, ok := errors.AsType[*disk.FullError](err); ok {
		return errdefs.New(errdefs.QuotaExceeded, "", "there is no room for another git directory or change set: yours take %s, and the supervisor's state directory has %s free; "+
			"tear some sandboxes down, apply or discard what %w lists, or ask the operator about disks.max_size_per_caller",
			humanize.IBytes(uint64(full.Held)), humanize.IBytes(uint64(full.Free)), advice.Call("ListChangeSets", "")) //nolint:gosec // They are not negative.
	}
	return err
}

// Restore counts the disk of a directory that an earlier supervisor made as its owner's.
func (d *Dirs) Restore(dir string, owner uint32, live bool) {
	if err := d.Disks.Restore(dir, owner, live); err != nil {
		d.Log.Error("cannot open a sandbox's disk", "dir", dir, "error", err)
	}
}

// Tidy follows the last Restore. It frees the unused room of the work of ended sandboxes.
func (d *Dirs) Tidy(cfg config.Disks) {
	if err := d.Disks.ShrinkIdle(); err != nil {
		d.Log.Warn("cannot free the unused room of kept work", "error", err)
	}
	if err := disk.Available(); err != nil && cfg.Enabled {
		d.Log.Warn("private git directories and change sets cannot be bounded", "error", err)
	}
}

// Keep makes an ended sandbox's work durable, and frees the room that it did not use.
func (d *Dirs) Keep(dir string) {
	if err := d.Disks.Keep(dir); err != nil {
		d.Log.Warn("cannot sync and shrink a sandbox's disk; the next start tries again", "dir", dir, "error", err)
	}
}

// Remove deletes a directory that nothing writes to any more.
func (d *Dirs) Remove(dir string) error {
	if err := state.Abandon(dir); err != nil {
		return err
	}
	if err := d.Disks.Remove(dir, d.RemoveTree); err != nil {
		return err
	}
	return state.RemoveWork(dir, d.RemoveTree)
}

// RemoveTree deletes what a workload wrote. A caller cannot cancel it, or it could
// leave files that no quota counts.
func (d *Dirs) RemoveTree(path string) error {
	return changes.RemoveTree(context.Background(), path, func() (reexec.Cgroup, func(), error) {
		placement, remove, err := d.Place(cgroup.Limits{MemoryBytes: removerMemory, Pids: removerPids})
		return reexec.Cgroup(placement), remove, err
	})
}

// Describe says what bounds work directories on this host.
func Describe(cfg config.Disks) (string, error) {
	if !cfg.Enabled {
		return fmt.Sprintf("the operator has turned them off, so %v and %v can fill the state directory", CopyOnWrite, PrivateGit), nil
	}
	if err := disk.Available(); err != nil {
		notice, err := withoutDisks(cfg, err)
		return notice.Text, err
	}
	return fmt.Sprintf("loop devices can be had, to bound %v and %v", CopyOnWrite, PrivateGit), nil
}

// withoutDisks turns disk.ErrUnsupported into a notice, unless the operator has
// asked for limits. Any other error stays as it is.
func withoutDisks(cfg config.Disks, err error) (notice advice.Message, _ error) {
	switch {
	case !errors.Is(err, disk.ErrUnsupported):
		return notice, err
	case cfg.Size != 0 || cfg.MaxSizePerCaller != 0:
		return notice, errdefs.New(errdefs.HostUnsupported, "", "the operator has set the size of disks, but %w", err)
	}
	return advice.Sprintf("only the supervisor's free space bounds what is written with %w or %w, since %w", CopyOnWrite, PrivateGit, err), nil
}
