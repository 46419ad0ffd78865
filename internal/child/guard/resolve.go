package guard

import (
	"errors"
	"path"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/guardmsg"
)

// maxLinks is the kernel's own limit for one path.
const maxLinks = 40

// place is a name in a guarded tree. Its directory was opened without following a
// link, so that path is truly where it is.
type place struct {
	tree *tree
	path string
	dir  int
	name string
	// slash says that the caller's path ended in one.
	slash bool
	// host is what the host has there, and entry what the workload sees instead, if anything.
	host  unix.Statx_t
	entry *entry
}

// fileType returns the type of what the workload sees, or 0 for nothing.
func (p *place) fileType() uint32 {
	if p.entry != nil {
		return p.entry.fileType
	}
	return typeOf(&p.host)
}

func (p *place) isDir() bool { return p.fileType() == unix.S_IFDIR }

// given returns the last name as the caller wrote it, for the kernel to judge.
func (p *place) given() string {
	if p.slash {
		return p.name + "/"
	}
	return p.name
}

// lookup says what a call does with the last name of its path.
type lookup int

const (
	// theName is for a call that adds or removes a name.
	theName lookup = iota
	// theFile is for one that acts on what is there, and theTarget follows a link too.
	theFile
	theTarget
)

// locate returns the place that a path argument means, or errPass if that is in no guarded tree.
func (c *call) locate(n named, how lookup) (*place, error) {
	name, err := c.text(n.address)
	if err != nil {
		return nil, err
	}
	return c.locateText(n.dir, name, how)
}

func (c *call) locateText(dir int, name string, how lookup) (p *place, err error) {
	if name == "" {
		return nil, errPass
	}
	trimmed := strings.TrimRight(name, "/")
	slash := trimmed != name
	if last := trimmed[strings.LastIndexByte(trimmed, '/')+1:]; how == theName && (last == "" || last == "." || last == "..") {
		// The kernel refuses these before it asks whether the mount is writable.
		return nil, errPass
	} else if how == theFile && (slash || last == ".") {
		how = theTarget
	}
	base := "/"
	if name[0] != '/' {
		if base, err = c.pathOf(dir); err != nil {
			return nil, err
		}
	}
	// Most paths have no link in them, which one call of the kernel's can tell.
	if !strings.Contains(name, "..") && !strings.HasSuffix(trimmed, "/.") {
		p, err = c.locatePlain(path.Join(base, trimmed), how)
	}
	if p == nil && !errors.Is(err, errPass) || p != nil && how == theTarget && p.fileType() == unix.S_IFLNK {
		var whole string
		if whole, err = c.walk(base, trimmed, how == theTarget, &slash); err == nil {
			p, err = c.placeAt(whole, how)
		}
	}
	if err != nil {
		return nil, err
	}
	p.slash = slash
	return p, nil
}

// locatePlain is for a path that may have no link in it. With any error but errPass, walk must try.
func (c *call) locatePlain(whole string, how lookup) (*place, error) {
	g := c.guard
	if len(g.entries) > 0 {
		for dir := parent(whole); dir != "/"; dir = parent(dir) {
			if g.entries[dir] != nil {
				return nil, unix.ELOOP
			}
		}
	}
	p, err := c.placeAt(whole, how)
	if !errors.Is(err, errPass) {
		return p, err
	}
	var flags uint64
	if how != theTarget {
		flags = unix.O_NOFOLLOW
	}
	if _, err := c.keep(openPath(unix.AT_FDCWD, whole, flags)); errors.Is(err, unix.ELOOP) {
		return nil, err
	}
	return nil, errPass
}

