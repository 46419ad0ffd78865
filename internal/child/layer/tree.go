package layer

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/imagefs"
	"github.com/cordon/cordon/internal/model/sparse"
	"github.com/cordon/cordon/internal/model/unpackmsg"
)

// tree is a layer that is being written, seen above the layers below it. A resolved path is one
// that has no link on the way in that view.
type tree struct {
	*budget
	root  *os.Root
	lower lower
	// layers are the directories that hold root and the lower layers.
	layers []*os.Root
	// plain makes every entry plain, and gives it to owner. An owner of -1 leaves it the helper's.
	plain bool
	owner int
	// dirs has the attributes of each directory, which finish sets. Set earlier, a time would be
	// overwritten, and a default ACL inherited.
	dirs   map[pathKey]attributes
	buffer []byte

	// last is the directory of the latest entry, which the next one usually shares.
	last struct {
		asked, resolved string
		dir             *os.File
	}
}

func newTree(root *os.Root, below []*os.Root, count *budget) *tree {
	return &tree{budget: count, root: root, lower: lower{layers: below}, owner: -1, dirs: map[pathKey]attributes{}, buffer: make([]byte, 256<<10)}
}

// pathKey is the hash of a resolved path, which may be long.
type pathKey [16]byte

func keyOf(resolved string) pathKey {
	sum := sha256.Sum256([]byte(resolved))
	return pathKey(sum[:])
}

func errNoEntry(name string) error { return fmt.Errorf("%s: %w", name, unix.ENOENT) }

// lstat returns the entry that shows at a resolved path, and its layer.
func (t *tree) lstat(resolved string) (fs.FileInfo, *os.Root, error) {
	info, err := t.root.Lstat(resolved)
	if errors.Is(err, fs.ErrNotExist) {
		return t.lower.lstat(resolved)
	}
	if err == nil && isWhiteout(info) {
		return nil, nil, errNoEntry(resolved)
	}
	return info, t.root, err
}

// resolve returns the resolved path that dir stands for when the tree is taken as the root.
// With create, it makes the directories that are missing.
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
		if strings.Count(next, "/") >= unpackmsg.MaxDepth {
			return "", fmt.Errorf("it lies more than %d directories deep", unpackmsg.MaxDepth)
		}
		info, layer, err := t.lstat(next)
		switch {
		case create && errors.Is(err, fs.ErrNotExist):
			if err = t.admit(0); err == nil {
				err = t.directory(next, attributes{mode: unix.S_IFDIR | 0o755, modified: time.Now()})
			}
		case err != nil || info.IsDir():
		case info.Mode().Type() != fs.ModeSymlink:
			err = fmt.Errorf("%s: %w", next, unix.ENOTDIR)
		case links == unpackmsg.MaxLinks:
			err = fmt.Errorf("%s: %w", next, unix.ELOOP)
		default:
			var target string
			target, err = layer.Readlink(next)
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
	dir            *os.File
	base, resolved string
}

// locate returns the place of a clean, relative name. It is valid until the next call.
func (t *tree) locate(name string) (place, error) {
	if asked := path.Dir(name); asked != t.last.asked {
		resolved, err := t.resolve(asked, true)
		if err != nil {
			return place{}, err
		}
		dir, err := t.openOwn(resolved)
		if err != nil {
			return place{}, err
		}
		_ = t.last.dir.Close() // At first it is nil.
		t.last.asked, t.last.resolved, t.last.dir = asked, resolved, dir
	}
	return place{t.last.dir, path.Base(name), path.Join(t.last.resolved, path.Base(name))}, nil
}

// openOwn opens this layer's part of a directory that shows, and first makes it if need be.
func (t *tree) openOwn(resolved string) (*os.File, error) {
	if err := t.copyUp(resolved); err != nil {
		return nil, err
	}
	return t.root.OpenFile(resolved, os.O_RDONLY|unix.O_DIRECTORY, 0)
}

// at calls fn with the place of a resolved path, whose parent shows.
func (t *tree) at(resolved string, fn func(place) error) error {
	dir, err := t.openOwn(path.Dir(resolved))
	if err != nil {
		return err
	}
	defer dir.Close()
	return fn(place{dir, path.Base(resolved), resolved})
}

// replace runs create, which must follow no link, after removing what this layer has in its way.
func (t *tree) replace(p place, create func(dir int) error) error {
	if err := create(int(p.dir.Fd())); !errors.Is(err, fs.ErrExist) {
		return err
	}
	if err := t.removeOwn(p.resolved); err != nil {
		return err
	}
	return create(int(p.dir.Fd()))
}

func (t *tree) removeOwn(resolved string) error {
	// The path to the cached directory may have led through what is removed.
	t.last.asked = ""
	return t.root.RemoveAll(resolved)
}

