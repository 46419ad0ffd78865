package guard

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/tracked"
	"github.com/cordon/cordon/internal/child/guard/trees"
	"github.com/cordon/cordon/internal/model/held"
)

// isObeyed reports whether the host would obey a file of the given type at p.
func (g *Guard) isObeyed(p *place, fileType uint32) bool {
	if fileType == unix.S_IFDIR {
		return false
	}
	if p.override != nil || p.gitRole() != trees.NoRole {
		return true
	}
	s := g.rules.StateOf(p.tree, p.path)
	return s.Holds() || fileType == unix.S_IFLNK && g.rules.Leads(p.path, s)
}

// holdNew is hold for a new name. It first checks that the workload may write to the directory.
func (g *Guard) holdNew(p *place, create fileops.CreateFunc) error {
	if err := p.mayChangeNames(); err != nil {
		return err
	}
	return g.hold(p, create)
}

// hold creates a file in the change set, and shows it to the workload at p.
func (g *Guard) hold(p *place, create fileops.CreateFunc) error {
	if fileops.Type(&p.host) == unix.S_IFDIR {
		// A file cannot be mounted on the directory that the host still has.
		return unix.EBUSY
	}
	e, err := g.storeAt(p, create)
	if err != nil {
		return err
	}
	stored := e.changes.Path(e.relative())
	stat, err := fileops.Stat(unix.AT_FDCWD, stored)
	e.kind, e.source, e.fileType = kindHeld, stored, fileops.Type(&stat)
	e.isDirty = true
	if err == nil {
		err = g.showHeld(p)
	}
	if err != nil && p.host.Mode == 0 {
		_ = g.showHostFile(e)
	}
	return err
}

// storeAt creates a file in the change set, and returns p's override, which it adds if there is none.
func (g *Guard) storeAt(p *place, create fileops.CreateFunc) (*override, error) {
	e, err := g.overrideFor(p)
	if err == nil {
		err = e.changes.Attach(g.view)
	}
	if err == nil {
		err = g.track(e, tracked.Written(p.tree, p.path))
	}
	if err == nil {
		err = e.changes.Put(e.relative(), create)
	}
	if err != nil {
		return nil, err
	}
	e.dropContent()
	g.addOverride(p, e)
	return e, nil
}

// showHeld mounts a held file on the host's file. Where the host has none it first makes a stub:
// an empty file to mount on, which the last sandbox that uses it removes.
func (g *Guard) showHeld(p *place) error {
	e := p.override
	if held.OriginOf(&p.host) == held.Nothing {
		e.dropStub()
		var err error
		if e.stub, err = held.OpenStub(p.dir, p.name); e.stub != nil {
			e.hostType = unix.S_IFREG
		}
		if err != nil {
			return err
		}
	}
	g.fixListing(e)
	return g.view.Show(e.path, e.source)
}

// replaceObeyed gives the obeyed name p the content of s: on the host if that is harmless, and
// otherwise in the change set. isHeld says that s is in the change set already, and is about to
// lose its name there.
func (g *Guard) replaceObeyed(p *place, s *fileops.Handle, isHeld bool) error {
	if accepted, err := g.writeIfHarmless(p, s); accepted || err != nil {
		return err
	}
	switch {
	case isHeld:
		return g.hold(p, s.LinkTo)
	case s.Type() != unix.S_IFREG:
		return g.hold(p, s.CopyTo)
	}
	// The workload may have synced the original, so the copy is synced too.
	return g.hold(p, s.NewFileLike(func(to *os.File) error { return errors.Join(s.CopyContent(to), to.Sync()) }))
}

// followWriters handles a file that was renamed to an obeyed name while it is still open for
// writing. The workload is shown that file itself in place of the held copy, and the file is
// copied again once it is closed.
func (g *Guard) followWriters(e *override, from *place, s *fileops.Handle) {
	if e.kind == kindHeld && s.Stat.Nlink == 1 && errors.Is(s.CheckNoWriters(), unix.EAGAIN) && g.view.Show(e.path, from.path) == nil {
		e.beingWritten, _ = s.Duplicate() // If this fails, reconciling shows the copy.
	}
}

// holdDeletion makes an obeyed file vanish for the workload alone.
func (g *Guard) holdDeletion(p *place) error {
	if p.override != nil && (p.host.Mode == 0 || p.override.removeStub()) {
		g.dropOverride(p.override)
		return nil
	}
	// The change set records a deletion as the character device 0:0.
	if _, err := g.storeAt(p, func(dir int, name string) error { return unix.Mknodat(dir, name, unix.S_IFCHR, 0) }); err != nil {
		return err
	}
	return g.erase(p)
}

// erase makes p seem not to exist for the workload.
func (g *Guard) erase(p *place) error {
	e, err := g.overrideFor(p)
	if err != nil {
		return err
	}
	e.kind, e.source, e.fileType, e.isDirty = kindDeleted, "", 0, false
	g.addOverride(p, e)
	e.markDeleted(true)
	g.fixListing(e)
	return g.view.Erase(e.path, e.hostType == unix.S_IFDIR)
}
