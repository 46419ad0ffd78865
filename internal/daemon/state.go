package daemon

import (
	"crypto/sha256"
	"encoding/hex"
	"errors"
	"fmt"
	"os"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/flock"
	records "github.com/cordon/cordon/internal/sandbox/state"
)

// state is the locked state directory. Closing it releases the lock.
type state struct {
	*os.File
	dir string
	// instance names the supervisor's cgroups. It follows from the directory, so
	// that a successor finds what this supervisor leaves.
	instance string
}

// lockState creates and locks dir. It fails if dir holds files that no supervisor made.
// The operator's
// files may be in it, and are given by their paths, or as "".
func lockState(dir string, files ...string) (*state, error) {
	if err := os.MkdirAll(dir, 0o700); err != nil {
		return nil, err
	}
	dir, err := filepath.Abs(dir)
	if err == nil {
		dir, err = filepath.EvalSymlinks(dir)
	}
	if err != nil {
		return nil, err
	}
	// The check comes before the lock file is made, so that a refusal changes nothing.
	files = resolveAll(files)
	if err := records.Check(dir, files); err != nil {
		return nil, err
	}
	lock, err := os.OpenFile(filepath.Join(dir, "lock"), os.O_RDWR|os.O_CREATE|unix.O_NOFOLLOW, 0o600)
	if err != nil {
		return nil, err
	}
	if err := flock.Take(lock); err != nil {
		if errors.Is(err, unix.EWOULDBLOCK) {
			err = fmt.Errorf("another supervisor is using %s", dir)
		}
		return nil, errors.Join(err, lock.Close())
	}
	if err := records.RemoveLeftovers(dir, files); err != nil {
		return nil, errors.Join(err, lock.Close())
	}
	sum := sha256.Sum256([]byte(dir))
	return &state{File: lock, dir: dir, instance: hex.EncodeToString(sum[:6])}, nil
}

// resolveAll returns the paths, absolute and with no link in their directories.
// It leaves out those whose directories do not exist.
func resolveAll(paths []string) (resolved []string) {
	for _, path := range paths {
		dir, err := filepath.Abs(filepath.Dir(path))
		if err == nil {
			dir, err = filepath.EvalSymlinks(dir)
		}
		if err == nil && path != "" {
			resolved = append(resolved, filepath.Join(dir, filepath.Base(path)))
		}
	}
	return resolved
}
