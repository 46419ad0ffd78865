package cp

import (
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"iter"
	"os"
	"path"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/cordon/cordon/internal/model/sparse"
)

// localTree is the host's side of a copy. A workload may have made any link in it, so all
// access goes through an os.Root.
type localTree struct {
	root *os.Root
	// top names the top of the copy in root: ".", or an entry of it.
	top string
}

// openLocalTree opens the parent directory of name as the root, or name itself if whole is
// set.
func openLocalTree(name string, whole bool) (*localTree, error) {
	dir, top := name, "."
	if !whole {
		dir, top = filepath.Split(strings.TrimRight(name, "/"))
		dir += "."
	}
	root, err := os.OpenRoot(dir)
	return &localTree{root: root, top: top}, err
}

// explain gives an error the path that the user knows, in place of one in the root.
func (t *localTree) explain(name string, err error) error {
	if err == nil {
		return nil
	}
	if e, ok := errors.AsType[*fs.PathError](err); ok {
		err = e.Err
	} else if e, ok := errors.AsType[*os.LinkError](err); ok {
		err = e.Err
	}
	return fmt.Errorf("%s: %w", filepath.Join(t.root.Name(), t.top, name), err)
}

func localEntry(name string, info fs.FileInfo) entry {
	e := entry{name: name, mode: info.Mode() & (fs.ModePerm | fs.ModeDir | fs.ModeSymlink)}
	if info.Mode().IsRegular() {
		e.size, e.sparse = uint64(info.Size()), sparse.HasHoles(info.Size(), info.Sys().(*syscall.Stat_t).Blocks)
	} else if e.mode.Type() == 0 {
		e.mode |= fs.ModeIrregular
	}
	return e
}

func openLocalSource(src string, follow bool) (t *localTree, top entry, err error) {
	if follow {
		if src, err = filepath.EvalSymlinks(src); err != nil {
			return nil, top, err
		}
	}
	info, err := os.Lstat(src)
	if err != nil {
		return nil, top, err
	}
	if top = localEntry(".", info); top.mode&fs.ModeSymlink != 0 {
		if top.link, err = os.Readlink(src); err != nil {
			return nil, top, err
		}
	}
	t, err = openLocalTree(src, info.IsDir())
	return t, top, err
}

func (t *localTree) walk(ctx context.Context) iter.Seq2[entry, error] {
	return func(yield func(entry, error) bool) { t.walkDir(ctx, ".", yield) }
}

// walkDir yields what lies beneath dir. fs.WalkDir would refuse names that are not UTF-8.
func (t *localTree) walkDir(ctx context.Context, dir string, yield func(entry, error) bool) bool {
	var names []string
	file, err := t.root.OpenFile(dir, os.O_RDONLY|syscall.O_DIRECTORY, 0)
	if err == nil {
		names, err = file.Readdirnames(-1)
		_ = file.Close()
	}
	if err = errors.Join(err, ctx.Err()); err != nil {
		return yield(entry{}, t.explain(dir, err))
	}
	for _, name := range names {
		name = path.Join(dir, name)
		var e entry
		info, err := t.root.Lstat(name)
		if err == nil {
			if e = localEntry(name, info); e.mode&fs.ModeSymlink != 0 {
				e.link, err = t.root.Readlink(name)
			}
		}
		if !yield(e, t.explain(name, err)) || e.mode.IsDir() && !t.walkDir(ctx, name, yield) {
			return false
		}
	}
	return true
}

func (t *localTree) open(_ context.Context, name string) (io.ReadCloser, error) {
	// Without O_NONBLOCK, a FIFO that has taken the file's place would stall the open.
	file, err := t.root.OpenFile(path.Join(t.top, name), os.O_RDONLY|syscall.O_NONBLOCK, 0)
	if err != nil {
		return nil, t.explain(name, err)
	}
	return file, nil
}

func (t *localTree) readAll(ctx context.Context, batch []loaded) (read []loaded) {
	for _, e := range batch {
		if !e.mode.IsRegular() {
			read = append(read, e)
		} else if file, err := t.open(ctx, e.name); err == nil {
			// One more byte shows a file that has grown.
			e.content = make([]byte, e.size+1)
			n, err := io.ReadFull(file, e.content)
			if e.content = e.content[:n]; errors.Is(err, io.EOF) || errors.Is(err, io.ErrUnexpectedEOF) {
				read = append(read, e)
			}
			_ = file.Close()
		}
	}
	return read
}

