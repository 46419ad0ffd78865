package guard

import (
	"errors"
	"fmt"
	"os"
	"runtime"
	"slices"
	"strconv"
	"strings"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/guardmsg"
	"github.com/cordon/cordon/internal/model/held"
	"github.com/cordon/cordon/internal/process/harden"
	"github.com/cordon/cordon/internal/process/ipc"
)

// ownBytes bounds the guard's own files, which are the copies that it shows without secrets.
const ownBytes = 64 << 20


// Prepare gives the calling thread a mount namespace of its own, in which the guarded
// trees are read-only. That thread is to start the commands. The caller is still
// root, has built the root filesystem, and calls Start once it has become user.
func Prepare(config guardmsg.Config, user harden.Identity, files ipc.Files) (*Guard, error) {
	// From here on the runtime starts no thread from this one, whose namespace it would share.
	runtime.LockOSThread()
	g := &Guard{
		config: config, mounts: map[string]*tree{}, started: time.Now(), uid: uint32(user.UID), gid: uint32(user.GID), //nolint:gosec // They are ids.
		entries: map[string]*entry{}, ownLinks: map[guardmsg.FileID]uint32{}, statuses: map[int]int{}, ownDrafts: map[guardmsg.FileID]bool{},
		secretFiles: map[guardmsg.FileID]bool{}, plainFiles: map[held.Origin]bool{}, isLinked: config.Linked, umask: -1,
	}
	for _, id := range config.HiddenFiles {
		g.secretFiles[id] = true
	}
	for _, target := range config.Others {
		if stat, err := statAt(unix.AT_FDCWD, target); err == nil && isMountRoot(&stat) {
			g.mounts[target] = nil
		}
	}
	for n, t := range config.Trees {
		g.mounts[t.Target] = &tree{Tree: t, number: n}
	}
	if err := g.takeFiles(files); err != nil {
		return nil, err
	}
	if err := g.prepareOwn(); err != nil {
		return nil, fmt.Errorf("prepare the guard's files: %w", err)
	}
	if err := g.prepareView(); err != nil {
		return nil, fmt.Errorf("prepare the workload's mounts: %w", err)
	}
	if !g.guardsWrites() {
		return g, nil
	}
	g.dropped = make(chan struct{})
	_, err := g.startTracer(g.serveTraps)
	if err == nil && g.opens != nil {
		g.listings.groups, g.listings.readers = map[uint64]*os.File{}, make(chan reader)
		g.listings.tid, err = g.startTracer(g.serveReaders)
	}
	return g, err
}

// startTracer runs fn, once init has given up root, on a thread that keeps CAP_SYS_PTRACE.
// Without it, the guard could not read the arguments of a process that has closed itself
// to debuggers. It reaches no process outside the sandbox's pid namespace.
func (g *Guard) startTracer(fn func()) (tid int, err error) {
	ready := make(chan struct{})
	g.tracers.Add(1)
	go func() {
		runtime.LockOSThread()
		tid, err = unix.Gettid(), os.NewSyscallError("keep a capability", unix.Prctl(unix.PR_SET_KEEPCAPS, 1, 0, 0, 0))
		close(ready)
		<-g.dropped
		header := unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}
		kept := [2]unix.CapUserData{{Effective: 1 << unix.CAP_SYS_PTRACE, Permitted: 1 << unix.CAP_SYS_PTRACE}}
		if err := errors.Join(unix.Capset(&header, &kept[0]), unix.Prctl(unix.PR_SET_KEEPCAPS, 0, 0, 0, 0)); err != nil {
			fail(fmt.Errorf("drop the other capabilities: %w", err))
		}
		g.tracers.Done()
		fn()
	}()
	<-ready
	return tid, err
}

func (g *Guard) guardsWrites() bool {
	return slices.ContainsFunc(g.config.Trees, func(t guardmsg.Tree) bool { return t.Guarded })
}

func (g *Guard) takeFiles(files ipc.Files) error {
	fd, err := duplicate(files.Get(g.config.Supervisor))
	if err == nil {
		g.supervisor.conn, err = ipc.FromFD(fd, ipc.Limits{Bytes: guardmsg.MaxBytes, Files: 1})
	}
	if err == nil && g.config.Fanotify != 0 {
		g.opens, err = takeGroup(files.Get(g.config.Fanotify))
	}
	return err
}

func duplicate(file *os.File) (int, error) { return unix.FcntlInt(file.Fd(), unix.F_DUPFD_CLOEXEC, 0) }

// prepareOwn makes what the guard needs in the namespace that it keeps.
func (g *Guard) prepareOwn() (err error) {
	if err := errors.Join(os.Mkdir(guardmsg.OwnDir, 0), os.Mkdir(guardmsg.PrivateDir, 0o700)); err != nil {
		return err
	}
	options := fmt.Sprintf("mode=700,uid=%d,gid=%d,size=%d", g.uid, g.gid, ownBytes)
	if err := unix.Mount("cordon", guardmsg.OwnDir, "tmpfs", unix.MS_NOSUID|unix.MS_NODEV, options); err != nil {
		return os.NewSyscallError("mount", err)
	}
	if g.proc, err = unix.Open("/proc", unix.O_PATH|unix.O_CLOEXEC, 0); err != nil {
		return err
	}
	if g.supervisor.namespace, err = os.Open("/proc/thread-self/ns/mnt"); err != nil || !g.guardsWrites() {
		return err
	}
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	err = errors.Join(unix.Bind(socket, &unix.SockaddrUnix{Name: guardmsg.CallSocket}), unix.Listen(socket, unix.SOMAXCONN))
	g.calls = os.NewFile(uintptr(socket), "calls")
	return err
}

