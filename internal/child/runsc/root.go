// Package runsc builds the root in which gVisor's runsc runs, and later shows it the sandbox's root. It runs in
// init, on the main thread, while that is still root and before any workload exists.
//
// runsc uses /tmp and /etc by path, and in the sandbox's root an earlier workload may have written those. So its own
// has only its programs, its state, and the directories that its file server serves. Those are shared mounts:
// what init attaches there reaches the file server, with its covers locked in place.
package runsc

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"path"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/rootfs"
	"github.com/cordon/cordon/internal/model/guestmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/model/runscmsg"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/mounts"
)

// Paths in runsc's root.
const (
	// Path is the directory in which runsc finds the programs that it runs by name.
	Path = "/bin"
	// bootRoot is the root that the kernel boots on. The views lie beside it, at their paths inside.
	bootRoot = "/rootfs"
	// stage is a private mount, on which the sandbox's root gets its covers before the file server sees it.
	stage = "/stage"
)

// stateBytes bounds runscmsg.StateDir, which has the OCI spec twice.
const stateBytes = 2 << 20

// Root is the mount namespace of runsc's root.
type Root struct{ namespace *os.File }

// EnterRoot replaces the process's root with runsc's. programs are mounts of files, whose trees are among files.
func EnterRoot(kernel runscmsg.Kernel, programs []rootplan.Mount, files ipc.Files) (*Root, error) {
	defer unix.Umask(unix.Umask(0))
	if err := rootfs.EnterEmpty(); err != nil {
		return nil, err
	}
	owner := rootplan.Account{UID: kernel.User.UID, Groups: []rootplan.Group{{GID: kernel.User.GID}}}
	state, err := mounts.NewTmpfs(stateBytes, owner)
	if err != nil {
		return nil, err
	}
	defer state.Close()
	errs := []error{furnish(kernel), attach(state, runscmsg.StateDir)}
	for _, m := range programs {
		errs = append(errs, attach(files.Get(m.Tree), m.Target))
	}
	if err := cmp.Or(errors.Join(errs...), writeBundle(kernel)); err != nil {
		return nil, err
	}
	if err := unix.Mount("", "/", "", unix.MS_SHARED, ""); err != nil {
		return nil, os.NewSyscallError("mount", err)
	}
	namespace, err := os.Open(ownNamespace)
	return &Root{namespace}, err
}

// furnish adds what runsc expects of a host, and the mount points.
func furnish(kernel runscmsg.Kernel) error {
	const meminfo = "/meminfo"
	var errs []error
	dirs := []string{"/tmp", Path, stage, bootRoot + runscmsg.RootDir, path.Dir(runscmsg.KernelStarter)}
	for view := range kernel.Views {
		dirs = append(dirs, runscmsg.ViewDir(view), bootRoot+runscmsg.ViewDir(view))
	}
	for _, dir := range dirs {
		errs = append(errs, os.MkdirAll(dir, 0o755))
	}
	starter := guestmsg.Binary // See startKernel.
	if kernel.Root {
		starter = runscmsg.Prewarmer
	}
	return errors.Join(append(errs,
		os.Symlink(starter, runscmsg.KernelStarter),
		makeFile(bootRoot+guestmsg.Binary),
		os.Symlink(guestmsg.Binary, path.Join(Path, uidMapper)), os.Symlink(guestmsg.Binary, path.Join(Path, gidMapper)),
		// runsc takes the size of its memory from here, and programs size their heaps by that.
		os.WriteFile(meminfo, fmt.Appendf(nil, "MemTotal: %d kB\n", kernel.MemoryBytes>>10), 0o444), //nolint:gosec // Any user may read it.
		unix.Mount(meminfo, "/proc/meminfo", "", unix.MS_BIND, ""),
		unix.Mount("cordon", stage, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV|unix.MS_NOEXEC, "mode=700,size=4k"),
	)...)
}

func makeFile(name string) error {
	return errors.Join(os.MkdirAll(path.Dir(name), 0o755), unix.Mknod(name, unix.S_IFREG|0o444, 0))
}

// attach mounts a tree on a new file or directory. No workload can have written the path to that.
func attach(tree *os.File, target string) error {
	info, err := tree.Stat()
	if err == nil && info.IsDir() {
		err = os.MkdirAll(target, 0o755)
	} else if err == nil {
		err = makeFile(target)
	}
	if err == nil {
		err = unix.MoveMount(int(tree.Fd()), "", unix.AT_FDCWD, target, unix.MOVE_MOUNT_F_EMPTY_PATH)
	}
	if err != nil {
		return fmt.Errorf("attach %s: %w", target, err)
	}
	return nil
}
