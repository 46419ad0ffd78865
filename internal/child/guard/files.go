package guard

import (
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"strconv"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/guardmsg"
)

// tempPrefix begins the names of the guard's temporary files among the host's. No
// workload may use such a name, or one could write to another sandbox's.
const tempPrefix = ".cordon-guard-"

func tempName() string { return tempPrefix + strconv.FormatUint(rand.Uint64(), 36) } //nolint:gosec // It need only be unique.

// openPath returns a handle on a file, and follows no link on the way.
func openPath(dir int, name string, flags uint64) (int, error) {
	return unix.Openat2(dir, name, &unix.OpenHow{Flags: flags | unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
}

// statAt describes name, or dir itself if name is empty. That there is nothing is no
// error: the mode is then 0.
func statAt(dir int, name string) (stat unix.Statx_t, err error) {
	err = unix.Statx(dir, name, unix.AT_SYMLINK_NOFOLLOW|unix.AT_EMPTY_PATH, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &stat)
	if errors.Is(err, unix.ENOENT) {
		return unix.Statx_t{}, nil
	}
	return stat, err
}

func typeOf(stat *unix.Statx_t) uint32 { return uint32(stat.Mode) & unix.S_IFMT }

func permissionsOf(stat *unix.Statx_t) uint32 { return uint32(stat.Mode) & 0o777 }

func isMountRoot(stat *unix.Statx_t) bool { return stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 }

func exists(name string) bool {
	stat, err := statAt(unix.AT_FDCWD, name)
	return err == nil && stat.Mode != 0
}

func readlink(dir int, name string) (string, error) {
	var text [unix.PathMax]byte
	n, err := unix.Readlinkat(dir, name, text[:])
	return string(text[:max(n, 0)]), err
}

// readAll fails with EFBIG past limit bytes.
func readAll(fd, limit int) (string, error) {
	var text []byte
	for chunk := make([]byte, 8<<10); len(text) <= limit; {
		n, err := unix.Read(fd, chunk)
		if n <= 0 {
			return string(text), err
		}
		text = append(text, chunk[:n]...)
	}
	return "", unix.EFBIG
}

// entriesOf lists a directory.
func entriesOf(dir string) ([]os.DirEntry, error) {
	fd, err := unix.Openat2(unix.AT_FDCWD, dir, &unix.OpenHow{Flags: unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), dir)
	defer file.Close()
	return file.ReadDir(0)
}

// source is a handle on a file that is no directory, whatever becomes of its name.
type source struct {
	fd   int
	stat unix.Statx_t
}

func newSource(fd int, err error) (*source, error) {
	if err != nil {
		return nil, err
	}
	s := &source{fd: fd}
	if s.stat, err = statAt(fd, ""); err == nil && typeOf(&s.stat) == unix.S_IFDIR {
		err = unix.EISDIR
	}
	if err != nil {
		s.close()
		return nil, err
	}
	return s, nil
}

func openSource(dir int, name string) (*source, error) {
	return newSource(openPath(dir, name, unix.O_NOFOLLOW))
}

func (s *source) duplicate() (*source, error) {
	return newSource(unix.FcntlInt(uintptr(s.fd), unix.F_DUPFD_CLOEXEC, 0))
}

func (s *source) close() { _ = unix.Close(s.fd) }

func (s *source) fileType() uint32 { return typeOf(&s.stat) }

func (s *source) open() (int, error) {
	if s.fileType() != unix.S_IFREG {
		return -1, unix.EINVAL
	}
	return unix.Open(ownLink(s.fd), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
}

// text returns the content of a small file, or the target of a link.
func (s *source) text() (string, error) {
	if s.fileType() == unix.S_IFLNK {
		return readlink(s.fd, "")
	}
	fd, err := s.open()
	if err != nil {
		return "", err
	}
	defer unix.Close(fd)
	return readAll(fd, guardmsg.MaxText)
}

// readText returns the content of a small regular file.
func readText(dir int, name string) (string, error) {
	s, err := openSource(dir, name)
	if err != nil {
		return "", err
	}
	defer s.close()
	if s.fileType() != unix.S_IFREG {
		return "", unix.EINVAL
	}
	return s.text()
}

// checkIdle fails with EAGAIN if a regular file is open for writing anywhere, and
// with another error if that cannot be told.
func (s *source) checkIdle() error {
	fd, err := s.open()
	if err != nil {
		return err
	}
	// Closing gives the lease back.
	defer unix.Close(fd)
	_, err = unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_RDLCK)
	return err
}

// maker makes a new file of any kind but a directory.
type maker func(dir int, name string) error

// linkTo gives the file a further name.
func (s *source) linkTo(dir int, name string) error {
	return unix.Linkat(unix.AT_FDCWD, ownLink(s.fd), dir, name, unix.AT_SYMLINK_FOLLOW)
}

// copyTo makes a new file like this one.
func (s *source) copyTo(dir int, name string) error {
	switch s.fileType() {
	case unix.S_IFLNK:
		target, err := s.text()
		if err != nil {
			return err
		}
		return unix.Symlinkat(target, dir, name)
	case unix.S_IFREG:
		return s.makeLike(func(to *os.File) error { return s.pour(to) })(dir, name)
	}
	if err := unix.Mknodat(dir, name, s.fileType(), 0); err != nil {
		return err
	}
	return unix.Fchmodat(dir, name, permissionsOf(&s.stat), 0)
}

// pour copies the content. Its owner may read a file whatever its mode says.
func (s *source) pour(to *os.File) error {
	fd, err := s.open()
	if errors.Is(err, unix.EACCES) && unix.Chmod(ownLink(s.fd), permissionsOf(&s.stat)|unix.S_IRUSR) == nil {
		fd, err = s.open()
		_ = unix.Chmod(ownLink(s.fd), permissionsOf(&s.stat))
	}
	if err != nil {
		return err
	}
	from := os.NewFile(uintptr(fd), "source")
	defer from.Close()
	// The limit keeps a file that grows from being read for ever.
	_, err = io.Copy(to, io.LimitReader(from, int64(s.stat.Size))) //nolint:gosec // No file has 2^63 bytes.
	return err
}

// makeLike returns the maker of a regular file with this one's mode, group and times.
func (s *source) makeLike(fill func(*os.File) error) maker {
	return func(dir int, name string) error {
		if err := makeFile(permissionsOf(&s.stat), fill)(dir, name); err != nil {
			return err
		}
		_ = unix.Fchownat(dir, name, -1, int(s.stat.Gid), unix.AT_SYMLINK_NOFOLLOW) // Only a member can keep the group.
		times := []unix.Timespec{{Sec: s.stat.Atime.Sec, Nsec: int64(s.stat.Atime.Nsec)}, {Sec: s.stat.Mtime.Sec, Nsec: int64(s.stat.Mtime.Nsec)}}
		return unix.UtimesNanoAt(dir, name, times, unix.AT_SYMLINK_NOFOLLOW)
	}
}

func makeFile(permissions uint32, fill func(*os.File) error) maker {
	return func(dir int, name string) error {
		fd, err := unix.Openat(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
		if err != nil {
			return err
		}
		file := os.NewFile(uintptr(fd), name)
		return errors.Join(fill(file), unix.Fchmod(fd, permissions), file.Close())
	}
}

func withText(text string) func(*os.File) error {
	return func(file *os.File) error {
		_, err := file.WriteString(text)
		return err
	}
}

// install makes a file under a temporary name in scratch, and then puts it in place in one step.
func install(scratch, dir int, name string, create maker) error {
	temp := tempName()
	err := create(scratch, temp)
	if err == nil {
		err = unix.Renameat(scratch, temp, dir, name)
	}
	// A rename between two names of one file leaves both.
	_ = unix.Unlinkat(scratch, temp, 0)
	return err
}
