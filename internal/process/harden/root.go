package harden

import (
	"errors"
	"os"
	"path"
	"strconv"

	"golang.org/x/sys/unix"
)

// staging is where an empty root is put together. Any directory that is sure to exist will do, and
// the child no longer needs /proc.
const staging = "/proc"

// EmptyRoot is a read-only root directory with nothing in it but the files listed,
// by their absolute paths.
type EmptyRoot struct {
	// Files maps each path to the file's content.
	Files map[string][]byte
	// Binds maps each path to the host file that is bind-mounted there.
	Binds map[string]string
}

// Enter builds the root and pivots into it, for use as a Confinement.Root. It detaches all of the
// host's mounts, so the child must have been started with CLONE_NEWNS.
func (r EmptyRoot) Enter() error {
	const flags = unix.MS_NOSUID | unix.MS_NODEV | unix.MS_NOEXEC
	const attrs = unix.MOUNT_ATTR_RDONLY | unix.MOUNT_ATTR_NOSUID | unix.MOUNT_ATTR_NODEV | unix.MOUNT_ATTR_NOEXEC
	size := 4096
	for _, content := range r.Files {
		size += len(content) + os.Getpagesize()
	}
	return run([]step{
		// This comes first, or the later mounts would propagate to the host.
		{"make mounts private", func() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") }},
		{"mount an empty root", func() error {
			return unix.Mount("tmpfs", staging, "tmpfs", flags, "mode=0755,size="+strconv.Itoa(size))
		}},
		{"fill the new root", r.fill},
		{"enter the new root", func() error { return unix.Chdir(staging) }},
		{"pivot_root", func() error { return unix.PivotRoot(".", ".") }},
		{"detach the host's root", func() error { return unix.Unmount(".", unix.MNT_DETACH) }},
		{"leave the host's root", func() error { return unix.Chdir("/") }},
		{"make the root read-only", func() error {
			return unix.MountSetattr(unix.AT_FDCWD, "/", unix.AT_RECURSIVE, &unix.MountAttr{Attr_set: attrs})
		}},
	})
}

func (r EmptyRoot) fill() error {
	var err error
	for name, content := range r.Files {
		err = errors.Join(err, os.MkdirAll(path.Dir(staging+name), 0o755), os.WriteFile(staging+name, content, 0o644))
	}
	for name, source := range r.Binds {
		err = errors.Join(err, os.MkdirAll(path.Dir(staging+name), 0o755), unix.Mknod(staging+name, unix.S_IFREG|0o644, 0),
			unix.Mount(source, staging+name, "", unix.MS_BIND, ""))
	}
	return err
}

// EnterTree attaches a detached tree of mounts and pivots into it, for use as a Confinement.Root. It
// detaches all of the host's mounts, so the child must have been started with CLONE_NEWNS.
func EnterTree(tree *os.File) error {
	private := func() error { return unix.Mount("", "/", "", unix.MS_REC|unix.MS_PRIVATE, "") }
	return run([]step{
		{"make mounts private", private},
		{"attach the new root", func() error {
			return unix.MoveMount(int(tree.Fd()), "", unix.AT_FDCWD, staging, unix.MOVE_MOUNT_F_EMPTY_PATH)
		}},
		{"make the new root private", private},
		{"enter the new root", tree.Chdir},
		{"pivot_root", func() error { return unix.PivotRoot(".", ".") }},
		{"detach the host's root", func() error { return unix.Unmount(".", unix.MNT_DETACH) }},
	})
}

// Chroot makes dir the root and working directory of every thread, and closes dir.
func Chroot(dir *os.File) error {
	if err := errors.Join(dir.Chdir(), dir.Close()); err != nil {
		return err
	}
	return os.NewSyscallError("chroot", unix.Chroot("."))
}
