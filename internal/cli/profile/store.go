package profile

import (
	"crypto/sha256"
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"syscall"

	"github.com/cordon/cordon/internal/cli/userenv"
)

// store keeps the generated files that are mounted, each under the hash of its
// content. So sandboxes share them, none changes under a running sandbox, and a
// repeated launch has the same spec. They hold no secret, and may be deleted.
type store struct {
	env *userenv.Env
	dir string
}

// open chooses the caller's cache, or failing that the temporary directory.
func (s *store) open() error {
	if s.dir != "" {
		return nil
	}
	places := []string{
		filepath.Join(s.env.Dir("XDG_CACHE_HOME", ".cache"), "cordon/profiles-v1"),
		filepath.Join(os.TempDir(), fmt.Sprintf("cordon-profiles-v1-%d", os.Geteuid())),
	}
	for _, dir := range places {
		if !s.env.Trusted(dir) || os.MkdirAll(dir, 0o700) != nil {
			continue
		}
		if info, err := os.Lstat(dir); err == nil && info.IsDir() && info.Mode().Perm() == 0o700 && int(info.Sys().(*syscall.Stat_t).Uid) == os.Geteuid() {
			s.dir = dir
			return nil
		}
	}
	return errors.New("profiles need a private directory outside the workspace for their files; set XDG_CACHE_HOME to one")
}

// put returns the path of the entry for identity, and builds the entry if it is missing.
// It builds under a temporary name, so that no launch sees half of one.
func (s *store) put(identity string, build func(path string) error) (string, error) {
	if err := s.open(); err != nil {
		return "", err
	}
	path := filepath.Join(s.dir, fmt.Sprintf("%.16x", sha256.Sum256([]byte(identity))))
	if _, err := os.Lstat(path); err == nil {
		return path, nil
	}
	aside, err := os.MkdirTemp(s.dir, "new")
	if err != nil {
		return "", err
	}
	defer os.RemoveAll(aside)
	entry := filepath.Join(aside, "entry")
	if err := build(entry); err != nil {
		return "", err
	}
	// A file is linked, since a rename would replace one that a parallel launch is mounting.
	place := os.Link
	if info, err := os.Lstat(entry); err == nil && info.IsDir() {
		place = os.Rename
	}
	if err := place(entry, path); err != nil && !errors.Is(err, fs.ErrExist) {
		return "", err
	}
	return path, nil
}

// Entries are readable by all, because a root caller's workload runs as another user.

func (s *store) file(content string) (string, error) {
	return s.put("file "+content, func(path string) error {
		return errors.Join(os.WriteFile(path, []byte(content), 0o600), os.Chmod(path, 0o644))
	})
}

// links returns a directory of symbolic links.
func (s *store) links(targets map[string]string) (string, error) {
	return s.put(fmt.Sprintf("links %q", targets), func(dir string) error {
		errs := []error{os.Mkdir(dir, 0o700), os.Chmod(dir, 0o755)}
		for name, target := range targets {
			errs = append(errs, os.Symlink(target, filepath.Join(dir, name)))
		}
		return errors.Join(errs...)
	})
}

// scripts returns a directory of executable files.
func (s *store) scripts(texts map[string]string) (string, error) {
	return s.put(fmt.Sprintf("scripts %q", texts), func(dir string) error {
		errs := []error{os.Mkdir(dir, 0o700), os.Chmod(dir, 0o755)}
		for name, text := range texts {
			errs = append(errs, os.WriteFile(filepath.Join(dir, name), []byte(text), 0o600), os.Chmod(filepath.Join(dir, name), 0o755))
		}
		return errors.Join(errs...)
	})
}
