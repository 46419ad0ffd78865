package files

import (
	"fmt"
	"os"
	"reflect"
	"sync/atomic"
	"time"

	"github.com/dustin/go-humanize"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/filesmsg"
)

const (
	// cleanupGrace is how long a cancelled write has to remove its temporary file.
	cleanupGrace = 250 * time.Millisecond
	// cleanupTimeout bounds the helper that removes the file for one that could not.
	cleanupTimeout = 5 * time.Second
)

// helper is the supervisor's handle on a helper, which takes one call at a time.
//
// Only a helper that writes is under the workload's limits, where the memory of
// private files must be counted. The others stay in the helpers' cgroup, so that results
// can be fetched, and space freed, when the workload has used everything up.
type helper struct {
	*process
	target Target
	// home is the cgroup that the helper is born in.
	home cgroup.Placement
	kind
	// leaf is a writer's cgroup, and pidHits the sandbox's count of refused forks before it.
	leaf    *cgroup.Leaf
	pidHits uint64
	// writing is the write that may have a temporary file.
	writing atomic.Pointer[filesmsg.Request]

	// stop calls destroy once. It may come at any moment, and ends a call.
	stop func()
	// expiry stops the helper while it is idle.
	expiry *time.Timer
	// limitReached is set by destroy if a limit of the sandbox explains the helper's death.
	limitReached string
}

// kind says which calls a helper can take.
type kind struct {
	// who is nil for the workload's user.
	who             *actor
	writes, watches bool
}

func (k kind) equals(other kind) bool {
	return k.writes == other.writes && k.watches == other.watches && reflect.DeepEqual(k.who, other.who)
}

// startHelper starts a helper. A writer moves itself under the workload's limits, and
// is not born there: the supervisor's runtime stands still between a fork and its exec,
// so a frozen or throttled group would stall every other caller.
func startHelper(target Target, k kind) (_ *helper, err error) {
	if target.StartInGuest != nil {
		p, err := startInGuest(target, k.who)
		return &helper{process: p, target: target, kind: k}, err
	}
	if target = target.as(k.who); k.watches {
		// The sandbox's own watches count against this uid too, and nobody else's.
		target.Setup.InotifyUID = target.FirstID
	}
	h := &helper{target: target, kind: k}
	defer func() {
		if err != nil {
			h.releaseCgroups()
		}
	}()
	var join cgroup.Placement
	defer func() { join.Close() }()
	if k.writes {
		if join, err = h.newLeaf(); err != nil {
			return nil, err
		}
	}
	if h.home, err = target.Cgroup.HelperPlacement(); err != nil {
		return nil, err
	}
	if h.process, err = startProcess(target, h.home, join.Tasks); err != nil {
		return nil, err
	}
	return h, nil
}

// newLeaf makes a writer's cgroup. The Tasks that it returns include the file that
// moves a process in the v2 tree. The caller closes them, even after an error.
func (h *helper) newLeaf() (join cgroup.Placement, err error) {
	if h.pidHits, err = h.target.Cgroup.PidLimitHits(); err != nil {
		return join, err
	}
	if h.leaf, join, err = h.target.Cgroup.NewLeaf(); err != nil {
		return join, err
	}
	procs, err := os.OpenFile(join.Dir.Name()+"/cgroup.procs", os.O_WRONLY, 0)
	join.Tasks = append(join.Tasks, procs)
	return join, err
}

// destroy ends the helper and reaps it. An unfinished write leaves no temporary
// file, unless the helper had to be killed and the sandbox is gone too.
func (h *helper) destroy() {
	defer h.releaseCgroups()
	h.hangUp()
	write := h.writing.Load()
	if write == nil {
		h.kill(0)
	} else if !h.kill(cleanupGrace) {
		h.removeTemp(*write)
	}
}

// removeTemp removes the temporary file of a write whose helper was killed. It uses a
// process outside the limits, which is neither frozen nor short of memory. Failing is
// usual: mostly the file never had a name.
func (h *helper) removeTemp(write filesmsg.Request) {
	p, err := startProcess(h.target, h.home, nil)
	if err != nil {
		return
	}
	defer p.kill(0)
	defer p.hangUp()
	defer time.AfterFunc(cleanupTimeout, p.child.Kill).Stop()
	write.Op = filesmsg.RemoveTemp
	p.send(write)
	_ = p.await(write, ignore)
}

// releaseCgroups removes a writer's cgroup, and notes which limit was reached in it, if any.
func (h *helper) releaseCgroups() {
	h.home.Close()
	if h.leaf == nil {
		return
	}
	defer h.leaf.Release()
	if usage, err := h.leaf.Usage(); err == nil && usage.OOMKills > 0 {
		h.limitReached = "out of memory: private files count against the sandbox's limit of " + humanize.IBytes(h.target.Limits.MemoryBytes)
	} else if hits, err := h.target.Cgroup.PidLimitHits(); err == nil && hits > h.pidHits {
		h.limitReached = fmt.Sprintf("the sandbox is at its limit of %d processes and threads", h.target.Limits.Pids)
	}
}
