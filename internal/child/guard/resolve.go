package guard

import (
	"errors"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
	"github.com/cordon/cordon/internal/child/guard/trapped"
	"github.com/cordon/cordon/internal/child/guard/trees"
	"github.com/cordon/cordon/internal/model/guardmsg"
)

// place is a resolved name in a guarded tree. Its directory dir was opened without following a
// link, so path is where the name really is.
type place struct {
	tree *trees.Tree
	path string
	dir  int
	name string
	// slash says that the caller's path ended in a slash.
	slash bool
	// host is what the host has there, and override what the workload sees instead, if anything.
	host     unix.Statx_t
	override *override
}

// fileType returns the type of what the workload sees, or 0 for nothing.
func (p *place) fileType() uint32 {
	if p.override != nil {
		return p.override.fileType
	}
	return fileops.Type(&p.host)
}

func (p *place) isDir() bool { return p.fileType() == unix.S_IFDIR }

func (p *place) gitRole() trees.GitRole { return p.tree.GitRole(p.path) }

// given returns the last name with the caller's trailing slash, if any, so that the kernel checks it.
func (p *place) given() string {
	if p.slash {
		return p.name + "/"
	}
	return p.name
}

// lookup says what a call does with the last name of its path.
type lookup int

const (
	// forName is for a call that adds or removes a name.
	forName lookup = iota
	// forFile is for a call that acts on the file there, even if that is a symbolic link.
	forFile
	// forTarget is for a call that follows a symbolic link there.
	forTarget
)

// locate resolves a path argument. It returns ErrPass for a path that is in no guarded tree.
func (c *call) locate(n pathArg, how lookup) (*place, error) {
	name, err := c.Text(n.address)
	if err != nil {
		return nil, err
	}
	return c.locateText(n.dir, name, how)
}

func (c *call) locateText(dir int, name string, how lookup) (p *place, err error) {
	if name == "" {
		return nil, trapped.ErrPass
	}
	trimmed := strings.TrimRight(name, "/")
	slash := trimmed != name
	if last := trimmed[strings.LastIndexByte(trimmed, '/')+1:]; how == forName && (last == "" || last == "." || last == "..") {
		// The kernel refuses these before it asks whether the mount is writable.
		return nil, trapped.ErrPass
	} else if how == forFile && (slash || last == ".") {
		how = forTarget
	}
	base := "/"
	if name[0] != '/' {
		if base, err = c.PathOf(dir); err != nil {
			return nil, err
		}
	}
	// Try the fast path first: most paths have no symbolic link, which a single openat2 confirms.
	if !strings.Contains(name, "..") && !strings.HasSuffix(trimmed, "/.") {
		p, err = c.locatePlain(path.Join(base, trimmed), how)
	}
	if p == nil && !errors.Is(err, trapped.ErrPass) || p != nil && how == forTarget && p.fileType() == unix.S_IFLNK {
		var whole string
		if whole, err = c.walk(base, trimmed, how == forTarget, &slash); err == nil {
			p, err = c.placeAt(whole, how)
		}
	}
	if err != nil {
		return nil, err
	}
	p.slash = slash
	return p, nil
}

// locatePlain resolves a path on the assumption that it has no link in it. After any error but
// ErrPass, the caller must try walk.
func (c *call) locatePlain(whole string, how lookup) (*place, error) {
	g := c.guard
	if len(g.overrides) > 0 {
		for dir := fileops.Parent(whole); dir != "/"; dir = fileops.Parent(dir) {
			if g.overrides[dir] != nil {
				return nil, unix.ELOOP
			}
		}
	}
	p, err := c.placeAt(whole, how)
	if !errors.Is(err, trapped.ErrPass) {
		return p, err
	}
	var flags uint64
	if how != forTarget {
		flags = unix.O_NOFOLLOW
	}
	if _, err := c.Keep(fileops.OpenPath(unix.AT_FDCWD, whole, flags)); errors.Is(err, unix.ELOOP) {
		return nil, err
	}
	return nil, trapped.ErrPass
}

// walk resolves a path as the kernel would for the workload, and returns one with no link in
// it. A race here is harmless, since placeAt opens the result without following links.
func (c *call) walk(dir, rest string, follow bool, slash *bool) (string, error) {
	g := c.guard
	for links := 0; rest != ""; {
		name, after, more := strings.Cut(strings.TrimLeft(rest, "/"), "/")
		next := path.Join(dir, name)
		if rest = after; !more && !follow {
			return next, nil
		}
		if dir == "/proc" && (name == "self" || name == "thread-self") {
			dir = "/proc/" + strconv.Itoa(c.TID)
			continue
		}
		target, err := c.linkAt(next, more)
		switch links++; {
		case errors.Is(err, unix.EINVAL), errors.Is(err, unix.ENOENT) && !more:
			dir, links = next, links-1
			continue
		case err == nil && links > fileops.MaxLinks:
			err = unix.ELOOP
		}
		// In a guarded tree, return the error. If the call were passed on, and a mkdir made the
		// missing directory meanwhile, the call would fail with EROFS.
		if err != nil && g.trees.Guarded(dir) != nil {
			return "", err
		} else if err != nil {
			return "", trapped.ErrPass
		}
		if path.IsAbs(target) {
			dir = "/"
		}
		if rest = target + "/" + rest; !more {
			rest, *slash = strings.TrimRight(target, "/"), *slash || strings.HasSuffix(target, "/")
		}
	}
	return dir, nil
}

