package guard

import (
	"errors"
	"slices"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/trapped"
	"github.com/cordon/cordon/internal/model/obeyed"
	"github.com/cordon/cordon/internal/process/dirmode"
)

func (c *call) rename(old, n pathArg, flags int) error {
	if flags != 0 && flags != unix.RENAME_NOREPLACE && flags != unix.RENAME_EXCHANGE {
		return trapped.ErrPass
	}
	if len(c.guard.overrides) > 0 {
		c.noteIndex(old)
	}
	from, err := c.locate(old, forName)
	if err != nil {
		return err
	}
	to, err := c.locate(n, forName)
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
	case from.path != to.path && fileops.Within(from.path, to.path):
		return unix.EINVAL
	case from.path != to.path && fileops.Within(to.path, from.path):
		return unix.ENOTEMPTY
	case !from.isDir() && (from.slash || to.slash):
		return unix.ENOTDIR
	case from.path == to.path:
		return nil
	case from.isDir() && to.fileType() != 0 && !to.isDir():
		return unix.ENOTDIR
	case !from.isDir() && to.isDir():
		return unix.EISDIR
	case fileops.IsMountRoot(&from.host), fileops.IsMountRoot(&to.host):
		return unix.EBUSY
	case from.isDir():
		return c.moveDirectory(from, to, flags)
	}
	return c.moveFile(from, to, flags)
}

// haveSameRules reports whether the host obeys the same files beneath two places.
func (g *Guard) haveSameRules(a, b *place) bool {
	first, second := g.rules.StateOf(a.tree, a.path), g.rules.StateOf(b.tree, b.path)
	return first.SameBeneath(second) && !g.rules.Leads(a.path, first) && !g.rules.Leads(b.path, second) &&
		(obeyed.Fold(a.name) == ".git") == (obeyed.Fold(b.name) == ".git") && a.tree.HooksOwner(a.path) == "" && b.tree.HooksOwner(b.path) == ""
}

// exchange swaps two names if no obeyed file is concerned. Otherwise it fails with EINVAL, which
// callers already expect from filesystems that cannot exchange.
func (g *Guard) exchange(a, b *place) error {
	if fileops.IsMountRoot(&a.host) || fileops.IsMountRoot(&b.host) {
		return unix.EBUSY
	}
	if !g.haveSameRules(a, b) || g.isObeyed(a, unix.S_IFLNK) || g.isObeyed(b, unix.S_IFLNK) || g.hidden.HasDraftName(a.path) || g.hidden.HasDraftName(b.path) ||
		len(g.overridesIn(a.path))+len(g.overridesIn(b.path)) > 0 {
		return unix.EINVAL
	}
	g.rules.Forget()
	return unix.Renameat2(a.dir, a.given(), b.dir, b.given(), unix.RENAME_EXCHANGE)
}

func (c *call) moveFile(from, to *place, flags int) error {
	g := c.guard
	if from.override == nil && g.hidden.IsDraft(from.path, &from.host) {
		return unix.EACCES
	}
	if text, ok := g.alternatesForHost(from, to); ok {
		if err := fileops.Install(to.dir, to.dir, to.name, fileops.NewFile(fileops.Permissions(&from.host), fileops.WithText(text))); err != nil {
			return err
		}
		return g.remove(from)
	}
	// Another sandbox can swap the file for a link or a directory at any moment, so a plain
	// rename is safe only if it would be safe for those too.
	if g.haveSameRules(from, to) && !g.isObeyed(from, unix.S_IFLNK) && !g.isObeyed(to, unix.S_IFLNK) {
		err := g.checkNewName(to)
		if err == nil {
			err = unix.Renameat2(from.dir, from.name, to.dir, to.name, uint(flags)) //nolint:gosec // It is 0 or 1.
		}
		if err == nil && to.host.Ino != from.host.Ino {
			g.hidden.NoteOwnFile(to.dir, to.path)
			g.countLink(&to.host, false)
		}
		return err
	}
	s, err := c.openVisible(from)
	if err != nil {
		return err
	}
	if err := errors.Join(from.mayChangeNames(), to.mayChangeNames(), g.checkNewName(to)); err != nil {
		return err
	}
	wasObeyed := g.isObeyed(from, s.Type())
	switch {
	case g.isObeyed(to, s.Type()) || to.fileType() != 0 && g.isObeyed(to, to.fileType()):
		err = g.replaceObeyed(to, s, from.override != nil && from.override.kind == kindHeld && from.override.beingWritten == nil)
	case wasObeyed:
		err = fileops.Install(to.dir, to.dir, to.name, s.CopyTo)
	default:
		if err = fileops.Install(to.dir, to.dir, to.name, s.LinkTo); err == nil {
			g.countLink(&to.host, false)
			return unix.Unlinkat(from.dir, from.name, 0)
		} else if !g.isSecret(from) {
			err = fileops.Install(to.dir, to.dir, to.name, s.CopyTo)
		}
	}
	if err != nil {
		return err
	}
	if !wasObeyed && to.override != nil {
		g.followWriters(to.override, from, s)
	}
	return g.remove(from)
}

func (c *call) moveDirectory(from, to *place, flags int) error {
	g := c.guard
	if to.isDir() && !g.looksEmpty(to.path) {
		return unix.ENOTEMPTY
	}
	if g.haveSameRules(from, to) && len(g.overridesIn(to.path)) == 0 {
		err := g.checkNewName(to)
		if err == nil {
			// The trailing slash makes the rename fail if the source is no longer a directory.
			err = unix.Renameat2(from.dir, from.name+"/", to.dir, to.name, uint(flags)) //nolint:gosec // It is 0 or 1.
		}
		if err != nil {
			return err
		}
		// Keep the cache for a rename among installed packages: the rules never search there, and
		// package managers rename directories by the thousand.
		if !g.rules.StateOf(to.tree, to.path).Packaged() {
			g.rules.Forget()
		}
		return g.moveOverrides(from.path, to.path)
	}
	return c.moveContents(from, to)
}

// moveContents renames a directory file by file. It is for a directory in which the host would
// obey other files under the new name than under the old.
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
	if dir, err := c.Keep(fileops.OpenPath(from.dir, from.name, unix.O_DIRECTORY)); err == nil {
		defer fileops.AddPermissions(dir, unix.S_IRWXU)()
	}
	for _, listed := range names {
		if err := c.moveOne(from.path, to.path, listed.Name()); err != nil {
			return err
		}
	}
	dir, err := c.Keep(fileops.OpenPath(to.dir, to.name, unix.O_DIRECTORY))
	if err == nil {
		err = dirmode.Set(dir, uint32(from.host.Mode)|unix.S_IRUSR|unix.S_IXUSR)
	}
	if err != nil {
		return err
	}
	return g.removeDirectory(from)
}

// moveOne moves one entry for moveContents. It uses a call of its own, so that a large tree does
// not keep all its descriptors open.
func (c *call) moveOne(fromDir, toDir, name string) error {
	inner := c.guard.newCall()
	inner.locked = slices.Clip(c.locked)
	defer inner.finish()
	from, err := inner.placeAt(fromDir+"/"+name, forName)
	if err != nil {
		return withoutPass(err)
	}
	to, err := inner.placeAt(toDir+"/"+name, forName)
	if err != nil || from.fileType() == 0 {
		return withoutPass(err)
	}
	return inner.move(from, to, 0)
}

// withoutPass turns ErrPass into EBUSY, for a call that is half done and so cannot be passed on.
func withoutPass(err error) error {
	if errors.Is(err, trapped.ErrPass) {
		return unix.EBUSY
	}
	return err
}
