package guard

import "golang.org/x/sys/unix"

// dispatchOlder emulates the legacy system calls, such as open and mkdir, that amd64 has and arm64 lacks.
func (c *call) dispatchOlder(number int, a [6]uint64) error {
	first, second := at(cwd, a[0]), at(cwd, a[1])
	fromTimeval := func(t unix.Timeval) unix.Timespec { return unix.Timespec{Sec: t.Sec, Nsec: t.Usec * 1000} }
	switch number {
	case unix.SYS_OPEN:
		return c.open(first, integer(a[1]), mode(a[2]))
	case unix.SYS_CREAT:
		return c.open(first, unix.O_CREAT|unix.O_WRONLY|unix.O_TRUNC, mode(a[1]))
	case unix.SYS_ACCESS:
		return c.access(first, integer(a[1]), 0)
	case unix.SYS_MKDIR:
		return c.mkdir(first, mode(a[1]))
	case unix.SYS_MKNOD:
		return c.mknod(first, mode(a[1]))
	case unix.SYS_SYMLINK:
		return c.symlink(a[0], second)
	case unix.SYS_LINK:
		return c.link(first, second, 0)
	case unix.SYS_UNLINK:
		return c.unlink(first, 0)
	case unix.SYS_RMDIR:
		return c.unlink(first, unix.AT_REMOVEDIR)
	case unix.SYS_RENAME:
		return c.rename(first, second, 0)
	case unix.SYS_CHMOD:
		return c.chmod(byPath(cwd, a[0], 0), a[1])
	case unix.SYS_CHOWN:
		return c.chown(byPath(cwd, a[0], 0), integer(a[1]), integer(a[2]))
	case unix.SYS_LCHOWN:
		return c.chown(byPath(cwd, a[0], unix.AT_SYMLINK_NOFOLLOW), integer(a[1]), integer(a[2]))
	case unix.SYS_UTIME:
		return setTimes(c, byPath(cwd, a[0], 0), a[1], func(seconds int64) unix.Timespec { return unix.Timespec{Sec: seconds} })
	case unix.SYS_UTIMES:
		return setTimes(c, byPath(cwd, a[0], 0), a[1], fromTimeval)
	case unix.SYS_FUTIMESAT:
		return setTimes(c, byPathOrDescriptor(a[0], a[1], 0), a[2], fromTimeval)
	}
	// Refuse any other call: the filter also traps forbidden calls, which must never reach the kernel.
	return unix.EPERM
}
