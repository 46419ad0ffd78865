// Package gitdir reads git directories that a workload may have written: their
// config, and their refs in each of git's formats. It follows no link, waits on
// no FIFO and bounds what it reads. It runs only in unprivileged helpers.
package gitdir

import (
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path"
	"strings"

	"golang.org/x/sys/unix"
)

// maxEntries bounds the listing of one directory.
const maxEntries = 1 << 18

// Dir is an open directory. Names are relative to it, and cannot lead out of it.
type Dir struct{ *os.File }

// open opens a path one component at a time, following no link. The helper's seccomp filter forbids openat2.
func (d Dir) open(name string, flags int) (*os.File, error) {
	fd, parts := int(d.Fd()), strings.Split(name, "/")
	for i, part := range parts {
		how := unix.O_PATH | unix.O_DIRECTORY
		if i == len(parts)-1 {
			how = flags
		} else if flags&unix.O_CREAT != 0 {
			_ = unix.Mkdirat(fd, part, 0o777) // If it matters, the open fails too.
		}
		next, err := -1, error(unix.EXDEV)
		if part != ".." {
			next, err = unix.Openat(fd, part, how|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0o666)
		}
		if i > 0 {
			_ = unix.Close(fd)
		}
		if errors.Is(err, unix.ELOOP) {
			return nil, fmt.Errorf("%s is a symbolic link", name)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", name, err)
		}
		fd = next
	}
	return os.NewFile(uintptr(fd), name), nil
}

// Sub opens a directory.
func (d Dir) Sub(name string) (Dir, error) {
	file, err := d.open(name, unix.O_PATH|unix.O_DIRECTORY)
	return Dir{file}, err
}

// Lstat describes an entry of any type.
func (d Dir) Lstat(name string) (fs.FileInfo, error) {
	file, err := d.open(name, unix.O_PATH)
	if err != nil {
		return nil, err
	}
	defer file.Close()
	return file.Stat()
}

// Has reports whether there is an entry of any type.
func (d Dir) Has(name string) bool {
	_, err := d.Lstat(name)
	return err == nil
}

// Readlink returns the target of a link.
func (d Dir) Readlink(name string) (string, error) {
	link, err := d.open(name, unix.O_PATH)
	if err != nil {
		return "", err
	}
	defer link.Close()
	target := make([]byte, unix.PathMax)
	n, err := unix.Readlinkat(int(link.Fd()), "", target)
	return string(target[:max(n, 0)]), err
}

// Open opens a regular file of at most limit bytes.
func (d Dir) Open(name string, limit int64) (*os.File, fs.FileInfo, error) {
	file, err := d.open(name, unix.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY)
	if err != nil {
		return nil, nil, err
	}
	info, err := file.Stat()
	switch {
	case err != nil:
	case !info.Mode().IsRegular():
		err = fmt.Errorf("%s is not a regular file", name)
	case info.Size() > limit:
		err = fmt.Errorf("%s has %d bytes, over the limit of %d", name, info.Size(), limit)
	default:
		return file, info, nil
	}
	return nil, nil, errors.Join(err, file.Close())
}

// Text returns the content of a regular file of at most limit bytes.
func (d Dir) Text(name string, limit int64) (string, error) {
	file, info, err := d.Open(name, limit)
	if err != nil {
		return "", err
	}
	defer file.Close()
	var text strings.Builder
	text.Grow(int(info.Size()))
	_, err = io.CopyN(&text, file, info.Size())
	return text.String(), err
}

// Optional returns the content of a file as Text does, and "" if the file does not exist.
func (d Dir) Optional(name string, limit int64) (string, error) {
	text, err := d.Text(name, limit)
	if errors.Is(err, fs.ErrNotExist) {
		return "", nil
	}
	return text, err
}

// List returns the names in a directory, and none if it does not exist.
func (d Dir) List(name string) ([]string, error) {
	dir, err := d.open(name, unix.O_RDONLY|unix.O_DIRECTORY)
	if errors.Is(err, fs.ErrNotExist) {
		return nil, nil
	}
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	names, err := dir.Readdirnames(maxEntries + 1)
	switch {
	case len(names) > maxEntries:
		return nil, fmt.Errorf("%s has more than %d entries", name, maxEntries)
	case errors.Is(err, io.EOF), errors.Is(err, fs.ErrNotExist):
		return names, nil
	}
	return names, err
}

// Peek returns the first entries of a directory, up to limit.
func (d Dir) Peek(name string, limit int) ([]fs.DirEntry, error) {
	dir, err := d.open(name, unix.O_RDONLY|unix.O_DIRECTORY)
	if err != nil {
		return nil, err
	}
	defer dir.Close()
	return dir.ReadDir(limit)
}

// Create makes a new file, and the directories above it.
func (d Dir) Create(name string) (*os.File, error) {
	return d.open(name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL)
}

// Put makes a new file with the given content.
func (d Dir) Put(name, content string) error {
	file, err := d.Create(name)
	if err != nil {
		return err
	}
	_, err = file.WriteString(content)
	return errors.Join(err, file.Close())
}

// Mkdir makes a directory in one that exists.
func (d Dir) Mkdir(name string) error {
	parent, err := d.Sub(path.Dir(name))
	if err != nil {
		return err
	}
	defer parent.Close()
	return os.NewSyscallError("mkdir", unix.Mkdirat(int(parent.Fd()), path.Base(name), 0o777))
}
