package cgroup

import (
	"context"
	"errors"
	"os"
	"regexp"
	"slices"

	"golang.org/x/sys/unix"
)

// sweepBatch is how many released leaves each Release tries to remove again. It is more than
// the one that a Release can add, so the backlog drains, and small, so Release takes constant time.
const sweepBatch = 4

var leafPath = regexp.MustCompile(`/cordon-[^/\n]+/\d+\.work/`)

// IsCommand reports whether a process belongs to a sandbox's command, given the text of its /proc/PID/cgroup.
func IsCommand(cgroups string) bool { return leafPath.MatchString(cgroups) }

// Leaf is the group of one command and all its descendants.
type Leaf struct {
	sandbox  *Sandbox
	group    Group // Pids and CPU are not its own, and are set to Unified
	released bool  // guarded by sandbox.mu
}

// NewLeaf creates the group for one command. The sandbox's init can use the Placement without any
// capability.
func (s *Sandbox) NewLeaf() (*Leaf, Placement, error) {
	s.mu.Lock()
	defer s.mu.Unlock()
	if s.killed {
		return nil, Placement{}, ErrKilled
	}
	s.lastLeaf++
	group := s.leafGroup(s.lastLeaf)
	if err := group.create(); err != nil {
		return nil, Placement{}, err
	}
	if err := errors.Join(allowCloneInto(group.Unified, s.initUID), s.repeatLimits(group)); err != nil {
		return nil, Placement{}, errors.Join(err, group.remove())
	}
	p, err := s.leafPlacement(group)
	if err != nil {
		return nil, Placement{}, errors.Join(err, group.remove())
	}
	leaf := &Leaf{sandbox: s, group: group}
	s.leaves[leaf] = struct{}{}
	return leaf, p, nil
}

// Kill ends the command and all its descendants, and waits until none is left.
// It also works after Release. A command that init has yet to start may be missed.
func (l *Leaf) Kill(ctx context.Context) error {
	if l.sandbox.isDestroyed() {
		return nil
	}
	return kill(ctx, l.group.Unified)
}

// Release removes the leaf if it is empty. One that still holds background jobs
// is removed by a later Release in the same sandbox, or by Destroy.
func (l *Leaf) Release() {
	s := l.sandbox
	s.mu.Lock()
	defer s.mu.Unlock()
	if l.released || s.destroyed {
		return
	}
	l.released = true
	for range min(sweepBatch, len(s.lingering)) {
		oldest := s.lingering[0]
		s.lingering = s.lingering[1:]
		s.retire(oldest)
	}
	s.retire(l)
}

// retire removes a leaf or queues it for another try. Errors need no report:
// Destroy reports any that persists. The caller holds mu.
func (s *Sandbox) retire(l *Leaf) {
	if !s.tryRemove(l) {
		s.lingering = append(s.lingering, l)
	}
}

func (s *Sandbox) tryRemove(l *Leaf) bool {
	// The v2 directory may have gone in an earlier try, while init's forking
	// thread still held the v1 one.
	populated, err := readKey(l.group.Unified+"/cgroup.events", "populated")
	if populated != 0 || err != nil && !gone(err) {
		return false
	}
	var kills uint64
	if s.localOOMKills {
		if kills, err = l.group.oomKills(); err != nil && !gone(err) {
			return false
		}
	}
	for _, dir := range l.group.Dirs() {
		if rmdir(dir) != nil {
			return false
		}
	}
	s.pastOOMKills += kills
	delete(s.leaves, l)
	return true
}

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

// SpareLeaf creates a leaf before a command needs it. The leaf holds no descriptor.
func (s *Sandbox) SpareLeaf() (*Leaf, error) {
	leaf, placement, err := s.NewLeaf()
	if err != nil {
		return nil, err
	}
	placement.Close()
	return leaf, nil
}

// Placement opens the descriptors that start a process in a spare leaf.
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
