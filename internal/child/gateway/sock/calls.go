package sock

import (
	"encoding/binary"
	"net/netip"
	"unsafe"

	"golang.org/x/sys/unix"
)

// The calls in this file are for non-blocking descriptors, and bypass the Go scheduler. An
// ordinary system call wakes the runtime's monitor thread, and a longer one hands the
// processor to another thread, which costs as much as the call itself.

// notifyEvery is how many reads of a socket may pass between calls of notifyScheduler.
const notifyEvery = 64

// notifyScheduler makes an ordinary system call, to wake the runtime's monitor thread.
// Without the monitor, a goroutine that never has to wait would starve all others.
func notifyScheduler() { _, _, _ = unix.Syscall(unix.SYS_GETPID, 0, 0, 0) }

func result(n, _ uintptr, errno unix.Errno) (int, error) {
	if errno != 0 {
		return 0, errno
	}
	return int(n), nil
}

// RawRead reads from a non-blocking descriptor without telling the scheduler.
func RawRead(fd int, p []byte) (int, error) {
	return result(unix.RawSyscall(unix.SYS_READ, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p))))
}

func sysWrite(fd int, p []byte) (int, error) {
	return result(unix.RawSyscall(unix.SYS_WRITE, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p))))
}

func sysSplice(from, to, size int) (int, error) {
	return result(unix.RawSyscall6(unix.SYS_SPLICE, uintptr(from), 0, uintptr(to), 0, uintptr(size), unix.SPLICE_F_NONBLOCK))
}

func sysCloseWrite(fd int) error {
	_, err := result(unix.RawSyscall(unix.SYS_SHUTDOWN, uintptr(fd), unix.SHUT_WR, 0))
	return err
}

func sysSetOption[T int32 | unix.Linger](fd, level, name int, value T) error {
	_, err := result(unix.RawSyscall6(unix.SYS_SETSOCKOPT, uintptr(fd), uintptr(level), uintptr(name),
		uintptr(unsafe.Pointer(&value)), unsafe.Sizeof(value), 0))
	return err
}

// sysFailed reports whether a socket has a pending error, without clearing it.
func sysFailed(fd int) bool {
	ready, now := unix.PollFd{Fd: int32(fd)}, unix.Timespec{}
	_, _, _ = unix.RawSyscall6(unix.SYS_PPOLL, uintptr(unsafe.Pointer(&ready)), 1, uintptr(unsafe.Pointer(&now)), 0, 0, 0)
	return ready.Revents&unix.POLLERR != 0
}

// A sockaddr holds a sockaddr_in or a sockaddr_in6.
type sockaddr [unix.SizeofSockaddrInet6]byte

func encode(addr netip.AddrPort) (sa sockaddr) {
	binary.BigEndian.PutUint16(sa[2:], addr.Port())
	if addr.Addr().Is4() {
		binary.NativeEndian.PutUint16(sa[:], unix.AF_INET)
		*(*[4]byte)(sa[4:]) = addr.Addr().As4()
	} else {
		binary.NativeEndian.PutUint16(sa[:], unix.AF_INET6)
		*(*[16]byte)(sa[8:]) = addr.Addr().As16()
	}
	return sa
}

// decode unmaps IPv4, and returns the zero address for another family.
func (sa *sockaddr) decode() netip.AddrPort {
	switch port := binary.BigEndian.Uint16(sa[2:]); binary.NativeEndian.Uint16(sa[:]) {
	case unix.AF_INET:
		return netip.AddrPortFrom(netip.AddrFrom4([4]byte(sa[4:])), port)
	case unix.AF_INET6:
		return netip.AddrPortFrom(netip.AddrFrom16([16]byte(sa[8:])).Unmap(), port)
	}
	return netip.AddrPort{}
}

func sysAccept(fd int) (conn int, from netip.AddrPort, err error) {
	var sa sockaddr
	size := uint32(len(sa))
	conn, err = result(unix.RawSyscall6(unix.SYS_ACCEPT4, uintptr(fd), uintptr(unsafe.Pointer(&sa)), uintptr(unsafe.Pointer(&size)),
		unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0, 0))
	return conn, sa.decode(), err
}

func sysConnect(fd int, to netip.AddrPort) error {
	sa := encode(to)
	_, err := result(unix.RawSyscall(unix.SYS_CONNECT, uintptr(fd), uintptr(unsafe.Pointer(&sa)), uintptr(len(sa))))
	return err
}

func sysSendTo(fd int, p []byte, to netip.Addr) error {
	sa := encode(netip.AddrPortFrom(to, 0))
	_, err := result(unix.RawSyscall6(unix.SYS_SENDTO, uintptr(fd), uintptr(unsafe.Pointer(unsafe.SliceData(p))), uintptr(len(p)),
		unix.MSG_DONTWAIT, uintptr(unsafe.Pointer(&sa)), uintptr(len(sa))))
	return err
}
