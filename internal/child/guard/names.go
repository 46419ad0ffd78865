package guard

import (
	"bytes"
	"errors"
	"io/fs"
	"slices"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/trapped"
)

// locateNew resolves the path of a new file that is not a directory. It fails if the name exists.
func (c *call) locateNew(n pathArg) (*place, error) {
	p, err := c.locate(n, forName)
	switch {
	case err != nil:
		return nil, err
	case p.fileType() != 0:
		return nil, unix.EEXIST
	case p.slash:
		return nil, unix.ENOENT
	case fileops.IsMountRoot(&p.host):
		// A link there could lead what the host writes to a hidden path elsewhere.
		return nil, unix.EROFS
	}
	return p, nil
}

// add creates a new file at p on the host, or in the change set if it would be obeyed.
func (g *Guard) add(p *place, fileType uint32, create fileops.CreateFunc) error {
	if g.isObeyed(p, fileType) {
		return g.holdNew(p, create)
	}
	if err := g.checkNewName(p); err != nil {
		return err
	}
	return create(p.dir, p.name)
}

func (c *call) mkdir(n pathArg, mode uint32) error {
	p, err := c.locate(n, forName)
	// Read the umask only for a new directory: most calls find that it exists already.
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
	case p.override != nil && fileops.Type(&p.host) == unix.S_IFDIR:
		// The workload had deleted the directory, and the host still has it.
		return g.showHostFile(p.override)
	case p.override != nil:
		// A directory cannot be mounted on the file that the host still has.
		return unix.EBUSY
	}
	if err := g.checkNewName(p); err != nil {
		return err
	}
	if err := unix.Mkdirat(p.dir, p.name, mode); err != nil {
		return err
	}
	g.rules.NoteNewDir(p.path)
	return nil
}

