package guard

import (
	"strings"

	"golang.org/x/sys/unix"
)

// maxXattr is the kernel's limit on an attribute's value.
const maxXattr = 64 << 10

// subject is the file whose attributes a call changes.
type subject struct {
	named
	flags int
	// isDescriptor says that it is dir itself.
	isDescriptor bool
}

func byPath(dir, address, flags uint64) subject {
	return subject{named: at(dir, address), flags: integer(flags)}
}

func byDescriptor(fd uint64) subject { return subject{named: at(fd, 0), isDescriptor: true} }

func byPathOrDescriptor(dir, address, flags uint64) subject {
	s := byPath(dir, address, flags)
	s.isDescriptor = address == 0
	return s
}

// locateSubject returns the place of a file that exists.
func (c *call) locateSubject(s subject) (p *place, err error) {
	if s.flags&^(unix.AT_SYMLINK_NOFOLLOW|unix.AT_EMPTY_PATH) != 0 || s.isDescriptor && s.dir < 0 {
		return nil, errPass
	}
	name, how := "", theTarget
	if !s.isDescriptor {
		if name, err = c.text(s.address); err != nil {
			return nil, err
		}
	}
	if s.flags&unix.AT_SYMLINK_NOFOLLOW != 0 {
		how = theFile
	}
	if s.isDescriptor || name == "" && s.flags&unix.AT_EMPTY_PATH != 0 {
		if c.isWritable(s.dir) {
			return nil, errPass
		}
		if name, err = c.livePathOf(s.dir); err != nil {
			return nil, err
		}
		how = theFile
	}
	switch p, err = c.locateText(s.dir, name, how); {
	case err != nil:
		return nil, err
	case p.fileType() == 0:
		return nil, unix.ENOENT
	case p.slash && !p.isDir():
		return nil, unix.ENOTDIR
	}
	return p, nil
}

// toChange returns a handle on the file whose attributes are to change in place of p's.
// spares says that a file's other names must not change with it.
func (c *call) toChange(p *place, right uint32, spares bool) (int, error) {
	if p.isDir() {
		return c.keep(openPath(p.dir, p.name, unix.O_DIRECTORY))
	}
	var s *source
	var err error
	if spares || c.guard.isObeyed(p, p.fileType()) {
		s, err = c.writable(p, right, false)
	} else {
		s, err = c.openSeen(p)
	}
	if err != nil {
		return -1, err
	}
	return s.fd, nil
}

// shelters reports whether p is a directory of obeyed files, which the host must be able to read.
func (g *Guard) shelters(p *place) bool {
	return p.isDir() && p.path != p.tree.Target && (g.leads(p, g.stateOf(p.tree, p.path)) || p.tree.hooksOwner(p.path) != "")
}

func (c *call) access(n named, rights, flags int) error {
	p, err := c.locateSubject(subject{named: n, flags: flags &^ unix.AT_EACCESS})
	if err != nil {
		return err
	}
	dir, name := p.dir, p.name
	if p.entry != nil {
		dir, name = unix.AT_FDCWD, p.entry.source
	}
	return unix.Faccessat2(dir, name, uint32(rights), unix.AT_EACCESS|unix.AT_SYMLINK_NOFOLLOW) //nolint:gosec // The kernel checks them.
}

func (c *call) truncate(s subject, size int64) error {
	p, err := c.locateSubject(s)
	if err != nil {
		return err
	}
	if p.fileType() != unix.S_IFREG || size < 0 {
		return errPass
	}
	fd, err := c.toChange(p, unix.W_OK, true)
	if err == nil {
		fd, err = c.keep(unix.Open(ownLink(fd), unix.O_WRONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0))
	}
	if err != nil {
		return err
	}
	return unix.Ftruncate(fd, size)
}

func (c *call) chmod(s subject, mode uint32) error {
	p, err := c.locateSubject(s)
	switch mode &^= unix.S_IFMT; {
	case err != nil:
		return err
	case p.fileType() == unix.S_IFLNK:
		return unix.EOPNOTSUPP
	case c.guard.shelters(p):
		mode |= unix.S_IRUSR | unix.S_IXUSR
	case p.entry == nil && !p.isDir() && uint32(p.host.Mode)&^unix.S_IFMT == mode && p.host.Uid == c.guard.uid:
		// Nothing changes, so nothing need be held or copied.
		return nil
	}
	fd, err := c.toChange(p, ownership, true)
	if err != nil {
		return err
	}
	return unix.Chmod(ownLink(fd), mode)
}

func (c *call) chown(s subject, uid, gid int) error {
	g := c.guard
	p, err := c.locateSubject(s)
	if err != nil {
		return err
	}
	if g.config.Root && c.tid != 0 {
		// Of the sandbox's ids, root's alone exist among the host's files.
		if uid > 0 || gid > 0 {
			return unix.EPERM
		}
		if uid == 0 {
			uid = int(g.uid)
		}
		if gid == 0 {
			gid = int(g.gid)
		}
	}
	if p.entry == nil && p.host.Uid == g.uid && (uid == -1 || uid == int(g.uid)) && (gid == -1 || gid == int(p.host.Gid)) {
		return nil
	}
	fd, err := c.toChange(p, ownership, true)
	if err != nil {
		return err
	}
	return unix.Fchownat(fd, "", uid, gid, unix.AT_EMPTY_PATH)
}

// setTimes serves the calls that take two times of some type, or none for the present.
func setTimes[T any](c *call, s subject, address uint64, convert func(T) unix.Timespec) error {
	p, err := c.locateSubject(s)
	if err != nil {
		return err
	}
	times, right := []unix.Timespec{{Nsec: unix.UTIME_NOW}, {Nsec: unix.UTIME_NOW}}, uint32(unix.W_OK)
	if address != 0 {
		given, err := readValue[[2]T](c, address)
		if err != nil {
			return err
		}
		times = []unix.Timespec{convert(given[0]), convert(given[1])}
	}
	if p.host.Uid == c.guard.uid {
		right = ownership
	}
	fd, err := c.toChange(p, right, false)
	if err != nil {
		return err
	}
	return unix.UtimesNanoAt(fd, "", times, unix.AT_EMPTY_PATH)
}

// toAnnotate returns the path by which to change an extended attribute, and its name.
func (c *call) toAnnotate(s subject, address uint64) (link, name string, err error) {
	p, err := c.locateSubject(s)
	if err == nil {
		name, err = c.text(address)
	}
	if err != nil {
		return "", "", err
	}
	// An ACL is a mode by other means, and names users by ids that a user namespace changes.
	if strings.HasPrefix(name, "system.") && (c.guard.config.Root || c.guard.shelters(p)) {
		return "", "", unix.EOPNOTSUPP
	}
	fd, err := c.toChange(p, ownership, true)
	return ownLink(fd), name, err
}

func (c *call) setXattr(s subject, a [6]uint64) error {
	if a[3] > maxXattr {
		return errPass
	}
	link, name, err := c.toAnnotate(s, a[1])
	if err != nil {
		return err
	}
	value := make([]byte, a[3])
	if err := c.read(a[2], value); err != nil {
		return unix.EFAULT
	}
	return unix.Setxattr(link, name, value, integer(a[4]))
}

func (c *call) removeXattr(s subject, address uint64) error {
	link, name, err := c.toAnnotate(s, address)
	if err != nil {
		return err
	}
	return unix.Removexattr(link, name)
}
