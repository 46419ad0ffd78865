package snapshot

import (
	"encoding/binary"
	"errors"
	"io"
	"io/fs"
	"path"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"
)

// dir is an open directory of the project. Its methods take single names, and follow no link.
type dir struct {
	fd int
	// path is the directory's name as in an Entry.
	path string
	// mode is the mode to put back when the directory is closed, if widened is set.
	mode    uint32
	widened bool
}

// The permissions that reading and changing a directory need.
const (
	toList   = 0o500
	toChange = 0o700
)

// openTop opens the directory at a real path, and gives it the name as.
func openTop(onHost, as string, needs uint32) (*dir, error) {
	parent, err := unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0)
	for name := range strings.SplitSeq(path.Dir(onHost), "/") {
		if err == nil && name != "" {
			above := parent
			parent, err = unix.Openat(above, name, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
			_ = unix.Close(above)
		}
	}
	if err != nil {
		return nil, &fs.PathError{Op: "open", Path: onHost, Err: err}
	}
	defer unix.Close(parent)
	top, err := (&dir{fd: parent, path: path.Dir(onHost)}).open(path.Base(onHost), needs)
	if err == nil {
		top.path = as
	}
	return top, err
}

// open opens a subdirectory. If its owner lacks some of the permissions in needs, they are added until it is closed.
func (d *dir) open(name string, needs uint32) (*dir, error) {
	sub := &dir{path: join(d.path, name)}
	var st unix.Stat_t
	handle, err := unix.Openat(d.fd, name, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	if err != nil {
		return nil, d.fail("open", name, err)
	}
	defer unix.Close(handle)
	if unix.Fstat(handle, &st) == nil && st.Mode&needs != needs {
		sub.mode = st.Mode & 0o7777
		sub.widened = chmodHandle(handle, sub.mode|needs) == nil
	}
	if sub.fd, err = unix.Openat(handle, ".", unix.O_RDONLY|unix.O_CLOEXEC, 0); err != nil {
		return nil, d.fail("open", name, err)
	}
	return sub, nil
}

// chmodHandle changes the mode of a file that was opened with O_PATH, which fchmod refuses.
func chmodHandle(handle int, mode uint32) error { return unix.Chmod(handlePath(handle), mode) }

func handlePath(handle int) string { return "/proc/self/fd/" + strconv.Itoa(handle) }

func (d *dir) close() {
	if d.widened {
		_ = unix.Fchmod(d.fd, d.mode) // It worked a moment ago.
	}
	_ = unix.Close(d.fd)
}

// fail names the file in an error. It returns nil for nil.
func (d *dir) fail(op, name string, err error) error {
	if err == nil {
		return nil
	}
	return &fs.PathError{Op: op, Path: join(d.path, name), Err: err}
}

// names lists the directory. It stops soon after most names.
func (d *dir) names(most int64) (names []string, err error) {
	err = d.list(func(name string, _ uint64) bool {
		names = append(names, name)
		return int64(len(names)) <= most
	})
	return names, err
}

// isEmpty reports whether a subdirectory is known to hold nothing.
func (d *dir) isEmpty(name string) bool {
	sub, err := d.open(name, 0)
	if err != nil {
		return false
	}
	defer sub.close()
	names, err := sub.names(0)
	return err == nil && len(names) == 0
}

// list calls each with the directory's names and their inodes, until it returns false.
func (d *dir) list(each func(name string, inode uint64) bool) error {
	// These are offsets in struct linux_dirent64.
	const lengthAt, nameAt = 16, 19
	var buffer [8 << 10]byte
	for {
		n, err := unix.Getdents(d.fd, buffer[:])
		if n <= 0 {
			return d.fail("list", ".", err)
		}
		for rest := buffer[:n]; len(rest) > 0; rest = rest[binary.NativeEndian.Uint16(rest[lengthAt:]):] {
			if name := unix.ByteSliceToString(rest[nameAt:]); name != "." && name != ".." && !each(name, binary.NativeEndian.Uint64(rest)) {
				return nil
			}
		}
	}
}

// stat returns the entry for a name, without its content. A directory's has no size or mtime, since
// those change with what it holds.
func (d *dir) stat(name string) (Entry, error) {
	var st unix.Stat_t
	err := unix.Fstatat(d.fd, name, &st, unix.AT_SYMLINK_NOFOLLOW)
	e := entryOf(join(d.path, name), &st)
	if e.IsDir() {
		e.Stamp.Size, e.Stamp.Mtime = 0, 0
	}
	return e, d.fail("stat", name, err)
}

// birth returns the time at which a file was made, or 0 if its filesystem does not say.
func (d *dir) birth(name string) int64 {
	var st unix.Statx_t
	if unix.Statx(d.fd, name, unix.AT_SYMLINK_NOFOLLOW, unix.STATX_BTIME, &st) != nil || st.Mask&unix.STATX_BTIME == 0 {
		return 0
	}
	return st.Btime.Sec*1e9 + int64(st.Btime.Nsec)
}

func (d *dir) readlink(name string) (string, error) {
	var target [unix.PathMax]byte
	n, err := unix.Readlinkat(d.fd, name, target[:])
	return string(target[:max(n, 0)]), d.fail("readlink", name, err)
}

// openFile opens a regular file for reading, even if its mode denies that to its owner, and returns its entry.
func (d *dir) openFile(name string) (plainFile, Entry, error) {
	const flags = unix.O_RDONLY | unix.O_NONBLOCK | unix.O_NOCTTY | unix.O_CLOEXEC
	var st unix.Stat_t
	fd, err := unix.Openat(d.fd, name, flags|unix.O_NOFOLLOW, 0)
	if errors.Is(err, unix.EACCES) {
		if handle, pathErr := unix.Openat(d.fd, name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0); pathErr == nil {
			// A file with other names could be one from outside the project.
			if unix.Fstat(handle, &st) == nil && st.Mode&unix.S_IFMT == unix.S_IFREG && st.Nlink == 1 && chmodHandle(handle, st.Mode&0o7777|0o400) == nil {
				fd, err = unix.Open(handlePath(handle), flags, 0)
				_ = chmodHandle(handle, st.Mode&0o7777) // It worked a moment ago.
			}
			_ = unix.Close(handle)
		}
	}
	if err != nil {
		return -1, Entry{}, d.fail("open", name, err)
	}
	if unix.Fstat(fd, &st) != nil || st.Mode&unix.S_IFMT != unix.S_IFREG {
		_ = unix.Close(fd)
		return -1, Entry{}, d.fail("open", name, errResized)
	}
	return plainFile(fd), entryOf(join(d.path, name), &st), nil
}

// plainFile is a descriptor of a regular file. An os.File would double the system calls for a small one.
type plainFile int

func (f plainFile) Read(p []byte) (int, error) {
	n, err := unix.Read(int(f), p)
	if n == 0 && err == nil {
		err = io.EOF
	}
	return max(n, 0), err
}

func (f plainFile) Close() error { return unix.Close(int(f)) }

// text returns the start of a small file at a relative path, without its last newline, or "" if it cannot be read.
func (d *dir) text(name string) string {
	if first, rest, deeper := strings.Cut(name, "/"); deeper {
		sub, err := d.open(first, toList)
		if err != nil {
			return ""
		}
		defer sub.close()
		return sub.text(rest)
	}
	file, _, err := d.openFile(name)
	if err != nil {
		return ""
	}
	defer file.Close()
	data, _ := io.ReadAll(io.LimitReader(file, 1<<20))
	return strings.TrimSuffix(string(data), "\n")
}

// isGone reports whether an error comes from a file's being removed or replaced.
func isGone(err error) bool {
	return errors.Is(err, unix.ENOENT) || errors.Is(err, unix.ENOTDIR) || errors.Is(err, unix.ELOOP)
}
