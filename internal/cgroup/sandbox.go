package cgroup

import (
	"context"
	"errors"
	"fmt"
	"io/fs"
	"sync"

	"github.com/cordon/cordon/internal/model/rootplan"
)

// The limits of an init, which serves at most one caller's commands.
const (
	initMemory = 1 << 30
	initPids   = 4096
)

// Sandbox is the groups of one sandbox.
type Sandbox struct {
	features
	// group holds init. work and helpers are beneath the owner's groups.
	group, work, helpers    Group
	ownerWork, ownerHelpers ownerGroup
	initUID                 int
	hierarchies             []rootplan.Cgroup

	freezer   chan struct{} // held by Freeze or Thaw; a channel, so that the wait can be cancelled
	gatewayMu sync.Mutex    // held while the gateway's group is replaced; taken before mu

	// mu is held while groups are created, so that none appears after Kill, and
	// never while waiting for a process.
	mu           sync.Mutex
	killed       bool
	destroyed    bool
	hasWork      bool    // this supervisor has created the work group
	leafLimits   *Limits // nil until the first leaf
	hasHelpers   bool    // the helpers group has been built
	lastLeaf     uint64
	leaves       map[*Leaf]struct{} // those whose memory group exists
	lingering    []*Leaf            // released while in use, least recently tried first
	pastOOMKills uint64             // of removed leaves, if localOOMKills
}

// sandbox names the groups of a sandbox, and creates nothing.
func (r *Root) sandbox(owner Owner, id string, initUID int) *Sandbox {
	work, helpers := r.ownerGroup(owner.UID, "work", owner.Work), r.ownerGroup(owner.UID, "helpers", owner.Helpers)
	return &Sandbox{
		features:     r.features,
		group:        r.group.Child(id),
		work:         work.group.Child(id),
		helpers:      helpers.group.Child(id),
		ownerWork:    work,
		ownerHelpers: helpers,
		initUID:      initUID,
		hierarchies:  r.hierarchies,
		freezer:      make(chan struct{}, 1),
		leaves:       map[*Leaf]struct{}{},
	}
}

// Limit sets the limits that the commands share, and creates their group unless View has.
func (s *Sandbox) Limit(limits Limits) error {
	if err := s.check(limits); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	if err := s.createWork(); err != nil {
		return err
	}
	var ofLeaves []string
	if s.work.memoryOnV2() {
		ofLeaves = append(ofLeaves, "memory")
	}
	if s.work.cpuOnV2() && limits.CPUs != 0 {
		ofLeaves = append(ofLeaves, "cpu")
	}
	if err := s.work.enable(ofLeaves...); err != nil {
		return err
	}
	return s.apply(s.work, limits)
}

// createWork makes the commands' group on first use. The caller holds mu.
func (s *Sandbox) createWork() (err error) {
	if s.killed {
		return ErrKilled
	}
	if !s.hasWork {
		err = s.ownerWork.add(s.features, s.work)
		s.hasWork = err == nil
	}
	return err
}

// InitPlacement returns the Placement for the sandbox's init, which has limits of its own and does
// not count against the owner's.
//
// Init must not get a cgroup namespace rooted there: where the v2 tree is
// mounted with nsdelegate, as systemd does, it could not reach the leaves.
func (s *Sandbox) InitPlacement() (Placement, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.killed {
		return Placement{}, ErrKilled
	}
	return openPlacement(initDir(s.group), s.group.V1())
}

// HelperPlacement returns the Placement for the sandbox's short-lived helpers.
func (s *Sandbox) HelperPlacement() (Placement, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.killed {
		return Placement{}, ErrKilled
	}
	if err := s.buildHelpers(); err != nil {
		return Placement{}, err
	}
	if err := s.ownerHelpers.checkRoom(); err != nil {
		return Placement{}, err
	}
	jobs := s.helpers.Child("jobs")
	if err := jobs.create(); err != nil && !errors.Is(err, fs.ErrExist) {
		return Placement{}, err
	}
	return openPlacement(jobs.Unified, jobs.V1())
}

// buildHelpers makes the helpers group on first use. The caller holds mu.
func (s *Sandbox) buildHelpers() error {
	if s.hasHelpers {
		return nil
	}
	if err := s.ownerHelpers.add(s.features, s.helpers); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	err := s.helpers.enable(s.helpers.V2Controllers()...)
	s.hasHelpers = err == nil
	return err
}

