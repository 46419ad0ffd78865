package guard

import (
	"bytes"
	"errors"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"
)

// errPass leaves a call to the kernel, which makes it with the caller's read-only mounts.
var errPass = errors.New("not the guard's business")

// maxStatuses bounds the threads whose status files are kept open.
const maxStatuses = 64

// call is a system call that the guard is making for a thread of the workload's, or
// for a file helper, whose tid is 0.
type call struct {
	guard *Guard
	id    uint64
	tid   int
	// memory and files stand for a file helper's.
	memory []byte
	files  []*os.File

	// opened is the descriptor that the call returns, if any.
	opened *opened
	// places are those that it has looked up, and closing what else is open until it ends.
	places  []*place
	closing []int
	// locked are the directories that it has locked against other guards.
	locked []string
	buffer [unix.PathMax + 1]byte
}

type opened struct{ fd, flags int }

func (o *opened) close() {
	if o.fd >= 0 {
		_ = unix.Close(o.fd)
	}
	o.fd = -1
}

// finish makes the call ready for the next.
func (c *call) finish() {
	if c.opened != nil {
		c.opened.close()
	}
	for _, fd := range c.closing {
		_ = unix.Close(fd)
	}
	clear(c.places)
	c.opened, c.places, c.closing, c.locked = nil, c.places[:0], c.closing[:0], nil
}

// keep has a descriptor closed when the call ends.
func (c *call) keep(fd int, err error) (int, error) {
	if err == nil {
		c.closing = append(c.closing, fd)
	}
	return fd, err
}

// readSome copies the caller's memory, as far as it is mapped.
func (c *call) readSome(address uint64, into []byte) (int, error) {
	if c.tid == 0 {
		return copy(into, c.memory[min(address, uint64(len(c.memory))):]), nil
	}
	local := []unix.Iovec{{Base: &into[0], Len: uint64(len(into))}}
	n, err := unix.ProcessVMReadv(c.tid, local, []unix.RemoteIovec{{Base: uintptr(address), Len: len(into)}}, 0)
	if err != nil {
		// The kernel says what is wrong with the address.
		return 0, errPass
	}
	return n, nil
}

func (c *call) read(address uint64, into []byte) error {
	if len(into) == 0 {
		return nil
	}
	n, err := c.readSome(address, into)
	if err == nil && n < len(into) {
		return unix.EFAULT
	}
	return err
}

func readValue[T any](c *call, address uint64) (value T, err error) {
	return value, c.read(address, unsafe.Slice((*byte)(unsafe.Pointer(&value)), unsafe.Sizeof(value)))
}

// text reads a C string. Most are short, and the kernel pins each page that it is asked for.
func (c *call) text(address uint64) (string, error) {
	for _, size := range []int{256, unix.PathMax} {
		n, err := c.readSome(address, c.buffer[:size])
		if err != nil {
			return "", err
		}
		if end := bytes.IndexByte(c.buffer[:n], 0); end >= 0 {
			return string(c.buffer[:end]), nil
		}
	}
	return "", errPass
}

// procLink returns the link in /proc to one of the caller's descriptors, or to its directory.
func (c *call) procLink(fd int) string {
	switch {
	case c.tid == 0 && fd >= 0 && fd < len(c.files):
		return ownLink(int(c.files[fd].Fd()))
	case fd == unix.AT_FDCWD:
		return "/proc/" + strconv.Itoa(c.tid) + "/cwd"
	}
	return "/proc/" + strconv.Itoa(c.tid) + "/fd/" + strconv.Itoa(fd)
}

func ownLink(fd int) string { return "/proc/self/fd/" + strconv.Itoa(fd) }

// onDescriptor runs fn with a path that leads to one of the caller's descriptors.
func (c *call) onDescriptor(fd int, fn func(link string) error) error {
	err := fn(c.procLink(fd))
	// The directory is root's if the process has closed itself to debuggers.
	if errors.Is(err, unix.EACCES) && fd >= 0 {
		if fd, err = c.duplicate(fd); err == nil {
			err = fn(ownLink(fd))
		}
	}
	if err != nil {
		return errPass
	}
	return nil
}

// pathOf returns the path of one of the caller's descriptors.
func (c *call) pathOf(fd int) (name string, err error) {
	err = c.onDescriptor(fd, func(link string) error {
		n, err := unix.Readlinkat(c.guard.proc, link[len("/proc/"):], c.buffer[:])
		name = string(c.buffer[:max(n, 0)])
		return err
	})
	if err != nil || !strings.HasPrefix(name, "/") {
		return "", errPass
	}
	return name, nil
}

// isWritable reports whether a descriptor is on a writable mount, as all that the guard has opened are.
func (c *call) isWritable(fd int) bool {
	var filesystem unix.Statfs_t
	return c.onDescriptor(fd, func(link string) error { return unix.Statfs(link, &filesystem) }) == nil && filesystem.Flags&unix.ST_RDONLY == 0
}

// duplicate returns one of the caller's open files, until the call ends.
func (c *call) duplicate(fd int) (int, error) {
	group, err := c.status("Tgid", 0, 10)
	if err != nil {
		return -1, err
	}
	process, err := c.keep(unix.PidfdOpen(group, 0))
	if err != nil {
		return -1, err
	}
	return c.keep(unix.PidfdGetfd(process, fd, 0))
}

// status returns one number of a line of the calling thread's status.
func (c *call) status(key string, column, base int) (int, error) {
	g := c.guard
	n, err := 0, error(unix.ESRCH)
	fd, isOpen := g.statuses[c.tid]
	if isOpen {
		n, err = unix.Pread(fd, c.buffer[:], 0)
	}
	// An open one may be that of an earlier thread with the same id.
	if err != nil {
		if isOpen || len(g.statuses) >= maxStatuses {
			for _, fd := range g.statuses {
				_ = unix.Close(fd)
			}
			clear(g.statuses)
		}
		if fd, err = unix.Openat(g.proc, strconv.Itoa(c.tid)+"/status", unix.O_RDONLY|unix.O_CLOEXEC, 0); err != nil {
			return 0, err
		}
		g.statuses[c.tid] = fd
		if n, err = unix.Pread(fd, c.buffer[:], 0); err != nil {
			return 0, err
		}
	}
	// The thread's name comes first, with any newline in it escaped.
	_, line, _ := bytes.Cut(c.buffer[:n], []byte("\n"+key+":"))
	line, _, _ = bytes.Cut(line, []byte("\n"))
	fields := bytes.Fields(line)
	if column >= len(fields) {
		return 0, unix.ESRCH
	}
	value, err := strconv.ParseInt(string(fields[column]), base, 64)
	return int(value), err
}

// takeUmask makes the caller's umask the guard's. A default ACL overrides it, so the kernel must apply it.
func (c *call) takeUmask() (err error) {
	mask := 0
	if c.tid != 0 {
		if mask, err = c.status("Umask", 0, 8); err != nil {
			return err
		}
	}
	c.guard.setUmask(mask)
	return nil
}

func (g *Guard) setUmask(mask int) {
	if mask != g.umask {
		unix.Umask(mask)
		g.umask = mask
	}
}
