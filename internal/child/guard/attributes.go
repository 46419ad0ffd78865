package guard

import (
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/trapped"
	"github.com/cordon/cordon/internal/model/refusal"
	"github.com/cordon/cordon/internal/process/dirmode"
)

// maxXattr is the kernel's limit on an attribute's value.
const maxXattr = 64 << 10

// fileArg is the argument that names the file whose attributes a call changes.
type fileArg struct {
	pathArg
	flags int
	// isDescriptor says that the file is the descriptor dir itself, and that there is no path.
	isDescriptor bool
}

func byPath(dir, address, flags uint64) fileArg {
	return fileArg{pathArg: at(dir, address), flags: integer(flags)}
}

func byDescriptor(fd uint64) fileArg { return fileArg{pathArg: at(fd, 0), isDescriptor: true} }

func byPathOrDescriptor(dir, address, flags uint64) fileArg {
	s := byPath(dir, address, flags)
	s.isDescriptor = address == 0
	return s
}

// locateFile resolves a file argument. It fails with ENOENT if the file does not exist.
func (c *call) locateFile(s fileArg) (p *place, err error) {
	if s.flags&^(unix.AT_SYMLINK_NOFOLLOW|unix.AT_EMPTY_PATH) != 0 || s.isDescriptor && s.dir < 0 {
		return nil, trapped.ErrPass
	}
	name, how := "", forTarget
	if !s.isDescriptor {
		if name, err = c.Text(s.address); err != nil {
			return nil, err
		}
	}
	if s.flags&unix.AT_SYMLINK_NOFOLLOW != 0 {
		how = forFile
	}
	if s.isDescriptor || name == "" && s.flags&unix.AT_EMPTY_PATH != 0 {
		if c.IsWritable(s.dir) {
			return nil, trapped.ErrPass
		}
		if name, err = c.LivePathOf(s.dir); err != nil {
			return nil, err
		}
		how = forFile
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

// openForChange returns a descriptor of the file on which to change p's attributes: the host's
// file, or a copy of it. unshare asks for a copy if the file has hard links that must not change
// with it.
func (c *call) openForChange(p *place, right uint32, unshare bool) (int, error) {
	if p.isDir() {
		return c.Keep(fileops.OpenPath(p.dir, p.name, unix.O_DIRECTORY))
	}
	var s *fileops.Handle
	var err error
	if unshare || c.guard.isObeyed(p, p.fileType()) {
		s, err = c.writableFile(p, right, false)
	} else {
		s, err = c.openVisible(p)
	}
	if err != nil {
		return -1, err
	}
	return s.FD, nil
}

// holdsObeyedFiles reports whether p is a directory of obeyed files. The workload may not make
// such a directory unreadable to the host's tools.
func (g *Guard) holdsObeyedFiles(p *place) bool {
	return p.isDir() && p.path != p.tree.Target && (g.rules.Leads(p.path, g.rules.StateOf(p.tree, p.path)) || p.tree.HooksOwner(p.path) != "")
}

func (c *call) access(n pathArg, rights, flags int) error {
	p, err := c.locateFile(fileArg{pathArg: n, flags: flags &^ unix.AT_EACCESS})
	if err != nil {
		return err
	}
	dir, name := p.dir, p.name
	if p.override != nil {
		dir, name = unix.AT_FDCWD, p.override.source
	}
	return unix.Faccessat2(dir, name, uint32(rights), unix.AT_EACCESS|unix.AT_SYMLINK_NOFOLLOW) //nolint:gosec // The kernel checks them.
}

func (c *call) truncate(s fileArg, size int64) error {
	p, err := c.locateFile(s)
	if err != nil {
		return err
	}
	if p.fileType() != unix.S_IFREG || size < 0 {
		return trapped.ErrPass
	}
	fd, err := c.openForChange(p, unix.W_OK, true)
	if err == nil {
		fd, err = c.Keep(unix.Open(fileops.ProcLink(fd), unix.O_WRONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0))
	}
	if err != nil {
		return err
	}
	return unix.Ftruncate(fd, size)
}

func (c *call) chmod(s fileArg, argument uint64) error {
	p, err := c.locateFile(s)
	mode, setID := mode(argument)&^unix.S_IFMT, uint32(argument&refusal.SetID)
	switch {
	case err != nil:
		return err
	case p.fileType() == unix.S_IFLNK:
		return unix.EOPNOTSUPP
	case c.guard.holdsObeyedFiles(p):
		mode |= unix.S_IRUSR | unix.S_IXUSR
	case p.override == nil && !p.isDir() && uint32(p.host.Mode)&^unix.S_IFMT == mode && p.host.Uid == c.guard.uid:
		// Nothing changes, so nothing need be held or copied.
		return nil
	}
	fd, err := c.openForChange(p, ownership, true)
	if err != nil {
		return err
	} else if p.isDir() {
		return dirmode.Set(fd, mode|setID)
	}
	return unix.Chmod(fileops.ProcLink(fd), mode)
}

func (c *call) chown(s fileArg, uid, gid int) error {
	g := c.guard
	p, err := c.locateFile(s)
	if err != nil {
		return err
	}
	if g.config.Root && c.TID != 0 {
		// Root and its groups on the host are the only ones of the sandbox's ids that may own a file there.
		onHost, isOwn := g.user.GroupOnHost(gid)
		if uid > 0 || gid != -1 && !isOwn {
			return unix.EPERM
		}
		if uid == 0 {
			uid = int(g.uid)
		}
		if isOwn {
			gid = onHost
		}
	}
	if p.override == nil && p.host.Uid == g.uid && (uid == -1 || uid == int(g.uid)) && (gid == -1 || gid == int(p.host.Gid)) {
		return nil
	}
	fd, err := c.openForChange(p, ownership, true)
	if err != nil {
		return err
	}
	return unix.Fchownat(fd, "", uid, gid, unix.AT_EMPTY_PATH)
}

// setTimes emulates the utime family of calls. address points to two times of type T, or is 0
// for the current time.
func setTimes[T any](c *call, s fileArg, address uint64, convert func(T) unix.Timespec) error {
	p, err := c.locateFile(s)
	if err != nil {
		return err
	}
	times, right := []unix.Timespec{{Nsec: unix.UTIME_NOW}, {Nsec: unix.UTIME_NOW}}, uint32(unix.W_OK)
	if address != 0 {
		given, err := trapped.ReadValue[[2]T](&c.Caller, address)
		if err != nil {
			return err
		}
		times = []unix.Timespec{convert(given[0]), convert(given[1])}
	}
	if p.host.Uid == c.guard.uid {
		right = ownership
	}
	fd, err := c.openForChange(p, right, false)
	if err != nil {
		return err
	}
	return unix.UtimesNanoAt(fd, "", times, unix.AT_EMPTY_PATH)
}

// openForXattr returns a path to the file on which to change an extended attribute, and the
// attribute's name.
func (c *call) openForXattr(s fileArg, address uint64) (link, name string, err error) {
	p, err := c.locateFile(s)
	if err == nil {
		name, err = c.Text(address)
	}
	if err != nil {
		return "", "", err
	}
	// An ACL could do what chmod may not, and the ids in it differ inside a user namespace.
	if strings.HasPrefix(name, "system.") && (c.guard.config.Root || c.guard.holdsObeyedFiles(p)) {
		return "", "", unix.EOPNOTSUPP
	}
	fd, err := c.openForChange(p, ownership, true)
	return fileops.ProcLink(fd), name, err
}

func (c *call) setXattr(s fileArg, a [6]uint64) error {
	if a[3] > maxXattr {
		return trapped.ErrPass
	}
	link, name, err := c.openForXattr(s, a[1])
	if err != nil {
		return err
	}
	value := make([]byte, a[3])
	if err := c.Read(a[2], value); err != nil {
		return unix.EFAULT
	}
	return unix.Setxattr(link, name, value, integer(a[4]))
}

func (c *call) removeXattr(s fileArg, address uint64) error {
	link, name, err := c.openForXattr(s, address)
	if err != nil {
		return err
	}
	return unix.Removexattr(link, name)
}
