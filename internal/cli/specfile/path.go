package specfile

import (
	"errors"
	"fmt"
	"os"
	"os/user"
	"path/filepath"
	"strings"
)

// HostPath makes path absolute: "~" and "~user" stand for home directories, and
// a relative path starts at dir. Symbolic links in path are left for the
// supervisor to see, since a workload may have planted them.
func HostPath(path, dir string) (string, error) {
	switch {
	case path == "":
		return "", errors.New("the path is empty")
	case filepath.IsAbs(path):
		return filepath.Clean(path), nil
	case path[0] == '~':
		name, rest, _ := strings.Cut(path[1:], "/")
		home, err := homeOf(name)
		if err != nil {
			return "", fmt.Errorf("expand %q: %w", path, err)
		}
		return filepath.Join(home, rest), nil
	}
	dir, err := filepath.Abs(dir)
	if err != nil {
		return "", err
	}
	// If dir was reached through a link, ".." is not what its name suggests.
	if !filepath.IsLocal(path) {
		if dir, err = filepath.EvalSymlinks(dir); err != nil {
			return "", err
		}
	}
	return filepath.Join(dir, path), nil
}

func homeOf(name string) (string, error) {
	if name == "" {
		return os.UserHomeDir()
	}
	account, err := user.Lookup(name)
	if err != nil {
		return "", err
	}
	return account.HomeDir, nil
}

// Upstream makes the path of a "unix:PATH" upstream absolute, as HostPath does.
// It leaves any other upstream alone.
func Upstream(upstream, dir string) (string, error) {
	path, ok := strings.CutPrefix(upstream, "unix:")
	if !ok {
		return upstream, nil
	}
	path, err := HostPath(path, dir)
	return "unix:" + path, err
}