// remove deletes what shows at a resolved path, if anything does.
func (t *tree) remove(resolved string) error {
	if err := t.removeOwn(resolved); err != nil {
		return err
	}
	if _, _, err := t.lower.lstat(resolved); errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err != nil {
		return err
	}
	return t.at(resolved, func(p place) error {
		return os.NewSyscallError("make a whiteout", unix.Mknodat(int(p.dir.Fd()), p.base, unix.S_IFCHR, 0))
	})
}

// directory makes a directory, or gives the one that shows there other attributes.
func (t *tree) directory(resolved string, a attributes) error {
	info, _, err := t.lstat(resolved)
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return err
	}
	t.dirs[keyOf(resolved)] = a
	if err == nil && info.IsDir() {
		if err := t.at(resolved, func(p place) error { return unix.Mkdirat(int(p.dir.Fd()), p.base, 0o700) }); !errors.Is(err, fs.ErrExist) {
			return err
		}
		return nil
	}
	if err := t.at(resolved, func(p place) error {
		return t.replace(p, func(dir int) error { return unix.Mkdirat(dir, p.base, 0o700) })
	}); err != nil {
		return err
	}
	// A lower directory that this layer has deleted would show through the new one.
	names, err := t.lower.names(resolved)
	for _, name := range names {
		if err == nil {
			err = t.admit(0)
		}
		if err == nil {
			err = t.remove(path.Join(resolved, name))
		}
	}
	return err
}

// file makes a regular file, which fill gives its content.
func (t *tree) file(p place, a attributes, fill func(*os.File) error) error {
	var fd int
	if err := t.replace(p, func(dir int) (err error) {
		fd, err = unix.Openat(dir, p.base, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
		return err
	}); err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), p.base)
	err := fill(file)
	if err == nil {
		err = t.setAttributes(p.dir, p.base, file, a)
	}
	return errors.Join(err, file.Close())
}

// fill writes content to a new file. Runs of zeros become holes: most layers store a sparse file
// expanded, so any file may have been sparse.
func (t *tree) fill(file *os.File, content io.Reader) error {
	out := sparse.NewWriter(file)
	// The struct hides any WriteTo, which would take a buffer of its own.
	_, err := io.CopyBuffer(out, struct{ io.Reader }{content}, t.buffer)
	return errors.Join(err, out.Finish())
}

// special makes a FIFO, or a symbolic link to target.
func (t *tree) special(p place, a attributes, target string) error {
	if err := t.replace(p, func(dir int) error {
		if a.mode&unix.S_IFMT == unix.S_IFIFO {
			return unix.Mknodat(dir, p.base, unix.S_IFIFO, 0)
		}
		return unix.Symlinkat(target, dir, p.base)
	}); err != nil {
		return err
	}
	return t.setAttributes(p.dir, p.base, nil, a)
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
	if err := t.copyUp(target); errors.Is(err, fs.ErrNotExist) && t.wasDevice(target) {
		return t.omitDevice(p)
	} else if err != nil {
		return err
	}
	return t.replace(p, func(int) error { return t.root.Link(target, p.resolved) })
}

func deviceMarker(resolved string) string {
	return fmt.Sprintf("%s/%x", unpackmsg.DevicesDir, keyOf(resolved))
}

// omitDevice leaves a device out, but still deletes what a lower layer has in its place.
func (t *tree) omitDevice(p place) error {
	return errors.Join(t.layers[0].WriteFile(deviceMarker(p.resolved), nil, 0o600), t.remove(p.resolved))
}

func (t *tree) wasDevice(resolved string) bool {
	for _, layer := range t.layers {
		if _, err := layer.Lstat(deviceMarker(resolved)); err == nil {
			return true
		}
	}
	return false
}

// finish gives the directories their attributes.
func (t *tree) finish() error {
	_ = t.last.dir.Close() // It is nil if there was no entry.
	t.last.asked = ""
	return walk(t.root, ".", func(parent *os.Root, resolved string, info fs.FileInfo) error {
		if !info.IsDir() {
			return nil
		}
		a, ok := t.dirs[keyOf(resolved)]
		if !ok {
			return nil
		}
		dir, err := parent.Open(info.Name())
		if err != nil {
			return err
		}
		defer dir.Close()
		return t.setAttributes(dir, ".", dir, a)
	})
}

// walk visits each entry of dir, whose path is at, and a directory after its entries.
func walk(dir *os.Root, at string, visit func(parent *os.Root, resolved string, info fs.FileInfo) error) error {
	names, err := imagefs.Names(dir, ".")
	if err != nil {
		return err
	}
	for _, name := range names {
		info, err := dir.Lstat(name)
		if err == nil && info.IsDir() {
			var sub *os.Root
			if sub, err = dir.OpenRoot(name); err == nil {
				err = errors.Join(walk(sub, path.Join(at, name), visit), sub.Close())
			}
		}
		if err == nil {
			err = visit(dir, path.Join(at, name), info)
		}
		if err != nil {
			return err
		}
	}
	return nil
}