// walk follows a path as the workload's kernel would, and returns one with no link in
// it. Its result is only a proposal: placeAt follows no link.
func (c *call) walk(dir, rest string, follow bool, slash *bool) (string, error) {
	g := c.guard
	for links := 0; rest != ""; {
		name, after, more := strings.Cut(strings.TrimLeft(rest, "/"), "/")
		next := path.Join(dir, name)
		if rest = after; !more && !follow {
			return next, nil
		}
		if dir == "/proc" && (name == "self" || name == "thread-self") {
			dir = "/proc/" + strconv.Itoa(c.tid)
			continue
		}
		target, err := c.linkAt(next, more)
		switch links++; {
		case errors.Is(err, unix.EINVAL), errors.Is(err, unix.ENOENT) && !more:
			dir, links = next, links-1
			continue
		case err == nil && links > maxLinks:
			err = unix.ELOOP
		}
		// To pass this on would race with a mkdir, and then fail for the wrong reason.
		if err != nil && g.guardedTree(dir) != nil {
			return "", err
		} else if err != nil {
			return "", errPass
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

// linkAt returns the target of a link as the workload sees it, or EINVAL for another
// file. wantDir says that the path goes on.
func (c *call) linkAt(name string, wantDir bool) (string, error) {
	if fd, isOwn := c.ownDescriptor(name); isOwn {
		// The kernel can open again what the guard has opened.
		if !wantDir && c.isWritable(fd) {
			return "", errPass
		}
		return c.livePathOf(fd)
	}
	stat, err := statAt(c.guard.view, "."+name)
	switch {
	case err != nil:
		return "", err
	case stat.Mode == 0:
		return "", unix.ENOENT
	case typeOf(&stat) == unix.S_IFLNK && !within("/proc/1", name):
		return readlink(c.guard.view, "."+name)
	case wantDir && typeOf(&stat) != unix.S_IFDIR:
		return "", unix.ENOTDIR
	}
	return "", unix.EINVAL
}

// ownDescriptor reports whether a path is a name for one of the caller's descriptors.
func (c *call) ownDescriptor(name string) (fd int, ok bool) {
	for _, dir := range []string{"/proc/" + strconv.Itoa(c.tid) + "/fd/", "/proc/self/fd/", "/proc/thread-self/fd/", "/dev/fd/"} {
		if number, found := strings.CutPrefix(name, dir); found {
			fd, err := strconv.Atoi(number)
			return fd, err == nil && fd >= 0
		}
	}
	return 0, false
}

// livePathOf is pathOf for a file that still has that name.
func (c *call) livePathOf(fd int) (string, error) {
	name, err := c.pathOf(fd)
	if strings.HasSuffix(name, " (deleted)") && !exists(name) {
		return "", errPass
	}
	return name, err
}

// placeAt opens the directory of a clean, absolute path.
func (c *call) placeAt(whole string, how lookup) (*place, error) {
	g := c.guard
	dir, name := split(whole)
	p := &place{tree: g.guardedTree(whole), path: whole, name: name}
	_, isMount := g.mounts[whole]
	isFixed := isMount || slices.Contains(g.config.Protected, whole) || slices.Contains(g.config.Hidden, whole)
	if how == theName && isFixed {
		p.tree = g.guardedTree(dir)
	} else if g.isHidden(whole) {
		return nil, errPass
	}
	if p.tree == nil {
		return nil, errPass
	}
	var err error
	if p.dir, err = c.keep(openPath(unix.AT_FDCWD, dir, unix.O_DIRECTORY)); err != nil {
		return nil, err
	}
	if !c.isOwner() || isTempName(name) {
		return nil, unix.EACCES
	}
	if err := c.lockGitDir(p); err != nil {
		return nil, err
	}
	if p.host, err = statAt(p.dir, name); err != nil {
		return nil, err
	}
	if isFixed {
		// Also once the host has replaced the file, and the mount has fallen off.
		p.host.Attributes |= unix.STATX_ATTR_MOUNT_ROOT
	} else if err := g.coverSecrets(p); err != nil {
		return nil, err
	}
	if p.entry = g.entries[whole]; p.entry != nil && p.entry.kind == kindHeld && p.host.Mode == 0 {
		if err := errors.Join(g.showHeld(p), g.reload(p)); err != nil {
			return nil, err
		}
	}
	if how == theName {
		if err := g.scrubJournal(p); err != nil {
			return nil, err
		}
	}
	if how != theName && p.entry == nil && g.isSecret(p) {
		return nil, unix.EACCES
	}
	c.places = append(c.places, p)
	return p, nil
}

func (g *Guard) isSecret(p *place) bool {
	return typeOf(&p.host) == unix.S_IFREG && (g.secretFiles[guardmsg.IDOf(&p.host)] || g.isDraftOfHidden(p.path, &p.host))
}

// openSeen returns a handle on the file that the workload sees at the place.
func (c *call) openSeen(p *place) (s *source, err error) {
	switch {
	case p.entry != nil && p.entry.late != nil:
		s, err = p.entry.late.duplicate()
	case p.entry != nil:
		s, err = openSource(unix.AT_FDCWD, p.entry.source)
	case c.guard.isSecret(p):
		err = unix.EACCES
	default:
		s, err = openSource(p.dir, p.name)
	}
	if err == nil {
		c.closing = append(c.closing, s.fd)
	}
	return s, err
}

// mayChangeNames fails unless the workload's user may add and remove names beside p.
func (p *place) mayChangeNames() error {
	return unix.Faccessat2(p.dir, ".", unix.W_OK|unix.X_OK, unix.AT_EACCESS)
}
