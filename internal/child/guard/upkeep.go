package guard

import (
	"errors"
	"maps"
	"path"
	"slices"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/held"
)

const (
	// upkeepEvery is how soon the guard notices what no event tells it: that the host
	// has edited or moved a file beneath a mount, or that the workload has closed one.
	upkeepEvery = 200 * time.Millisecond
	// restFactor keeps the upkeep of many entries to a small part of the guard's time.
	restFactor = 10
)

// Settle brings what both sides see up to date. Init calls it before a command
// starts, and before it reports that one has ended.
func (g *Guard) Settle() {
	if g != nil && g.isBusy.Load() {
		_ = g.elsewhere(func() error { g.upkeep(true); return nil })
	}
}

// watch starts the upkeep, which lasts while there is something to look after.
func (g *Guard) watch() {
	if g.isBusy.Store(true); g.isWatching {
		return
	}
	g.isWatching = true
	go func() {
		for watching := true; watching; {
			changed := []unix.PollFd{{Fd: int32(g.mountTable), Events: unix.POLLPRI}} //nolint:gosec // A descriptor is a C int.
			_, _ = unix.Ppoll(changed, new(unix.NsecToTimespec(upkeepEvery.Nanoseconds())), nil)
			g.mu.Lock()
			began := time.Now()
			g.upkeep(false)
			if !slices.ContainsFunc(slices.Collect(maps.Values(g.entries)), (*entry).isMislisted) {
				g.listings.stopRelisting()
			}
			took := time.Since(began)
			watching = len(g.entries)+len(g.config.Hidden) > 0
			g.isWatching = watching
			g.isBusy.Store(watching)
			g.mu.Unlock()
			time.Sleep(min(restFactor*took, time.Second))
		}
	}()
}

// upkeep leaves what fails to the next round. isUrgent says that a command is waiting.
func (g *Guard) upkeep(isUrgent bool) {
	g.coverHidden()
	for _, name := range slices.Sorted(maps.Keys(g.entries)) {
		e := g.entries[name]
		if e == nil {
			continue
		}
		g.follow(e)
		_ = inDirectory(e.path, func(dir int, base string) (err error) {
			p := &place{tree: e.tree, path: e.path, dir: dir, name: base, entry: e}
			if p.host, err = statAt(dir, base); err != nil {
				return err
			}
			switch e.kind {
			case kindHeld:
				return g.keepHeld(p, isUrgent)
			case kindDeleted:
				return g.keepDeleted(p)
			default:
				return g.keepRedacted(p)
			}
		})
	}
}

// keepHeld drops a held file that has nothing of the workload's any more, gives the host a
// git file that has turned out harmless, and puts back a mount that the host has thrown off.
func (g *Guard) keepHeld(p *place, isUrgent bool) error {
	e := p.entry
	if late := e.late; late != nil {
		if errors.Is(late.checkIdle(), unix.EAGAIN) {
			return nil
		}
		defer late.close()
		if e.late = nil; errors.Join(restat(late), g.put(p, late, false)) != nil || p.entry != e {
			return nil
		}
	}
	if now := held.OriginOf(&p.host); e.isPending || now != e.compared {
		if settled, err := g.settle(p); settled || err != nil {
			return err
		}
	}
	// A stub that the host has removed would be in the way of git stash pop or rm -r, so it waits until it is needed.
	if g.isShown(e.path, e.source) || typeOf(&p.host) == unix.S_IFDIR || p.host.Mode == 0 && !isUrgent {
		return nil
	}
	return g.showHeld(p)
}

func restat(s *source) (err error) {
	s.stat, err = statAt(s.fd, "")
	return err
}

// settle reports whether an entry has gone. A copy that merely equals the host's file stays
// until that changes: git would take a sudden other inode for an edit.
func (g *Guard) settle(p *place) (bool, error) {
	e := p.entry
	s, err := openSource(unix.AT_FDCWD, e.source)
	if err != nil {
		return false, err
	}
	defer s.close()
	if s.fileType() == unix.S_IFREG && s.checkIdle() != nil {
		return false, nil
	}
	if e.isPending && typeOf(&p.host) == unix.S_IFREG {
		// This changes nothing, but tells those who watch the directory.
		_ = unix.Fchmodat(p.dir, p.name, uint32(p.host.Mode)&^unix.S_IFMT, 0)
	}
	wasSame := e.isSame && !e.isPending
	e.isPending, e.compared = false, held.OriginOf(&p.host)
	e.isSame = e.compared != held.Nothing && g.isSame(p, s)
	if e.compared == e.origin || !e.isSame && !wasSame {
		return g.accept(p, s)
	}
	if e.hasSecrets {
		// The copy replaces the mount, so that the secrets show at no moment.
		e.unstore()
		e.kind, e.source = kindRedacted, ""
		return true, g.keepRedacted(p)
	}
	return true, g.release(e)
}

// follow moves an entry with its directory, which the host has renamed.
func (g *Guard) follow(e *entry) {
	dir, err := readlink(unix.AT_FDCWD, ownLink(e.dir))
	name := dir + "/" + path.Base(e.path)
	if err != nil || name == e.path || !exists(dir) {
		return
	}
	if g.treeOf(name) == e.tree && g.entries[name] == nil {
		_ = g.moveEntry(e, name) // At worst it is applied at its old path.
	} else if e.stub != nil {
		e.dropStub()
		held.RemoveStub(e.dir, path.Base(e.path))
	}
}

// isSame reports whether the host's file is like s, but for its secrets.
func (g *Guard) isSame(p *place, s *source) bool {
	host, err := openSource(p.dir, p.name)
	if err != nil {
		return false
	}
	defer host.close()
	theirs, err := host.text()
	if err == nil && p.entry.hasSecrets {
		theirs, err = g.redact(p, theirs)
	}
	ours, ourErr := s.text()
	return err == nil && ourErr == nil && host.stat.Mode == s.stat.Mode && ours == theirs
}

// keepDeleted drops a deletion that the host has made too, and that of a directory to which it has added.
func (g *Guard) keepDeleted(p *place) error {
	e := p.entry
	if p.host.Mode == 0 || (typeOf(&p.host) == unix.S_IFDIR) != (e.hostType == unix.S_IFDIR) || e.hostType == unix.S_IFDIR && !g.looksEmpty(e.path) {
		return g.release(e)
	}
	if seen, err := statAt(g.view, "."+e.path); err != nil || seen.Mode == 0 {
		return err
	}
	return g.showNothing(e.path, e.hostType == unix.S_IFDIR)
}
