package sandbox

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend/native/nsmount"
	"github.com/cordon/cordon/internal/backend/native/rootfs"
	"github.com/cordon/cordon/internal/child/cow"
	"github.com/cordon/cordon/internal/process/caller"
)

const (
	// maxHeldSets is how many sets of held files an owner may have before no more are held.
	maxHeldSets = 1024
	// heldDiskSize is the most room that one takes.
	heldDiskSize = 256 << 20
	// maxHeldNamed is how many held files a notice names.
	maxHeldNamed = 5
)

// heldBy returns the sets of held files of one sandbox.
func (c *changeStore) heldBy(id string) []*changeSet {
	return slices.DeleteFunc(c.list(caller.Identity{Admin: true}), func(set *changeSet) bool { return !set.Held || !strings.HasPrefix(set.ID, id) })
}

// attachHeld gives the guard the set for one of its trees.
func (b *builder) attachHeld(number int, to nsmount.Target) error {
	set, err := b.heldSet(number)
	if err != nil {
		text := fmt.Sprintf("a write to %s failed, since it could not be held: %v", b.guard.Trees[number].Named, err)
		if !slices.ContainsFunc(b.Info().Notices, func(notice string) bool { return strings.Contains(notice, "could not be held") }) {
			b.notice(text)
		}
		return errors.Join(unix.ENOSPC, err)
	}
	tree, err := set.HeldTree(func(dir *os.File) (*os.File, error) { return rootfs.Tree(dir, true) })
	if err != nil {
		return err
	}
	defer tree.Close()
	return nsmount.Attach(tree, to)
}

// heldSet returns the set for one of the guard's trees, which it makes if need be.
func (b *builder) heldSet(number int) (*changeSet, error) {
	m, t, id := b.manager, b.guard.Trees[number], b.id
	if !t.Workspace {
		id = fmt.Sprint(id, "-", number)
	}
	sets := slices.DeleteFunc(m.changes.list(caller.Identity{UID: b.owner.UID}), func(set *changeSet) bool { return !set.Held })
	if i := slices.IndexFunc(sets, func(set *changeSet) bool { return set.ID == id }); i >= 0 {
		return sets[i], nil
	}
	if len(sets) >= maxHeldSets {
		return nil, fmt.Errorf("%d sets of held files are kept for you; apply or discard some of those that `supctl changes` lists", len(sets))
	}
	dir, user := filepath.Join(m.changes.dir, id), identityOf(b.root.Account)
	var stored *cow.Set
	err := b.beginWork(dir, cmp.Or(min(int64(b.cfg.Disks.Size), heldDiskSize), heldDiskSize)) //nolint:gosec // The config bounds it.
	if err == nil {
		stored, err = cow.Create(dir, cow.Record{
			ID: id, Name: b.spec.Name, OwnerUID: b.owner.UID, UID: user.UID, GID: user.GID, Workspace: t.Named, Directory: t.Directory,
			Held: true, Hold: b.guard.Hold, Created: time.Unix(0, b.planTime).UTC(),
		})
	}
	if err != nil {
		return nil, errors.Join(err, m.removeWork(dir))
	}
	return m.changes.add(stored, b.Sandbox), nil
}

// settleHeld clears the host's directories of the guard's stubs, and tells the owner
// what was held. Nothing runs in the sandbox any more.
func (b *builder) settleHeld(ctx context.Context) error {
	m := b.manager
	ctx, cancel := context.WithTimeout(ctx, settleTimeout)
	defer cancel()
	for _, set := range m.changes.heldBy(b.id) {
		if set.live.Load() == nil {
			continue
		}
		names, err := m.tidyHeld(ctx, b.owner, set)
		if err == nil && len(names) == 0 {
			continue
		} else if err != nil {
			m.log.Warn("cannot list a sandbox's held files", "set", set.ID, "error", err)
		}
		notice := heldNotice(set, names)
		if b.git.recorded && set.ID == b.id {
			notice += "; if the sandbox has committed them, apply before you take its commits"
		}
		b.notice(notice)
	}
	return nil
}

// tidyHeld ends a set's life with its sandbox, and returns the paths of its files. It
// removes a set that has none.
func (m *Manager) tidyHeld(ctx context.Context, owner caller.Identity, set *changeSet) (names []string, err error) {
	defer set.live.Store(nil)
	if err := set.acquire(ctx); err != nil {
		return nil, err
	}
	defer set.release()
	if set.removed {
		return nil, nil
	}
	err = m.withAccess(owner, set, func(access cow.Access) error {
		access.Ended = true
		_, err := set.Diff(ctx, access, cow.Query{}, func(c *cow.Change) error {
			if c.New.Mode&unix.S_IFMT != unix.S_IFDIR && c.Old.Mode&unix.S_IFMT != unix.S_IFDIR {
				names = append(names, string(c.Path))
			}
			return nil
		})
		return err
	})
	if err == nil && len(names) == 0 {
		return nil, m.dropChanges(set)
	}
	m.keepWork(filepath.Join(m.changes.dir, set.ID))
	return names, err
}

// tidyLostHeld clears up after a sandbox that ended with the machine, in the background.
func (m *Manager) tidyLostHeld(set *changeSet) {
	owner := caller.Identity{UID: set.OwnerUID, GID: uint32(set.GID), Admin: set.OwnerUID == 0} //nolint:gosec // It is an id.
	m.lives.Go(func() {
		ctx, cancel := context.WithTimeout(context.Background(), settleTimeout)
		defer cancel()
		if _, err := m.tidyHeld(ctx, owner, set); err != nil {
			m.log.Warn("cannot tidy after a sandbox's guard; its owner's diff, apply or discard will", "set", set.ID, "error", err)
		}
	})
}

func heldNotice(set *changeSet, names []string) string {
	var quoted []string
	for _, name := range names[:min(len(names), maxHeldNamed)] {
		quoted = append(quoted, fmt.Sprintf("%.200q", name))
	}
	list := strings.Join(quoted, ", ")
	if more := len(names) - len(quoted); more > 0 {
		list += fmt.Sprintf(" and %d more", more)
	}
	return fmt.Sprintf("held back from %s, since the host would obey them: changes to %s; review with `supctl diff %[3]s --patch`, then `supctl apply %[3]s` or `supctl discard %[3]s`",
		set.Workspace, cmp.Or(list, "some files"), set.ID)
}