func (c *call) mknod(n pathArg, mode uint32) error {
	if mode&unix.S_IFMT == 0 {
		mode |= unix.S_IFREG
	}
	fileType := mode & unix.S_IFMT
	if !slices.Contains([]uint32{unix.S_IFREG, unix.S_IFIFO, unix.S_IFSOCK, unix.S_IFCHR, unix.S_IFBLK}, fileType) {
		return trapped.ErrPass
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

func (c *call) symlink(address uint64, n pathArg) error {
	target, err := c.Text(address)
	if err != nil || target == "" {
		return trapped.ErrPass
	}
	p, err := c.locateNew(n)
	if err != nil {
		return err
	}
	return c.guard.add(p, unix.S_IFLNK, func(dir int, name string) error { return unix.Symlinkat(target, dir, name) })
}

// link makes a hard link. If either name is obeyed it makes a copy instead, since a write to the
// other name would change the obeyed file.
func (c *call) link(old, n pathArg, flags int) error {
	g := c.guard
	if flags&^(unix.AT_SYMLINK_FOLLOW|unix.AT_EMPTY_PATH) != 0 {
		return trapped.ErrPass
	}
	s, from, sourceErr := c.linkSource(old, flags)
	to, err := c.locateNew(n)
	switch {
	case errors.Is(err, trapped.ErrPass):
		return err
	case sourceErr != nil && !errors.Is(sourceErr, unix.EISDIR) && !errors.Is(sourceErr, unix.EXDEV):
		return sourceErr
	case err != nil:
		return err
	case errors.Is(sourceErr, unix.EISDIR):
		return unix.EPERM
	case sourceErr != nil, from != nil && from.tree != to.tree:
		return unix.EXDEV
	case g.isObeyed(to, s.Type()):
		if err := to.mayChangeNames(); err != nil {
			return err
		}
		return g.replaceObeyed(to, s, false)
	case from != nil && g.isObeyed(from, s.Type()):
		return g.add(to, s.Type(), s.CopyTo)
	}
	if err := g.add(to, s.Type(), s.LinkTo); err != nil {
		return err
	}
	g.countLink(&s.Stat, true)
	return nil
}

// linkSource returns the file that is to get another name, and its place unless it is
// a descriptor that the guard has opened, as with O_TMPFILE.
func (c *call) linkSource(old pathArg, flags int) (*fileops.Handle, *place, error) {
	name, err := c.Text(old.address)
	if err != nil {
		return nil, nil, unix.EFAULT
	}
	how := forFile
	fd, isDescriptor := old.dir, name == "" && flags&unix.AT_EMPTY_PATH != 0
	if flags&unix.AT_SYMLINK_FOLLOW != 0 && !isDescriptor {
		how = forTarget
		fd, isDescriptor = c.OwnDescriptor(name)
	}
	if isDescriptor && c.IsWritable(fd) {
		var s *fileops.Handle
		err := c.OnDescriptor(fd, func(link string) (err error) {
			s, err = fileops.NewHandle(unix.Open(link, unix.O_PATH|unix.O_CLOEXEC, 0))
			return err
		})
		if err != nil {
			return nil, nil, unix.EXDEV
		}
		c.CloseLater(s.FD)
		return s, nil, nil
	}
	if isDescriptor {
		name, _ = c.LivePathOf(fd)
	}
	p, err := c.locateText(old.dir, name, how)
	switch {
	case errors.Is(err, trapped.ErrPass) && name != "" && c.pathExists(old.dir, name):
		return nil, nil, unix.EXDEV
	case errors.Is(err, trapped.ErrPass), err == nil && p.fileType() == 0:
		return nil, nil, unix.ENOENT
	case err != nil:
		return nil, nil, err
	case p.slash && !p.isDir():
		return nil, nil, unix.ENOTDIR
	}
	s, err := c.openVisible(p)
	return s, p, err
}

// pathExists reports whether there is a file at the caller's path. It only serves to choose an
// errno.
func (c *call) pathExists(dir int, name string) bool {
	if name[0] != '/' {
		base, _ := c.PathOf(dir)
		name = base + "/" + name
	}
	return fileops.Exists(name)
}

func (c *call) unlink(n pathArg, flags int) error {
	if flags&^unix.AT_REMOVEDIR != 0 {
		return trapped.ErrPass
	}
	p, err := c.locate(n, forName)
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
	case fileops.IsMountRoot(&p.host):
		return unix.EBUSY
	case !g.isObeyed(p, p.fileType()) || g.mayDelete(p):
		if err := unix.Unlinkat(p.dir, p.name, 0); err != nil {
			return err
		}
		g.countLink(&p.host, false)
		g.dropOverride(p.override)
		return nil
	}
	if err := p.mayChangeNames(); err != nil {
		return err
	}
	return g.holdDeletion(p)
}

// removeDirectory removes an empty directory. If the directory is empty only because deletions are
// held, the host keeps it and the workload no longer sees it.
func (g *Guard) removeDirectory(p *place) error {
	if fileops.IsMountRoot(&p.host) {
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
	entries, err := fileops.ReadDir(dir)
	return slices.DeleteFunc(entries, func(listed fs.DirEntry) bool {
		e := g.overrides[dir+"/"+listed.Name()]
		return e != nil && e.kind == kindDeleted
	}), err
}

// bind creates a Unix socket's file. It gives the kernel the caller's own path, since getsockname
// returns that. The path could be redirected after the check, but a socket has no content for the
// host to obey.
func (c *call) bind(socket int, address uint64, size int) error {
	var raw unix.RawSockaddrUnix
	const header = int(unsafe.Offsetof(raw.Path))
	whole := unsafe.Slice((*byte)(unsafe.Pointer(&raw)), unsafe.Sizeof(raw))
	if size <= header || size > len(whole) || c.Read(address, whole[:size]) != nil || raw.Family != unix.AF_UNIX {
		return trapped.ErrPass
	}
	name, _, _ := bytes.Cut(whole[header:], []byte{0})
	p, err := c.locateText(unix.AT_FDCWD, string(name), forName)
	switch {
	case err != nil:
		return err
	case p.fileType() != 0:
		return unix.EADDRINUSE
	case c.guard.isObeyed(p, unix.S_IFSOCK):
		return unix.EPERM
	}
	if socket, err = c.Duplicate(socket); err != nil {
		return err
	}
	if err := errors.Join(c.takeUmask(), c.guard.checkNewName(p)); err != nil {
		return err
	}
	dir, _ := c.PathOf(unix.AT_FDCWD)
	// Git takes even a socket named objects or refs for part of a repository. Such a name, and
	// a path that would not mean the same to the guard, are bound in the checked directory.
	if len(c.locked) > 0 || strings.HasPrefix(string(name), "/proc/") || strings.HasPrefix(string(name), "/dev/fd/") || len(name) == len(raw.Path) {
		dir, name = fileops.ProcLink(p.dir), []byte(p.name)
	}
	if err := unix.Chdir(dir); err != nil && name[0] != '/' {
		return err
	}
	defer unix.Chdir("/") //nolint:errcheck // The guard uses no other relative path.
	return fileops.Bind(socket, name)
}
