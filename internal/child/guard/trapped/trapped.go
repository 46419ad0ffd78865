// Package trapped reads the arguments of a system call that the guard makes on another's
// behalf: the caller's memory, descriptors and status. It runs in init, as the workload's
// user, on a thread that may trace the sandbox's processes.
package trapped

import (
	"bytes"
	"errors"
	"os"
	"strconv"
	"strings"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/guard/fileops"
)

// Proc is the sandbox's /proc. It is not safe for concurrent use, except for PathOfOwn.
type Proc struct {
	dir int
	// statuses caches open status files, by thread id.
	statuses map[int]int
}

// OpenProc opens /proc.
func OpenProc() (*Proc, error) {
	dir, err := unix.Open("/proc", unix.O_PATH|unix.O_CLOEXEC, 0)
	return &Proc{dir: dir, statuses: map[int]int{}}, err
}

// PathOfOwn returns the path of one of this process's descriptors.
func (p *Proc) PathOfOwn(fd int) (string, error) {
	return fileops.Readlink(p.dir, "self/fd/"+strconv.Itoa(fd))
}

// Caller is a thread of the workload's that waits in a system call, or a file helper
// that has sent one. It can be used for one call after another.
type Caller struct {
	Proc *Proc
	// TID is the thread's id, or 0 for a file helper.
	TID int
	// Memory and Files are what a file helper has sent. Its addresses are offsets in
	// Memory, and its descriptors are indexes of Files.
	Memory []byte
	Files  []*os.File

	closing []int
	buffer  [unix.PathMax + 1]byte
}

// CloseLater has fd closed by EndCall.
func (c *Caller) CloseLater(fd int) { c.closing = append(c.closing, fd) }

// EndCall closes the descriptors that were opened for the present call.
func (c *Caller) EndCall() {
	for _, fd := range c.closing {
		_ = unix.Close(fd)
	}
	c.closing = c.closing[:0]
}

// ErrPass says that a call is to be passed on to the kernel, which makes it with the caller's
// read-only mounts.
var ErrPass = errors.New("the call is left to the kernel")

// maxStatuses bounds the threads whose status files are kept open.
const maxStatuses = 64

// Keep takes the result of an open, and has the descriptor closed by EndCall.
func (c *Caller) Keep(fd int, err error) (int, error) {
	if err == nil {
		c.CloseLater(fd)
	}
	return fd, err
}

// readSome copies the caller's memory, as far as it is mapped.
func (c *Caller) readSome(address uint64, into []byte) (int, error) {
	if c.TID == 0 {
		return copy(into, c.Memory[min(address, uint64(len(c.Memory))):]), nil
	}
	local := []unix.Iovec{{Base: &into[0], Len: uint64(len(into))}}
	n, err := unix.ProcessVMReadv(c.TID, local, []unix.RemoteIovec{{Base: uintptr(address), Len: len(into)}}, 0)
	if err != nil {
		// The kernel will report the bad address itself.
		return 0, ErrPass
	}
	return n, nil
}

// Read copies the caller's memory at address.
func (c *Caller) Read(address uint64, into []byte) error {
	if len(into) == 0 {
		return nil
	}
	n, err := c.readSome(address, into)
	if err == nil && n < len(into) {
		return unix.EFAULT
	}
	return err
}

// ReadValue copies a value, which holds no pointer, from the caller's memory.
func ReadValue[T any](c *Caller, address uint64) (value T, err error) {
	err = c.Read(address, unsafe.Slice((*byte)(unsafe.Pointer(&value)), unsafe.Sizeof(value)))
	return value, err
}

// Text reads a C string from the caller's memory. It tries a short read first, since most
// strings are short and the kernel pins each page that it reads.
func (c *Caller) Text(address uint64) (string, error) {
	for _, size := range []int{256, unix.PathMax} {
		n, err := c.readSome(address, c.buffer[:size])
		if err != nil {
			return "", err
		}
		if end := bytes.IndexByte(c.buffer[:n], 0); end >= 0 {
			return string(c.buffer[:end]), nil
		}
	}
	return "", ErrPass
}

// procLink returns the link in /proc to one of the caller's descriptors, or for AT_FDCWD to its
// working directory.
func (c *Caller) procLink(fd int) string {
	switch {
	case c.TID == 0 && fd >= 0 && fd < len(c.Files):
		return fileops.ProcLink(int(c.Files[fd].Fd()))
	case fd == unix.AT_FDCWD:
		return "/proc/" + strconv.Itoa(c.TID) + "/cwd"
	}
	return "/proc/" + strconv.Itoa(c.TID) + "/fd/" + strconv.Itoa(fd)
}

