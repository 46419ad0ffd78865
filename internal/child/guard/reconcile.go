package guard

import (
	"errors"
	"maps"
	"path"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/model/held"
)

const (
	// reconcileEvery is how often the guard polls for changes that raise no event: the host
	// editing or moving a file beneath a mount, or the workload closing one.
	reconcileEvery = 200 * time.Millisecond
	// After a round, the guard sleeps restFactor times as long as the round took, up to a second.
	restFactor = 10
)

// Reconcile brings the overrides up to date with what the host and the workload have done. Init
// calls it before a command starts, and before it reports that one has ended. g may be nil.
func (g *Guard) Reconcile() {
	if g != nil && (g.needsReconciling.Load() || g.journal != nil) {
		_ = g.inOwnNamespace(func() error { g.journal.CatchUp(); g.reconcileAll(true); return nil })
	}
}

// startReconciling starts a goroutine that reconciles periodically, for as long as there are
// overrides or hidden paths. The caller holds mu.
func (g *Guard) startReconciling() {
	if g.needsReconciling.Store(true); g.isReconciling {
		return
	}
	g.isReconciling = true
	go func() {
		for more := true; more; {
			changed := []unix.PollFd{{Fd: int32(g.mountTable), Events: unix.POLLPRI}} //nolint:gosec // A descriptor is a C int.
			_, _ = unix.Ppoll(changed, new(unix.NsecToTimespec(reconcileEvery.Nanoseconds())), nil)
			g.mu.Lock()
			began := time.Now()
			g.reconcileAll(false)
			if g.listings != nil && !slices.ContainsFunc(slices.Collect(maps.Values(g.overrides)), (*override).needsListingFix) {
				g.listings.Stop()
			}
			took := time.Since(began)
			more = len(g.overrides)+len(g.config.Hidden) > 0
			g.isReconciling = more
			g.needsReconciling.Store(more)
			g.mu.Unlock()
			time.Sleep(min(restFactor*took, time.Second))
		}
	}()
}

// reconcileAll reconciles each hidden path and override once. What fails is left to the
// next round. isUrgent says that a command is waiting.
func (g *Guard) reconcileAll(isUrgent bool) {
	g.hidden.Cover(g.view, g.noteSecret)
	for _, name := range slices.Sorted(maps.Keys(g.overrides)) {
		if e := g.overrides[name]; e != nil {
			g.followRename(e)
			_ = g.reconcileOne(e, isUrgent)
		}
	}
	g.dropReplaced(nil)
}

func (g *Guard) reconcileOne(e *override, isUrgent bool) error {
	return fileops.InParent(e.path, func(dir int, base string) (err error) {
		p := &place{tree: e.tree, path: e.path, dir: dir, name: base, override: e}
		if p.host, err = fileops.Stat(dir, base); err != nil {
			return err
		}
		switch e.kind {
		case kindHeld:
			return g.reconcileHeld(p, isUrgent)
		case kindDeleted:
			return g.reconcileDeleted(p)
		default:
			return g.reconcileRedacted(p)
		}
	})
}

// reconcileHeld drops a held file that no longer differs from the host's, writes a git file that
// has turned out harmless to the host, and restores a mount that the host's rename has removed.
func (g *Guard) reconcileHeld(p *place, isUrgent bool) error {
	e := p.override
	if original := e.beingWritten; original != nil {
		if errors.Is(original.CheckNoWriters(), unix.EAGAIN) {
			return nil
		}
		defer original.Close()
		if e.beingWritten = nil; errors.Join(original.Restat(), g.replaceObeyed(p, original, false)) != nil || p.override != e {
			return nil
		}
	}
	if now := held.OriginOf(&p.host); e.isDirty || now != e.compared {
		if settled, err := g.compareWithHost(p); settled || err != nil {
			return err
		}
	}
	// A stub that the host has removed is made again only when a command is waiting. If it came
	// back sooner, it would get in the way of the host's git stash pop or rm -r.
	if g.view.Shows(e.path, e.source) || fileops.Type(&p.host) == unix.S_IFDIR || p.host.Mode == 0 && !isUrgent {
		return nil
	}
	return g.showHeld(p)
}

