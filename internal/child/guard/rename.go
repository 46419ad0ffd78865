package guard

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/obeyed"
)

func (c *call) rename(old, n named, flags int) error {
	if flags != 0 && flags != unix.RENAME_NOREPLACE && flags != unix.RENAME_EXCHANGE {
		return errPass
	}
	from, err := c.locate(old, theName)
	if err != nil {
		return err
	}
	to, err := c.locate(n, theName)
	switch {
	case err != nil:
		return err
	case from.tree != to.tree:
		return unix.EXDEV
	case from.fileType() == 0, flags == unix.RENAME_EXCHANGE && to.fileType() == 0:
		return unix.ENOENT
	case flags == unix.RENAME_NOREPLACE && to.fileType() != 0:
		return unix.EEXIST
	case flags == unix.RENAME_EXCHANGE:
		return c.guard.exchange(from, to)
	}
	return c.move(from, to, flags)
}

// move renames a file or directory that exists.
func (c *call) move(from, to *place, flags int) error {
	switch {
	case from.path != to.path && within(from.path, to.path):
		return unix.EINVAL
	case from.path != to.path && within(to.path, from.path):
		return unix.ENOTEMPTY
	case !from.isDir() && (from.slash || to.slash):
		return unix.ENOTDIR
	case from.path == to.path:
		return nil
	case from.isDir() && to.fileType() != 0 && !to.isDir():
		return unix.ENOTDIR
	case !from.isDir() && to.isDir():
		return unix.EISDIR
	case isMountRoot(&from.host), isMountRoot(&to.host):
		return unix.EBUSY
	case from.isDir():
		return c.moveDirectory(from, to, flags)
	}
	return c.moveFile(from, to, flags)
}

// isAlike reports whether the host obeys the same files beneath two places.
func (g *Guard) isAlike(a, b *place) bool {
	first, second := g.stateOf(a.tree, a.path), g.stateOf(b.tree, b.path)
	return first.SameBeneath(second) && !g.leads(a, first) && !g.leads(b, second) &&
		(obeyed.Fold(a.name) == ".git") == (obeyed.Fold(b.name) == ".git") && a.tree.hooksOwner(a.path) == "" && b.tree.hooksOwner(b.path) == ""
}

// exchange is left to the kernel where no obeyed file is concerned. Its callers know
// EINVAL from the filesystems that cannot do it.
func (g *Guard) exchange(a, b *place) error {
	if isMountRoot(&a.host) || isMountRoot(&b.host) {
		return unix.EBUSY
	}
	if !g.isAlike(a, b) || g.isObeyed(a, unix.S_IFLNK) || g.isObeyed(b, unix.S_IFLNK) || g.isNamedAsDraft(a.path) || g.isNamedAsDraft(b.path) ||
		len(g.entriesIn(a.path))+len(g.entriesIn(b.path)) > 0 {
		return unix.EINVAL
	}
	g.rules.forget()
	return unix.Renameat2(a.dir, a.given(), b.dir, b.given(), unix.RENAME_EXCHANGE)
}

