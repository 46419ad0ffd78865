package fileops

import (
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/guardmsg"
)

// Handle is an O_PATH descriptor of a file that is not a directory, with its status when it was
// opened.
type Handle struct {
	FD   int
	Stat unix.Statx_t
}

// NewHandle wraps the results of an open, and takes ownership of fd. It fails with EISDIR for a directory.
func NewHandle(fd int, err error) (*Handle, error) {
	if err != nil {
		return nil, err
	}
	h := &Handle{FD: fd}
	if h.Stat, err = Stat(fd, ""); err == nil && Type(&h.Stat) == unix.S_IFDIR {
		err = unix.EISDIR
	}
	if err != nil {
		h.Close()
		return nil, err
	}
	return h, nil
}

// OpenHandle opens name in dir. If name is a symbolic link, the Handle is of the link.
func OpenHandle(dir int, name string) (*Handle, error) {
	return NewHandle(OpenPath(dir, name, unix.O_NOFOLLOW))
}

// Duplicate returns a second Handle of the file, with its present status.
func (h *Handle) Duplicate() (*Handle, error) {
	return NewHandle(unix.FcntlInt(uintptr(h.FD), unix.F_DUPFD_CLOEXEC, 0))
}

// Close closes the descriptor.
func (h *Handle) Close() { _ = unix.Close(h.FD) }

// Type returns the file's type, such as S_IFREG.
func (h *Handle) Type() uint32 { return Type(&h.Stat) }

func (h *Handle) open() (int, error) {
	if h.Type() != unix.S_IFREG {
		return -1, unix.EINVAL
	}
	return unix.Open(ProcLink(h.FD), unix.O_RDONLY|unix.O_NONBLOCK|unix.O_CLOEXEC, 0)
}

// Text returns the content of a small file, or the target of a link.
func (h *Handle) Text() (string, error) {
	if h.Type() == unix.S_IFLNK {
		return Readlink(h.FD, "")
	}
	return h.Content(guardmsg.MaxText)
}

// Content returns the content of a regular file. It fails with EFBIG past limit bytes.
func (h *Handle) Content(limit int) (string, error) {
	fd, err := h.open()
	if err != nil {
		return "", err
	}
	defer unix.Close(fd)
	return ReadAll(fd, limit)
}

// ReadText returns the content of a small regular file.
func ReadText(dir int, name string) (string, error) {
	h, err := OpenHandle(dir, name)
	if err != nil {
		return "", err
	}
	defer h.Close()
	if h.Type() != unix.S_IFREG {
		return "", unix.EINVAL
	}
	return h.Text()
}

// CheckNoWriters fails with EAGAIN if a regular file is open for writing anywhere, and
// with another error if that cannot be told.
func (h *Handle) CheckNoWriters() error {
	fd, err := h.open()
	if err != nil {
		return err
	}
	// The kernel refuses a read lease on a file that has a writer. Closing fd releases the lease.
	defer unix.Close(fd)
	_, err = unix.FcntlInt(uintptr(fd), unix.F_SETLEASE, unix.F_RDLCK)
	return err
}

// Restat brings the handle's status up to date.
func (h *Handle) Restat() (err error) {
	h.Stat, err = Stat(h.FD, "")
	return err
}
