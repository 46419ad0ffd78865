package sandbox

import (
	"context"
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"

	"github.com/cordon/cordon/internal/child/cow"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox/disk"
	"github.com/cordon/cordon/internal/sandbox/state"
)

// MaxKeptChangeSets is how many change sets of ended sandboxes an owner may have
// before launches that would add another are refused.
const MaxKeptChangeSets = 64

// changeStore is the table of change sets. Each has a directory in dir, named by its id.
type changeStore struct {
	dir  string
	mu   sync.Mutex
	byID map[string]*changeSet
}

type changeSet struct {
	*cow.Set
	// live is the sandbox, until it can write no more.
	live atomic.Pointer[Sandbox]
	// turn is full while a helper works on the set, and guards removed.
	turn    chan struct{}
	removed bool
}

func (c *changeSet) acquire(ctx context.Context) error {
	select {
	case c.turn <- struct{}{}:
		return nil
	case <-ctx.Done():
		return ctx.Err()
	}
}

func (c *changeSet) release() { <-c.turn }

// openChangeStore takes over the sets that earlier supervisors have kept.
func (m *Manager) openChangeStore(stateDir string, isLive func(id string) bool) error {
	store := &m.changes
	store.dir, store.byID = filepath.Join(stateDir, "changes"), map[string]*changeSet{}
	if err := os.MkdirAll(store.dir, 0o700); err != nil {
		return err
	}
	entries, err := os.ReadDir(store.dir)
	for _, entry := range entries {
		dir := filepath.Join(store.dir, entry.Name())
		if entry.Name() == "lost+found" {
			continue
		}
		stored, err := cow.Load(dir)
		id, _, _ := strings.Cut(entry.Name(), "-")
		live := isLive(id)
		if err == nil {
			m.restoreWork(dir, stored.OwnerUID, live)
		}
		// Without a record it is removed only if nobody can want it. One whose disk
		// was shrunk is not mounted just to look.
		known := err == nil || errors.Is(err, fs.ErrNotExist)
		switch {
		case state.Abandoned(dir), known && !live && !disk.IsShrunk(dir) && cow.DropIfUntouched(dir):
			m.removeLayers(dir)
		case err != nil:
			m.log.Error("cannot read a change set; leaving it alone", "path", dir, "error", err)
		default:
			store.add(stored, nil)
		}
	}
	return err
}

func (c *changeStore) add(stored *cow.Set, live *Sandbox) *changeSet {
	set := &changeSet{Set: stored, turn: make(chan struct{}, 1)}
	set.live.Store(live)
	c.mu.Lock()
	defer c.mu.Unlock()
	c.byID[set.ID] = set
	return set
}

// list returns the sets that viewer may see, oldest first.
func (c *changeStore) list(viewer caller.Identity) []*changeSet {
	c.mu.Lock()
	defer c.mu.Unlock()
	var sets []*changeSet
	for _, set := range c.byID {
		if viewer.Admin || set.OwnerUID == viewer.UID {
			sets = append(sets, set)
		}
	}
	slices.SortFunc(sets, func(a, b *changeSet) int { return a.Created.Compare(b.Created) })
	return sets
}

// admit leaves live sets out, since the quota of sandboxes bounds those.
func (c *changeStore) admit(owner uint32) error {
	kept := slices.DeleteFunc(c.list(caller.Identity{UID: owner}), func(set *changeSet) bool { return set.Held || set.live.Load() != nil })
	if len(kept) < MaxKeptChangeSets {
		return nil
	}
	return errdefs.New(errdefs.QuotaExceeded, "", "%d change sets are kept for you, and the limit is %d; apply or discard some of those that `supctl changes` lists",
		len(kept), MaxKeptChangeSets)
}

// match returns the sets that ref may mean: by id, else by a name of the
// viewer's own, else by prefix.
func (c *changeStore) match(viewer caller.Identity, ref string) []*changeSet {
	visible := c.list(viewer)
	for _, means := range []func(*changeSet) bool{
		func(set *changeSet) bool { return set.ID == ref },
		func(set *changeSet) bool { return set.Name == ref && set.OwnerUID == viewer.UID },
		func(set *changeSet) bool { return len(ref) >= minIDPrefix && strings.HasPrefix(set.ID, ref) },
	} {
		if matches := slices.DeleteFunc(slices.Clone(visible), func(set *changeSet) bool { return !means(set) }); len(matches) > 0 {
			return matches
		}
	}
	return nil
}

// findChanges returns the set that ref names, or nil for an ended sandbox whose
// set has been removed.
func (m *Manager) findChanges(ctx context.Context, viewer caller.Identity, ref string) (*changeSet, error) {
	box, notFound := m.Find(viewer, ref)
	if ref == "" {
		return nil, notFound
	}
	if notFound == nil {
		if err := box.WaitStarted(ctx); err != nil {
			return nil, err
		}
		// A live sandbox's name means that one, as in every other call.
		if info := box.Info(); info.State < Ended && info.OwnerUID == viewer.UID && info.Spec.Name == ref &&
			(info.Spec.Workspace.CopyOnWrite || len(m.changes.heldBy(info.ID)) > 0) {
			ref = info.ID
		}
	}
	switch matches := m.changes.match(viewer, ref); {
	case len(matches) == 1:
		return matches[0], nil
	case len(matches) > 1:
		return nil, errdefs.New(errdefs.InvalidArgument, "sandbox", "%q matches %d change sets; give one of the ids that `supctl changes` lists", ref, len(matches))
	case notFound != nil:
		return nil, errdefs.New(errdefs.SandboxNotFound, "sandbox", "there is no change set %.80q; `supctl changes` lists them", ref)
	}
	info := box.Info()
	if !info.Spec.Workspace.CopyOnWrite && !info.Spec.IsGuarded() {
		return nil, errdefs.New(errdefs.InvalidArgument, "sandbox", "sandbox %s has no guarded directory and no copy-on-write workspace; launch one with --cow", info.ID)
	}
	// An admin may have named another owner's.
	if matches := m.changes.match(viewer, info.ID); len(matches) > 0 {
		return matches[0], nil
	}
	return nil, nil
}

// dropChanges removes a set whose sandbox has ended. Its turn must be held.
func (m *Manager) dropChanges(set *changeSet) error {
	dir := filepath.Join(m.changes.dir, set.ID)
	if err := state.Abandon(dir); err != nil {
		return err
	}
	set.removed = true
	m.changes.mu.Lock()
	delete(m.changes.byID, set.ID)
	m.changes.mu.Unlock()
	m.removeLayers(dir)
	return nil
}

func (m *Manager) removeLayers(dir string) {
	if err := m.removeWork(dir); err != nil {
		m.log.Error("cannot remove a change set's files; the next start tries again", "path", dir, "error", err)
	}
}
