package guard

import (
	"errors"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/trapped"
	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/held"
)

const (
	// maxTries is how many times an open is tried if the host keeps replacing the file meanwhile.
	maxTries = 8
	// maxOwnLinks bounds the files whose links are counted. Any others are copied when written.
	maxOwnLinks = 1 << 20
)

// errChanged says that the host has changed a name between the guard's check and its use.
var errChanged = unix.ESTALE

func (c *call) open(n pathArg, flags int, mode uint32) error {
	how := forTarget
	if flags&unix.O_NOFOLLOW != 0 || flags&(unix.O_CREAT|unix.O_EXCL) == unix.O_CREAT|unix.O_EXCL {
		how = forFile
	}
	name, err := c.Text(n.address)
	for try := 0; err == nil || errors.Is(err, errChanged) && try < maxTries; try++ {
		var p *place
		if p, err = c.locateText(n.dir, name, how); err == nil {
			if err = c.openPlace(p, flags, mode); err == nil {
				return nil
			}
		}
	}
	return err
}

func (c *call) openPlace(p *place, flags int, mode uint32) error {
	creates, isNew := flags&unix.O_CREAT != 0, p.fileType() == 0
	switch {
	case flags&unix.O_TMPFILE == unix.O_TMPFILE && p.isDir():
		return c.create(p.dir, p.name, flags, flags, mode)
	case creates && p.slash, flags&unix.O_DIRECTORY != 0:
		return trapped.ErrPass
	case isNew && !creates:
		return unix.ENOENT
	case isNew:
		return c.openNew(p, flags, mode)
	case creates && flags&unix.O_EXCL != 0:
		return unix.EEXIST
	case p.fileType() == unix.S_IFIFO && p.override == nil && c.guard.isObeyed(p, unix.S_IFIFO):
		return unix.EACCES
	case p.fileType() != unix.S_IFREG, p.slash, flags&(unix.O_ACCMODE|unix.O_TRUNC) == unix.O_RDONLY:
		// None of these needs a writable mount.
		return trapped.ErrPass
	}
	s, err := c.writableFile(p, unix.W_OK, flags&unix.O_TRUNC != 0)
	if err != nil {
		return err
	}
	// Without O_NONBLOCK, a lease on the file would hold up every other call.
	fd, err := unix.Open(fileops.ProcLink(s.FD), flags&^(unix.O_CREAT|unix.O_EXCL|unix.O_NOFOLLOW)|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
	if err != nil {
		return err
	}
	c.opened = &opened{fd: fd, flags: flags}
	_, err = unix.FcntlInt(uintptr(fd), unix.F_SETFL, flags&^unix.O_ASYNC)
	return err
}

func (c *call) openNew(p *place, flags int, mode uint32) error {
	create := func(dir int, name string) error { return c.create(dir, name, flags, flags|unix.O_EXCL, mode) }
	if c.guard.isObeyed(p, unix.S_IFREG) {
		return c.guard.holdNew(p, create)
	}
	if err := c.guard.checkNewName(p); err != nil {
		return err
	}
	err := create(p.dir, p.name)
	if errors.Is(err, unix.EEXIST) && flags&unix.O_EXCL == 0 {
		return errChanged
	}
	if err == nil {
		c.guard.hidden.NoteOwnFile(p.dir, p.path)
	}
	return err
}

// create opens a new file for the caller with flags. asked are the flags that the caller gave.
func (c *call) create(dir int, name string, asked, flags int, mode uint32) error {
	if err := c.takeUmask(); err != nil {
		return err
	}
	fd, err := unix.Openat(dir, name, flags|unix.O_NOFOLLOW|unix.O_CLOEXEC, mode)
	if err == nil {
		c.opened = &opened{fd: fd, flags: asked}
	}
	return err
}

// ownership takes the place of R_OK or W_OK where a call needs the caller to own the file.
const ownership = 0

// writableFile returns the file to change in place of the one at p. For an obeyed file that is a
// held copy. For a file with hard links that the workload did not make, it is a copy that replaces
// the file at p. right is the access that is checked before any copy is made. empty says that the
// file is about to be truncated, so a copy needs no content.
func (c *call) writableFile(p *place, right uint32, empty bool) (*fileops.Handle, error) {
	g := c.guard
	if err := g.scrubGitLog(p); err != nil {
		return nil, err
	}
	s, err := c.openVisible(p)
	if err != nil {
		return nil, err
	}
	if s.Type() != p.fileType() {
		return nil, errChanged
	}
	if p.override != nil && p.override.kind == kindHeld {
		if p.override.isDirty = true; p.override.tracking != (held.Tracking{}) {
			err = g.track(p.override, held.Tracking{})
		}
		return s, err
	}
	isObeyed := g.isObeyed(p, s.Type())
	if !isObeyed && (s.Type() != unix.S_IFREG || s.Stat.Nlink <= max(1, g.ownLinks[guardmsg.IDOf(&s.Stat)])) {
		return s, nil
	}
	if right != ownership {
		err = unix.Faccessat2(p.dir, p.name, right, unix.AT_EACCESS|unix.AT_SYMLINK_NOFOLLOW)
	} else if p.host.Uid != g.uid {
		err = unix.EPERM
	}
	if err != nil {
		return nil, err
	}
	create := s.CopyTo
	if empty {
		create = s.NewFileLike(func(*os.File) error { return nil })
	}
	if isObeyed {
		err = g.hold(p, create)
	} else {
		err = fileops.Install(p.dir, p.dir, p.name, create)
	}
	if err != nil {
		return nil, err
	}
	if s, err = c.openVisible(p); err == nil && !isObeyed && s.Stat.Nlink > 1 {
		return nil, errChanged
	}
	return s, err
}

// countLink records that the workload has added or removed a hard link to a file. A file whose
// links are all the workload's is written in place.
func (g *Guard) countLink(before *unix.Statx_t, added bool) {
	id := guardmsg.IDOf(before)
	own := max(1, g.ownLinks[id])
	switch {
	case added && own == before.Nlink && len(g.ownLinks) < maxOwnLinks:
		g.ownLinks[id] = own + 1
	case !added && own > 2:
		g.ownLinks[id] = own - 1
	case !added:
		delete(g.ownLinks, id)
	}
}
