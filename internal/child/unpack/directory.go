package unpack

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/unpackmsg"
)

// directory is a root filesystem as it lies on the host. It is copied, and not
// mounted: the copy cannot change under a sandbox, holds only what the caller
// can read, and can belong to the workload whoever owns the original.
type directory struct {
	root   *os.Root
	limits unpackmsg.Limits
	id     string
	bytes  uint64
}

// fromDirectory returns the image in a plain directory. Its digest covers every entry's inode
// and change time, which tells one state of the directory from another without reading a file.
func fromDirectory(root *os.Root, limits unpackmsg.Limits, reader account.User) (contents, error) {
	d := &directory{root: root, limits: limits}
	sum := sha256.New()
	// What a copy holds depends on the groups that it was read with.
	_, _ = fmt.Fprintln(sum, reader.GID, reader.Groups)
	err := d.walk(func(_ *os.Root, name string, info fs.FileInfo) error {
		stat := info.Sys().(*syscall.Stat_t)
		if info.Mode().IsRegular() {
			d.bytes += uint64(stat.Size)
		}
		_, err := fmt.Fprintln(sum, len(name), name, stat.Dev, stat.Ino, stat.Mode, stat.Size, stat.Mtim, stat.Ctim)
		return err
	}, func(string) {})
	d.id = fmt.Sprintf("sha256:%x", sum.Sum(nil))
	return d, err
}

func (d *directory) digest() string { return d.id }
func (d *directory) size() uint64   { return d.bytes }

func (d *directory) writeTo(t *tree, progress *meter) error {
	type inode struct{ device, number uint64 }
	linked := map[inode]string{}
	return d.walk(func(dir *os.Root, name string, info fs.FileInfo) error {
		p, err := t.locate(name)
		if err != nil {
			return err
		}
		stat := info.Sys().(*syscall.Stat_t)
		id := inode{stat.Dev, stat.Ino}
		if info.Mode().IsRegular() && linked[id] == "" {
			if err = copyFile(t, p, dir, info, progress); err == nil && stat.Nlink > 1 {
				linked[id] = name
			}
			return err
		}
		if err := t.admit(0); err != nil {
			return err
		}
		switch info.Mode().Type() {
		case 0:
			return t.link(p, linked[id])
		case fs.ModeDir:
			return t.directory(p, info.Mode())
		case fs.ModeSymlink:
			target, err := dir.Readlink(p.base)
			if err != nil {
				return err
			}
			return t.symlink(p, target)
		}
		return nil
	}, func(name string) {
		if t.summary.Unreadable++; t.summary.Unreadable == 1 {
			t.summary.FirstUnreadable = clip(name)
		}
	})
}

func copyFile(t *tree, p place, from *os.Root, info fs.FileInfo, progress *meter) error {
	file, err := openRegular(from, p.base)
	if err != nil {
		return err
	}
	defer file.Close()
	if err := t.admit(info.Size()); err != nil {
		return err
	}
	return t.file(p, info.Mode(), info.ModTime(), io.TeeReader(io.LimitReader(file, info.Size()), progress))
}

// walk visits each entry in order of name, with the directory that holds it.
func (d *directory) walk(visit func(dir *os.Root, name string, info fs.FileInfo) error, unreadable func(name string)) error {
	var entries uint64
	var descend func(dir *os.Root, at string) error
	enter := func(dir *os.Root, name string) error {
		info, err := dir.Lstat(path.Base(name))
		if err == nil {
			err = visit(dir, name, info)
		}
		// Skip the contents of dev, proc and sys, which are the kernel's and no part of a root filesystem.
		if err != nil || !info.IsDir() || name == "dev" || name == "proc" || name == "sys" {
			return err
		}
		sub, err := dir.OpenRoot(path.Base(name))
		if err != nil {
			return err
		}
		defer sub.Close()
		return descend(sub, name)
	}
	descend = func(dir *os.Root, at string) error {
		if strings.Count(at, "/") >= maxDepth {
			return fmt.Errorf("%.200q lies more than %d directories deep", at, maxDepth)
		}
		names, err := namesIn(dir, ".")
		if err != nil {
			return err
		}
		if entries += uint64(len(names)); entries > d.limits.Entries {
			return errTooMany(d.limits)
		}
		for _, name := range names {
			if err := enter(dir, path.Join(at, name)); errors.Is(err, unix.EACCES) {
				unreadable(path.Join(at, name))
			} else if err != nil {
				return err
			}
		}
		return nil
	}
	return descend(d.root, ".")
}

func namesIn(root *os.Root, name string) ([]string, error) {
	dir, err := root.Open(name)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(0)
	slices.Sort(names)
	return names, err
}

// openRegular opens a regular file. It does not wait for the writer of a FIFO that is
// in the file's place.
func openRegular(root *os.Root, name string) (io.ReadCloser, error) {
	file, err := root.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, errors.Join(fmt.Errorf("%s is not a regular file", name), err, file.Close())
	}
	return file, nil
}
