package remote

import (
	"cmp"
	"errors"
	"os"
	"path/filepath"
	"strings"
	"syscall"

	"github.com/cordon/cordon/internal/process/flock"
	"github.com/cordon/cordon/internal/remote/template/base"
)

const tempPrefix = "cordon-api-"

// makeTempDir makes the server's temporary directory, which is locked until remove. It
// first removes those that this user's killed servers have left.
func makeTempDir() (dir string, remove func(), _ error) {
	parent := cmp.Or(os.Getenv("RUNTIME_DIRECTORY"), os.TempDir())
	entries, _ := os.ReadDir(parent) // MkdirTemp reports a directory that is missing.
	for _, entry := range entries {
		if strings.HasPrefix(entry.Name(), tempPrefix) {
			removeIfAbandoned(filepath.Join(parent, entry.Name()))
		}
	}
	dir, err := os.MkdirTemp(parent, tempPrefix)
	if err != nil {
		return "", nil, err
	}
	lock, err := flock.Dir(dir)
	if err != nil {
		return "", nil, errors.Join(err, os.Remove(dir))
	}
	return dir, func() {
		_ = os.RemoveAll(dir)
		_ = lock.Close()
	}, nil
}

// removeIfAbandoned removes only what a server writes, since the name alone does not prove whose a directory is.
func removeIfAbandoned(path string) {
	dir, err := os.OpenFile(path, os.O_RDONLY|syscall.O_DIRECTORY|syscall.O_NOFOLLOW, 0)
	if err != nil {
		return
	}
	defer dir.Close()
	if flock.TakeWithin(dir, 0) == nil && syscall.Unlinkat(int(dir.Fd()), base.ArchiveName) == nil {
		_ = os.Remove(path)
	}
}
