package fileops

import (
	"errors"
	"io"
	"math/rand/v2"
	"os"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/fileacl"
	"github.com/cordon/cordon/internal/model/obeyed"
)

// tempPrefix begins the names of the guard's temporary files in the host's directories.
const tempPrefix = ".cordon-guard-"

func tempName() string { return tempPrefix + strconv.FormatUint(rand.Uint64(), 36) } //nolint:gosec // It need only be unique.

// IsTempName reports whether name is reserved for the guard's temporary files. No workload may use
// such a name, or it could write to a temporary file of another sandbox's guard.
func IsTempName(name string) bool {
	return strings.HasPrefix(obeyed.Fold(name), tempPrefix)
}

// CreateFunc creates a file of any type but a directory, at a name in dir that does not exist yet.
type CreateFunc func(dir int, name string) error

// LinkTo is a CreateFunc that makes a hard link to the file.
func (h *Handle) LinkTo(dir int, name string) error {
	return unix.Linkat(unix.AT_FDCWD, ProcLink(h.FD), dir, name, unix.AT_SYMLINK_FOLLOW)
}

// CopyTo is a CreateFunc that makes a copy of the file.
func (h *Handle) CopyTo(dir int, name string) error {
	switch h.Type() {
	case unix.S_IFLNK:
		target, err := h.Text()
		if err != nil {
			return err
		}
		return unix.Symlinkat(target, dir, name)
	case unix.S_IFREG:
		return h.NewFileLike(func(to *os.File) error { return h.CopyContent(to) })(dir, name)
	}
	if err := unix.Mknodat(dir, name, h.Type(), 0); err != nil {
		return err
	}
	return unix.Fchmodat(dir, name, Permissions(&h.Stat), 0)
}

// CopyContent copies the file's bytes. If the file's mode keeps its owner from reading it, the
// mode is changed for the time of the open.
func (h *Handle) CopyContent(to *os.File) error {
	fd, err := h.open()
	if errors.Is(err, unix.EACCES) && unix.Chmod(ProcLink(h.FD), Permissions(&h.Stat)|unix.S_IRUSR) == nil {
		fd, err = h.open()
		_ = unix.Chmod(ProcLink(h.FD), Permissions(&h.Stat))
	}
	if err != nil {
		return err
	}
	from := os.NewFile(uintptr(fd), "source")
	defer from.Close()
	// The limit keeps a file that grows from being read for ever.
	_, err = io.Copy(to, io.LimitReader(from, int64(h.Stat.Size))) //nolint:gosec // No file has 2^63 bytes.
	return err
}

// NewFileLike returns a CreateFunc for a regular file that has this file's mode, ACL, group and times,
// and the content that fill writes.
func (h *Handle) NewFileLike(fill func(*os.File) error) CreateFunc {
	return func(dir int, name string) error {
		err := newFile(dir, name, func(file *os.File) error {
			permissions := Permissions(&h.Stat)
			if !fileacl.Copy(int(file.Fd()), ProcLink(h.FD)) {
				permissions &= unix.S_IRWXU
			}
			return errors.Join(fill(file), unix.Fchmod(int(file.Fd()), permissions))
		})
		if err != nil {
			return err
		}
		_ = unix.Fchownat(dir, name, -1, int(h.Stat.Gid), unix.AT_SYMLINK_NOFOLLOW) // Only a member can keep the group.
		times := []unix.Timespec{{Sec: h.Stat.Atime.Sec, Nsec: int64(h.Stat.Atime.Nsec)}, {Sec: h.Stat.Mtime.Sec, Nsec: int64(h.Stat.Mtime.Nsec)}}
		return unix.UtimesNanoAt(dir, name, times, unix.AT_SYMLINK_NOFOLLOW)
	}
}

// NewFile returns a CreateFunc for a regular file with the content that fill writes.
func NewFile(permissions uint32, fill func(*os.File) error) CreateFunc {
	return func(dir int, name string) error {
		return newFile(dir, name, func(file *os.File) error { return errors.Join(fill(file), unix.Fchmod(int(file.Fd()), permissions)) })
	}
}

func newFile(dir int, name string, finish func(*os.File) error) error {
	fd, err := unix.Openat(dir, name, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o600)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), name)
	return errors.Join(finish(file), file.Close())
}

// WithText returns a fill function that writes text.
func WithText(text string) func(*os.File) error {
	return func(file *os.File) error {
		_, err := file.WriteString(text)
		return err
	}
}

// Install creates a file under a temporary name in scratch, and then renames it to name in dir.
func Install(scratch, dir int, name string, create CreateFunc) error {
	temp := tempName()
	err := create(scratch, temp)
	if err == nil {
		err = unix.Renameat(scratch, temp, dir, name)
	}
	// Unlink even after success: if both names are links to one file, the rename leaves both.
	_ = unix.Unlinkat(scratch, temp, 0)
	return err
}
