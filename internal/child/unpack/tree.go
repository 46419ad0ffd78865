package unpack

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/sparse"
	"github.com/cordon/cordon/internal/model/unpackmsg"
)

const (
	// maxDepth keeps a tree removable, since removal takes a descriptor for each level.
	maxDepth = 128
	maxLinks = 40
	// blockSize is the unit to which an entry's size is rounded up. An empty entry counts as one block.
	blockSize = 4096
)

// tree is the directory that an image is written to. Everything in it belongs
// to the helper's user, and no mode has more than the permission and sticky bits.
type tree struct {
	root    *os.Root
	limits  unpackmsg.Limits
	room    uint64
	summary unpackmsg.Summary
	buffer  []byte
	// omitted has the pathKey of each device and FIFO, none of which is created.
	omitted map[[16]byte]bool

	// last is the directory of the latest entry, which the next one usually shares.
	last struct {
		asked, resolved string
		dir             *os.Root
	}
}

func newTree(root *os.Root, limits unpackmsg.Limits, room uint64) *tree {
	return &tree{root: root, limits: limits, room: room, buffer: make([]byte, 256<<10), omitted: map[[16]byte]bool{}}
}

// admit counts an entry against the limits, and fails if it exceeds one. Call it before writing the entry.
func (t *tree) admit(size int64) error {
	t.summary.Entries++
	t.summary.Bytes += max(1, (uint64(size)+blockSize-1)/blockSize) * blockSize
	switch {
	case t.summary.Entries > t.limits.Entries:
		return errTooMany(t.limits)
	case t.summary.Bytes > t.limits.Bytes:
		return errTooLarge(t.limits)
	case t.summary.Bytes > t.room:
		return errNoRoom
	}
	return nil
}

func errTooMany(l unpackmsg.Limits) error {
	return fmt.Errorf("the image has more than %d entries, the operator's images.max_entries", l.Entries)
}

func errTooLarge(l unpackmsg.Limits) error {
	return fmt.Errorf("the image unpacks to more than %d bytes, the operator's images.max_size", l.Bytes)
}

// resolve returns the path, free of links, that dir stands for when the tree is
// taken as the root. With create, it makes the directories that are missing.
func (t *tree) resolve(dir string, create bool) (string, error) {
	resolved, rest := ".", strings.Split(dir, "/")
	for links := 0; len(rest) > 0; {
		name := rest[0]
		rest = rest[1:]
		if name == ".." {
			resolved = path.Dir(resolved)
			continue
		}
		next := path.Join(resolved, name)
		if strings.Count(next, "/") >= maxDepth {
			return "", fmt.Errorf("it lies more than %d directories deep", maxDepth)
		}
		info, err := t.root.Lstat(next)
		switch {
		case create && errors.Is(err, fs.ErrNotExist):
			if err = t.admit(0); err == nil {
				err = t.root.Mkdir(next, 0o755)
			}
		case err != nil || info.IsDir():
		case info.Mode().Type() != fs.ModeSymlink:
			err = fmt.Errorf("%s: %w", next, unix.ENOTDIR)
		case links == maxLinks:
			err = fmt.Errorf("%s: %w", next, unix.ELOOP)
		default:
			var target string
			target, err = t.root.Readlink(next)
			next, rest, links = resolved, append(strings.Split(target, "/"), rest...), links+1
			if path.IsAbs(target) {
				next = "."
			}
		}
		if err != nil {
			return "", err
		}
		resolved = next
	}
	return resolved, nil
}

// place is where an entry goes.
type place struct {
	dir  *os.Root
	base string
	// resolved is its path in the tree, free of links.
	resolved string
}

// locate returns the place of a clean, relative name. It is valid until the next call.
func (t *tree) locate(name string) (place, error) {
	if asked := path.Dir(name); asked != t.last.asked {
		resolved, err := t.resolve(asked, true)
		if err != nil {
			return place{}, err
		}
		dir, err := t.root.OpenRoot(resolved)
		if err != nil {
			return place{}, err
		}
		if t.last.dir != nil {
			_ = t.last.dir.Close()
		}
		t.last.asked, t.last.resolved, t.last.dir = asked, resolved, dir
	}
	return place{t.last.dir, path.Base(name), path.Join(t.last.resolved, path.Base(name))}, nil
}

func (t *tree) remove(resolved string) error {
	// The path to the cached directory may have led through what is removed.
	t.last.asked = ""
	return t.root.RemoveAll(resolved)
}

// replace runs create, which must follow no link, after removing what is in its way.
func (t *tree) replace(p place, create func() error) error {
	if err := create(); !errors.Is(err, fs.ErrExist) {
		return err
	}
	if err := t.remove(p.resolved); err != nil {
		return err
	}
	return create()
}

// directory makes a directory, whose owner keeps every right: a later layer may write
// there, and the helper has no capability with which to override a mode.
func (t *tree) directory(p place, mode fs.FileMode) error {
	if info, err := p.dir.Lstat(p.base); err != nil || !info.IsDir() {
		if err := t.replace(p, func() error { return p.dir.Mkdir(p.base, 0o700) }); err != nil {
			return err
		}
	}
	// Before Linux 6.6, Root.Chmod needs a /proc.
	dir, err := p.dir.Open(p.base)
	if err != nil {
		return err
	}
	defer dir.Close()
	return dir.Chmod(mode&(fs.ModePerm|fs.ModeSticky) | 0o700)
}

func (t *tree) file(p place, mode fs.FileMode, modified time.Time, content io.Reader) error {
	var file *os.File
	if err := t.replace(p, func() (err error) {
		file, err = p.dir.OpenFile(p.base, os.O_WRONLY|os.O_CREATE|os.O_EXCL, mode.Perm())
		return err
	}); err != nil {
		return err
	}
	// Write runs of zeros as holes: most layers store a sparse file expanded, so any file may have been sparse.
	out := sparse.NewWriter(file)
	_, err := io.CopyBuffer(out, content, t.buffer)
	return errors.Join(err, out.Finish(), file.Close(), p.dir.Chtimes(p.base, modified, modified))
}

func (t *tree) symlink(p place, target string) error {
	return t.replace(p, func() error { return p.dir.Symlink(target, p.base) })
}

// link makes p a hard link to target, which is clean and relative.
func (t *tree) link(p place, target string) error {
	dir, err := t.resolve(path.Dir(target), false)
	if err != nil {
		return err
	}
	if target = path.Join(dir, path.Base(target)); target == p.resolved {
		return nil
	}
	err = t.replace(p, func() error { return t.root.Link(target, p.resolved) })
	if errors.Is(err, fs.ErrNotExist) && t.omitted[pathKey(target)] {
		return t.omit(p)
	}
	return err
}

// omit leaves an entry out, but still removes what a lower layer had in its place.
func (t *tree) omit(p place) error {
	t.omitted[pathKey(p.resolved)] = true
	return t.remove(p.resolved)
}

// sync flushes the tree to disk, so that a power failure cannot leave an image of empty files.
func (t *tree) sync() error {
	dir, err := t.root.Open(".")
	if err != nil {
		return err
	}
	defer dir.Close()
	return os.NewSyscallError("syncfs", unix.Syncfs(int(dir.Fd())))
}
