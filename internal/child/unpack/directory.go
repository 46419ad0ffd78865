package unpack

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/imagefs"
	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/unpackmsg"
)

// directory is a root filesystem as it lies on the host. It is copied, and not
// mounted: the copy cannot change under a sandbox, holds only what the caller
// can read, and has owners that a sandbox can be given.
type directory struct {
	root  *os.Root
	job   unpackmsg.Job
	id    string
	bytes uint64
}

// fromDirectory returns the image in a plain directory. Its digest covers every entry's inode
// and change time, which tells one state of the directory from another without reading a file.
func fromDirectory(root *os.Root, job unpackmsg.Job) (*directory, error) {
	d := &directory{root: root, job: job}
	sum := sha256.New()
	// What a copy holds depends on the groups that it was read with.
	_, _ = fmt.Fprintln(sum, job.User.GID, job.User.Groups)
	err := d.walk(func(_ *os.Root, name string, info fs.FileInfo) error {
		stat := info.Sys().(*syscall.Stat_t)
		if info.Mode().IsRegular() {
			d.bytes += uint64(min(stat.Size, stat.Blocks*512))
		}
		_, err := fmt.Fprintln(sum, len(name), name, stat.Dev, stat.Ino, stat.Mode, stat.Size, stat.Mtim, stat.Ctim)
		return err
	}, func(string) error { return nil })
	d.id = fmt.Sprintf("sha256:%x", sum.Sum(nil))
	return d, err
}

func (d *directory) manifest() unpackmsg.Manifest {
	return unpackmsg.Manifest{Digest: d.id, Layers: []string{d.id}}
}

func (d *directory) send(_ int, out io.Writer, _ unpackmsg.Limits, progress *meter) (unreadable unpackmsg.Unreadable, _ error) {
	info, err := d.root.Stat(".")
	if err != nil {
		return unreadable, err
	}
	top := info.Sys().(*syscall.Stat_t)
	progress.Total = d.bytes
	p := newPacker(out, progress, func(stat *syscall.Stat_t) (uid, gid int) {
		return d.imageID(stat.Uid, top.Uid), d.imageID(stat.Gid, top.Gid)
	})
	if err := d.walk(p.add, func(name string) error {
		if d.job.Stored {
			return fmt.Errorf("%.200q cannot be read", name)
		}
		if unreadable.Count++; unreadable.Count == 1 {
			unreadable.First = unpackmsg.Clip(name)
		}
		return nil
	}); err != nil {
		return unreadable, err
	}
	return unreadable, p.close()
}

// imageID returns the id that the image has for a file's id, given that of the directory itself.
func (d *directory) imageID(id, top uint32) int {
	switch {
	case d.job.Stored && id < account.BlockSize:
		return int(id)
	case d.job.Stored || id == top:
		// A sandbox's root has a few entries that init has made. A host's directory stands for its owner's system.
		return 0
	case d.job.Capabilities != 0 && id >= account.StoredID:
		// The helper's user namespace has exchanged the stored ids with the host's first.
		return int(id - account.StoredID)
	}
	return int(id)
}

// walk visits each entry in order of name, with the directory that holds it.
func (d *directory) walk(visit func(dir *os.Root, name string, info fs.FileInfo) error, unreadable func(name string) error) error {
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
		if strings.Count(at, "/") >= unpackmsg.MaxDepth {
			return fmt.Errorf("%.200q lies more than %d directories deep", at, unpackmsg.MaxDepth)
		}
		names, err := imagefs.Names(dir, ".")
		if err != nil {
			return err
		}
		if entries += uint64(len(names)); entries > d.job.Limits.Entries {
			return d.job.Limits.TooMany()
		}
		for _, name := range names {
			if err = enter(dir, path.Join(at, name)); errors.Is(err, unix.EACCES) {
				err = unreadable(path.Join(at, name))
			}
			if err != nil {
				return err
			}
		}
		return nil
	}
	return descend(d.root, ".")
}

// openRegular opens a regular file. It does not wait for the writer of a FIFO that is
// in the file's place.
func openRegular(root *os.Root, name string) (*os.File, error) {
	file, err := root.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK, 0)
	if err != nil {
		return nil, err
	}
	if info, err := file.Stat(); err != nil || !info.Mode().IsRegular() {
		return nil, errors.Join(fmt.Errorf("%s is not a regular file", name), err, file.Close())
	}
	return file, nil
}
