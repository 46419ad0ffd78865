package git

import (
	"os"
	"slices"
	"sync"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/process/reexec"
)

// The bounds of one group's helpers together, whose input a workload wrote.
const (
	groupMemory = 2 << 30
	groupPids   = 256
)

// group is a cgroup for the helpers that do tasks on one sandbox's repositories. A helper's start
// costs more than most tasks, so the first starts at once, and one may stay for the sandbox's end.
type group struct {
	// place waits until the cgroup has been made, and remove is set then.
	place  func() (cgroup.Placement, error)
	remove func()

	mu sync.Mutex
	// fresh is a helper that has had no request yet, or nil.
	fresh *reexec.Begun
	// standby is a helper that waits for gitmsg.Round.Export, or nil. given is what it has of the first repository.
	standby *reexec.Begun
	given   access
}

// newGroup makes a group in the background. The caller must close it.
func (s *Store) newGroup(owner uint32) *group {
	g := &group{}
	g.place = sync.OnceValues(func() (placement cgroup.Placement, err error) {
		placement, g.remove, err = s.host.PlaceHelper(owner, cgroup.Limits{MemoryBytes: groupMemory, Pids: groupPids})
		return placement, err
	})
	g.fresh = g.begin(true)
	return g
}

// begin starts a helper in the group. The caller must stop it.
func (g *group) begin(forTasks bool) *reexec.Begun {
	return beginHelper(func() (reexec.Cgroup, func(), error) {
		placement, err := g.place()
		return reexec.Cgroup(placement), func() {}, err
	}, forTasks)
}

// take returns a helper for tasks. The caller must stop it, or pass it to keep.
func (g *group) take() (child *reexec.Begun) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if child, g.fresh = g.fresh, nil; child == nil {
		child = g.begin(true)
	}
	return child
}

// keep puts a helper on standby.
func (g *group) keep(child *reexec.Begun, given access) {
	g.mu.Lock()
	defer g.mu.Unlock()
	g.standby, g.given = child, given
}

// takeStandby returns the helper on standby if a new one would get the same access as it has, and
// otherwise stops it and returns nil. The repository may have been replaced, or the owner's rights changed.
func (g *group) takeStandby(now access) (child *reexec.Begun) {
	g.mu.Lock()
	defer g.mu.Unlock()
	if child, g.standby = g.standby, nil; child != nil && !g.given.equal(now) {
		child.Stop()
		return nil
	}
	return child
}

// close stops the group's waiting helpers, and removes its cgroup. It accepts nil.
func (g *group) close() {
	if g == nil {
		return
	}
	g.fresh.Stop()
	g.standby.Stop()
	if _, err := g.place(); err == nil {
		g.remove()
	}
}

// access is what a helper is given of a host's repository.
type access struct {
	user account.User
	// git and worktree are the paths of those names in the task.
	git, worktree string
	dirs          []os.FileInfo
}

func (a access) equal(b access) bool {
	return a.user.UID == b.user.UID && a.user.GID == b.user.GID && slices.Equal(a.user.Groups, b.user.Groups) &&
		a.git == b.git && a.worktree == b.worktree && slices.EqualFunc(a.dirs, b.dirs, os.SameFile)
}
