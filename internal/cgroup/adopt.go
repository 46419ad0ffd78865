package cgroup

import (
	"context"
	"errors"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
)

const leafPrefix = "cmd-"

// ID returns the leaf's number within its sandbox.
func (l *Leaf) ID() uint64 {
	id, _ := strconv.ParseUint(l.group.Unified[strings.LastIndex(l.group.Unified, leafPrefix)+len(leafPrefix):], 10, 64)
	return id
}

// AdoptLeaf returns the leaf that had an id under an earlier supervisor. Its
// group need not exist any more.
func (s *Sandbox) AdoptLeaf(id uint64) *Leaf {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lastLeaf = max(s.lastLeaf, id)
	if i := slices.IndexFunc(s.lingering, func(l *Leaf) bool { return l.ID() == id }); i >= 0 {
		leaf := s.lingering[i]
		s.lingering, leaf.released = slices.Delete(s.lingering, i, i+1), false
		return leaf
	}
	return &Leaf{sandbox: s, group: s.leafGroup(id)}
}

func (s *Sandbox) leafGroup(id uint64) Group {
	group := s.work.Child(leafPrefix + strconv.FormatUint(id, 10))
	group.Pids, group.CPU = group.Unified, group.Unified
	return group
}

// AdoptSandbox returns the groups that an earlier supervisor made for a sandbox.
// They need not exist. Each leaf counts as released until AdoptLeaf claims it.
func (r *Root) AdoptSandbox(owner Owner, id string, initUID int) *Sandbox {
	s := r.sandbox(owner, id, initUID)
	// Every hierarchy is listed, since one of a leaf's directories may have gone already.
	// A group that cannot be listed cannot be given a new leaf either.
	var ids []uint64
	for _, dir := range s.work.Dirs() {
		names, _ := children(dir)
		for _, name := range names {
			if id, err := strconv.ParseUint(strings.TrimPrefix(name, leafPrefix), 10, 64); err == nil {
				ids = append(ids, id)
			}
		}
	}
	slices.Sort(ids)
	for _, id := range slices.Compact(ids) {
		leaf := &Leaf{sandbox: s, group: s.leafGroup(id), released: true}
		s.lastLeaf, s.leaves[leaf], s.lingering = id, struct{}{}, append(s.lingering, leaf)
	}
	return s
}

// SweepLeaves removes the empty leaves that nobody has claimed.
func (s *Sandbox) SweepLeaves() {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.lingering = slices.DeleteFunc(s.lingering, s.tryRemove)
}

// KillHelpers ends the short-lived helpers of an earlier supervisor. Call it before the first
// HelperPlacement.
func (s *Sandbox) KillHelpers(ctx context.Context) error {
	return s.helpers.Child("jobs").Destroy(ctx)
}

// keeperGroup names the keeper's group, which is beneath the instance's group and in the v2 tree
// only.
const keeperGroup = "keeper"

// KeeperPlacement kills any earlier keeper, and returns a new v2 directory for the next.
func (r *Root) KeeperPlacement() (*os.File, error) {
	if err := r.RemoveKeeper(); err != nil {
		return nil, err
	}
	dir := r.group.Child(keeperGroup).Unified
	if err := mkdir(dir, 0o700); err != nil {
		return nil, err
	}
	p, err := openPlacement(dir, nil)
	return p.Dir, err
}

// RemoveKeeper kills the keeper and removes its group, if there is one.
func (r *Root) RemoveKeeper() error {
	ctx, cancel := context.WithTimeout(context.Background(), reapTimeout)
	defer cancel()
	return r.group.Child(keeperGroup).Destroy(ctx)
}

// Sweep kills and removes what an earlier supervisor left, except the keeper and the sandboxes for
// which keep returns true. Call it before the first NewUnclaimed.
func (r *Root) Sweep(keep func(id string) bool) error {
	ctx, cancel := context.WithTimeout(context.Background(), reapTimeout)
	defer cancel()
	names, err := r.group.children()
	errs := []error{err}
	for _, name := range names {
		group := r.group.Child(name)
		if !strings.Contains(name, ".") {
			if name != keeperGroup && !keep(name) {
				errs = append(errs, group.Destroy(ctx))
			}
			continue
		}
		ids, err := group.children()
		for _, id := range slices.DeleteFunc(ids, keep) {
			errs = append(errs, group.Child(id).Destroy(ctx))
		}
		errs = append(errs, err, ownerGroup{ownerGroups: &r.owners, group: group}.prune())
	}
	return errors.Join(errs...)
}

// children names the groups beneath g in any hierarchy. They can differ, because a supervisor can die between creating
// or removing a group in one and in the next.
func (g Group) children() (names []string, err error) {
	for _, dir := range g.Dirs() {
		found, dirErr := children(dir)
		names, err = append(names, found...), errors.Join(err, dirErr)
	}
	slices.Sort(names)
	return slices.Compact(names), err
}

// Group returns the group that holds the sandboxes, for a later ReopenIn.
func (r *Root) Group() Group { return r.group }

// inUse reports whether g is a group of that name with a process in it. It removes an empty one.
func (g Group) inUse(name string) bool {
	if slices.ContainsFunc(g.Dirs(), func(dir string) bool { return filepath.Base(dir) != name }) {
		return false
	}
	populated, err := readKey(g.Unified+"/cgroup.events", "populated")
	if err == nil && populated == 0 {
		_ = g.remove() // Best effort: an empty group is harmless, and is removed with its parent.
	}
	return err == nil && populated != 0
}
