package cgroup

import (
	"os"
	"slices"

	"golang.org/x/sys/unix"
)

// KillSwitch opens the leaf's cgroup.kill. Whoever holds it, with no privilege,
// kills the command and its descendants by writing "1". The caller closes it.
func (l *Leaf) KillSwitch() (*os.File, error) {
	path := l.group.Unified + "/cgroup.kill"
	fd, err := open(path, unix.O_WRONLY)
	if err != nil {
		return nil, err
	}
	return os.NewFile(uintptr(fd), path), nil
}

// SpareLeaf is NewLeaf ahead of need. The leaf holds no descriptor.
func (s *Sandbox) SpareLeaf() (*Leaf, error) {
	leaf, placement, err := s.NewLeaf()
	if err != nil {
		return nil, err
	}
	placement.Close()
	return leaf, nil
}

// Placement returns the place of a spare leaf, as NewLeaf would have.
func (l *Leaf) Placement() (Placement, error) {
	s := l.sandbox
	s.mu.Lock()
	killed := s.killed
	s.mu.Unlock()
	if killed {
		return Placement{}, ErrKilled
	}
	return s.leafPlacement(l.group)
}

func (s *Sandbox) leafPlacement(leaf Group) (Placement, error) {
	v1 := s.work.V1()
	if i := slices.Index(v1, s.work.Memory); i >= 0 {
		v1[i] = leaf.Memory
	}
	return openPlacement(leaf.Unified, v1)
}
