package daemon

import (
	"errors"
	"fmt"
	"io/fs"
	"net"
	"os"
	"path/filepath"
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
	if err := errors.Join(os.MkdirAll(filepath.Dir(path), 0o755), removeStale(path)); err != nil {
		return nil, fmt.Errorf("--socket: %w", err)
	}
	syscall.Umask(0o117)
	listener, err := net.Listen("unix", path)
	if err != nil {
		return nil, fmt.Errorf("--socket: %w", err)
	}
	if err := os.Lchown(path, 0, int(gid)); err != nil {
		return nil, errors.Join(fmt.Errorf("--socket-group: %w", err), listener.Close())
	}
	return listener, nil
}

// removeStale removes the socket of a supervisor that was killed, and nothing else.
func removeStale(path string) error {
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
		return os.Remove(path)
	}
	if err == nil {
		_ = conn.Close()
	}
	return fmt.Errorf("%s is in use, probably by another supervisor", path)
}
