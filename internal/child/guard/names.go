package guard

import (
	"bytes"
	"errors"
	"io/fs"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// locateNew returns a place for a new file that is no directory.
func (c *call) locateNew(n named) (*place, error) {
	p, err := c.locate(n, theName)
	switch {
	case err != nil:
		return nil, err
	case p.fileType() != 0:
		return nil, unix.EEXIST
	case p.slash:
		return nil, unix.ENOENT
	}
	return p, nil
}

// add makes a new file at a place, or holds it.
func (g *Guard) add(p *place, fileType uint32, create maker) error {
	if g.isObeyed(p, fileType) {
		return g.holdNew(p, create)
	}
	if err := g.admitName(p); err != nil {
		return err
	}
	return create(p.dir, p.name)
}

func (c *call) mkdir(n named, mode uint32) error {
	p, err := c.locate(n, theName)
	// Most calls find the directory there, and need no umask.
	if err == nil && p.fileType() == 0 {
		err = c.takeUmask()
	}
	if err != nil {
		return err
	}
	return c.guard.makeDirectory(p, mode)
}

func (g *Guard) makeDirectory(p *place, mode uint32) error {
	switch {
	case p.fileType() != 0:
		return unix.EEXIST
	case p.entry != nil && typeOf(&p.host) == unix.S_IFDIR:
		// The host has had it all along.
		return g.release(p.entry)
	case p.entry != nil:
		// A directory cannot be mounted on the file that the host still has.
		return unix.EBUSY
	}
	if err := g.admitName(p); err != nil {
		return err
	}
	if err := unix.Mkdirat(p.dir, p.name, mode); err != nil {
		return err
	}
	if g.rules.searched[parent(p.path)] {
		g.rules.searched[p.path] = true
	}
	return nil
}

func (c *call) mknod(n named, mode uint32) error {
	if mode&unix.S_IFMT == 0 {
		mode |= unix.S_IFREG
	}
	fileType := mode & unix.S_IFMT
	if !slices.Contains([]uint32{unix.S_IFREG, unix.S_IFIFO, unix.S_IFSOCK, unix.S_IFCHR, unix.S_IFBLK}, fileType) {
		return errPass
	}
	p, err := c.locateNew(n)
	if err == nil {
		err = c.takeUmask()
	}
	if err != nil {
		return err
	}
	if fileType == unix.S_IFCHR || fileType == unix.S_IFBLK {
		return unix.EPERM
	}
	return c.guard.add(p, fileType, func(dir int, name string) error { return unix.Mknodat(dir, name, mode, 0) })
}

func (c *call) symlink(address uint64, n named) error {
	target, err := c.text(address)
	if err != nil || target == "" {
		return errPass
	}
	p, err := c.locateNew(n)
	if err != nil {
		return err
	}
	return c.guard.add(p, unix.S_IFLNK, func(dir int, name string) error { return unix.Symlinkat(target, dir, name) })
}

// link copies a file that is obeyed under either name, or a write to the other would reach it.
func (c *call) link(old, n named, flags int) error {
	g := c.guard
	if flags&^(unix.AT_SYMLINK_FOLLOW|unix.AT_EMPTY_PATH) != 0 {
		return errPass
	}
	s, from, sourceErr := c.linkSource(old, flags)
	to, err := c.locateNew(n)
	switch {
	case errors.Is(err, errPass):
		return err
	case sourceErr != nil && !errors.Is(sourceErr, unix.EISDIR) && !errors.Is(sourceErr, unix.EXDEV):
		return sourceErr
	case err != nil:
		return err
	case errors.Is(sourceErr, unix.EISDIR):
		return unix.EPERM
	case sourceErr != nil, from != nil && from.tree != to.tree:
		return unix.EXDEV
	case g.isObeyed(to, s.fileType()):
		if err := to.mayChangeNames(); err != nil {
			return err
		}
		return g.put(to, s, false)
	case from != nil && g.isObeyed(from, s.fileType()):
		return g.add(to, s.fileType(), s.copyTo)
	}
	if err := g.add(to, s.fileType(), s.linkTo); err != nil {
		return err
	}
	g.countLink(&s.stat, true)
	return nil
}

// linkSource returns the file that is to get another name, and its place unless it is
// a descriptor that the guard has opened, as with O_TMPFILE.
func (c *call) linkSource(old named, flags int) (*source, *place, error) {
	name, err := c.text(old.address)
	if err != nil {
		return nil, nil, unix.EFAULT
	}
	how := theFile
	fd, isDescriptor := old.dir, name == "" && flags&unix.AT_EMPTY_PATH != 0
	if flags&unix.AT_SYMLINK_FOLLOW != 0 && !isDescriptor {
		how = theTarget
		fd, isDescriptor = c.ownDescriptor(name)
	}
	if isDescriptor && c.isWritable(fd) {
		var s *source
		err := c.onDescriptor(fd, func(link string) (err error) {
			s, err = newSource(unix.Open(link, unix.O_PATH|unix.O_CLOEXEC, 0))
			return err
		})
		if err != nil {
			return nil, nil, unix.EXDEV
		}
		c.closing = append(c.closing, s.fd)
		return s, nil, nil
	}
	if isDescriptor {
		name, _ = c.livePathOf(fd)
	}
	p, err := c.locateText(old.dir, name, how)
	switch {
	case errors.Is(err, errPass) && name != "" && c.sees(old.dir, name):
		return nil, nil, unix.EXDEV
	case errors.Is(err, errPass), err == nil && p.fileType() == 0:
		return nil, nil, unix.ENOENT
	case err != nil:
		return nil, nil, err
	case p.slash && !p.isDir():
		return nil, nil, unix.ENOTDIR
	}
	s, err := c.openSeen(p)
	return s, p, err
}

// sees reports whether the caller has a file at a path, for the choice of an error.
func (c *call) sees(dir int, name string) bool {
	if name[0] != '/' {
		base, _ := c.pathOf(dir)
		name = base + "/" + name
	}
	return exists(name)
}

func (c *call) unlink(n named, flags int) error {
	if flags&^unix.AT_REMOVEDIR != 0 {
		return errPass
	}
	p, err := c.locate(n, theName)
	switch {
	case err != nil:
		return err
	case p.fileType() == 0:
		return unix.ENOENT
	case flags != 0 && !p.isDir(), p.slash && !p.isDir():
		return unix.ENOTDIR
	case flags != 0:
		return c.guard.removeDirectory(p)
	case p.isDir():
		return unix.Unlinkat(p.dir, p.given(), 0)
	}
	return c.guard.remove(p)
}

// remove deletes a file that is no directory, or holds its deletion.
func (g *Guard) remove(p *place) error {
	switch {
	case isMountRoot(&p.host):
		return unix.EBUSY
	case !g.isObeyed(p, p.fileType()) || g.mayDelete(p):
		if err := unix.Unlinkat(p.dir, p.name, 0); err != nil {
			return err
		}
		g.countLink(&p.host, false)
		g.forget(p.entry)
		return nil
	}
	if err := p.mayChangeNames(); err != nil {
		return err
	}
	return g.holdDeletion(p)
}

// removeDirectory leaves the host a directory whose files' deletions are held.
func (g *Guard) removeDirectory(p *place) error {
	if isMountRoot(&p.host) {
		return unix.EBUSY
	}
	err := unix.Unlinkat(p.dir, p.name, unix.AT_REMOVEDIR)
	if errors.Is(err, unix.ENOTEMPTY) && g.looksEmpty(p.path) {
		return g.erase(p)
	}
	return err
}

// looksEmpty reports whether the workload sees nothing in a directory.
func (g *Guard) looksEmpty(dir string) bool {
	names, err := g.namesIn(dir)
	return err == nil && len(names) == 0
}

// namesIn lists a directory as the workload sees it.
func (g *Guard) namesIn(dir string) ([]fs.DirEntry, error) {
	entries, err := entriesOf(dir)
	return slices.DeleteFunc(entries, func(listed fs.DirEntry) bool {
		e := g.entries[dir+"/"+listed.Name()]
		return e != nil && e.kind == kindDeleted
	}), err
}

// bind makes a Unix socket's file. It gives the kernel the caller's own path, which the
// socket goes on to report. Should that lead elsewhere by then, a socket is still no content.
func (c *call) bind(socket int, address uint64, size int) error {
	var raw unix.RawSockaddrUnix
	const header = int(unsafe.Offsetof(raw.Path))
	whole := unsafe.Slice((*byte)(unsafe.Pointer(&raw)), unsafe.Sizeof(raw))
	if size <= header || size > len(whole) || c.read(address, whole[:size]) != nil || raw.Family != unix.AF_UNIX {
		return errPass
	}
	name, _, _ := bytes.Cut(whole[header:], []byte{0})
	p, err := c.locateText(unix.AT_FDCWD, string(name), theName)
	switch {
	case err != nil:
		return err
	case p.fileType() != 0:
		return unix.EADDRINUSE
	case c.guard.isObeyed(p, unix.S_IFSOCK):
		return unix.EPERM
	}
	if socket, err = c.duplicate(socket); err != nil {
		return err
	}
	if err := errors.Join(c.takeUmask(), c.guard.admitName(p)); err != nil {
		return err
	}
	dir, _ := c.pathOf(unix.AT_FDCWD)
	// To git, even a socket with one of two names completes a repository.
	if len(c.locked) > 0 || strings.HasPrefix(string(name), "/proc/") || strings.HasPrefix(string(name), "/dev/fd/") || len(name) == len(raw.Path) {
		dir, name = ownLink(p.dir), []byte(p.name)
	}
	if err := unix.Chdir(dir); err != nil && name[0] != '/' {
		return err
	}
	defer unix.Chdir("/") //nolint:errcheck // The guard uses no other relative path.
	return unix.Bind(socket, &unix.SockaddrUnix{Name: string(name)})
}
