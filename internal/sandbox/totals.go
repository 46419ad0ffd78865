package sandbox

import (
	"context"
	"errors"
	"fmt"

	"github.com/dustin/go-humanize"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/errdefs"
)

// cgroupOwner returns what the operator lets uid's processes use in all.
func (m *Manager) cgroupOwner(uid uint32) cgroup.Owner {
	q := m.Config().PerCaller
	return cgroup.Owner{
		UID:     uid,
		Work:    cgroup.Limits{MemoryBytes: uint64(q.Memory), Pids: q.Pids},
		Helpers: cgroup.Limits{MemoryBytes: uint64(q.HelperMemory), Pids: q.HelperPids},
	}
}

// classifyTotal makes a quota error of cgroup.ErrOverTotal.
func classifyTotal(err error) error {
	if errors.Is(err, cgroup.ErrOverTotal) {
		return errdefs.New(errdefs.QuotaExceeded, "", "%w; end some sandboxes, or ask the operator about per_caller.memory and per_caller.helper_memory", err)
	}
	return err
}

// placeHelper returns a place among uid's helpers, apart from any sandbox, whose
// own groups may be frozen, full or gone. remove ends whatever is left in it.
func (m *Manager) placeHelper(uid uint32, limits cgroup.Limits) (_ cgroup.Placement, remove func(), _ error) {
	return m.placeUnder(m.cgroupOwner(uid), limits)
}

func (m *Manager) placeUnder(owner cgroup.Owner, limits cgroup.Limits) (_ cgroup.Placement, remove func(), _ error) {
	helper, err := m.cgroups.NewHelper(owner, limits)
	if err != nil {
		return cgroup.Placement{}, nil, classifyTotal(err)
	}
	return helper.Placement, func() {
		ctx, cancel := context.WithTimeout(context.Background(), undoTimeout)
		defer cancel()
		if err := helper.Destroy(ctx); err != nil {
			m.log.Error("cannot remove the cgroups of a helper; the next start will", "uid", owner.UID, "error", err)
		}
	}, nil
}

// blamePidTotal corrects a result whose forks were refused by a limit above the
// sandbox's, which some kernels count as the sandbox's own refusals.
func (s *Sandbox) blamePidTotal(r *Result) {
	r.Usage.PidLimitHits = 0
	if r.Outcome == Exited && r.ExitCode != 0 || r.Outcome == StartFailed {
		r.Message = fmt.Sprintf("cannot fork: its owner's sandboxes have reached per_caller.pids, %d, or the supervisor's own cgroup is at its limit",
			s.manager.Config().PerCaller.Pids)
	}
}

// outOfMemory says which limit the kernel killed a command for.
func (s *Sandbox) outOfMemory() string {
	own := s.spec.Limits.MemoryBytes
	// The kernel charges in batches, so a peak can fall a little short of its limit.
	if usage, err := s.cgroup.Usage(); err == nil && usage.PeakMemoryBytes < own-own/8 {
		total := uint64(s.manager.Config().PerCaller.Memory)
		return "out of memory: either the host is, or its owner's sandboxes have reached per_caller.memory, " + humanize.IBytes(total)
	}
	return "out of memory: the sandbox's limit is " + humanize.IBytes(own)
}
