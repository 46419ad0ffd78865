package daemon

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"math"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/config"
)

// socket is the API's socket between bind and listen, while it refuses connections.
type socket struct {
	file *os.File
	path string
	// replaced says that a dead supervisor's socket was at the path. Its clients may be
	// waiting for a restart.
	replaced bool
}

// bind creates the API's socket with mode 0660. It changes the umask for a
// moment, so nothing else may be creating files.
func bind(path, group string) (*socket, error) {
	var gid config.GID
	if group != "" {
		if err := gid.UnmarshalText([]byte(group)); err != nil {
			return nil, fmt.Errorf("--socket-group: %w", err)
		}
	}
	// A name that starts with '@' would be abstract, with no permissions at all.
	path, err := filepath.Abs(path)
	if err != nil {
		return nil, err
	}
	if limit := len(syscall.RawSockaddrUnix{}.Path); len(path) >= limit {
		return nil, fmt.Errorf("--socket: %s is longer than the %d bytes that a socket's path can have", path, limit-1)
	}
	s := &socket{path: path}
	if s.replaced, err = isStale(path); err == nil {
		err = os.MkdirAll(filepath.Dir(path), 0o755)
	}
	if err == nil {
		err = s.create(int(gid))
	}
	if err != nil {
		return nil, fmt.Errorf("--socket: %w", err)
	}
	return s, nil
}

// create makes the socket under another name first. So a client that is waiting
// out a restart never finds it missing, or closed to its group.
func (s *socket) create(gid int) error {
	dir, err := os.Open(filepath.Dir(s.path))
	if err != nil {
		return err
	}
	defer dir.Close()
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	s.file = os.NewFile(uintptr(fd), s.path)
	pending := fmt.Sprintf("/proc/self/fd/%d/.%s", dir.Fd(), rand.Text())
	// The mode comes from the umask, since a chmod by name could follow a planted link.
	defer syscall.Umask(syscall.Umask(0o117))
	if err := unix.Bind(fd, &unix.SockaddrUnix{Name: pending}); err != nil {
		return errors.Join(&os.PathError{Op: "bind", Path: s.path, Err: err}, s.file.Close())
	}
	if err = os.Lchown(pending, 0, gid); err == nil {
		err = os.Rename(pending, s.path)
	}
	if err != nil {
		return errors.Join(err, os.Remove(pending), s.file.Close())
	}
	return nil
}

// listen starts accepting connections. The listener owns the socket from then on.
func (s *socket) listen() (net.Listener, error) {
	defer s.file.Close()
	// The kernel lowers the backlog to its own limit.
	if err := unix.Listen(int(s.file.Fd()), math.MaxUint16); err != nil {
		return nil, os.NewSyscallError("listen", err)
	}
	l, err := net.FileListener(s.file)
	if err != nil {
		return nil, err
	}
	return &listener{l, sync.OnceValue(func() error { return os.Remove(s.path) })}, nil
}

// abandon closes the socket of a supervisor that cannot start. The file stays if clients may be waiting on it.
func (s *socket) abandon() error {
	if s.replaced {
		return s.file.Close()
	}
	return errors.Join(os.Remove(s.path), s.file.Close())
}

// listener removes its file when it is closed, which tells clients not to wait.
type listener struct {
	net.Listener
	remove func() error
}

func (l *listener) Close() error { return errors.Join(l.remove(), l.Listener.Close()) }

// isStale reports whether path is the socket of a supervisor that has gone.
// Anything else that is there is an error.
func isStale(path string) (bool, error) {
	info, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return false, nil
	}
	if err != nil {
		return false, err
	}
	if info.Mode().Type() != fs.ModeSocket {
		return false, fmt.Errorf("%s exists and is not a socket", path)
	}
	conn, err := net.Dial("unix", path)
	if errors.Is(err, syscall.ECONNREFUSED) {
		return true, nil
	}
	if err == nil {
		_ = conn.Close()
	}
	return false, fmt.Errorf("%s is in use, probably by another supervisor", path)
}
