// Package fileops has the guard's operations on files, none of which follows a symbolic link
// that a workload could have planted. It runs in init, as the workload's user.
package fileops

import (
	"encoding/binary"
	"errors"
	"os"
	"time"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/dirmode"
)

// OpenPath returns an O_PATH descriptor of a file, and follows no link on the way.
func OpenPath(dir int, name string, flags uint64) (int, error) {
	return unix.Openat2(dir, name, &unix.OpenHow{Flags: flags | unix.O_PATH | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
}

// Stat describes name, or dir itself if name is empty. A missing file is no error: its mode is 0.
func Stat(dir int, name string) (stat unix.Statx_t, err error) {
	err = unix.Statx(dir, name, unix.AT_SYMLINK_NOFOLLOW|unix.AT_EMPTY_PATH, unix.STATX_BASIC_STATS|unix.STATX_BTIME, &stat)
	if errors.Is(err, unix.ENOENT) {
		return unix.Statx_t{}, nil
	}
	return stat, err
}

// Type returns a file's type, such as S_IFREG, or 0 for a missing file.
func Type(stat *unix.Statx_t) uint32 { return uint32(stat.Mode) & unix.S_IFMT }

// Permissions returns a file's nine permission bits.
func Permissions(stat *unix.Statx_t) uint32 { return uint32(stat.Mode) & 0o777 }

// IsMountRoot reports whether a file is the root of a mount.
func IsMountRoot(stat *unix.Statx_t) bool { return stat.Attributes&unix.STATX_ATTR_MOUNT_ROOT != 0 }

// Exists reports whether there is a file of any type at name.
func Exists(name string) bool {
	stat, err := Stat(unix.AT_FDCWD, name)
	return err == nil && stat.Mode != 0
}

// Readlink returns the target of a symbolic link.
func Readlink(dir int, name string) (string, error) {
	var text [unix.PathMax]byte
	n, err := unix.Readlinkat(dir, name, text[:])
	return string(text[:max(n, 0)]), err
}

// ReadAll reads fd to its end. It fails with EFBIG past limit bytes.
func ReadAll(fd, limit int) (string, error) {
	var text []byte
	for chunk := make([]byte, 8<<10); len(text) <= limit; {
		n, err := unix.Read(fd, chunk)
		if n <= 0 {
			return string(text), err
		}
		text = append(text, chunk[:n]...)
	}
	return "", unix.EFBIG
}

// ReadDir lists a directory.
func ReadDir(dir string) ([]os.DirEntry, error) {
	fd, err := unix.Openat2(unix.AT_FDCWD, dir, &unix.OpenHow{Flags: unix.O_DIRECTORY | unix.O_CLOEXEC, Resolve: unix.RESOLVE_NO_SYMLINKS})
	if err != nil {
		return nil, err
	}
	file := os.NewFile(uintptr(fd), dir)
	defer file.Close()
	return file.ReadDir(0)
}

// InParent opens the directory of a clean, absolute path, and calls fn with that directory and the
// last name.
func InParent(whole string, fn func(dir int, name string) error) error {
	above, name := Split(whole)
	dir, err := OpenPath(unix.AT_FDCWD, above, unix.O_DIRECTORY)
	if err != nil {
		return err
	}
	defer unix.Close(dir)
	return fn(dir, name)
}

// AddPermissions adds bits to a file's mode until restore is called.
func AddPermissions(fd int, bits uint32) (restore func()) {
	stat, err := Stat(fd, "")
	was := uint32(stat.Mode) &^ unix.S_IFMT
	chmod := func(fd int, mode uint32) error { return unix.Chmod(ProcLink(fd), mode) }
	if Type(&stat) == unix.S_IFDIR {
		chmod = dirmode.Set
	}
	if err != nil || was&bits == bits || chmod(fd, was|bits) != nil {
		return func() {}
	}
	return func() { _ = chmod(fd, was) }
}

// LockDir locks a directory until fd is closed. It fails with EBUSY if that takes too long.
func LockDir(fd int) error {
	const lockTimeout = 2 * time.Second
	for deadline := time.Now().Add(lockTimeout); time.Now().Before(deadline); time.Sleep(time.Millisecond) {
		if err := unix.Flock(fd, unix.LOCK_EX|unix.LOCK_NB); !errors.Is(err, unix.EWOULDBLOCK) {
			return nil // Some filesystems have no locks on directories.
		}
	}
	return unix.EBUSY
}

// Listen returns a non-blocking socket for packets that listens at name.
func Listen(name string) (*os.File, error) {
	socket, err := unix.Socket(unix.AF_UNIX, unix.SOCK_SEQPACKET|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	err = errors.Join(unix.Bind(socket, &unix.SockaddrUnix{Name: name}), unix.Listen(socket, unix.SOMAXCONN))
	return os.NewFile(uintptr(socket), name), err
}

// Bind binds a Unix socket to a file's name. The library would take a name that begins with "@" for an abstract one.
func Bind(socket int, name []byte) error {
	address := append(binary.NativeEndian.AppendUint16(nil, unix.AF_UNIX), name...)
	if _, _, errno := unix.Syscall(unix.SYS_BIND, uintptr(socket), uintptr(unsafe.Pointer(&address[0])), uintptr(len(address))); errno != 0 {
		return errno
	}
	return nil
}
