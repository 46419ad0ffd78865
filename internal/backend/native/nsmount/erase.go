package nsmount

import (
	"errors"
	"os"
	"sync"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/mounts"
)

// Eraser makes files seem not to exist in one mount namespace. Its zero value is ready.
//
// Linux has no mount for that. But every call on a sysctl that has been unregistered fails with
// ENOENT, lstat included. So the eraser mounts a sysctl of an interface in a network namespace of
// its own, and then renames the interface, which unregisters the sysctl.
type Eraser struct {
	mu sync.Mutex
	// socket keeps the network namespace alive. The namespace's loopback is down, and is called
	// name(turn).
	socket *os.File
	turn   int
}

func (e *Eraser) name(turn int) string { return []string{"lo", "erased"}[turn] }

// Erase makes the file or directory at the target seem not to exist.
func (e *Eraser) Erase(at Target, isDirectory bool) error {
	e.mu.Lock()
	defer e.mu.Unlock()
	return do(func(t thread) error {
		if err := e.enterNetwork(); err != nil {
			return err
		}
		sysctl := "/proc/sys/net/ipv4/conf/" + e.name(e.turn)
		if !isDirectory {
			sysctl += "/tag"
		}
		tree, err := mounts.CloneOne(unix.AT_FDCWD, sysctl, mounts.Restrictions(false))
		if err != nil {
			return err
		}
		defer tree.Close()
		// The rename comes second, since the kernel would not mount an unregistered sysctl.
		if err := t.attach(tree, at); err != nil {
			return err
		}
		return e.rename()
	})
}

// enterNetwork moves this thread to the eraser's network namespace, which it makes on first use.
func (e *Eraser) enterNetwork() error {
	if e.socket != nil {
		fd, err := unix.IoctlRetInt(int(e.socket.Fd()), unix.SIOCGSKNS)
		if err != nil {
			return os.NewSyscallError("find a socket's namespace", err)
		}
		return errors.Join(os.NewSyscallError("setns", unix.Setns(fd, unix.CLONE_NEWNET)), unix.Close(fd))
	}
	if err := unix.Unshare(unix.CLONE_NEWNET); err != nil {
		return os.NewSyscallError("unshare", err)
	}
	fd, err := unix.Socket(unix.AF_INET, unix.SOCK_DGRAM|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socket", err)
	}
	e.socket = os.NewFile(uintptr(fd), "eraser")
	return nil
}

// rename gives the loopback its other name, which unregisters its sysctls.
func (e *Eraser) rename() error {
	// A struct ifreq: the name, and then the new one.
	var request [40]byte
	copy(request[:], e.name(e.turn))
	copy(request[unix.IFNAMSIZ:], e.name(1-e.turn))
	if _, _, errno := unix.Syscall(unix.SYS_IOCTL, e.socket.Fd(), unix.SIOCSIFNAME, uintptr(unsafe.Pointer(&request))); errno != 0 {
		return os.NewSyscallError("rename an interface", errno)
	}
	e.turn = 1 - e.turn
	return nil
}
