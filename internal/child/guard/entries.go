package guard

import (
	"errors"
	"maps"
	"os"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/held"
)

// maxEntries bounds the names at which a sandbox sees something else than the host, each of which is a mount.
const maxEntries = 4096

type kind int

const (
	// kindHeld is the workload's own file, in the change set.
	kindHeld kind = iota
	// kindDeleted is a file or directory that the host still has.
	kindDeleted
	// kindRedacted is a copy of the host's file without its secrets.
	kindRedacted
)

// entry is a name at which the workload sees something else than the host does.
type entry struct {
	tree *tree
	path string
	// dir is a handle on its directory.
	dir  int
	kind kind
	// source is the file that is shown, and fileType its type. Both are empty for kindDeleted.
	source   string
	fileType uint32
	// origin and hostType describe the host's file that it replaces.
	origin   held.Origin
	hostType uint32
	// hasSecrets says that the host's file has some that the workload is not shown.
	hasSecrets bool
	// isPending says that it may have been written since it was last compared with the host's file.
	isPending bool
	// compared is the host's file at that time, and isSame says that the two were equal.
	compared held.Origin
	isSame   bool
	// late is the file that it was copied from, while that is still being written.
	late *source
	// stub is what its mount stands on, if the host has no file.
	stub *os.File
}

// entryFor returns the entry of a place, which may be new and not yet listed.
func (g *Guard) entryFor(p *place) (*entry, error) {
	if p.entry != nil {
		return p.entry, nil
	}
	if len(g.entries) >= maxEntries {
		return nil, unix.EDQUOT
	}
	return &entry{tree: p.tree, path: p.path, dir: -1, kind: kindRedacted, origin: held.OriginOf(&p.host), hostType: typeOf(&p.host)}, nil
}

func (g *Guard) enter(p *place, e *entry) {
	p.entry, g.entries[e.path] = e, e
	e.dropDir()
	e.dir, _ = unix.FcntlInt(uintptr(p.dir), unix.F_DUPFD_CLOEXEC, 0) // Without it, it does not follow a rename.
	g.watch()
}

// isStored reports whether the change set has the entry.
func (e *entry) isStored() bool { return e.kind != kindRedacted && e.hostType != unix.S_IFDIR }

// entriesIn returns the entries at and beneath a path.
func (g *Guard) entriesIn(dir string) []*entry {
	return slices.DeleteFunc(slices.Collect(maps.Values(g.entries)), func(e *entry) bool { return !within(dir, e.path) })
}

// holdNew holds a file that the workload adds to a directory.
func (g *Guard) holdNew(p *place, create maker) error {
	if err := p.mayChangeNames(); err != nil {
		return err
	}
	return g.hold(p, create)
}

// hold makes a file in the change set, and shows it at a place.
func (g *Guard) hold(p *place, create maker) error {
	if typeOf(&p.host) == unix.S_IFDIR {
		// A file cannot be mounted on the directory that the host still has.
		return unix.EBUSY
	}
	e, err := g.storeAt(p, create)
	if err != nil {
		return err
	}
	stat, err := statAt(unix.AT_FDCWD, e.stored(held.Upper))
	e.kind, e.source, e.fileType = kindHeld, e.stored(held.Upper), typeOf(&stat)
	e.isPending = true
	if err == nil {
		err = g.showHeld(p)
	}
	if err != nil && p.host.Mode == 0 {
		_ = g.release(e)
	}
	return err
}

// showHeld mounts a held file on the host's, or on a stub where the host has none. A
// stub is empty, and goes with the last sandbox that uses it.
func (g *Guard) showHeld(p *place) error {
	e := p.entry
	if held.OriginOf(&p.host) == held.Nothing {
		e.dropStub()
		flags := unix.O_RDONLY | unix.O_NOFOLLOW | unix.O_NONBLOCK | unix.O_CLOEXEC
		fd, err := unix.Openat(p.dir, p.name, flags|unix.O_CREAT|unix.O_EXCL, 0o444)
		if err == nil {
			marked := []unix.Timespec{{Sec: held.StubTime}, {Sec: held.StubTime}}
			err = errors.Join(unix.UtimesNanoAt(fd, "", marked, unix.AT_EMPTY_PATH), unix.Fchmod(fd, 0o644))
		} else if errors.Is(err, unix.EEXIST) {
			fd, err = unix.Openat(p.dir, p.name, flags, 0)
		}
		if fd >= 0 {
			e.stub, e.hostType = os.NewFile(uintptr(fd), "stub"), unix.S_IFREG
			_ = unix.Flock(fd, unix.LOCK_SH|unix.LOCK_NB) // If it is being removed, the upkeep makes another.
		}
		if err != nil {
			return err
		}
	}
	g.relist(e)
	return g.show(e.path, e.source)
}

