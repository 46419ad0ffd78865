package cgroup

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"slices"
	"strconv"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/errdefs"
)

// Owner is a caller, and what all its sandboxes may use together.
type Owner struct {
	UID uint32
	// Work bounds its commands. Helpers bounds its gateways and helpers separately, so that results
	// can be fetched when the commands have used everything up.
	Work, Helpers Limits
}

// ErrOverTotal means that an owner already uses more memory than its lowered limit allows.
var ErrOverTotal = errors.New("the caller uses more memory than its total, which has been lowered")

// ownerGroup limits all of one owner's commands, or all of its helpers. It exists for
// as long as it has a child.
type ownerGroup struct {
	*ownerGroups
	group  Group
	limits Limits
}

// ownerGroups is the state that a Root's owner groups share.
type ownerGroups struct {
	// mu keeps an owner group from being removed between its creation and its child's.
	mu sync.Mutex
	// applied has the limits that were last written, by v2 directory.
	applied map[string]Limits
}

// ownerGroup names the group of a kind for uid. The name has a dot, which no sandbox's id has.
func (r *Root) ownerGroup(uid uint32, kind string, limits Limits) ownerGroup {
	return ownerGroup{&r.owners, r.group.Child(fmt.Sprintf("%d.%s", uid, kind)), limits}
}

// add creates child, a group directly beneath t.
func (t ownerGroup) add(f features, child Group) error {
	t.mu.Lock()
	defer t.mu.Unlock()
	err := t.ensure(f)
	if err == nil {
		err = child.create()
	}
	if err != nil {
		return errors.Join(err, t.pruneLocked())
	}
	return nil
}

// ensure creates the group and writes its limits, unless that has been done. The caller holds mu.
func (t ownerGroup) ensure(f features) error {
	if applied, ok := t.applied[t.group.Unified]; ok && applied == t.limits {
		return nil
	}
	if err := f.check(t.limits); err != nil {
		return err
	}
	for _, dir := range t.group.Dirs() {
		// Mode 0700 stops an init, which holds descriptors of its leaves' directories, from walking
		// up and into another sandbox's leaves.
		if err := mkdir(dir, 0o700); err != nil && !errors.Is(err, fs.ErrExist) {
			return err
		}
	}
	if err := t.group.enable(t.group.V2Controllers()...); err != nil {
		return err
	}
	if !t.group.memoryOnV2() && t.limits.MemoryBytes != 0 {
		// v1 requires the memory limit to be at most the memory+swap limit, so to raise both, write
		// memory+swap first. If the limits are not being raised, this write may fail, and apply's
		// order is right.
		_ = write(t.group.swapLimitFile(), strconv.FormatUint(t.limits.MemoryBytes, 10))
	}
	if err := f.apply(t.group, t.limits); errors.Is(err, unix.EBUSY) {
		return ErrOverTotal
	} else if err != nil {
		return err
	}
	if t.applied == nil {
		t.applied = map[string]Limits{}
	}
	t.applied[t.group.Unified] = t.limits
	return nil
}

// helperThreads is the number of threads that a helper needs to start, including the one that forks
// it.
const helperThreads = 8

// checkRoom fails if t's pid limit leaves too few threads for a helper. The helper would otherwise
// die in the Go runtime's start-up, without a useful error.
func (t ownerGroup) checkRoom() error {
	limit, limitErr := readUint(t.group.Pids + "/pids.max")
	used, usedErr := readUint(t.group.Pids + "/pids.current")
	if limitErr == nil && usedErr == nil && used+helperThreads > limit {
		return errdefs.New(errdefs.QuotaExceeded, "",
			"the caller's gateways and helpers have %d of their %d threads; end some, or ask the operator to raise per_caller.helper_pids", used, limit)
	}
	return nil
}

// prune removes t if it has no child.
func (t ownerGroup) prune() error {
	t.mu.Lock()
	defer t.mu.Unlock()
	return t.pruneLocked()
}

func (t ownerGroup) pruneLocked() error {
	// Remove the v2 directory last. A child's is removed first, so in this order a group that still
	// has a child fails at the first rmdir and is left whole.
	for _, dir := range slices.Backward(t.group.Dirs()) {
		if err := rmdir(dir); errors.Is(err, unix.EBUSY) {
			return nil
		} else if err != nil {
			return err
		}
		delete(t.applied, t.group.Unified)
	}
	return nil
}

// HelperPrefix starts the name of every Helper's group. Sweep passes such names to its keep
// function, as it does sandbox ids.
const HelperPrefix = "job-"

// Helper is the group of a helper that belongs to no running sandbox.
type Helper struct {
	Placement
	parent ownerGroup
	group  Group
}

// NewHelper creates a group with limits of its own, within owner.Helpers.
func (r *Root) NewHelper(owner Owner, limits Limits) (*Helper, error) {
	if err := r.check(limits); err != nil {
		return nil, err
	}
	h := &Helper{parent: r.ownerGroup(owner.UID, "helpers", owner.Helpers)}
	h.group = h.parent.group.Child(HelperPrefix + rand.Text())
	if err := h.parent.add(r.features, h.group); err != nil {
		return nil, err
	}
	err := errors.Join(r.apply(h.group, limits), h.parent.checkRoom())
	if err == nil {
		h.Placement, err = openPlacement(h.group.Unified, h.group.V1())
	}
	if err != nil {
		return nil, errors.Join(err, h.group.remove(), h.parent.prune())
	}
	return h, nil
}

// Destroy closes the Placement, kills what is in the group and removes it.
func (h *Helper) Destroy(ctx context.Context) error {
	h.Close()
	if err := h.group.Destroy(ctx); err != nil {
		return err
	}
	return h.parent.prune()
}
