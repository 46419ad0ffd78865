// Package setid makes the system calls whose mode has the setuid or the setgid bit, on a workload's
// behalf. A seccomp filter cannot see which file a call names, so it sends them all to init.
//
// The bits are kept on a directory, where they give nobody an identity, and on a file of the
// sandbox's own. Any other file may outlive the sandbox, and would hand the caller's identity to
// whoever ran it. There the setgid bit is dropped, as the kernel does for a user outside the file's
// group, and a call that would add the setuid bit is refused.
//
// A path is read and resolved once, and the decision and the change both use the resulting
// descriptor, so no other thread can swap the file in between. The package runs in init, on a thread
// that may trace the sandbox's processes.
package setid

import (
	"errors"
	"slices"
	"strconv"
	"strings"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/trapped"
	"github.com/cordon/cordon/internal/child/notify"
	"github.com/cordon/cordon/internal/child/setgroups"
	"github.com/cordon/cordon/internal/model/refusal"
)

// Credentials are what the kernel checks a thread's access to files with. The ids are the host's.
type Credentials struct {
	UID, GID     int
	Groups       []int
	Capabilities uint64
	Umask        int
}

// An Actor makes system calls with a thread's credentials.
type Actor interface {
	// Open is openat2.
	Open(as *Credentials, dir int, name string, how unix.OpenHow) (fd int, err error)
	// Chmod changes the mode of a file that may be opened with O_PATH.
	Chmod(as *Credentials, fd int, mode uint32) error
}

var (
	// ErrRefused says that the call is forbidden.
	ErrRefused = errors.New("the bits cannot be set here")
	// ErrRestricted says that the call is forbidden unless the guard makes it. Its caller may be under
	// Landlock, which would not apply to a file that an Actor opened.
	ErrRestricted = errors.New("no file is opened for this caller")
)

// Handler makes one call at a time.
type Handler struct {
	actor  Actor
	groups *setgroups.Handler
	// ownDevices are the filesystems that only the sandbox has.
	ownDevices []uint64
	caller     trapped.Caller
	as         Credentials
}

// New returns a Handler for a sandbox whose own files are on the filesystems of the paths own.
func New(actor Actor, groups *setgroups.Handler, own []string) (*Handler, error) {
	proc, err := trapped.OpenProc()
	if err != nil {
		return nil, err
	}
	h := &Handler{actor: actor, groups: groups, caller: trapped.Caller{Proc: proc}}
	for _, name := range own {
		var stat unix.Stat_t
		if err := unix.Stat(name, &stat); err != nil {
			return nil, err
		}
		h.ownDevices = append(h.ownDevices, stat.Dev)
	}
	return h, nil
}

// request is a chmod or an open, in the arguments of fchmodat2 or of openat.
type request struct {
	opens bool
	dir   int
	// address is that of the path. isDescriptor says that there is none, and the file is dir.
	address      uint64
	isDescriptor bool
	flags        int
	mode         uint32
}

// integer converts an argument as the kernel does for an int.
func integer(argument uint64) int { return int(int32(argument)) } //nolint:gosec // The kernel truncates it too.

func mode(argument uint64) uint32 { return uint32(argument & 0o7777) }

func decode(number int32, a [6]uint64) (r request, ok bool) {
	switch number {
	case unix.SYS_FCHMOD:
		return request{dir: integer(a[0]), isDescriptor: true, mode: mode(a[1])}, true
	case unix.SYS_FCHMODAT:
		return request{dir: integer(a[0]), address: a[1], mode: mode(a[2])}, true
	case unix.SYS_FCHMODAT2:
		return request{dir: integer(a[0]), address: a[1], mode: mode(a[2]), flags: integer(a[3])}, true
	case unix.SYS_OPENAT:
		return request{opens: true, dir: integer(a[0]), address: a[1], flags: integer(a[2]), mode: mode(a[3])}, true
	}
	return decodeOlder(number, a)
}

