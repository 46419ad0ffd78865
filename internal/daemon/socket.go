package daemon

import (
	"crypto/rand"
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
	"sync"
	"syscall"

	"github.com/cordon/cordon/internal/config"
)

// listen creates the API's socket with mode 0660. It changes the umask for a
// moment, so nothing else may be creating files.
func listen(path, group string) (net.Listener, error) {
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
	defer syscall.Umask(syscall.Umask(0o022))
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), checkStale(path)); err != nil {
		return nil, fmt.Errorf("--socket: %w", err)
	}
	syscall.Umask(0o117)
	return replaceSocket(path, int(gid))
}

// replaceSocket makes the socket under another name first. So a client that is
// waiting out a restart never finds it missing, or closed to its group.
func replaceSocket(path string, gid int) (net.Listener, error) {
	dir, err := os.Open(filepath.Dir(path))
	if err != nil {
		return nil, fmt.Errorf("--socket: %w", err)
	}
	defer dir.Close()
	pending := fmt.Sprintf("/proc/self/fd/%d/.%s", dir.Fd(), rand.Text())
	listener, err := net.ListenUnix("unix", &net.UnixAddr{Name: pending})
	if err != nil {
		return nil, fmt.Errorf("--socket: %s: %w", path, err)
	}
	if err := os.Lchown(pending, 0, gid); err != nil {
		return nil, errors.Join(fmt.Errorf("--socket-group: %w", err), listener.Close())
	}
	if err := os.Rename(pending, path); err != nil {
		return nil, errors.Join(fmt.Errorf("--socket: %w", err), listener.Close())
	}
	listener.SetUnlinkOnClose(false)
	return &socket{listener, sync.OnceValue(func() error { return os.Remove(path) })}, nil
}

// socket removes its file when it is closed, which tells clients not to wait.
type socket struct {
	*net.UnixListener
	remove func() error
}

func (s *socket) Close() error { return errors.Join(s.remove(), s.UnixListener.Close()) }

// checkStale accepts the socket of a supervisor that has gone, and nothing else.
func checkStale(path string) error {
	info, err := os.Lstat(path)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	if err != nil {
		return err
	}
	if info.Mode().Type() != fs.ModeSocket {
		return fmt.Errorf("%s exists and is not a socket", path)
	}
	conn, err := net.Dial("unix", path)
	if errors.Is(err, syscall.ECONNREFUSED) {
		return nil
	}
	if err == nil {
		_ = conn.Close()
	}
	return fmt.Errorf("%s is in use, probably by another supervisor", path)
}
