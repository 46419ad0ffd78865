package disk

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/osthread"
)

// A work directory is a sandbox's git directory or change set. If it holds imageName, the
// workload's files are in a directory of that image. Otherwise they are in the work directory
// itself. Work directories that share an image each have a hard link to it.
const imageName = "disk.img"

func imagePath(dir string) string { return filepath.Join(dir, imageName) }

// innerName returns the name of the directory, inside the image, that holds a work directory's
// files, such as changes.ID.
func innerName(dir string) string { return filepath.Base(filepath.Dir(dir)) + "." + filepath.Base(dir) }

// HasImage reports whether a work directory's files are in an image. If it cannot tell, it returns
// true.
func HasImage(dir string) bool {
	_, err := os.Lstat(imagePath(dir))
	return !errors.Is(err, fs.ErrNotExist)
}

// IsShrunk reports whether a work directory's files are in an image that has been shrunk.
func IsShrunk(dir string) bool {
	info, err := os.Lstat(imagePath(dir))
	return err == nil && info.Mode().Perm() == shrunkMode
}

func mountImage(dir string) (mount *os.File, err error) {
	err = withImage(dir, func(image *Image) (err error) { mount, err = image.Mount(); return err })
	return mount, err
}

// With runs fn with a path that leads to a work directory's files. Files that fn opens stay valid
// after With returns. To mount one of the directories, use [Tree].
func With(dir string, fn func(files string) error) error { return with(dir, mountImage, fn) }

// With is the function [With], but faster while the directory's sandbox runs: it needs no new mount.
func (p *Pool) With(dir string, fn func(files string) error) error { return with(dir, p.mountOf, fn) }

func with(dir string, mountOf func(dir string) (*os.File, error), fn func(files string) error) error {
	if !HasImage(dir) {
		return fn(dir)
	}
	mount, err := mountOf(dir)
	if err != nil {
		return err
	}
	defer mount.Close()
	return fn(fdPath(mount) + "/" + innerName(dir))
}

// mountOf returns a new descriptor of the pool's mount of a work directory's image, or else a new mount.
func (p *Pool) mountOf(dir string) (*os.File, error) {
	if o, image := p.lockImage(dir); o != nil {
		fd, err := unix.FcntlInt(image.mount.Fd(), unix.F_DUPFD_CLOEXEC, 0) // It fails for a nil mount.
		o.mu.Unlock()
		if err == nil {
			return os.NewFile(uintptr(fd), "mount"), nil
		}
	}
	return mountImage(dir)
}

// Open opens one of a work directory's files, as [With] does.
func Open(dir, name string, flags int) (file *os.File, err error) {
	err = With(dir, func(files string) (err error) {
		file, err = os.OpenFile(filepath.Join(files, name), flags, 0)
		return err
	})
	return file, err
}

// Enter runs fn on a thread with a mount namespace of its own, whose current
// directory has a work directory's files.
func Enter(dir string, fn func() error) error {
	return osthread.Do(func() error {
		if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, ""); err != nil {
			return os.NewSyscallError("mount", err)
		}
		files := dir
		if HasImage(dir) {
			mount, err := mountImage(dir)
			if err != nil {
				return err
			}
			defer mount.Close()
			if err := unix.MoveMount(int(mount.Fd()), "", unix.AT_FDCWD, dir, unix.MOVE_MOUNT_F_EMPTY_PATH); err != nil {
				return os.NewSyscallError("move_mount", err)
			}
			files = filepath.Join(dir, innerName(dir))
		}
		if err := os.Chdir(files); err != nil {
			return err
		}
		return fn()
	})
}

// Tree calls clone to make a detached mount of the directory name among a work directory's files.
// Before Linux 6.15 only a mount in the thread's own namespace can be cloned, so there Tree
// calls clone again, from Enter.
func Tree(dir, name string, clone func(*os.File) (*os.File, error)) (*os.File, error) {
	return cloneTree(dir, name, mountImage, clone)
}

// Tree is to the function [Tree] what [Pool.With] is to [With].
func (p *Pool) Tree(dir, name string, clone func(*os.File) (*os.File, error)) (*os.File, error) {
	return cloneTree(dir, name, p.mountOf, clone)
}

func cloneTree(dir, name string, mountOf func(string) (*os.File, error), clone func(*os.File) (*os.File, error)) (tree *os.File, err error) {
	from := func(files string) error {
		source, err := os.OpenFile(filepath.Join(files, name), unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
		if err != nil {
			return err
		}
		defer source.Close()
		tree, err = clone(source)
		return err
	}
	if err = with(dir, mountOf, from); errors.Is(err, unix.EINVAL) && HasImage(dir) {
		err = Enter(dir, func() error { return from(".") })
	}
	return tree, err
}