// Make makes a call, and answers it if it succeeds. It returns ErrRefused for a call that is
// neither a chmod nor an open.
func (h *Handler) Make(listener notify.Listener, call *notify.Call) error {
	r, ok := decode(call.Number, call.Args)
	if !ok {
		return ErrRefused
	}
	h.caller.TID = int(call.TID)
	defer h.caller.EndCall()
	var name string
	if !r.isDescriptor {
		var err error
		if name, err = h.caller.Text(r.address); err != nil {
			return unix.EFAULT
		}
	}
	// The thread id is the caller's only while the call waits.
	if err := h.readCredentials(); err != nil || !listener.IsWaiting(call) {
		return ErrRefused
	}
	if !r.opens {
		err := h.chmod(r, name)
		if err == nil {
			listener.Return(call, 0)
		}
		return err
	}
	fd, err := h.create(r, name)
	if err == nil {
		fd, err = listener.AddFile(call, fd, r.flags)
	}
	if err == nil {
		// Close first, or running a program just after writing it could fail with ETXTBSY.
		h.caller.EndCall()
		listener.Return(call, fd)
	}
	return err
}

func (h *Handler) readCredentials() error {
	var errs []error
	read := func(key string, column, base int) int {
		value, err := h.caller.Status(key, column, base)
		errs = append(errs, err)
		return value
	}
	const filesystemID = 3
	h.as = Credentials{
		UID: read("Uid", filesystemID, 10), GID: read("Gid", filesystemID, 10), Groups: h.groups.Of(h.caller.TID),
		Capabilities: uint64(read("CapEff", 0, 16)), Umask: read("Umask", 0, 8), //nolint:gosec // It is not negative.
	}
	return errors.Join(errs...)
}

func (h *Handler) chmod(r request, name string) error {
	if r.flags&^(unix.AT_SYMLINK_NOFOLLOW|unix.AT_EMPTY_PATH) != 0 {
		return unix.EINVAL
	}
	var fd int
	var err error
	own, isOwn := h.caller.OwnDescriptor(name)
	switch {
	case r.isDescriptor && r.dir < 0:
		return unix.EBADF
	case r.isDescriptor, name == "" && r.flags&unix.AT_EMPTY_PATH != 0:
		fd, err = h.openDescriptor(r.dir)
	case r.flags&unix.AT_SYMLINK_NOFOLLOW != 0:
		fd, err = h.open(r.dir, name, unix.O_PATH|unix.O_NOFOLLOW, 0)
	case isOwn:
		// That is how C libraries change a mode without following a link.
		fd, err = h.openDescriptor(own)
	default:
		fd, err = h.open(r.dir, name, unix.O_PATH, 0)
	}
	var stat unix.Stat_t
	if err == nil {
		err = unix.Fstat(fd, &stat)
	}
	switch {
	case err != nil:
		return err
	case stat.Mode&unix.S_IFMT == unix.S_IFLNK:
		return unix.EOPNOTSUPP
	case stat.Mode&unix.S_IFMT == unix.S_IFDIR, slices.Contains(h.ownDevices, stat.Dev):
		return h.actor.Chmod(&h.as, fd, r.mode)
	case r.mode&^stat.Mode&unix.S_ISUID != 0:
		return ErrRefused
	}
	// Even a bit that the file has already goes: the workload may have changed the content.
	return h.actor.Chmod(&h.as, fd, r.mode&^refusal.SetID)
}

// create opens a file with O_CREAT or O_TMPFILE. The file is made without the bits, and gets them
// once it is known where it is.
func (h *Handler) create(r request, name string) (int, error) {
	// Landlock needs no_new_privs.
	if restricted, err := h.caller.Status("NoNewPrivs", 0, 10); err != nil || restricted != 0 || r.flags&unix.O_PATH != 0 {
		if r.mode&unix.S_ISUID != 0 {
			return -1, ErrRefused
		}
		return -1, ErrRestricted
	}
	flags := r.flags
	if flags&unix.O_CREAT != 0 {
		flags |= unix.O_EXCL
	}
	fd, err := h.open(r.dir, name, flags, r.mode&^refusal.SetID)
	if errors.Is(err, unix.EEXIST) && flags != r.flags {
		return h.openExisting(r, name)
	}
	var stat unix.Stat_t
	if err == nil {
		err = unix.Fstat(fd, &stat)
	}
	if err == nil && slices.Contains(h.ownDevices, stat.Dev) {
		err = h.actor.Chmod(&h.as, fd, mode(uint64(stat.Mode))|r.mode&refusal.SetID)
	}
	return fd, err
}