// linkAt returns the target of a link as the workload sees it, or EINVAL for a file that is
// not a link. wantDir says that more names follow in the path.
func (c *call) linkAt(name string, wantDir bool) (string, error) {
	if fd, isOwn := c.OwnDescriptor(name); isOwn {
		// A descriptor that the guard opened is on a writable mount, so the kernel can reopen it itself.
		if !wantDir && c.IsWritable(fd) {
			return "", trapped.ErrPass
		}
		return c.LivePathOf(fd)
	}
	stat, err := fileops.Stat(c.guard.view.Root, "."+name)
	switch {
	case err != nil:
		return "", err
	case stat.Mode == 0:
		return "", unix.ENOENT
	case fileops.Type(&stat) == unix.S_IFLNK && !fileops.Within("/proc/1", name):
		return fileops.Readlink(c.guard.view.Root, "."+name)
	case wantDir && fileops.Type(&stat) != unix.S_IFDIR:
		return "", unix.ENOTDIR
	}
	return "", unix.EINVAL
}

// placeAt returns the place of a clean, absolute path with no link in it. It first covers any
// secret there.
func (c *call) placeAt(whole string, how lookup) (*place, error) {
	g := c.guard
	dir, name := fileops.Split(whole)
	p := &place{tree: g.trees.Guarded(whole), path: whole, name: name}
	// A fixed name is a mount point, which cannot be renamed or removed.
	isFixed := g.trees.IsMount(whole) || slices.Contains(g.config.Protected, whole) || g.hidden.IsFixed(whole)
	if how == forName && isFixed {
		p.tree = g.trees.Guarded(dir)
	} else if g.hidden.Contains(whole) {
		return nil, trapped.ErrPass
	}
	if p.tree == nil {
		return nil, trapped.ErrPass
	}
	var err error
	if p.dir, err = c.Keep(fileops.OpenPath(unix.AT_FDCWD, dir, unix.O_DIRECTORY)); err != nil {
		return nil, err
	}
	if !c.isOwner() || fileops.IsTempName(name) {
		return nil, unix.EACCES
	}
	if err := c.lockGitDir(p); err != nil {
		return nil, err
	}
	if p.host, err = fileops.Stat(p.dir, name); err != nil {
		return nil, err
	}
	g.journal.CatchUp()
	if isFixed {
		// Treat it as a mount point even after the host has replaced the file, which removes the mount.
		p.host.Attributes |= unix.STATX_ATTR_MOUNT_ROOT
	} else if err := g.coverSecrets(p); err != nil {
		return nil, err
	}
	if p.override = g.overrides[whole]; p.override != nil && p.override.kind == kindHeld && p.host.Mode == 0 {
		if err := errors.Join(g.showHeld(p), g.reload(p)); err != nil {
			return nil, err
		}
	}
	if how == forName {
		if err := g.scrubGitLog(p); err != nil {
			return nil, err
		}
	}
	if how != forName && p.override == nil && g.isSecret(p) {
		return nil, unix.EACCES
	}
	c.places = append(c.places, p)
	return p, nil
}

func (g *Guard) isSecret(p *place) bool {
	return fileops.Type(&p.host) == unix.S_IFREG && (g.secretFiles[guardmsg.IDOf(&p.host)] || g.hidden.IsDraft(p.path, &p.host))
}

// openVisible opens the file that the workload sees at p, until the call ends.
func (c *call) openVisible(p *place) (s *fileops.Handle, err error) {
	switch {
	case p.override != nil && p.override.beingWritten != nil:
		s, err = p.override.beingWritten.Duplicate()
	case p.override != nil:
		s, err = fileops.OpenHandle(unix.AT_FDCWD, p.override.source)
	case c.guard.isSecret(p):
		err = unix.EACCES
	default:
		s, err = fileops.OpenHandle(p.dir, p.name)
	}
	if err == nil {
		c.CloseLater(s.FD)
	}
	return s, err
}

// mayChangeNames fails unless the workload's user may add and remove names beside p.
func (p *place) mayChangeNames() error {
	return unix.Faccessat2(p.dir, ".", unix.W_OK|unix.X_OK, unix.AT_EACCESS)
}
