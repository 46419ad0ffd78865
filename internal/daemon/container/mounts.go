package container

import (
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"time"

	"github.com/containerd/cgroups/v3"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/osthread"
)

const (
	cgroupDir  = "/sys/fs/cgroup"
	unifiedDir = cgroupDir + "/unified"
	// sysctlDir is written to only within the sandboxes' network namespaces.
	sysctlDir = "/proc/sys"
)

// prepareMounts gives the calling thread a mount namespace that a supervisor can
// work in. Whatever else the runtime has masked or made read-only stays so.
func prepareMounts() error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return fmt.Errorf("make a mount namespace: %w; add the capability SYS_ADMIN, and use no seccomp profile", err)
	}
	// Mounts become slaves, so that a volume with mountPropagation goes on receiving the host's mounts.
	if err := unix.Mount("", "/", "", unix.MS_REC|unix.MS_SLAVE, ""); err != nil {
		return fmt.Errorf("change the propagation of mounts: %w; use no AppArmor profile", err)
	}
	for _, dir := range []string{cgroupDir, sysctlDir} {
		if err := makeWritable(dir); err != nil {
			return fmt.Errorf("make %s writable: %w; the container cannot be rootless, or have hostUsers: false", dir, err)
		}
	}
	if err := mountUnified(); err != nil {
		return fmt.Errorf("mount cgroup2 on %s: %w", unifiedDir, err)
	}
	return nil
}

// makeWritable clears the read-only flag of the mounts at and beneath dir. It never
// remounts their file systems, which the host shares.
func makeWritable(dir string) error {
	err := unix.MountSetattr(unix.AT_FDCWD, dir, unix.AT_RECURSIVE, &unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY})
	if errors.Is(err, unix.EINVAL) {
		return nil // It is no mount point, so the runtime has not restricted it.
	}
	return os.NewSyscallError("mount_setattr", err)
}

// mountUnified mounts the cgroup v2 tree on hybrid hosts, where runtimes give a container a v2 group
// but mount only the v1 hierarchies.
func mountUnified() error {
	_, group, err := cgroups.ParseCgroupFileUnified("/proc/self/cgroup")
	if err != nil || group == "" || isUnified(cgroupDir) || isUnified(unifiedDir) {
		return err
	}
	var mount int
	err = osthread.Do(func() error {
		// From a new cgroup namespace the mount shows the container's group alone.
		// From the host's, it would also reset options such as nsdelegate for everybody.
		if err := unix.Unshare(unix.CLONE_NEWCGROUP); err != nil {
			return os.NewSyscallError("unshare", err)
		}
		config, err := unix.Fsopen("cgroup2", unix.FSOPEN_CLOEXEC)
		if err != nil {
			return os.NewSyscallError("fsopen", err)
		}
		defer unix.Close(config)
		if err := unix.FsconfigCreate(config); err != nil {
			return os.NewSyscallError("fsconfig", err)
		}
		mount, err = unix.Fsmount(config, unix.FSMOUNT_CLOEXEC, unix.MOUNT_ATTR_NOSUID|unix.MOUNT_ATTR_NODEV|unix.MOUNT_ATTR_NOEXEC)
		return os.NewSyscallError("fsmount", err)
	})
	if err != nil {
		return err
	}
	defer unix.Close(mount)
	if err := checkOwn(fmt.Sprint("/proc/self/fd/", mount)); err != nil {
		return err
	}
	if err := os.MkdirAll(unifiedDir, 0o755); err != nil {
		return err
	}
	return os.NewSyscallError("move_mount", unix.MoveMount(mount, "", unix.AT_FDCWD, unifiedDir, unix.MOVE_MOUNT_F_EMPTY_PATH))
}

// checkOwn refuses a v2 group that the container shares, in which two supervisors
// could take each other's sandboxes for their own.
func checkOwn(dir string) error {
	// A runtime's own process may be there for a moment.
	const attempts, pause = 40, 50 * time.Millisecond
	for range attempts {
		procs, err := os.ReadFile(dir + "/cgroup.procs")
		// Another pid namespace's processes are listed as 0.
		if err != nil || !slices.Contains(strings.Fields(string(procs)), "0") {
			return err
		}
		time.Sleep(pause)
	}
	return errors.New("the runtime has given the container no cgroup v2 group of its own; use a newer runc, or a host with cgroup v2 alone")
}

func isUnified(dir string) bool {
	var stat unix.Statfs_t
	return unix.Statfs(dir, &stat) == nil && stat.Type == unix.CGROUP2_SUPER_MAGIC
}