// openExisting opens a regular file whose mode is not to change.
func (h *Handler) openExisting(r request, name string) (int, error) {
	// Without O_NONBLOCK, a FIFO or a lease would hold up every other call.
	fd, err := h.open(r.dir, name, r.flags|unix.O_NONBLOCK|unix.O_NOCTTY, r.mode&^refusal.SetID)
	if err != nil {
		return -1, err
	}
	// In /proc, "self" was the Actor.
	var filesystem unix.Statfs_t
	if err := unix.Fstatfs(fd, &filesystem); err != nil || filesystem.Type == unix.PROC_SUPER_MAGIC {
		return -1, ErrRefused
	}
	_, err = unix.FcntlInt(uintptr(fd), unix.F_SETFL, r.flags&^unix.O_ASYNC)
	return fd, err
}

// openDescriptor opens the file of one of the caller's descriptors, or for AT_FDCWD its working
// directory, until the call ends.
func (h *Handler) openDescriptor(theirs int) (fd int, err error) {
	if h.caller.OnDescriptor(theirs, func(link string) error {
		fd, err = h.caller.Keep(unix.Open(link, unix.O_PATH|unix.O_CLOEXEC, 0))
		return err
	}) != nil {
		return -1, unix.EBADF
	}
	return fd, nil
}

// open opens a path as the caller would, until the call ends. It never starts from this thread's
// root, which with a guard shows the host's directories writable.
func (h *Handler) open(dir int, name string, flags int, mode uint32) (int, error) {
	// A path may begin with one of the caller's descriptors. No other link of that kind is followed.
	for end := range len(name) {
		if name[end] != '/' {
			continue
		}
		if own, isOwn := h.caller.OwnDescriptor(name[:end]); isOwn {
			dir, name = own, "."+name[end:]
			break
		}
	}
	// Unlike open, openat2 refuses flags that it does not know.
	const known = unix.O_ACCMODE | unix.O_CREAT | unix.O_EXCL | unix.O_NOCTTY | unix.O_TRUNC | unix.O_APPEND | unix.O_NONBLOCK |
		unix.O_SYNC | unix.O_DIRECT | unix.O_NOFOLLOW | unix.O_NOATIME | unix.O_PATH | unix.O_TMPFILE
	how := unix.OpenHow{Flags: uint64(flags & known), Mode: uint64(mode), Resolve: unix.RESOLVE_BENEATH | unix.RESOLVE_NO_MAGICLINKS} //nolint:gosec // They are not negative.
	if !strings.HasPrefix(name, "/") {
		base, err := h.openDescriptor(dir)
		if err != nil {
			return -1, err
		}
		if fd, err := h.openRetrying(base, name, how); !errors.Is(err, unix.EXDEV) {
			return fd, err
		}
		// The path leaves its directory, by ".." or by a link.
		above, err := h.caller.LivePathOf(dir)
		if err != nil {
			return -1, unix.ENOENT
		}
		name = above + "/" + name
	}
	root, err := h.caller.Keep(unix.Open("/proc/"+strconv.Itoa(h.caller.TID)+"/root", unix.O_PATH|unix.O_CLOEXEC, 0))
	if err != nil {
		return -1, err
	}
	how.Resolve = unix.RESOLVE_IN_ROOT | unix.RESOLVE_NO_MAGICLINKS
	return h.openRetrying(root, name, how)
}

// openRetrying retries because a rename anywhere on the machine can make the lookup of ".." fail.
func (h *Handler) openRetrying(dir int, name string, how unix.OpenHow) (fd int, err error) {
	const maxTries = 64
	for range maxTries {
		if fd, err = h.caller.Keep(h.actor.Open(&h.as, dir, name, how)); !errors.Is(err, unix.EAGAIN) {
			break
		}
	}
	return fd, err
}
