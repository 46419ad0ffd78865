// Package files is the helper that reads, writes, lists and removes the files of a
// sandbox, so that root never touches one.
//
// It starts as root, enters the sandbox's mount namespace, and becomes the workload's
// user under a seccomp filter before it takes a request. It has a pid namespace of
// its own, so the workload cannot see it. In a gVisor sandbox the guest starts it instead.
package files

import (
	"errors"
	"fmt"
	"io"
	"os"
	"strconv"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/account"
	"github.com/cordon/cordon/internal/model/filesmsg"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

func init() { reexec.Main(filesmsg.Role, run) }

// worker is the helper once it has given up root. It works on the main thread,
// the only one that is in the sandbox's mount namespace.
type worker struct {
	conn *ipc.Conn
	data *os.File
	uid  int
	// self is this process's /proc/self/fd. The sandbox's /proc does not show it.
	self int
	// selfPath is the same directory, as a prefix for the calls that take only a path.
	selfPath   string
	uids, gids filesmsg.IDMap
	// isRoot says that the helper has filesmsg.Capabilities.
	isRoot bool
	// inGuest says that its kernel is gVisor.
	inGuest bool
	// accounts are read at most once for each request or batch of events.
	accounts *accounts
	// inotify is nil unless it had to be made during the set-up.
	inotify *os.File
	// staging has a descriptor for each of Setup.StagingDirs.
	staging map[inode]int
	buffer  []byte
	// guard is nil unless the sandbox has guarded directories.
	guard *ipc.Conn
}

func run(conn *ipc.Conn) error {
	w := &worker{conn: conn, staging: map[inode]int{}, buffer: make([]byte, filesmsg.ChunkBytes)}
	if err := w.setUp(); err != nil {
		return err
	}
	return w.serve()
}

// serve answers requests until the supervisor hangs up or a write fails.
func (w *worker) serve() error {
	for {
		var req filesmsg.Request
		if _, err := w.conn.Recv(&req); errors.Is(err, io.EOF) {
			return nil
		} else if err != nil {
			return err
		}
		w.accounts = nil
		infos, err := w.do(req)
		// Exit after a failed write: the rest of the file may still arrive, and would be misread.
		last := err != nil && req.Op.Writes() || req.Op == filesmsg.Watch
		if w.conn.Send(filesmsg.Reply{Infos: infos, Done: true, Failure: failureAt("", err)}) != nil || last {
			return nil //nolint:nilerr // A supervisor that hangs up has cancelled the call.
		}
	}
}

func (w *worker) do(req filesmsg.Request) ([]filesmsg.Info, error) {
	if req.FindOwner {
		return nil, w.findOwner(req)
	}
	switch req.Op {
	case filesmsg.Stat:
		return w.stat(req)
	case filesmsg.Read:
		return nil, w.read(req)
	case filesmsg.List:
		return w.list(req)
	case filesmsg.Remove, filesmsg.Empty:
		return nil, w.remove(req)
	case filesmsg.Write:
		return w.write(req)
	case filesmsg.ReadMany:
		return nil, w.readMany(req)
	case filesmsg.WriteMany:
		return nil, w.writeMany(req)
	case filesmsg.RemoveTemp:
		return nil, w.removeTemp(req)
	case filesmsg.Rename:
		return w.rename(req)
	case filesmsg.Change:
		return w.change(req)
	case filesmsg.Watch:
		return nil, w.watch(req)
	case filesmsg.LookUp:
		return nil, w.lookUp(req)
	case filesmsg.CopyACL:
		return nil, w.copyACL(req)
	}
	return nil, unix.ENOSYS
}

// setUp receives the Setup, enters the sandbox and gives up root.
func (w *worker) setUp() error {
	var setup filesmsg.Setup
	files, err := w.conn.Recv(&setup)
	if err != nil {
		return err
	}
	w.data, w.uid = files.Get(setup.Data), setup.User.UID
	if setup.InGuest {
		return w.setUpInGuest(setup.User)
	}
	root := func() error { return w.enterSandbox(setup, files) }
	confinement := harden.Confinement{User: setup.User, Root: root, Filter: setup.Filter}
	if w.uids, w.gids, w.isRoot = setup.UIDs, setup.GIDs, setup.Tree != 0; w.isRoot {
		confinement.Keep = filesmsg.Capabilities
	}
	return harden.Confine(confinement)
}

// setUpInGuest prepares a helper that is inside a gVisor sandbox. Afterwards it has no right that a command of user lacks.
func (w *worker) setUpInGuest(user account.User) (err error) {
	w.data, w.isRoot, w.inGuest = os.Stdin, w.uid == 0, true
	unix.Umask(0)
	const firstStaged = 4
	staged, _ := strconv.Atoi(os.Getenv(filesmsg.StagedVariable))
	for fd := firstStaged; fd < firstStaged+staged; fd++ {
		if err := w.addStaging(fd); err != nil {
			return err
		}
	}
	if w.self, err = unix.Open("/proc/self/fd", unix.O_RDONLY|unix.O_DIRECTORY|unix.O_CLOEXEC, 0); err != nil {
		return err
	}
	err = errors.Join(unix.Fchdir(w.self), syscall.Setgroups(user.Groups), syscall.Setresgid(user.GID, user.GID, user.GID))
	if !w.isRoot {
		// With another real uid, the workload cannot signal it.
		err = errors.Join(err, syscall.Setresuid(account.InitID, user.UID, account.InitID))
	}
	// Or the workload could open a staging directory through /proc.
	return errors.Join(err, unix.Prctl(unix.PR_SET_DUMPABLE, 0, 0, 0, 0))
}

// enterSandbox does the part of the set-up that needs root.
func (w *worker) enterSandbox(setup filesmsg.Setup, files ipc.Files) (err error) {
	// Clone /proc/self/fd as a detached mount, so that ".." cannot lead to the host's /proc.
	if w.self, err = unix.OpenTree(unix.AT_FDCWD, "/proc/self/fd", unix.OPEN_TREE_CLONE|unix.OPEN_TREE_CLOEXEC); err != nil {
		return os.NewSyscallError("open_tree", err)
	}
	if w.isRoot {
		err = harden.EnterTree(files.Get(setup.Tree))
	} else {
		err = harden.EnterSandbox(setup.Init)
	}
	// The working directory serves as selfPath. No other path is relative to it.
	if err = errors.Join(err, unix.Fchdir(w.self)); err != nil {
		return fmt.Errorf("enter the sandbox: %w", err)
	}
	if setup.InotifyUID != 0 {
		if w.inotify, err = newInotifyAs(setup.InotifyUID); err != nil {
			return fmt.Errorf("inotify: %w", err)
		}
	}
	for _, path := range setup.StagingDirs {
		if err := w.openStaging(path); err != nil {
			return fmt.Errorf("%s: %w", path, err)
		}
	}
	if setup.Guarded {
		if err := w.dialGuard(); err != nil {
			return fmt.Errorf("reach the guard: %w", err)
		}
	}
	// Join the cgroups last, so that the runtime's threads and memory exist before any limit applies.
	for _, fd := range setup.Cgroups {
		group := files.Get(fd)
		_, err := group.WriteString("0")
		if err := errors.Join(err, group.Close()); err != nil {
			return fmt.Errorf("join the sandbox's cgroups: %w", err)
		}
	}
	return nil
}

// openStaging opens a staging directory. The descriptor gives no access by itself:
// what is done through it is checked against the workload's user.
func (w *worker) openStaging(path string) error {
	how := unix.OpenHow{Flags: unix.O_PATH | unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS}
	fd, err := unix.Openat2(unix.AT_FDCWD, path, &how)
	if err != nil {
		return err
	}
	return w.addStaging(fd)
}

func (w *worker) addStaging(fd int) error {
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	w.staging[inodeOf(&stat)] = fd
	return nil
}