func (c *call) moveFile(from, to *place, flags int) error {
	g := c.guard
	if from.entry == nil && g.isDraftOfHidden(from.path, &from.host) {
		return unix.EACCES
	}
	if text, ok := g.alternatesForHost(from, to); ok {
		if err := install(to.dir, to.dir, to.name, makeFile(permissionsOf(&from.host), withText(text))); err != nil {
			return err
		}
		return g.remove(from)
	}
	// As a link, the file would be obeyed in the most places. And another sandbox
	// can make it a link or a directory at any moment.
	if g.isAlike(from, to) && !g.isObeyed(from, unix.S_IFLNK) && !g.isObeyed(to, unix.S_IFLNK) {
		err := g.admitName(to)
		if err == nil {
			err = unix.Renameat2(from.dir, from.name, to.dir, to.name, uint(flags)) //nolint:gosec // It is 0 or 1.
		}
		if err == nil && to.host.Ino != from.host.Ino {
			g.noteDraft(to)
			g.countLink(&to.host, false)
		}
		return err
	}
	s, err := c.openSeen(from)
	if err != nil {
		return err
	}
	if err := errors.Join(from.mayChangeNames(), to.mayChangeNames(), g.admitName(to)); err != nil {
		return err
	}
	wasObeyed := g.isObeyed(from, s.fileType())
	switch {
	case g.isObeyed(to, s.fileType()) || to.fileType() != 0 && g.isObeyed(to, to.fileType()):
		err = g.put(to, s, from.entry != nil && from.entry.kind == kindHeld && from.entry.late == nil)
	case wasObeyed:
		err = install(to.dir, to.dir, to.name, s.copyTo)
	default:
		if err = install(to.dir, to.dir, to.name, s.linkTo); err == nil {
			g.countLink(&to.host, false)
			return unix.Unlinkat(from.dir, from.name, 0)
		} else if !g.isSecret(from) {
			err = install(to.dir, to.dir, to.name, s.copyTo)
		}
	}
	if err != nil {
		return err
	}
	if !wasObeyed && to.entry != nil {
		g.followWriters(to.entry, from, s)
	}
	return g.remove(from)
}

func (c *call) moveDirectory(from, to *place, flags int) error {
	g := c.guard
	if to.isDir() && !g.looksEmpty(to.path) {
		return unix.ENOTEMPTY
	}
	if g.isAlike(from, to) && len(g.entriesIn(to.path)) == 0 {
		err := g.admitName(to)
		if err == nil {
			// With the slash, the kernel insists that it is still a directory.
			err = unix.Renameat2(from.dir, from.name+"/", to.dir, to.name, uint(flags)) //nolint:gosec // It is 0 or 1.
		}
		if err != nil {
			return err
		}
		// Nothing is remembered of what lies among packages, which move by the thousand.
		if !g.stateOf(to.tree, to.path).Packaged() {
			g.rules.forget()
		}
		return g.moveEntries(from.path, to.path)
	}
	return c.moveContents(from, to)
}

// moveContents renames a directory file by file, since the host would obey other files
// in it afterwards than before.
func (c *call) moveContents(from, to *place) error {
	g := c.guard
	if err := errors.Join(from.mayChangeNames(), to.mayChangeNames()); err != nil {
		return err
	}
	names, err := g.namesIn(from.path)
	if err == nil && !to.isDir() {
		g.setUmask(0)
		err = g.makeDirectory(to, unix.S_IRWXU)
	}
	if err != nil {
		return err
	}
	if dir, err := c.keep(openPath(from.dir, from.name, unix.O_DIRECTORY)); err == nil {
		defer c.lend(dir, unix.S_IRWXU)()
	}
	for _, listed := range names {
		if err := c.moveOne(from.path, to.path, listed.Name()); err != nil {
			return err
		}
	}
	if err := unix.Fchmodat(to.dir, to.name, permissionsOf(&from.host)|unix.S_IRUSR|unix.S_IXUSR, 0); err != nil {
		return err
	}
	return g.removeDirectory(from)
}

// moveOne uses a call of its own, so that a large tree does not keep all its descriptors open.
func (c *call) moveOne(fromDir, toDir, name string) error {
	inner := &call{guard: c.guard, locked: c.locked[:len(c.locked):len(c.locked)]}
	defer inner.finish()
	from, err := inner.placeAt(fromDir+"/"+name, theName)
	if err != nil {
		return asErrno(err)
	}
	to, err := inner.placeAt(toDir+"/"+name, theName)
	if err != nil || from.fileType() == 0 {
		return asErrno(err)
	}
	return inner.move(from, to, 0)
}

// asErrno is for a step of a call that is half done, and so cannot be passed on.
func asErrno(err error) error {
	if errors.Is(err, errPass) {
		return unix.EBUSY
	}
	return err
}