// compareWithHost compares a held file with the host's, and reports whether the held file has been
// dropped. A copy that merely equals the host's file stays until that file changes: git would take
// a sudden change of inode for an edit.
func (g *Guard) compareWithHost(p *place) (bool, error) {
	e := p.override
	s, err := fileops.OpenHandle(unix.AT_FDCWD, e.source)
	if err != nil {
		return false, err
	}
	defer s.Close()
	if s.Type() == unix.S_IFREG && s.CheckNoWriters() != nil {
		return false, nil
	}
	if e.isDirty && fileops.Type(&p.host) == unix.S_IFREG {
		// A chmod to the same mode sends an inotify event to programs that watch the directory.
		_ = unix.Fchmodat(p.dir, p.name, uint32(p.host.Mode)&^unix.S_IFMT, 0)
	}
	wasSame := e.isSame && !e.isDirty
	e.isDirty, e.compared = false, held.OriginOf(&p.host)
	e.isSame = e.compared != held.Nothing && g.equalsHostFile(p, s)
	if e.compared == e.origin || !e.isSame && !wasSame {
		return g.writeIfHarmless(p, s)
	}
	return true, g.giveWay(e)
}

// giveWay shows the host's file, without any secrets, in place of a held file or deletion.
func (g *Guard) giveWay(e *override) error {
	if !e.hasSecrets {
		return g.showHostFile(e)
	}
	// Mount a redacted copy in place of the held file. Unmounting first would expose the secrets.
	if !e.staysStored {
		e.changes.Remove(e.relative())
	}
	e.kind, e.source, e.tracking = kindRedacted, "", held.Tracking{}
	return g.reconcileOne(e, false)
}

// followRename moves an override whose directory the host has renamed.
func (g *Guard) followRename(e *override) {
	dir, err := fileops.Readlink(unix.AT_FDCWD, fileops.ProcLink(e.dir))
	name := dir + "/" + path.Base(e.path)
	if err != nil || name == e.path || !fileops.Exists(dir) {
		return
	}
	if g.trees.Of(name) == e.tree && g.overrides[name] == nil {
		_ = g.moveOverride(e, name) // At worst it is applied at its old path.
	} else if e.stub != nil {
		e.dropStub()
		held.RemoveStub(e.dir, path.Base(e.path))
	}
}

// equalsHostFile reports whether the host's file at p has the mode and the content of s, apart
// from its secrets.
func (g *Guard) equalsHostFile(p *place, s *fileops.Handle) bool {
	host, err := fileops.OpenHandle(p.dir, p.name)
	if err != nil {
		return false
	}
	defer host.Close()
	theirs, err := host.Text()
	if err == nil && p.override.hasSecrets {
		theirs, err = g.redact(p, theirs)
	}
	ours, ourErr := s.Text()
	return err == nil && ourErr == nil && host.Stat.Mode == s.Stat.Mode && ours == theirs
}

// reconcileDeleted drops a held deletion if the host has deleted the file too, or has added to the
// deleted directory. Otherwise it restores a missing mount.
func (g *Guard) reconcileDeleted(p *place) error {
	e := p.override
	if p.host.Mode == 0 || (fileops.Type(&p.host) == unix.S_IFDIR) != (e.hostType == unix.S_IFDIR) || e.hostType == unix.S_IFDIR && !g.looksEmpty(e.path) {
		return g.showHostFile(e)
	}
	if seen, err := fileops.Stat(g.view.Root, "."+e.path); err != nil || seen.Mode == 0 {
		return err
	}
	return g.view.Erase(e.path, e.hostType == unix.S_IFDIR)
}
