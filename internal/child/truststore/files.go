package truststore

import (
	"bytes"
	"crypto/sha256"
	"errors"
	"fmt"
	"io"
	"os"
	"path"
	"path/filepath"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/trustmsg"
)

// maxFileBytes bounds a file that is read. A distribution's bundle has about 220 KiB.
const maxFileBytes = 4 << 20

var (
	errNotRegular = errors.New("it is not a regular file")
	errNotOwn     = errors.New("it is not one of the sandbox's own files")
	errWritable   = errors.New("it is in a writable mount")
)

func readFile(name string) ([]byte, error) {
	// O_NONBLOCK, or a FIFO would block.
	file, err := os.OpenFile(name, os.O_RDONLY|unix.O_NONBLOCK|unix.O_NOCTTY, 0)
	if err != nil {
		return nil, errors.Unwrap(err)
	}
	return readAndClose(file)
}

func readAndClose(file *os.File) ([]byte, error) {
	defer file.Close()
	info, err := file.Stat()
	if err != nil || !info.Mode().IsRegular() {
		return nil, errNotRegular
	}
	text := bytes.NewBuffer(make([]byte, 0, min(info.Size(), maxFileBytes)+bytes.MinRead))
	if _, err = text.ReadFrom(io.LimitReader(file, maxFileBytes+1)); text.Len() > maxFileBytes {
		return nil, fmt.Errorf("it has more than %d bytes", maxFileBytes)
	}
	return text.Bytes(), err
}

// visit resolves the links in name. It reports false if that leads nowhere, or to a file that
// has been visited before.
func (in *installer) visit(name string) (resolved string, isNew bool) {
	resolved, err := filepath.EvalSymlinks(name)
	if err != nil || in.seen[resolved] {
		return resolved, false
	}
	in.seen[resolved] = true
	return resolved, true
}

// copyPath returns the place in the store for a changed copy of a file.
func copyPath(name string) string {
	if path.Dir(name) == trustmsg.Dir {
		return name
	}
	sum := sha256.Sum256([]byte(name))
	return fmt.Sprintf("%s/%x-%.64s", trustmsg.Dir, sum[:8], path.Base(name))
}

// save writes a file in trustmsg.Dir.
func (in *installer) save(name string, content []byte) error {
	if err := in.asStoreOwner(func() error { return writeAt(int(in.store.Fd()), path.Base(name), content) }); err != nil {
		return fmt.Errorf("write %s: %w", name, err)
	}
	return nil
}

// writeAt replaces a file in one step, so that a program that is starting reads all of one version.
func writeAt(dir int, name string, content []byte) error {
	const temp = ".cordon-new"
	_ = unix.Unlinkat(dir, temp, 0) // A helper that was killed may have left one.
	fd, err := unix.Openat(dir, temp, unix.O_WRONLY|unix.O_CREAT|unix.O_EXCL|unix.O_CLOEXEC, 0o644)
	if err != nil {
		return err
	}
	file := os.NewFile(uintptr(fd), name)
	_, err = file.Write(content)
	if err = errors.Join(err, file.Close()); err == nil {
		err = unix.Renameat(dir, temp, dir, name)
	}
	if err != nil {
		_ = unix.Unlinkat(dir, temp, 0)
	}
	return err
}

// openOwnDir opens a directory in the root's own filesystem, and makes it if need be. It goes
// by descriptors, so that no link can lead a write to one of the host's directories.
func openOwnDir(name string) (int, error) {
	dir, err := unix.Open(name, unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
	if errors.Is(err, unix.ENOENT) && name != "/" {
		var parent int
		if parent, err = openOwnDir(path.Dir(name)); err != nil {
			return -1, err
		}
		defer unix.Close(parent)
		if err = unix.Mkdirat(parent, path.Base(name), 0o755); err == nil {
			dir, err = unix.Openat(parent, path.Base(name), unix.O_PATH|unix.O_DIRECTORY|unix.O_CLOEXEC, 0)
		}
	}
	if err != nil {
		return -1, err
	}
	var root, stat unix.Stat_t
	if errors.Join(unix.Stat("/", &root), unix.Fstat(dir, &stat)) != nil || stat.Dev != root.Dev {
		_ = unix.Close(dir)
		return -1, errNotOwn
	}
	return dir, nil
}

// writeOwn writes a file in the root's own filesystem. It replaces a link at name.
func writeOwn(name string, content []byte) error {
	dir, err := openOwnDir(path.Dir(name))
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	return writeAt(dir, path.Base(name), content)
}

// change makes the sandbox see new content in an existing file, whose name has no links. One of the
// sandbox's own files is written, so that a package manager can still replace it. One of the host's is covered.
func (in *installer) change(name string, content []byte) error {
	if path.Dir(name) == trustmsg.Dir {
		return in.save(name, content) // An earlier call has covered the file.
	}
	// A cover there could not be removed, and would end up in commits and archives.
	if in.isInWritableMount(name) {
		return errWritable
	}
	// A file that is mounted in a directory of the sandbox's own gives EBUSY, and one of another user of an image EACCES.
	if err := writeOwn(name, content); !errors.Is(err, errNotOwn) && !errors.Is(err, unix.EBUSY) && !errors.Is(err, unix.EACCES) && !errors.Is(err, unix.EROFS) {
		return err
	}
	if err := in.save(copyPath(name), content); err != nil {
		return err
	}
	return in.cover(name, copyPath(name))
}

func (in *installer) isInWritableMount(name string) (writable bool) {
	// Mounts are listed outermost first.
	for _, m := range in.Root.Mounts {
		if (m.Kind == rootplan.Grant || m.Kind == rootplan.Tmpfs) && rootplan.IsAtOrBeneath(name, m.Target) {
			writable = m.Writable || m.Kind == rootplan.Tmpfs
		}
	}
	return writable
}

// cover has the supervisor mount, on a file, a symbolic link to its copy. With a link, a later call can
// replace the copy in one step, and needs no other mount.
func (in *installer) cover(name, copied string) error {
	if in.InGuest {
		return in.coverInGuest(name, copied)
	}
	linkName := copied + ".link"
	if err := unix.Symlinkat(copied, int(in.store.Fd()), path.Base(linkName)); err != nil && !errors.Is(err, unix.EEXIST) {
		return err
	}
	var files []*os.File
	for _, name := range []string{linkName, name} {
		file, err := os.OpenFile(name, unix.O_PATH|unix.O_NOFOLLOW, 0)
		if err != nil {
			return err
		}
		defer file.Close()
		files = append(files, file)
	}
	if err := in.supervisor.Send(trustmsg.Reply{}, files...); err != nil {
		return err
	}
	var answer trustmsg.Covered
	if _, err := in.supervisor.Recv(&answer); err != nil || answer.Error == "" {
		return err
	}
	return errors.New(answer.Error)
}

func isDir(name string) bool {
	info, err := os.Stat(name)
	return err == nil && info.IsDir()
}

// list returns the paths of the first entries of a directory.
func list(dir string) []string {
	const most = 128
	file, err := os.OpenFile(dir, os.O_RDONLY|unix.O_DIRECTORY, 0)
	if err != nil {
		return nil
	}
	defer file.Close()
	names, _ := file.Readdirnames(most) // An empty directory gives io.EOF.
	for i, name := range names {
		names[i] = path.Join(dir, name)
	}
	return names
}