func openLocalTarget(src string, top entry, dst string) (*localTree, error) {
	var existing *entry
	switch info, err := os.Lstat(dst); {
	case errors.Is(err, fs.ErrNotExist):
	case err != nil:
		return nil, err
	case info.Mode()&fs.ModeSymlink != 0 && top.mode&fs.ModeSymlink == 0:
		// An earlier copy may have put the link there to redirect this one.
		return nil, fmt.Errorf("%s is a symbolic link; remove it, or write %s/ to copy into the directory that it leads to", dst, dst)
	default:
		if existing = new(localEntry(".", info)); existing.mode&fs.ModeIrregular != 0 {
			return nil, fmt.Errorf("%s is a FIFO, a socket or a device; copy to - and redirect that", dst)
		}
	}
	name, err := chooseTarget(src, top, dst, existing)
	switch {
	case err != nil:
		return nil, err
	case name != "":
		return openLocalTree(dst+"/"+name, false)
	}
	tree, err := openLocalTree(dst, existing != nil && existing.mode.IsDir())
	if errors.Is(err, fs.ErrNotExist) {
		return nil, fmt.Errorf("there is no directory %s on the host; make it first", filepath.Dir(strings.TrimRight(dst, "/")))
	}
	return tree, err
}

// mkdir makes a directory. Once the top of the copy exists it becomes the root, so that no
// link beneath it reaches even its siblings.
func (t *localTree) mkdir(_ context.Context, e entry) (made bool, err error) {
	name := path.Join(t.top, e.name)
	err = t.root.Mkdir(name, e.mode.Perm()|ownerAll)
	if made = err == nil; errors.Is(err, fs.ErrExist) {
		var info fs.FileInfo
		if info, err = t.root.Lstat(name); err == nil && !info.IsDir() {
			err = errors.New("it exists and is not a directory")
		}
	}
	if err != nil || e.name != "." {
		return made, t.explain(e.name, err)
	}
	inner, err := t.root.OpenRoot(name)
	if err != nil {
		return made, t.explain(e.name, err)
	}
	_ = t.root.Close()
	t.root, t.top = inner, "."
	return made, nil
}

func (t *localTree) restoreMode(_ context.Context, e entry) error {
	info, err := t.root.Lstat(e.name)
	if err == nil {
		err = t.root.Chmod(e.name, info.Mode()&^(ownerAll&^e.mode))
	}
	return t.explain(e.name, err)
}

func (t *localTree) symlink(_ context.Context, e entry) error {
	return t.replace(e, func(temp string) error { return t.explain(e.name, t.root.Symlink(e.link, temp)) })
}

func (t *localTree) write(_ context.Context, e entry, content io.Reader) error {
	return t.replace(e, func(temp string) error {
		file, err := t.root.OpenFile(temp, os.O_WRONLY|os.O_CREATE|os.O_EXCL, e.mode.Perm())
		if err != nil {
			return t.explain(e.name, err)
		}
		buffer := make([]byte, min(e.size, 256<<10)+1<<10)
		if e.sparse {
			out := sparse.NewWriter(file)
			_, err = io.CopyBuffer(out, content, buffer)
			err = errors.Join(err, out.Finish())
		} else {
			// The wrapper hides ReadFrom, which would copy in pieces of 32 KiB.
			_, err = io.CopyBuffer(struct{ io.Writer }{file}, content, buffer)
		}
		if err = errors.Join(err, file.Close()); err == nil {
			err = t.checkKeysStay(path.Join(t.top, e.name), temp)
		}
		return t.explain(e.name, err)
	})
}

// writeAll leaves directories and links to their own methods, which cost no more.
func (t *localTree) writeAll(ctx context.Context, batch []loaded) (written []loaded) {
	for _, e := range batch {
		if e.mode.IsRegular() && ctx.Err() == nil && t.write(ctx, e.entry, bytes.NewReader(e.content)) == nil {
			written = append(written, e)
		}
	}
	return written
}

// replace creates an entry under a temporary name and renames it into place. A failure
// leaves the old entry, and a link there is replaced and not followed.
func (t *localTree) replace(e entry, create func(temp string) error) error {
	name := path.Join(t.top, e.name)
	temp := path.Join(path.Dir(name), ".cordon-"+rand.Text())
	err := create(temp)
	if err == nil {
		if err = t.root.Rename(temp, name); errors.Is(err, fs.ErrExist) {
			// os.Root reports a directory in the way as ErrExist.
			err = syscall.EISDIR
		}
		err = t.explain(e.name, err)
	}
	if err != nil {
		_ = t.root.Remove(temp)
	}
	return err
}

func (t *localTree) close() { _ = t.root.Close() }
