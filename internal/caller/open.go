package caller

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/spec"
)

// ErrForbidden marks a path that the caller could open but may not name.
var ErrForbidden = errors.New("not allowed")

// Opener opens the paths of one request. It is valid only within WithOpener.
type Opener struct {
	id          Identity
	sharedRoots []string
	// distrusted are directories that workloads write to.
	distrusted []fs.FileInfo
}

// WithOpener runs fn with the caller's rights. Unless sharedRoots is nil, only
// paths beneath one of them open.
func (id Identity) WithOpener(sharedRoots []string, fn func(*Opener) error) error {
	return id.do(func() error { return fn(&Opener{id: id, sharedRoots: sharedRoots}) })
}

// Distrust notes that an earlier workload may have planted links in dir. From
// now on a path that enters dir must stay inside it.
func (o *Opener) Distrust(dir fs.FileInfo) { o.distrusted = append(o.distrusted, dir) }

// Open returns an O_PATH descriptor for a clean, absolute path.
func (o *Opener) Open(path string) (*os.File, fs.FileInfo, error) {
	fences, err := o.fences(path)
	if err != nil {
		return nil, nil, err
	}
	file, err := openBeneath(fences, path)
	if err != nil {
		return nil, nil, err
	}
	info, err := inspect(file)
	if err != nil {
		return nil, nil, errors.Join(fmt.Errorf("%s: %w", path, err), file.Close())
	}
	return file, info, nil
}

// fences returns the ancestors of path that resolving it must not leave once
// it has entered them, outermost first.
func (o *Opener) fences(path string) ([]string, error) {
	var fences []string
	start := "/"
	if o.sharedRoots != nil {
		i := slices.IndexFunc(o.sharedRoots, func(root string) bool { return spec.Within(root, path) })
		if i < 0 {
			return nil, fmt.Errorf("%s: %w: the operator shares only %q", path, ErrForbidden, o.sharedRoots)
		}
		start = o.sharedRoots[i]
		fences = append(fences, start)
	}
	if len(o.distrusted) == 0 {
		return fences, nil
	}
	var inner []string
	for dir := filepath.Dir(path); spec.Within(start, dir) && dir != "/"; dir = filepath.Dir(dir) {
		// What cannot be examined here cannot be opened later either.
		info, err := os.Stat(dir)
		if err == nil && slices.ContainsFunc(o.distrusted, func(d fs.FileInfo) bool { return os.SameFile(d, info) }) {
			inner = append(inner, dir)
		}
	}
	slices.Reverse(inner)
	return append(fences, inner...), nil
}

// openBeneath opens each fence in turn from the one before it, and then path.
func openBeneath(fences []string, path string) (*os.File, error) {
	// Magic links would resolve to the supervisor's own descriptors and root.
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_MAGICLINKS}
	dir, at := unix.AT_FDCWD, ""
	for _, next := range append(fences, path) {
		name := next
		if at != "" {
			name = "./" + strings.TrimPrefix(next, at)
		}
		fd, err := openat2(dir, name, &how)
		if at != "" {
			_ = unix.Close(dir)
		}
		if errors.Is(err, unix.EXDEV) {
			return nil, fmt.Errorf("%s: %w: a symbolic link in it is absolute or leads out of %s; name the link's target itself", path, ErrForbidden, at)
		}
		if err != nil {
			return nil, fmt.Errorf("%s: %w", path, err)
		}
		dir, at = fd, next
		how.Resolve |= unix.RESOLVE_BENEATH
	}
	return os.NewFile(uintptr(dir), path), nil
}

// openat2 repeats a lookup that a rename anywhere on the machine made the kernel give up.
func openat2(dir int, name string, how *unix.OpenHow) (fd int, err error) {
	for range 64 {
		if fd, err = unix.Openat2(dir, name, how); !errors.Is(err, unix.EAGAIN) && !errors.Is(err, unix.EINTR) {
			break
		}
	}
	return fd, err
}

func inspect(file *os.File) (fs.FileInfo, error) {
	var filesystem unix.Statfs_t
	if err := unix.Fstatfs(int(file.Fd()), &filesystem); err != nil {
		return nil, err
	}
	if filesystem.Type == unix.PROC_SUPER_MAGIC {
		// Its "self" is the supervisor, which is exempt from checks on itself.
		return nil, fmt.Errorf("%w: it is in /proc", ErrForbidden)
	}
	return file.Stat()
}
