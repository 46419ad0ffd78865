package guard

import (
	"errors"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
)

// cwd is AT_FDCWD as an argument.
const cwd = 1<<64 + unix.AT_FDCWD

// pathArg is a path argument, with the directory that it is relative to.
type pathArg struct {
	dir     int
	address uint64
}

// integer converts an argument as the kernel does for an int.
func integer(argument uint64) int { return int(int32(argument)) } //nolint:gosec // The kernel truncates it too.

func at(dir, address uint64) pathArg { return pathArg{integer(dir), address} }

// emulate makes a trapped call on the workload's behalf.
func (c *call) emulate(number int, a [6]uint64) error {
	err := c.dispatch(number, a)
	if errors.Is(err, unix.EACCES) && c.guard.config.Root {
		err = c.asRoot(func() error { return c.dispatch(number, a) })
	}
	return err
}

func (c *call) dispatch(number int, a [6]uint64) error {
	switch number {
	case unix.SYS_OPENAT:
		return c.open(at(a[0], a[1]), integer(a[2]), mode(a[3]))
	case unix.SYS_FACCESSAT:
		return c.access(at(a[0], a[1]), integer(a[2]), 0)
	case unix.SYS_FACCESSAT2:
		return c.access(at(a[0], a[1]), integer(a[2]), integer(a[3]))
	case unix.SYS_MKDIRAT:
		return c.mkdir(at(a[0], a[1]), mode(a[2]))
	case unix.SYS_MKNODAT:
		return c.mknod(at(a[0], a[1]), mode(a[2]))
	case unix.SYS_SYMLINKAT:
		return c.symlink(a[0], at(a[1], a[2]))
	case unix.SYS_LINKAT:
		return c.link(at(a[0], a[1]), at(a[2], a[3]), integer(a[4]))
	case unix.SYS_UNLINKAT:
		return c.unlink(at(a[0], a[1]), integer(a[2]))
	case unix.SYS_RENAMEAT:
		return c.rename(at(a[0], a[1]), at(a[2], a[3]), 0)
	case unix.SYS_RENAMEAT2:
		return c.rename(at(a[0], a[1]), at(a[2], a[3]), integer(a[4]))
	case unix.SYS_BIND:
		return c.bind(integer(a[0]), a[1], integer(a[2]))
	case unix.SYS_TRUNCATE:
		return c.truncate(byPath(cwd, a[0], 0), int64(a[1])) //nolint:gosec // It is an off_t.
	case unix.SYS_FCHMOD:
		return c.chmod(byDescriptor(a[0]), a[1])
	case unix.SYS_FCHMODAT:
		return c.chmod(byPath(a[0], a[1], 0), a[2])
	case unix.SYS_FCHMODAT2:
		return c.chmod(byPath(a[0], a[1], a[3]), a[2])
	case unix.SYS_FCHOWN:
		return c.chown(byDescriptor(a[0]), integer(a[1]), integer(a[2]))
	case unix.SYS_FCHOWNAT:
		return c.chown(byPath(a[0], a[1], a[4]), integer(a[2]), integer(a[3]))
	case unix.SYS_UTIMENSAT:
		return setTimes(c, byPathOrDescriptor(a[0], a[1], a[3]), a[2], func(t unix.Timespec) unix.Timespec { return t })
	case unix.SYS_SETXATTR:
		return c.setXattr(byPath(cwd, a[0], 0), a)
	case unix.SYS_LSETXATTR:
		return c.setXattr(byPath(cwd, a[0], unix.AT_SYMLINK_NOFOLLOW), a)
	case unix.SYS_FSETXATTR:
		return c.setXattr(byDescriptor(a[0]), a)
	case unix.SYS_REMOVEXATTR:
		return c.removeXattr(byPath(cwd, a[0], 0), a[1])
	case unix.SYS_LREMOVEXATTR:
		return c.removeXattr(byPath(cwd, a[0], unix.AT_SYMLINK_NOFOLLOW), a[1])
	case unix.SYS_FREMOVEXATTR:
		return c.removeXattr(byDescriptor(a[0]), a[1])
	}
	return c.dispatchOlder(number, a)
}

// mode converts an argument as the kernel does for a mode, and drops the set-id bits, which
// no file of the host's may get.
func mode(argument uint64) uint32 { return uint32(argument & 0xffff &^ (unix.S_ISUID | unix.S_ISGID)) }

// asRoot retries fn for a command that is root in its user namespace. Such a command may use
// its own files whatever their modes, but the guard has no such capability. So the guard adds
// the owner's permissions to the call's files and their directories until fn returns.
func (c *call) asRoot(fn func() error) error {
	if !c.isOwner() {
		return unix.EACCES
	}
	for _, p := range c.places {
		defer fileops.AddPermissions(p.dir, unix.S_IRWXU)()
		name := p.path
		if p.override != nil && p.override.kind == kindHeld {
			name = p.override.source
		} else if p.fileType() == 0 || c.guard.isObeyed(p, p.fileType()) {
			continue
		}
		if fd, err := c.Keep(fileops.OpenPath(unix.AT_FDCWD, name, unix.O_NOFOLLOW)); err == nil {
			defer fileops.AddPermissions(fd, unix.S_IRUSR|unix.S_IWUSR)()
		}
	}
	return fn()
}

// isOwner reports whether the caller acts as the sandbox's user. It is false for a caller that has
// become another user of the sandbox's user namespace, who may not change the host's files.
func (c *call) isOwner() bool {
	if !c.guard.config.Root || c.TID == 0 {
		return true
	}
	// The fourth column of the Uid line is the filesystem uid.
	const fsuidColumn = 3
	uid, err := c.Status("Uid", fsuidColumn, 10)
	return err == nil && uid == int(c.guard.uid)
}