// prepareView moves this thread to a copy of the namespace, and makes that the workload's.
func (g *Guard) prepareView() (err error) {
	if err := unix.Unshare(unix.CLONE_NEWNS); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	if err := unix.Unmount(guardmsg.OwnDir, unix.MNT_DETACH); err != nil {
		return os.NewSyscallError("umount", err)
	}
	if g.view, err = unix.Open("/", unix.O_PATH|unix.O_CLOEXEC, 0); err != nil {
		return err
	}
	const table = "/proc/thread-self/mountinfo"
	if g.mountTable, err = unix.Open(table, unix.O_RDONLY|unix.O_CLOEXEC, 0); err != nil {
		return err
	}
	text, err := readAll(g.mountTable, maxMountTable)
	if err != nil {
		return err
	}
	for _, t := range g.config.Trees {
		if !t.Guarded {
			continue
		}
		if err := setReadOnly(t.Target, 0, unix.MountAttr{Attr_set: unix.MOUNT_ATTR_RDONLY}, unix.AT_RECURSIVE); err != nil {
			return fmt.Errorf("%s: %w", t.Target, err)
		}
	}
	for line := range strings.Lines(text) {
		if err := g.prepareMount(strings.Fields(line)); err != nil {
			return err
		}
	}
	return nil
}

const maxMountTable = 64 << 20

// prepareMount has the opens on a tree's mount reported, and gives any other mount
// back the access that it had. fields are its line of the mount table.
func (g *Guard) prepareMount(fields []string) error {
	id, _ := strconv.ParseUint(fields[0], 10, 64)
	target := strings.NewReplacer(`\040`, " ", `\011`, "\t", `\012`, "\n", `\134`, `\`).Replace(fields[4])
	t := g.treeOf(target)
	if t != nil && g.opens != nil && g.holdsSecrets(t) && !g.isHidden(target) {
		err := mark(g.opens, unix.FAN_MARK_ADD|unix.FAN_MARK_MOUNT|unix.FAN_MARK_DONT_FOLLOW, unix.FAN_OPEN_PERM, target)
		// A mount beneath the tree may be covered, closed to root, or the kernel's own.
		if err != nil && target == t.Target {
			return fmt.Errorf("watch %s: %w", target, err)
		}
	}
	isBeneathGuarded := slices.ContainsFunc(g.config.Trees, func(t guardmsg.Tree) bool { return t.Guarded && within(t.Target, target) })
	if isBeneathGuarded && (t == nil || !t.Guarded) && strings.HasPrefix(fields[5], "rw") {
		// It fails for a copy that another mount covers.
		_ = setReadOnly(target, id, unix.MountAttr{Attr_clr: unix.MOUNT_ATTR_RDONLY}, 0)
	}
	return nil
}

// setReadOnly changes the mount at target, if id is 0 or that mount's.
func setReadOnly(target string, id uint64, change unix.MountAttr, flags uint) error {
	fd, err := openPath(unix.AT_FDCWD, target, unix.O_NOFOLLOW)
	if err != nil {
		return err
	}
	defer unix.Close(fd)
	var stat unix.Statx_t
	if err := unix.Statx(fd, "", unix.AT_EMPTY_PATH, unix.STATX_MNT_ID, &stat); err != nil || id != 0 && stat.Mnt_id != id {
		return errors.Join(err, unix.ESTALE)
	}
	return os.NewSyscallError("mount_setattr", unix.MountSetattr(fd, "", flags|unix.AT_EMPTY_PATH, &change))
}

// ErrNoListener is why Start fails where the kernel lets nobody listen to a filter.
var ErrNoListener = errors.New("the kernel cannot send system calls to a guard")

// Start puts the calling thread, and so every command, under the guard's filter. It
// returns once the secrets that are known of are out of sight.
func (g *Guard) Start(filter []byte) error {
	if g.guardsWrites() {
		program, err := harden.Fprog(filter)
		if err != nil {
			return err
		}
		// With the second flag, no signal interrupts a call that the guard has begun.
		const flags = unix.SECCOMP_FILTER_FLAG_NEW_LISTENER | unix.SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV
		listener, _, errno := unix.Syscall(unix.SYS_SECCOMP, unix.SECCOMP_SET_MODE_FILTER, flags, uintptr(unsafe.Pointer(program)))
		if errno != 0 {
			return fmt.Errorf("%w: %w", ErrNoListener, errno)
		}
		g.listener = int(listener)
		close(g.dropped)
		g.tracers.Wait()
		go g.serveCalls()
	}
	if g.opens != nil {
		go readEvents(g.opens, func(e event) { e.answer(g.mayOpen(e.fd)) })
	}
	if len(g.config.Hidden)+len(g.config.GitDirs) == 0 && !g.config.HasSecrets {
		return nil
	}
	return g.elsewhere(g.coverKnownSecrets)
}

// elsewhere runs fn under mu, on a thread of the guard's namespace.
func (g *Guard) elsewhere(fn func() error) error {
	done := make(chan error)
	go func() {
		g.mu.Lock()
		defer g.mu.Unlock()
		done <- fn()
	}()
	return <-done
}
