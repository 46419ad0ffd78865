package harness

import (
	"errors"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"
)

// Check ends the test if err is not nil.
func Check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		skipIfHostIsUnwritable(t, err.Error())
		t.Fatal(err)
	}
}

// File is a file for TempDir to make. Its name may include directories.
type File struct{ Name, Content string }

// TempDir makes a directory that owner owns and everybody can read, with the given
// files in it, and removes it when the test and its supervisors have ended. Unlike a path from t.TempDir, the
// path can be searched by other users and is short enough for a socket.
func TempDir(t testing.TB, owner User, files ...File) string {
	t.Helper()
	dir, err := os.MkdirTemp(World(t).Dir, "d")
	Check(t, err)
	t.Cleanup(func() { Check(t, started.remove(t, dir)) })
	setOwnerAndMode(t, owner, dir, 0o755)
	for _, file := range files {
		WriteFile(t, owner, filepath.Join(dir, file.Name), file.Content)
	}
	return dir
}

// WriteFile writes a file that owner owns and everybody can read, and makes its
// missing directories. Content that starts with "#!" makes the file executable.
func WriteFile(t testing.TB, owner User, path, content string) {
	t.Helper()
	Mkdir(t, owner, filepath.Dir(path))
	mode := fs.FileMode(0o644)
	if strings.HasPrefix(content, "#!") {
		mode = 0o755
	}
	Check(t, os.WriteFile(path, []byte(content), mode))
	setOwnerAndMode(t, owner, path, mode)
}

// Mkdir makes a directory and its missing parents, and gives the new ones to owner.
func Mkdir(t testing.TB, owner User, path string) {
	t.Helper()
	if _, err := os.Stat(path); !errors.Is(err, fs.ErrNotExist) {
		return
	}
	Mkdir(t, owner, filepath.Dir(path))
	Check(t, os.Mkdir(path, 0o755))
	setOwnerAndMode(t, owner, path, 0o755)
}

// ReadFile returns a file's content.
func ReadFile(t testing.TB, path string) string {
	t.Helper()
	content, err := os.ReadFile(path)
	Check(t, err)
	return string(content)
}

// setOwnerAndMode sets a file's owner and its exact mode, whatever the umask.
func setOwnerAndMode(t testing.TB, owner User, path string, mode fs.FileMode) {
	t.Helper()
	Check(t, errors.Join(os.Chown(path, int(owner.UID), int(owner.GID)), os.Chmod(path, mode)))
}

// Exists reports whether there is anything at path, a dangling link included.
func Exists(path string) bool {
	_, err := os.Lstat(path)
	return err == nil
}

// WantOwner fails the test unless the file has owner's uid and gid on the host.
func WantOwner(t testing.TB, path string, owner User) {
	t.Helper()
	var stat syscall.Stat_t
	Check(t, syscall.Lstat(path, &stat))
	if stat.Uid != owner.UID || stat.Gid != owner.GID {
		t.Errorf("%s belongs to %d:%d, want %d:%d", path, stat.Uid, stat.Gid, owner.UID, owner.GID)
	}
}
