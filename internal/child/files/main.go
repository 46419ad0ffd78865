package files

import (
	"errors"
	"fmt"
	"io"
	"os"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

func init() { reexec.Main(role, run) }

// worker is the helper once it has given up root. It works on the main thread,
// the only one that is in the sandbox's mount namespace.
type worker struct {
	conn *ipc.Conn
	data *os.File
	// self is this process's /proc/self/fd. The sandbox's /proc does not show it.
	self    int
	shelves map[inode]int
	buffer  []byte
	// guard is nil unless the sandbox has guarded directories.
	guard *ipc.Conn
}

func run(conn *ipc.Conn) error {
	w := &worker{conn: conn, shelves: map[inode]int{}, buffer: make([]byte, chunkSize)}
	if err := w.setUp(); err != nil {
		return err
	}
	for {
		var req request
		if _, err := conn.Recv(&req); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		infos, err := w.do(req)
		// After a failed write, the rest of the file may still be on its way.
		last := err != nil && req.Op == opWrite
		if conn.Send(reply{Infos: infos, Done: true, Failure: failureAt("", err)}) != nil || last {
			return nil //nolint:nilerr // A supervisor that hangs up has cancelled the call.
		}
	}
}

func (w *worker) do(req request) ([]Info, error) {
	switch req.Op {
	case opStat:
		return w.stat(req)
	case opRead:
		return nil, w.read(req)
	case opList:
		return w.list(req)
	case opRemove:
		return nil, w.remove(req)
	case opWrite:
		return w.write(req)
	case opSweep:
		return nil, w.sweep(req)
	}
	return nil, unix.ENOSYS
}

// setUp receives the data socket, followed by the files that join cgroups.
func (w *worker) setUp() error {
	var setup Setup
	files, err := w.conn.Recv(&setup)
	if err != nil {
		return err
	}
	w.data = files[0]
	root := func() error { return w.enterSandbox(setup, files[1:]) }
	return harden.Confine(harden.Confinement{User: setup.Identity, Root: root, Filter: setup.Filter})
}

// enterSandbox does the part of the set-up that needs root.
func (w *worker) enterSandbox(setup Setup, cgroups []*os.File) (err error) {
	// A detached copy, from which ".." leads nowhere.
	if w.self, err = unix.OpenTree(unix.AT_FDCWD, "/proc/self/fd", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC); err != nil {
		return os.NewSyscallError("open_tree", err)
	}
	if err := enter(setup.Init); err != nil {
		return fmt.Errorf("enter the sandbox: %w", err)
	}
	for _, path := range setup.StagingDirs {
		if err := w.openShelf(path); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	if setup.Guarded {
		if err := w.dialGuard(); err != nil {
			return fmt.Errorf("reach the guard: %w", err)
		}
	}
	// Late, so that the runtime's threads and memory exist before any limit applies.
	for _, group := range cgroups {
		if _, err := group.WriteString("0"); err != nil {
			return fmt.Errorf("join the sandbox's cgroups: %w", err)
		}
	}
	ipc.CloseAll(cgroups)
	return nil
}

// enter takes the host's root from every thread, and moves this one into the
// sandbox's mount namespace. The first alone would not do: the kernel protects
// only the mount points of a thread's own namespace, so a file under a mask
// could be replaced or removed, and the mask would fall off.
func enter(init string) error {
	namespace, err := os.Open(init + "/ns/mnt")
	if err != nil {
		return err
	}
	defer namespace.Close()
	if err := os.Chdir(init + "/root"); err != nil {
		return err
	}
	if err := unix.Chroot("."); err != nil {
		return os.NewSyscallError("chroot", err)
	}
	if err := unix.Unshare(unix.CLONE_FS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	return os.NewSyscallError("setns", unix.Setns(int(namespace.Fd()), unix.CLONE_NEWNS))
}

// openShelf takes a handle that gives no access by itself: what is done through
// it is checked against the workload's user.
func (w *worker) openShelf(path string) error {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &how)
	if err != nil {
		return err
	}
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	w.shelves[inodeOf(&stat)] = fd
	return nil
}
