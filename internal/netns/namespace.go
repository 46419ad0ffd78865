// Package netns builds a sandbox's two network namespaces, and the sockets
// that the gateway serves in them.
//
//	sandbox                       outer (no uplink)
//	lo, eth0, default route ═veth═ every address is local
//
// It runs as root, with CAP_SYS_ADMIN and CAP_NET_ADMIN, and never acts in the
// process's own namespace. Nothing here needs an undo: the kernel removes
// links, routes and addresses along with the last reference to a namespace.
package netns

import (
	"errors"
	"fmt"
	"os"
	"time"

	"github.com/jpillora/backoff"
	"github.com/vishvananda/netlink"
	"golang.org/x/sys/unix"
)

// kernelTimeout bounds each wait for the kernel. It is generous because the
// destruction of thousands of namespaces stalls all others for seconds.
const kernelTimeout = 30 * time.Second

// A Namespace is a network namespace other than the process's own. It holds
// at most one descriptor, and is safe for concurrent use.
type Namespace struct {
	file *os.File
	// borrowed is set if file is a socket in the namespace, which the Namespace does not own.
	borrowed bool
	thread   *Thread // set while a Thread includes the namespace
}

// New creates an empty namespace.
func New() (*Namespace, error) { return withOwnThread((*Thread).New) }

// FromFile wraps an open network namespace, such as /proc/PID/ns/net. It
// refuses the process's own. On success the Namespace owns the file.
func FromFile(file *os.File) (*Namespace, error) {
	n := &Namespace{file: file}
	return n.checked()
}

// Of returns the namespace that a socket is in, and refuses the process's own. The
// Namespace holds no descriptor of its own, and works while the caller keeps the socket
// open.
func Of(socket *os.File) (*Namespace, error) {
	n := &Namespace{file: socket, borrowed: true}
	return n.checked()
}

func (n *Namespace) checked() (*Namespace, error) {
	err := n.control(func(fd int) error {
		if kind, err := unix.IoctlRetInt(fd, unix.NS_GET_NSTYPE); err != nil || kind != unix.CLONE_NEWNET {
			return fmt.Errorf("%s is not a network namespace", n.file.Name())
		}
		var given, own unix.Stat_t
		if err := errors.Join(unix.Fstat(fd, &given), unix.Stat("/proc/self/ns/net", &own)); err != nil {
			return os.NewSyscallError("stat", err)
		}
		if given.Dev == own.Dev && given.Ino == own.Ino {
			return errors.New("refusing to configure the host's network namespace")
		}
		return nil
	})
	if err != nil {
		return nil, err
	}
	return n, nil
}

// Dup returns a descriptor of the namespace, which the caller closes.
func (n *Namespace) Dup() (file *os.File, err error) {
	err = n.control(func(fd int) error {
		if fd, err = unix.FcntlInt(uintptr(fd), unix.F_DUPFD_CLOEXEC, 0); err == nil {
			file = os.NewFile(uintptr(fd), "netns")
		}
		return os.NewSyscallError("dup", err)
	})
	return file, err
}

// Close drops this reference to the namespace. Its processes and sockets keep
// it alive.
func (n *Namespace) Close() error {
	if n.borrowed {
		return nil
	}
	return n.file.Close()
}

// HoldBySocket closes the namespace's own descriptor, and from then on reaches the
// namespace through a socket in it, as Of does. Nothing else may be using n meanwhile.
func (n *Namespace) HoldBySocket(socket *os.File) {
	_ = n.Close() // it holds no data
	n.file, n.borrowed = socket, true
}

// Do runs fn on a thread inside the namespace. Goroutines that fn starts are
// not inside it; sockets that fn opens stay there for life.
func (n *Namespace) Do(fn func() error) error {
	if n.thread != nil {
		return n.thread.do(n, fn)
	}
	return WithThread(func(t *Thread) error { return t.do(n, fn) })
}

// enter moves the calling thread into the namespace. Call it only on a Thread.
func (n *Namespace) enter() error {
	err := n.control(func(fd int) error { return os.NewSyscallError("setns", unix.Setns(fd, unix.CLONE_NEWNET)) })
	if err != nil {
		return fmt.Errorf("enter network namespace: %w", err)
	}
	return nil
}

// Cookie returns the number that SO_NETNS_COOKIE gives for the namespace's
// sockets. Unlike an inode number, it is not reused until the next boot.
func (n *Namespace) Cookie() (uint64, error) {
	var cookie uint64
	err := n.Do(func() error {
		fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
		if err != nil {
			return os.NewSyscallError("socket", err)
		}
		cookie, err = unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
		return errors.Join(os.NewSyscallError("getsockopt SO_NETNS_COOKIE", err), unix.Close(fd))
	})
	return cookie, err
}

// control calls fn with the namespace's descriptor, and keeps it open meanwhile.
// Otherwise, after a concurrent Close, the number could be reused for another sandbox's
// namespace.
func (n *Namespace) control(fn func(fd int) error) error {
	raw, err := n.file.SyscallConn()
	if err != nil {
		return err
	}
	var fnErr error
	err = raw.Control(func(held uintptr) {
		fd := int(held)
		if n.borrowed {
			if fd, fnErr = unix.IoctlRetInt(fd, unix.SIOCGSKNS); fnErr != nil {
				fnErr = os.NewSyscallError("ioctl SIOCGSKNS", fnErr)
				return
			}
			defer unix.Close(fd)
		}
		fnErr = fn(fd)
	})
	return errors.Join(err, fnErr)
}

// configure runs fn inside the namespace with a routing socket.
func (n *Namespace) configure(fn func(*netlink.Handle) error) error {
	return n.Do(func() error { return withHandle(fn) })
}

// withHandle lends fn a routing socket in the calling thread's namespace. The
// library falls back to that namespace when a handle cannot serve a request,
// so handles are used only on threads that have left the host's.
func withHandle(fn func(*netlink.Handle) error) error {
	h, err := netlink.NewHandle(unix.NETLINK_ROUTE)
	if err != nil {
		return fmt.Errorf("open routing socket: %w", err)
	}
	defer h.Close()
	if err := h.SetSocketTimeout(kernelTimeout); err != nil {
		return fmt.Errorf("set routing socket's timeout: %w", err)
	}
	return fn(h)
}

// await polls until done reports true. It is for work that the kernel finishes in the
// background, usually before the first poll.
func await(what string, done func() (bool, error)) error {
	deadline := time.Now().Add(kernelTimeout)
	pause := backoff.Backoff{Min: 50 * time.Microsecond, Max: 10 * time.Millisecond}
	for {
		switch ok, err := done(); {
		case err != nil:
			return fmt.Errorf("wait for %s: %w", what, err)
		case ok:
			return nil
		case time.Now().After(deadline):
			return fmt.Errorf("wait for %s: %w", what, os.ErrDeadlineExceeded)
		}
		time.Sleep(pause.Duration())
	}
}
