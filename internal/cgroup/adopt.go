package cgroup

import (
	"slices"
	"strconv"
	"strings"
)

const leafPrefix = "cmd-"

// ID numbers the leaf within its sandbox.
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
