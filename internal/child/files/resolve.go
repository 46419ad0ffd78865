package files

import (
	"errors"
	"io/fs"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/filesmsg"
)

const (
	// maxLinks is the kernel's own limit for one path.
	maxLinks = 40
	// maxDepth is the most directories that a path of MaxPath bytes can name.
	maxDepth = (filesmsg.MaxPath + 1) / 2
	none     = -1
)

type inode struct{ device, number uint64 }

func inodeOf(stat *unix.Stat_t) inode { return inode{stat.Dev, stat.Ino} }

// node is an O_PATH descriptor of a file. It is not open for reading or writing, so
// opening one wakes no FIFO and calls no driver.
type node struct {
	fd   int
	stat unix.Stat_t
	// staged is the same directory opened through a staging directory, where it is
	// writable; or none.
	staged int
}

func openNode(dir int, name string) (*node, error) {
	fd, err := unix.Openat(dir, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, err
	}
	n := &node{fd: fd, staged: none}
	if err := unix.Fstat(fd, &n.stat); err != nil {
		n.close()
		return nil, err
	}
	return n, nil
}

func (n *node) close() {
	_ = unix.Close(n.fd)
	if n.staged != none {
		_ = unix.Close(n.staged)
	}
}

// writable returns the descriptor through which to change a directory.
func (n *node) writable() int {
	if n.staged != none {
		return n.staged
	}
	return n.fd
}

func (n *node) kind() filesmsg.Type {
	switch n.stat.Mode & unix.S_IFMT {
	case unix.S_IFREG:
		return filesmsg.Regular
	case unix.S_IFDIR:
		return filesmsg.Directory
	case unix.S_IFLNK:
		return filesmsg.Symlink
	}
	return filesmsg.Special
}

func (n *node) mode() fs.FileMode { return fs.FileMode(n.stat.Mode).Perm() }

func (n *node) readlink() ([]byte, error) {
	text := make([]byte, filesmsg.MaxPath)
	size, err := unix.Readlinkat(n.fd, "", text)
	return slices.Clone(text[:max(size, 0)]), err
}

// isKernel reports whether n lies in /proc or /sys, which the helper refuses to read. Their
// content depends on the reader, and the helper is in the host's network namespace; their
// files have no true size; and their magic links lead wherever a descriptor does.
func (n *node) isKernel() bool {
	var filesystem unix.Statfs_t
	return unix.Fstatfs(n.fd, &filesystem) == nil &&
		(filesystem.Type == unix.PROC_SUPER_MAGIC || filesystem.Type == unix.SYSFS_MAGIC)
}

// reopen opens the file that n refers to, whatever has become of its name.
func (w *worker) reopen(n *node, flags int) (int, error) {
	if n.isKernel() {
		return none, filesmsg.ErrKernel
	}
	return unix.Openat(w.self, strconv.Itoa(n.fd), flags|unix.O_CLOEXEC, 0)
}

// place is where a path leads.
type place struct {
	// dirs run from the root to the directory that has, or would have, the file.
	dirs []*node
	name string
	// file is nil if there is none.
	file *node
}

func (p *place) dir() *node { return p.dirs[len(p.dirs)-1] }

// leave closes and drops all but the first depth directories.
func (p *place) leave(depth int) {
	for _, dir := range p.dirs[depth:] {
		dir.close()
	}
	p.dirs = p.dirs[:depth]
}

func (p *place) close() {
	p.leave(0)
	if p.file != nil {
		p.file.close()
	}
}

// lookup says how to resolve a path.
type lookup struct {
	// follow follows a link in the last component too.
	follow bool
	// optional accepts a missing file, and parents makes the directories above it.
	optional, parents bool
	// owner, unless nil, is given the parents that are made.
	owner *filesmsg.Owner
}

// resolve walks a path one name at a time, which lets it stay out of /proc,
// make parents and find staging directories. Paths are kept off the host not by
// resolve, but by the helper's root directory, which is the sandbox's.
func (w *worker) resolve(path []byte, how lookup) (*place, error) {
	root, err := openNode(unix.AT_FDCWD, "/")
	if err != nil {
		return nil, err
	}
	p := &place{dirs: []*node{root}}
	if err := w.walk(p, components(path), how); err != nil {
		p.close()
		return nil, err
	}
	return p, nil
}

func components(path []byte) []string {
	return slices.DeleteFunc(strings.Split(string(path), "/"), func(name string) bool { return name == "" || name == "." })
}

func (w *worker) walk(p *place, rest []string, how lookup) error {
	for links := 0; len(rest) > 0; {
		p.name, rest = rest[0], rest[1:]
		last := len(rest) == 0
		if p.name == ".." {
			p.leave(max(len(p.dirs)-1, 1))
			continue
		}
		n, err := w.child(p.dir(), p.name, how.parents && !last, how.owner)
		switch {
		case errors.Is(err, unix.ENOENT) && last && how.optional:
			return nil
		case err != nil:
			return err
		case n.kind() == filesmsg.Symlink && (how.follow || !last):
			target, err := n.readlink()
			n.close()
			if err != nil {
				return err
			}
			if links++; links > maxLinks {
				return unix.ELOOP
			}
			if strings.HasPrefix(string(target), "/") {
				p.leave(1)
			}
			rest = append(components(target), rest...)
		case last:
			p.file = n
			return nil
		default:
			// No staging directory is entered after a link, which the workload may have
			// made in order to aim a write at what it can only read.
			if err := w.descend(p, n, links == 0); err != nil {
				return err
			}
		}
	}
	p.name = "."
	var err error
	p.file, err = openNode(p.dir().fd, ".")
	return err
}

// child opens name in the directory n. With create, it makes a directory there if name is missing.
func (w *worker) child(n *node, name string, create bool, owner *filesmsg.Owner) (*node, error) {
	if n.isKernel() {
		return nil, filesmsg.ErrKernel
	}
	child, err := openNode(n.fd, name)
	if !create || !errors.Is(err, unix.ENOENT) {
		return child, err
	}
	if err := w.makeOwnedDir(n.writable(), name, defaultDirMode, owner); err != nil {
		return nil, err
	}
	return openNode(n.fd, name)
}

// descend enters n, which is p.name, so that it becomes the directory of p.
func (w *worker) descend(p *place, n *node, findStaging bool) error {
	n.staged = w.openStaged(p, n, findStaging)
	p.dirs = append(p.dirs, n)
	switch {
	case n.kind() != filesmsg.Directory:
		return unix.ENOTDIR
	case len(p.dirs) > maxDepth:
		return unix.ENAMETOOLONG
	}
	return nil
}

// openStaged opens n, which is p.name, through the staging directory that it lies in.
// It returns none if there is no such directory, or if n is a mount within one.
func (w *worker) openStaged(p *place, n *node, findStaging bool) int {
	dir, name := p.dir().staged, p.name
	if staging, ok := w.staging[inodeOf(&n.stat)]; ok && findStaging {
		dir, name = staging, "."
	}
	if dir == none {
		return none
	}
	staged, err := openNode(dir, name)
	if err != nil {
		return none
	}
	if inodeOf(&staged.stat) != inodeOf(&n.stat) {
		staged.close()
		return none
	}
	return staged.fd
}
