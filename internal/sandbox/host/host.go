// Package host opens a supervisor's resources on the host: its records, its cgroups and its keeper.
// It runs as root.
package host

import (
	"context"
	"errors"
	"fmt"
	"log/slog"
	"math"
	"strings"
	"time"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/config"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/keeper"
	"github.com/cordon/cordon/internal/sandbox/state"
	"github.com/cordon/cordon/internal/seccomp"
)

const removeTimeout = 30 * time.Second

// Options locate a supervisor's state directory and cgroups.
type Options struct {
	// Instance names the cgroups.
	Instance string
	StateDir string
	// Cgroup is the path of the group to hold the sandboxes, or empty for the supervisor's own.
	Cgroup string
	// Transient disables the keeper and the records, so that sandboxes die with the supervisor.
	Transient bool
}

// Host holds one supervisor's resources. Set Log and Limits, and then call Open.
type Host struct {
	Log *slog.Logger
	// Limits returns the operator's per_caller limits as they stand.
	Limits func() config.Quotas

	// Records and Keeper are nil if the supervisor is transient.
	Records *state.Store
	Keeper  *keeper.Keeper
	Cgroups *cgroup.Root
	RootMap backend.RootMap
	// Filters are the seccomp programs of the gateway, of a helper, and of a program that a helper runs.
	Filters struct{ Gateway, Helper, Command seccomp.Program }
}

// Open opens the records, the cgroups and the keeper, and changes no sandbox.
func (h *Host) Open(opts Options) (err error) {
	var errs [3]error
	h.Filters.Gateway, errs[0] = seccomp.Gateway()
	h.Filters.Helper, errs[1] = seccomp.Init()
	h.Filters.Command, errs[2] = seccomp.Command()
	if err := errors.Join(errs[:]...); err != nil {
		return fmt.Errorf("assemble the seccomp filters: %w", err)
	}
	if !opts.Transient {
		if h.Records, err = state.Open(opts.StateDir); err != nil {
			return fmt.Errorf("--state-dir: %w", err)
		}
	}
	earlier, err := h.Records.Cgroup()
	if err != nil {
		h.Log.Warn("cannot read where the last supervisor's cgroups are", "dir", h.Records.Dir(), "error", err)
	}
	if h.Cgroups, err = cgroup.ReopenIn(opts.Cgroup, opts.Instance, cgroup.Group(earlier)); err != nil {
		return fmt.Errorf("cgroups: %w", err)
	}
	if opts.Transient {
		return nil
	}
	if now := state.Cgroup(h.Cgroups.Group()); now != earlier {
		if err := h.Records.SetCgroup(now); err != nil {
			h.Log.Warn("the next supervisor finds the sandboxes only if it starts in the same cgroup", "error", err)
		}
	}
	h.Keeper, err = keeper.Open(h.Records.Dir(), keeper.Options{
		Place: h.Cgroups.KeeperPlacement,
		Warn: func(err error) {
			h.Log.Warn("sandboxes outlive the supervisor only while its keeper runs", "error", err)
		},
		Replaced: func() { h.Log.Info("a new keeper has taken over") },
	})
	return err
}

// Close ends the keeper, and removes the cgroups if no sandbox is left in them.
func (h *Host) Close() error {
	h.RootMap.Close()
	// Kill the helpers that belong to no sandbox. One may be deleting a directory tree, which the
	// next supervisor finishes.
	err := h.Cgroups.Sweep(func(name string) bool { return !strings.HasPrefix(name, cgroup.HelperPrefix) })
	if h.Keeper != nil {
		err = errors.Join(err, h.Keeper.Close(), h.Cgroups.RemoveKeeper())
	}
	return errors.Join(err, h.Cgroups.Close())
}

// CgroupOwner returns the operator's limits on all of uid's processes together.
func (h *Host) CgroupOwner(uid uint32) cgroup.Owner {
	q := h.Limits()
	return cgroup.Owner{
		UID:     uid,
		Work:    cgroup.Limits{MemoryBytes: uint64(q.Memory), Pids: q.Pids},
		Helpers: cgroup.Limits{MemoryBytes: uint64(q.HelperMemory), Pids: q.HelperPids},
	}
}

// ClassifyTotal turns cgroup.ErrOverTotal into a quota error, and returns any other error
// unchanged.
func ClassifyTotal(err error) error {
	if errors.Is(err, cgroup.ErrOverTotal) {
		return errdefs.New(errdefs.QuotaExceeded, "", "%w; end some sandboxes, or ask the operator about per_caller.memory and per_caller.helper_memory", err)
	}
	return err
}

// PlaceHelper creates a cgroup for one helper, within uid's limits for helpers. It is outside every
// sandbox's groups, which may be frozen, full or gone. remove kills what is left in the cgroup and
// removes it.
func (h *Host) PlaceHelper(uid uint32, limits cgroup.Limits) (_ cgroup.Placement, remove func(), _ error) {
	return h.place(h.CgroupOwner(uid), limits)
}

// PlaceOwnHelper is PlaceHelper for a helper that counts against no caller's limits: a caller who
// is at those limits must still be able to tear a sandbox down.
func (h *Host) PlaceOwnHelper(limits cgroup.Limits) (_ cgroup.Placement, remove func(), _ error) {
	return h.place(cgroup.Owner{UID: math.MaxUint32}, limits)
}

func (h *Host) place(owner cgroup.Owner, limits cgroup.Limits) (_ cgroup.Placement, remove func(), _ error) {
	helper, err := h.Cgroups.NewHelper(owner, limits)
	if err != nil {
		return cgroup.Placement{}, nil, ClassifyTotal(err)
	}
	return helper.Placement, func() {
		ctx, cancel := context.WithTimeout(context.Background(), removeTimeout)
		defer cancel()
		if err := helper.Destroy(ctx); err != nil {
			h.Log.Error("cannot remove the cgroups of a helper; the next start will", "uid", owner.UID, "error", err)
		}
	}, nil
}
