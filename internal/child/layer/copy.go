package layer

import (
	"io/fs"
	"os"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/imagefs"
	"github.com/cordon/cordon/internal/model/unpackmsg"
)

// copyUp makes sure that the entry that shows at a resolved path is this layer's.
func (t *tree) copyUp(resolved string) error {
	info, layer, err := t.lstat(resolved)
	if err != nil || layer == t.root {
		return err
	}
	a := attributesOf(info)
	if err := t.admit(info.Sys().(*syscall.Stat_t).Blocks * 512); err != nil {
		return err
	}
	if !info.IsDir() && !info.Mode().IsRegular() {
		target, _ := layer.Readlink(resolved) // A FIFO has none.
		return t.at(resolved, func(p place) error { return t.special(p, a, target) })
	}
	original, err := layer.Open(resolved)
	if err != nil {
		return err
	}
	defer original.Close()
	if a.xattrs, err = imagefs.Xattrs(original); err != nil {
		return err
	}
	if info.IsDir() {
		return t.directory(resolved, a)
	}
	return t.at(resolved, func(p place) error {
		return t.file(p, a, func(file *os.File) error {
			if unix.IoctlFileClone(int(file.Fd()), int(original.Fd())) == nil {
				return nil
			}
			return t.fill(file, original)
		})
	})
}

// copyPlain fills a layer's unpackmsg.PlainDir from its files.
func copyPlain(files, layer *os.Root, count *budget) error {
	root, err := layer.OpenRoot(unpackmsg.PlainDir)
	if err != nil {
		return err
	}
	defer root.Close()
	t := newTree(root, []*os.Root{files}, count)
	t.plain, t.owner, count.copying = true, 0, true
	firstLink := map[uint64]string{}
	if err := walk(files, ".", func(_ *os.Root, resolved string, info fs.FileInfo) error {
		if isWhiteout(info) || attributesOf(info).isPlain() {
			return nil
		}
		stat := info.Sys().(*syscall.Stat_t)
		if first, ok := firstLink[stat.Ino]; ok {
			return t.at(resolved, func(place) error { return root.Link(first, resolved) })
		}
		if stat.Nlink > 1 && !info.IsDir() {
			firstLink[stat.Ino] = resolved
		}
		return t.copyUp(resolved)
	}); err != nil {
		return err
	}
	return t.finish()
}
