package runsc

import (
	"errors"
	"fmt"
	"os"
	"path"
	"slices"

	"github.com/moby/sys/mountinfo"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/runscmsg"
)

// Paths in the launcher's root.
const (
	// rootfs is the root that init built, as the file server is to serve it.
	rootfs    = "/rootfs"
	mapperDir = "/bin"
	// stage is where that root is assembled: a directory of init's that the workload cannot replace.
	stage = "/sys"
)

// enterOwnRoot moves this thread to a small root in a mount namespace of its own. runsc uses /tmp
// and /etc by path, and in init's root an earlier workload may have written those.
func enterOwnRoot(request *runscmsg.Request) error {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	trees := map[string]string{rootfs: "/", "/proc": "/proc", "/dev": "/dev", rootplan.RunDir: rootplan.RunDir}
	clones := map[string]int{}
	for target, source := range trees {
		tree, err := unix.OpenTree(unix.AT_FDCWD, source, unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC|unix.AT_RECURSIVE)
		if err != nil {
			return fmt.Errorf("clone %s: %w", source, err)
		}
		clones[target] = tree
	}
	err := unix.Mount("cordon", stage, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, "mode=755,size=64k")
	for target, tree := range clones {
		if err == nil {
			err = errors.Join(os.MkdirAll(stage+target, 0o755), unix.MoveMount(tree, "", unix.AT_FDCWD, stage+target, unix.MOVE_MOUNT_F_EMPTY_PATH))
		}
	}
	if err == nil {
		err = errors.Join(unix.Chdir(stage), unix.PivotRoot(".", "."))
	}
	if err == nil {
		err = errors.Join(unix.Unmount(".", unix.MNT_DETACH), unix.Chdir("/"))
	}
	if err == nil {
		err = furnish(request.MemoryBytes)
	}
	if err == nil {
		err = coverKernelFiles()
	}
	if err != nil {
		return fmt.Errorf("make runsc's root: %w", err)
	}
	return nil
}

// furnish adds what runsc expects of a host.
func furnish(memoryBytes uint64) error {
	const launcher, meminfo = runscmsg.BinDir + "/" + runscmsg.Role, "/meminfo"
	return errors.Join(
		os.Mkdir("/tmp", 0o755), os.Mkdir(mapperDir, 0o755),
		os.Symlink(launcher, path.Join(mapperDir, uidMapper)), os.Symlink(launcher, path.Join(mapperDir, gidMapper)),
		// runsc takes the size of its memory from here, and programs size their heaps by that.
		os.WriteFile(meminfo, fmt.Appendf(nil, "MemTotal: %d kB\n", memoryBytes>>10), 0o444),
		unix.Mount(meminfo, "/proc/meminfo", "", unix.MS_BIND, ""),
	)
}

// coverKernelFiles hides from the file server the host kernel's filesystems, and runsc's state.
// gVisor mounts its own over them, but a workload that is root can take those away. Through the
// host's /proc it could then write to the memory of its kernel.
func coverKernelFiles() error {
	// This thread's table, since the others are in init's namespace still.
	table, err := os.Open("/proc/thread-self/mountinfo")
	if err != nil {
		return err
	}
	defer table.Close()
	procs, err := mountinfo.GetMountsFromReader(table, func(m *mountinfo.Info) (skip, stop bool) {
		return m.FSType != "proc" || !rootplan.IsAtOrBeneath(m.Mountpoint, rootfs), false
	})
	if err != nil {
		return err
	}
	covered := []string{rootfs + "/proc", rootfs + "/sys", rootfs + "/dev", rootfs + rootplan.RunDir}
	for _, m := range procs {
		if !slices.ContainsFunc(covered, func(dir string) bool { return rootplan.IsAtOrBeneath(m.Mountpoint, dir) }) {
			return fmt.Errorf("%s is a part of the host's /proc, which gVisor must not be shown", m.Mountpoint[len(rootfs):])
		}
	}
	for _, dir := range covered {
		// Writable, since the file server makes mount points in them. gVisor shows none of it.
		if err := unix.Mount("cordon", dir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "mode=755,size=4k,nr_inodes=4096"); err != nil {
			return fmt.Errorf("cover %s: %w", dir, err)
		}
	}
	return nil
}