// GatewayPlacement returns a new group for the sandbox's gateway. It first kills
// what is left of an earlier gateway and removes that one's group, since on some
// kernels a group that was once killed kills whatever is cloned into it.
func (s *Sandbox) GatewayPlacement(limits Limits) (Placement, error) {
	if err := s.check(limits); err != nil {
		return Placement{}, err
	}
	s.gatewayMu.Lock()
	defer s.gatewayMu.Unlock()
	// A destroyed sandbox's id, and so its group's path, may have been reused.
	if s.isDestroyed() {
		return Placement{}, ErrKilled
	}
	gateway := s.helpers.Child("gateway")
	ctx, cancel := context.WithTimeout(context.Background(), reapTimeout)
	defer cancel()
	if err := gateway.Destroy(ctx); err != nil {
		return Placement{}, fmt.Errorf("remove the previous gateway: %w", err)
	}

	s.mu.Lock()
	defer s.mu.Unlock()
	if s.killed {
		return Placement{}, ErrKilled
	}
	if err := s.buildHelpers(); err != nil {
		return Placement{}, err
	}
	if err := gateway.create(); err != nil {
		return Placement{}, err
	}
	if err := s.apply(gateway, limits); err != nil {
		return Placement{}, errors.Join(err, gateway.remove())
	}
	p, err := openPlacement(gateway.Unified, gateway.V1())
	if err != nil {
		return Placement{}, errors.Join(err, gateway.remove())
	}
	return p, nil
}

// Limits reads the limits of the sandbox's commands back from the kernel. A
// memory limit that swap could exceed without bound reads as none.
func (s *Sandbox) Limits() (Limits, error) {
	return s.limits(s.work)
}

// Freeze stops every command and waits until all have stopped. If ctx ends
// first, they are resumed. Init and the gateway keep running, and a command
// started meanwhile stops before its exec.
func (s *Sandbox) Freeze(ctx context.Context) error {
	return s.setFrozen(ctx, 1)
}

// Thaw resumes the commands.
func (s *Sandbox) Thaw(ctx context.Context) error {
	return s.setFrozen(ctx, 0)
}

func (s *Sandbox) setFrozen(ctx context.Context, frozen uint64) error {
	select {
	case s.freezer <- struct{}{}:
		defer func() { <-s.freezer }()
	case <-ctx.Done():
		return ctx.Err()
	}
	if s.isDestroyed() {
		return ErrKilled
	}
	file := s.work.Unified + "/cgroup.freeze"
	if err := write(file, fmt.Sprint(frozen)); err != nil {
		return err
	}
	err := await(ctx, s.work.Unified, "frozen", frozen)
	if err != nil && frozen == 1 {
		err = errors.Join(err, write(file, "0"))
	}
	return err
}

// Kill ends every process of the sandbox, init and the gateway too, and waits until none is left.
// Usage can still be read, but no new process can be started.
func (s *Sandbox) Kill(ctx context.Context) error {
	if !s.markKilled() {
		return nil
	}
	return errors.Join(kill(ctx, s.group.Unified), kill(ctx, s.work.Unified), kill(ctx, s.helpers.Unified))
}

// Destroy kills the sandbox and removes its groups. It can be repeated, after a
// success or a failure.
func (s *Sandbox) Destroy(ctx context.Context) error {
	if !s.markKilled() {
		return nil
	}
	// Init is killed first, so that it starts nothing more. Its group is removed last, since
	// that group reserves the sandbox's id.
	if err := errors.Join(kill(ctx, s.group.Unified), s.work.Destroy(ctx), s.helpers.Destroy(ctx)); err != nil {
		return err
	}
	if err := errors.Join(s.ownerWork.prune(), s.ownerHelpers.prune(), s.group.Destroy(ctx)); err != nil {
		return err
	}
	s.mu.Lock()
	defer s.mu.Unlock()
	s.destroyed, s.leaves, s.lingering = true, nil, nil
	return nil
}

// markKilled refuses further placements, and reports whether the groups remain.
func (s *Sandbox) markKilled() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.killed = true
	return !s.destroyed
}

func (s *Sandbox) isDestroyed() bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	return s.destroyed
}
