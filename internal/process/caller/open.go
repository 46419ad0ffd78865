package caller

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/spec"
)

// ErrForbidden marks a path that Cordon refuses even if the caller has the right to open it.
var ErrForbidden = errors.New("not allowed")

// Opener opens the paths of one request. It is valid only within WithOpener.
type Opener struct {
	id          Identity
	sharedRoots []string
	// distrusted are directories that workloads write to.
	distrusted []fs.FileInfo
}

// WithOpener runs fn with the caller's rights. Unless sharedRoots is nil, the Opener opens only
// paths beneath one of them.
func (id Identity) WithOpener(sharedRoots []string, fn func(*Opener) error) error {
	return id.do(func() error { return fn(&Opener{id: id, sharedRoots: sharedRoots}) })
}

// Distrust notes that an earlier workload may have planted links in dir. From now on, Open follows
// no symbolic link beneath dir. Even a link that stays inside could lead a mount to .git or to a
// hidden file, and so expose it.
func (o *Opener) Distrust(dir fs.FileInfo) { o.distrusted = append(o.distrusted, dir) }

// Open returns an O_PATH descriptor for a clean, absolute path.
func (o *Opener) Open(path string) (*os.File, fs.FileInfo, error) {
	segments, err := o.segments(path)
	if err != nil {
		return nil, nil, err
	}
	file, err := openSegments(segments, path)
	if err != nil {
		return nil, nil, err
	}
	info, err := inspect(file)
	if err != nil {
		return nil, nil, errors.Join(fmt.Errorf("%s: %w", path, err), file.Close())
	}
	if o.id.Vet != nil {
		if err := o.id.Vet(file, info); err != nil {
			return nil, nil, errors.Join(err, file.Close())
		}
	}
	return file, info, nil
}

// A segment is the part of a path from one of its ancestors to the next segment's start.
type segment struct {
	from string
	// resolve has the RESOLVE_* flags that apply to this segment and all later ones.
	resolve uint64
}

// segments splits a path at the directories from which stricter rules for links apply.
func (o *Opener) segments(path string) ([]segment, error) {
	// Magic links would resolve to the supervisor's own descriptors and root.
	segments := []segment{{"/", unix.RESOLVE_NO_MAGICLINKS}}
	if o.sharedRoots != nil {
		i := slices.IndexFunc(o.sharedRoots, func(root string) bool { return spec.Within(root, path) })
		if i < 0 {
			return nil, fmt.Errorf("%s: %w: the operator shares only %q", path, ErrForbidden, o.sharedRoots)
		}
		segments = append(segments, segment{o.sharedRoots[i], unix.RESOLVE_BENEATH})
	}
	start, outermost := segments[len(segments)-1].from, ""
	for dir := path; len(o.distrusted) > 0 && dir != start; {
		dir = filepath.Dir(dir)
		// What cannot be examined here cannot be opened later either.
		info, err := os.Stat(dir)
		if err == nil && slices.ContainsFunc(o.distrusted, func(d fs.FileInfo) bool { return os.SameFile(d, info) }) {
			outermost = dir
		}
	}
	if outermost != "" {
		segments = append(segments, segment{outermost, unix.RESOLVE_NO_SYMLINKS})
	}
	return segments, nil
}

// openSegments opens each segment from the directory that the one before it has reached.
func openSegments(segments []segment, path string) (*os.File, error) {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC}
	dir := unix.AT_FDCWD
	for i, l := range segments {
		name := path
		if i+1 < len(segments) {
			name = segments[i+1].from
		}
		how.Resolve |= l.resolve
		if i > 0 {
			name = "./" + strings.TrimPrefix(name, l.from)
		}
		fd, err := openat2(dir, name, &how)
		if i > 0 {
			_ = unix.Close(dir)
		}
		switch {
		case errors.Is(err, unix.ELOOP) && l.resolve == unix.RESOLVE_NO_SYMLINKS:
			return nil, fmt.Errorf("%s: %w: it leads through a symbolic link in %s, where a workload could have planted it; name the link's target itself", path, ErrForbidden, l.from)
		case errors.Is(err, unix.EXDEV):
			return nil, fmt.Errorf("%s: %w: a symbolic link in it is absolute or leads out of %s; name the link's target itself", path, ErrForbidden, l.from)
		case err != nil:
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		dir = fd
	}
	return os.NewFile(uintptr(dir), path), nil
}

// openat2 calls openat2(2), and retries on EINTR and on EAGAIN, which a concurrent rename anywhere
// on the machine can cause.
func openat2(dir int, name string, how *unix.OpenHow) (fd int, err error) {
	for range 64 {
		if fd, err = unix.Openat2(dir, name, how); !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			break
		}
	}
	return fd, err
}

// inspect returns the status of an open file, and refuses one in /proc.
func inspect(file *os.File) (fs.FileInfo, error) {
	var filesystem unix.Statfs_t
	if err := unix.Fstatfs(int(file.Fd()), &filesystem); err != nil {
		return nil, err
	}
	if filesystem.Type == unix.PROC_SUPER_MAGIC {
		// /proc/self would be the supervisor, which the kernel exempts from checks on itself.
		return nil, fmt.Errorf("%w: it is in /proc", ErrForbidden)
	}
	return file.Stat()
}

// OpenDirIn returns an O_PATH descriptor for a directory beneath dir, which the
// caller has opened. It follows no link.
func (o *Opener) OpenDirIn(dir *os.File, name string) (*os.File, error) {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS}
	path := dir.Name() + "/" + name
	fd, err := openat2(int(dir.Fd()), name, &how)
	if err != nil {
		return nil, fmt.Errorf("%s: %w", path, err)
	}
	file := os.NewFile(uintptr(fd), path)
	if _, err := inspect(file); err != nil {
		return nil, errors.Join(fmt.Errorf("%s: %w", path, err), file.Close())
	}
	return file, nil
}

// RealPath returns the kernel's name for an open file, which has no link in it.
func RealPath(file *os.File) (string, error) {
	return os.Readlink("/proc/self/fd/" + strconv.Itoa(int(file.Fd())))
}
