package guest

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"path"
	"slices"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/runscmsg"
)

// enterRoot moves from the root that the kernel has booted on to the sandbox's. Nothing may look into that
// before init has attached it, or gVisor would remember an empty directory.
func enterRoot(setup *guestmsg.Setup) error {
	const root = runscmsg.RootDir
	if err := unix.Mount(root, root, "", unix.MS_BIND, ""); err != nil {
		return fmt.Errorf("mount the root: %w", err)
	}
	top, err := unix.Open(root, unix.O_PATH|unix.O_CLOEXEC, 0)
	if err != nil {
		return fmt.Errorf("open the root: %w", err)
	}
	defer unix.Close(top)
	for _, dir := range []string{"/proc", "/sys", "/dev", rootplan.RunDir} {
		if err := unix.Mount(dir, root+dir, "", unix.MS_BIND|unix.MS_REC, ""); err != nil {
			return fmt.Errorf("mount %s: %w", dir, err)
		}
	}
	if err := unix.Mount("tmpfs", root+"/dev/shm", "tmpfs", unix.MS_NOSUID, fmt.Sprint("mode=1777,", bounds(setup.Root.PrivateBytes))); err != nil {
		return fmt.Errorf("mount /dev/shm: %w", err)
	}
	all, err := withPins(setup.Mounts)
	if err != nil {
		return err
	}
	for _, m := range all {
		if err := mount(top, m, setup); err != nil {
			return fmt.Errorf("mount %s: %w", m.Target, err)
		}
	}
	if err = errors.Join(unix.Fchdir(top), unix.PivotRoot(".", ".")); err == nil {
		err = errors.Join(unix.Unmount(".", unix.MNT_DETACH), unix.Chdir("/"))
	}
	return os.NewSyscallError("pivot_root", err)
}

// withPins adds a mount with neither a source nor a size for each further path of runscmsg.PinsFile.
func withPins(mounts []runscmsg.Mount) ([]runscmsg.Mount, error) {
	pins, err := os.ReadFile(runscmsg.PinsFile)
	mounts = slices.Clone(mounts)
	for pin := range strings.FieldsFuncSeq(string(pins), func(r rune) bool { return r == 0 }) {
		mounts = append(mounts, runscmsg.Mount{Target: pin})
	}
	slices.SortStableFunc(mounts, func(a, b runscmsg.Mount) int { return runscmsg.OutermostFirst(a.Target, b.Target) })
	return slices.CompactFunc(mounts, func(a, b runscmsg.Mount) bool { return a.Target == b.Target }), err
}

// mount makes a mount beneath top. It follows no link, since another sandbox may be writing in a volume above the target.
func mount(top int, m runscmsg.Mount, setup *guestmsg.Setup) error {
	if m.Source == "" && m.Size == 0 {
		// What is out of reach, as beneath a cover, cannot be moved either.
		_ = atTarget(top, m.Target, func(target string) error { return unix.Mount(target, target, "", unix.MS_BIND|unix.MS_REC, "") })
		return nil
	}
	if m.Source == "" {
		return atTarget(top, m.Target, func(target string) error {
			return unix.Mount("tmpfs", target, "tmpfs", unix.MS_NOSUID, fmt.Sprint("mode=755,", bounds(m.Size), ",uid=", setup.User.UID, ",gid=", setup.User.GID))
		})
	}
	source, err := os.Lstat(m.Source)
	if errors.Is(err, fs.ErrNotExist) {
		return nil
	} else if err == nil && rootplan.IsAtOrBeneath(m.Target, rootplan.RunDir) {
		err = makeMountPoint(runscmsg.RootDir+m.Target, source.IsDir())
	}
	if err == nil {
		err = atTarget(top, m.Target, func(target string) error { return unix.Mount(m.Source, target, "", unix.MS_BIND, "") })
	}
	var flags uintptr
	if !m.Writable {
		flags |= unix.MS_RDONLY
	}
	if unix.Access(m.Source+runscmsg.NoExecSuffix, unix.F_OK) == nil {
		flags |= unix.MS_NOEXEC
	}
	if err != nil || flags == 0 {
		return err
	}
	return atTarget(top, m.Target, func(target string) error {
		return unix.Mount("", target, "", unix.MS_BIND|unix.MS_REMOUNT|unix.MS_NOSUID|flags, "")
	})
}

// bounds returns the options that limit a tmpfs, whose empty files take memory too.
func bounds(bytes uint64) string {
	return fmt.Sprint("size=", bytes, ",nr_inodes=", rootplan.MaxFiles(bytes))
}

// atTarget calls do with a path to a name beneath top that cannot be redirected.
func atTarget(top int, name string, do func(path string) error) error {
	fd, err := unix.Openat2(top, name, &unix.OpenHow{Flags: unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_SYMLINKS})
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	return do(fmt.Sprint("/proc/self/fd/", fd))
}

func makeMountPoint(name string, isDir bool) error {
	if isDir {
		return os.MkdirAll(name, 0o755)
	}
	return errors.Join(os.MkdirAll(path.Dir(name), 0o755), unix.Mknod(name, unix.S_IFREG|0o444, 0))
}
