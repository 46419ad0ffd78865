package volume

import (
	"errors"
	"fmt"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strings"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/backend"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/spec"
)

// A placeholder is an empty file or directory that is made in a volume for a mount to stand on.
// Removing one would detach that mount, so they all stay until the volume's last user has gone.
const (
	// placeholderMark is an extended attribute that no workload can see, set or remove.
	placeholderMark = "trusted.cordon.placeholder"
	// maxMountPointBytes bounds the paths in a volume's record.
	maxMountPointBytes = 128 << 10
)

// MakeMountPoints prepares the volumes for the plan's mounts that lie in them.
func (b Sandbox) MakeMountPoints(p *backend.Plan) error {
	if len(b.Spec.Volumes) == 0 {
		return nil
	}
	// volumeAt returns the index of the volume that is the innermost mount at or above target, or -1.
	volumeAt := func(target string) int {
		var innermost backend.Mount
		for _, m := range p.Mounts {
			if needsMountPoint(m) && spec.Within(m.Target, target) && len(m.Target) > len(innermost.Target) {
				innermost = m
			}
		}
		return slices.IndexFunc(b.Spec.Volumes, func(m spec.VolumeMount) bool { return m.Target == innermost.Target })
	}
	return b.each(func(i int, v *volume) error {
		var names []string
		isDir := map[string]bool{}
		for _, m := range p.Mounts {
			if needsMountPoint(m) && volumeAt(path.Dir(m.Target)) == i {
				name := strings.TrimPrefix(m.Target, b.Spec.Volumes[i].Target+"/")
				info, err := m.File.Stat() // It fails for a mount that has no file.
				names, isDir[name] = append(names, name), m.Kind != rootplan.HomeFile && (err != nil || info.IsDir())
			}
		}
		if err := v.recordMountPoints(names); err != nil {
			return err
		}
		for _, name := range names {
			if err := v.makeMountPoint(name, isDir[name], b.Notice); err != nil {
				return errdefs.New(errdefs.FileFailed, spec.VolumeField(i), "cannot make the mount point %.200q in the volume %s: %w", name, v.Name, err)
			}
		}
		return nil
	})
}

func needsMountPoint(m backend.Mount) bool {
	return m.Kind != rootplan.Private && m.Kind != rootplan.Link && m.Kind != rootplan.Mask
}

// recordMountPoints makes sure that the record has names. It writes nothing if a launch needs the same as the last.
func (v *volume) recordMountPoints(names []string) error {
	r := v.record
	r.MountPoints = slices.Compact(slices.Sorted(slices.Values(slices.Concat(v.inUse, names))))
	if len(strings.Join(r.MountPoints, "/")) > maxMountPointBytes {
		return errdefs.New(errdefs.QuotaExceeded, "spec.mounts", "the volume %s has too many mount points; they are removed when all its sandboxes have ended", v.Name)
	}
	if slices.ContainsFunc(names, func(name string) bool { return !slices.Contains(v.MountPoints, name) }) {
		if err := v.save(r); err != nil {
			return err
		}
	}
	v.inUse = r.MountPoints
	return nil
}

// makeMountPoint makes what is missing of a path in the volume. A workload may be changing the
// volume meanwhile, so it goes one name at a time, by descriptor, and follows no link. If a file
// of the wrong type is in the way, init reports it.
func (v *volume) makeMountPoint(name string, isDir bool, notice Notice) error {
	at, err := os.OpenFile(filepath.Join(v.filesParent(), filesName), unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return err
	}
	defer func() { _ = at.Close() }()
	parts := strings.Split(name, "/")
	for n, part := range parts {
		var stat unix.Stat_t
		dir := int(at.Fd())
		if err := unix.Fstat(dir, &stat); err != nil || stat.Mode&unix.S_IFMT != unix.S_IFDIR {
			return err
		}
		// Init looks the path up with the workload's rights.
		if stat.Mode&unix.S_IXUSR == 0 {
			_ = unix.Chmod(fdPath(at), stat.Mode|unix.S_IXUSR) // If this fails, init reports the directory.
		}
		if unix.Fstatat(dir, part, &stat, unix.AT_SYMLINK_NOFOLLOW) == nil && stat.Mode&unix.S_IFMT == unix.S_IFLNK {
			aside := fmt.Sprintf("%.50s.link-%d", part, time.Now().UnixNano())
			if err := unix.Renameat2(dir, part, dir, aside, unix.RENAME_NOREPLACE); err != nil {
				return err
			}
			notice("the symbolic link %.200q in the volume %s was in the way of a mount, and is now named %q", path.Join(parts[:n+1]...), v.Name, aside)
		}
		next, err := v.openOrMake(dir, part, isDir || n < len(parts)-1)
		if err != nil {
			return err
		}
		_ = at.Close()
		at = next
	}
	return nil
}

// openOrMake opens a name in dir with O_PATH. If there is none, it makes a placeholder first.
func (v *volume) openOrMake(dir int, name string, isDir bool) (_ *os.File, err error) {
	if isDir {
		err = unix.Mkdirat(dir, name, 0o755)
	} else {
		err = unix.Mknodat(dir, name, unix.S_IFREG|0o644, 0)
	}
	made := err == nil
	if !made && !errors.Is(err, unix.EEXIST) {
		return nil, err
	}
	fd, err := unix.Openat2(dir, name, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS})
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), name)
	if made {
		if err := errors.Join(unix.Setxattr(fdPath(file), placeholderMark, nil, 0), unix.Fchownat(fd, "", v.UID, v.GID, unix.AT_EMPTY_PATH)); err != nil {
			return nil, errors.Join(err, file.Close())
		}
	}
	return file, nil
}

// removePlaceholders removes the placeholders at and above paths in a volume's files, unless they
// have been given content. No workload is using the volume.
func removePlaceholders(files string, paths []string) {
	top, err := os.OpenFile(files, unix.O_PATH|unix.O_DIRECTORY|unix.O_NOFOLLOW, 0)
	if err != nil {
		return
	}
	defer top.Close()
	for _, name := range paths {
		for ; name != path.Dir(name); name = path.Dir(name) {
			fd, err := unix.Openat2(int(top.Fd()), path.Dir(name), &unix.OpenHow{
				Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_SYMLINKS,
			})
			if err != nil {
				continue
			}
			entry := fmt.Sprint("/proc/self/fd/", fd, "/", path.Base(name))
			if info, err := os.Lstat(entry); err == nil && (info.IsDir() || info.Size() == 0) {
				if _, err := unix.Lgetxattr(entry, placeholderMark, nil); err == nil {
					_ = os.Remove(entry) // It fails for a directory that has content.
				}
			}
			_ = unix.Close(fd)
		}
	}
}

func fdPath(file *os.File) string { return fmt.Sprint("/proc/self/fd/", file.Fd()) }