// OnDescriptor runs fn with a path that leads to one of the caller's descriptors.
func (c *Caller) OnDescriptor(fd int, fn func(link string) error) error {
	err := fn(c.procLink(fd))
	// /proc/TID/fd belongs to root if the process is non-dumpable, so use a copy of the descriptor.
	if errors.Is(err, unix.EACCES) && fd >= 0 {
		if fd, err = c.Duplicate(fd); err == nil {
			err = fn(fileops.ProcLink(fd))
		}
	}
	if err != nil {
		return ErrPass
	}
	return nil
}

// PathOf returns the path of one of the caller's descriptors.
func (c *Caller) PathOf(fd int) (name string, err error) {
	err = c.OnDescriptor(fd, func(link string) error {
		n, err := unix.Readlinkat(c.Proc.dir, link[len("/proc/"):], c.buffer[:])
		name = string(c.buffer[:max(n, 0)])
		return err
	})
	if err != nil || !strings.HasPrefix(name, "/") {
		return "", ErrPass
	}
	return name, nil
}

// LivePathOf is PathOf, but returns ErrPass for a file that has been deleted.
func (c *Caller) LivePathOf(fd int) (string, error) {
	name, err := c.PathOf(fd)
	if strings.HasSuffix(name, " (deleted)") && !fileops.Exists(name) {
		return "", ErrPass
	}
	return name, err
}

// OwnDescriptor reports whether a path is a name for one of the caller's descriptors.
func (c *Caller) OwnDescriptor(name string) (fd int, ok bool) {
	for _, dir := range []string{"/proc/" + strconv.Itoa(c.TID) + "/fd/", "/proc/self/fd/", "/proc/thread-self/fd/", "/dev/fd/"} {
		if number, found := strings.CutPrefix(name, dir); found {
			fd, err := strconv.Atoi(number)
			return fd, err == nil && fd >= 0
		}
	}
	return 0, false
}

// IsWritable reports whether one of the caller's descriptors is on a writable mount, as is each
// that the guard has opened.
func (c *Caller) IsWritable(fd int) bool {
	var filesystem unix.Statfs_t
	return c.OnDescriptor(fd, func(link string) error { return unix.Statfs(link, &filesystem) }) == nil && filesystem.Flags&unix.ST_RDONLY == 0
}

// Duplicate returns a copy of one of the caller's descriptors, which lasts until EndCall.
func (c *Caller) Duplicate(fd int) (int, error) {
	group, err := c.Status("Tgid", 0, 10)
	if err != nil {
		return -1, err
	}
	process, err := c.Keep(unix.PidfdOpen(group, 0))
	if err != nil {
		return -1, err
	}
	return c.Keep(unix.PidfdGetfd(process, fd, 0))
}

// Status returns the number in a column of one line of the thread's /proc status file.
func (c *Caller) Status(key string, column, base int) (int, error) {
	proc := c.Proc
	n, err := 0, error(unix.ESRCH)
	fd, isOpen := proc.statuses[c.TID]
	if isOpen {
		n, err = unix.Pread(fd, c.buffer[:], 0)
	}
	// A cached file fails if it belongs to an earlier thread with the same id.
	if err != nil {
		if isOpen || len(proc.statuses) >= maxStatuses {
			for _, fd := range proc.statuses {
				_ = unix.Close(fd)
			}
			clear(proc.statuses)
		}
		if fd, err = unix.Openat(proc.dir, strconv.Itoa(c.TID)+"/status", unix.O_RDONLY|unix.O_CLOEXEC, 0); err != nil {
			return 0, err
		}
		proc.statuses[c.TID] = fd
		if n, err = unix.Pread(fd, c.buffer[:], 0); err != nil {
			return 0, err
		}
	}
	// The thread's name cannot forge a line: it is on the first line, and any newline in it is escaped.
	_, line, _ := bytes.Cut(c.buffer[:n], []byte("\n"+key+":"))
	line, _, _ = bytes.Cut(line, []byte("\n"))
	fields := bytes.Fields(line)
	if column >= len(fields) {
		return 0, unix.ESRCH
	}
	value, err := strconv.ParseInt(string(fields[column]), base, 64)
	return int(value), err
}