func (e *entry) dropDir() {
	if e.dir >= 0 {
		_ = unix.Close(e.dir)
	}
	e.dir = -1
}

func (e *entry) dropStub() {
	_ = e.stub.Close() // It may be nil.
	e.stub = nil
}

// removeStub reports whether it has removed the entry's stub, and with that the mount.
func (e *entry) removeStub() (removed bool) {
	if e.stub == nil {
		return false
	}
	e.dropStub()
	_ = inDirectory(e.path, func(dir int, name string) error { removed = held.RemoveStub(dir, name); return nil })
	return removed
}

// put makes an obeyed name show what s has. isHeld says that s is in the change set
// already, and is about to lose its name there.
func (g *Guard) put(p *place, s *source, isHeld bool) error {
	if accepted, err := g.accept(p, s); accepted || err != nil {
		return err
	}
	switch {
	case isHeld:
		return g.hold(p, s.linkTo)
	case s.fileType() != unix.S_IFREG:
		return g.hold(p, s.copyTo)
	}
	// The caller has synced the file that is about to go, if it cares.
	return g.hold(p, s.makeLike(func(to *os.File) error { return errors.Join(s.pour(to), to.Sync()) }))
}

// followWriters shows the very file that an entry was copied from, if that is still being
// written. It is about to lose its last name on the host, and is copied again once it is closed.
func (g *Guard) followWriters(e *entry, from *place, s *source) {
	if e.kind == kindHeld && s.stat.Nlink == 1 && errors.Is(s.checkIdle(), unix.EAGAIN) && g.show(e.path, from.path) == nil {
		e.late, _ = s.duplicate() // Without it, the upkeep shows the copy.
	}
}

// holdDeletion makes an obeyed file vanish for the workload alone.
func (g *Guard) holdDeletion(p *place) error {
	if p.entry != nil && (p.host.Mode == 0 || p.entry.removeStub()) {
		g.forget(p.entry)
		return nil
	}
	if _, err := g.storeAt(p, func(dir int, name string) error { return unix.Mknodat(dir, name, unix.S_IFCHR, 0) }); err != nil {
		return err
	}
	return g.erase(p)
}

func (g *Guard) erase(p *place) error {
	e, err := g.entryFor(p)
	if err != nil {
		return err
	}
	e.kind, e.source, e.fileType, e.isPending = kindDeleted, "", 0, false
	g.enter(p, e)
	e.markDeleted(true)
	g.relist(e)
	return g.showNothing(e.path, e.hostType == unix.S_IFDIR)
}

// release shows the host's own file again, and drops the entry.
func (g *Guard) release(e *entry) error {
	if !e.removeStub() {
		if err := g.unshow(e.path); err != nil {
			return err
		}
	}
	g.forget(e)
	return nil
}

func inDirectory(whole string, fn func(dir int, name string) error) error {
	above, name := split(whole)
	dir, err := openPath(unix.AT_FDCWD, above, unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	return fn(dir, name)
}

// forget drops an entry, if there is one, whose mount has gone.
func (g *Guard) forget(e *entry) {
	if e == nil {
		return
	}
	e.dropContent()
	e.dropStub()
	e.dropDir()
	if e.isStored() {
		e.unstore()
	}
	e.markDeleted(false)
	delete(g.entries, e.path)
}

// dropContent lets go of what an entry has outside the change set.
func (e *entry) dropContent() {
	if e.late != nil {
		e.late.close()
		e.late = nil
	}
	if e.kind == kindRedacted && e.source != "" {
		_ = unix.Unlink(e.source) // At worst it takes room until the sandbox ends.
	}
}

// moveEntries follows the rename of a directory. The mounts have moved with it.
func (g *Guard) moveEntries(from, to string) (err error) {
	for _, e := range g.entriesIn(from) {
		err = errors.Join(err, g.moveEntry(e, to+strings.TrimPrefix(e.path, from)))
	}
	for _, e := range g.entriesIn(to) {
		e.markDeleted(true)
	}
	return err
}

func (g *Guard) moveEntry(e *entry, to string) error {
	before := *e
	delete(g.entries, e.path)
	e.path, g.entries[to] = to, e
	g.relist(e)
	if !e.isStored() {
		return nil
	}
	return g.restore(e, &before)
}

// reload looks at a place again.
func (g *Guard) reload(p *place) (err error) {
	if p.host, err = statAt(p.dir, p.name); err == nil {
		err = g.coverSecrets(p)
	}
	p.entry = g.entries[p.path]
	return err
}
