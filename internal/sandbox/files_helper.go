package sandbox

import (
	"context"
	"fmt"
	"os"
	"slices"
	"sync"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/cordon/cordon/internal/backend/native/rootfs"
	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/child/files"
)

const (
	// Starting a helper costs many times what a small file does, so a few wait
	// briefly for the next call.
	maxParked = 8
	parkTime  = time.Second
	// roomyPids is the pid limit from which the workload will not miss the
	// threads of parked writers.
	roomyPids = 512
)

// fileParts are a sandbox's file helpers between calls. Sandbox.mu guards them.
type fileParts struct{ parked []*fileHelper }

// fileHelper is a helper that holds its sandbox until stop.
//
// Only one that writes is under the workload's limits, where the memory of
// private files must be counted. The others stay among the helpers, so that results
// can be fetched, and space freed, when the workload has used everything up.
type fileHelper struct {
	*files.Helper
	writes bool
	stop   func()
	// starved is set by stop if a limit of the sandbox explains the helper's death.
	starved string
	// unpark reports whether it was in time to keep a parked helper from stopping.
	unpark       func() bool
	releaseQuota func()
}

// borrowHelper returns a helper for one call. The sandbox must be held.
func (s *Sandbox) borrowHelper(writes bool) (*fileHelper, error) {
	release, err := s.manager.TakeDescriptors(s.owner.UID, HelperDescriptors)
	if err != nil {
		return nil, err
	}
	h := s.unparkHelper(writes)
	for ; h != nil && !h.Ready(); h = s.unparkHelper(writes) {
		h.stop()
	}
	if h == nil {
		h, err = s.startHelper(writes)
	}
	if err != nil {
		release()
		if s.life.Err() != nil {
			return nil, s.hasEnded()
		}
		return nil, fmt.Errorf("start a file helper: %w", err)
	}
	h.releaseQuota = release
	return h, nil
}

func (s *Sandbox) startHelper(writes bool) (_ *fileHelper, err error) {
	setup := files.Setup{Init: s.init.Proc("."), Identity: identityOf(s.root.Account), Filter: s.manager.filters.files}
	setup.Identity.RealUID, setup.Guarded = InitID, s.guard.guardsWrites()
	for i, m := range s.root.Mounts {
		if m.Kind == rootfs.Staged {
			setup.StagingDirs = append(setup.StagingDirs, rootfs.StagingPath(i))
		}
	}
	var limits helperLimits
	if writes {
		if limits, err = s.newHelperLimits(); err != nil {
			return nil, err
		}
		defer limits.join.Close()
	}
	h := &fileHelper{writes: writes}
	home, err := s.cgroup.HelperPlacement()
	if err == nil {
		h.Helper, err = files.Start(setup, append([]*os.File{home.Dir}, home.Tasks...), limits.join.Tasks)
	}
	if err != nil {
		limits.release(s)
		return nil, err
	}
	s.holders.Add(1)
	h.stop = sync.OnceFunc(func() {
		defer s.holders.Done()
		h.Stop()
		h.starved = limits.release(s)
	})
	return h, nil
}

// helperLimits is a writer's place under the workload's limits. The zero value is none.
type helperLimits struct {
	leaf *cgroup.Leaf
	// join has among its Tasks the file that moves a process in the v2 tree.
	join       cgroup.Placement
	hitsBefore uint64
}

func (s *Sandbox) newHelperLimits() (l helperLimits, err error) {
	if l.hitsBefore, err = s.cgroup.PidLimitHits(); err != nil {
		return l, err
	}
	if l.leaf, l.join, err = s.cgroup.NewLeaf(); err != nil {
		return l, err
	}
	procs, err := os.OpenFile(l.join.Dir.Name()+"/cgroup.procs", os.O_WRONLY, 0)
	if err != nil {
		l.join.Close()
		l.leaf.Release()
		return l, err
	}
	l.join.Tasks = append(l.join.Tasks, procs)
	return l, nil
}

// release removes the group, and returns the limit that was reached in it, if any.
func (l helperLimits) release(s *Sandbox) string {
	if l.leaf == nil {
		return ""
	}
	defer l.leaf.Release()
	if usage, err := l.leaf.Usage(); err == nil && usage.OOMKills > 0 {
		return "out of memory: private files count against the sandbox's limit of " + humanize.IBytes(s.spec.Limits.MemoryBytes)
	}
	if hits, err := s.cgroup.PidLimitHits(); err == nil && hits > l.hitsBefore {
		return fmt.Sprintf("the sandbox is at its limit of %d processes and threads", s.spec.Limits.Pids)
	}
	return ""
}

// parkHelper keeps a helper for a later call, if there is room for it.
func (s *Sandbox) parkHelper(h *fileHelper) bool {
	s.mu.Lock()
	defer s.mu.Unlock()
	if len(s.files.parked) >= maxParked || h.writes && s.spec.Limits.Pids < roomyPids {
		return false
	}
	s.files.parked = append(s.files.parked, h)
	wanted, cancel := context.WithTimeout(s.life, parkTime)
	keep := context.AfterFunc(wanted, func() {
		s.mu.Lock()
		s.files.parked = slices.DeleteFunc(s.files.parked, func(other *fileHelper) bool { return other == h })
		s.mu.Unlock()
		h.stop()
	})
	h.unpark = func() bool {
		defer cancel()
		return keep()
	}
	return true
}

// unparkHelper takes the latest parked helper of a kind, so that spare ones expire.
func (s *Sandbox) unparkHelper(writes bool) *fileHelper {
	s.mu.Lock()
	defer s.mu.Unlock()
	for i, h := range slices.Backward(s.files.parked) {
		if h.writes == writes && h.unpark() {
			s.files.parked = slices.Delete(s.files.parked, i, i+1)
			return h
		}
	}
	return nil
}
