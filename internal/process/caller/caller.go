// Package caller learns from the kernel who is calling, and opens paths and
// sockets with that caller's rights. It runs in the supervisor, as root.
package caller

import (
	"errors"
	"fmt"
	"io/fs"
	"os"
	"syscall"
	"unsafe"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/osthread"
)

// Identity is a caller's credentials when it connected.
type Identity struct {
	UID, GID uint32
	Groups   []uint32
	// Admin is set by the server from the operator's config. An admin sees
	// every sandbox, and if it is also uid 0, opens paths as root does.
	Admin bool
	// Env has the few variables that say where the caller's own settings are. The
	// caller chooses their values, so they give no rights.
	Env map[string]string `json:",omitempty"`
	// Vet, if not nil, checks each file that Opener.Open has opened, and may refuse it. Vet is
	// given the descriptor that will be used, so swapping the path cannot bypass the check.
	Vet func(*os.File, fs.FileInfo) error `json:"-"`
}

// IsRoot reports whether the caller has root's rights here. A uid 0 that is no admin, such as root
// of another container, has only the ordinary rights of a file's owner.
func (id Identity) IsRoot() bool { return id.UID == 0 && id.Admin }

// GIDs returns the primary group and the supplementary ones.
func (id Identity) GIDs() []uint32 { return append([]uint32{id.GID}, id.Groups...) }

// Peer is the other end of a Unix socket.
type Peer struct {
	Identity
	// NetNS is the cookie of the network namespace that the peer connected from.
	NetNS uint64
	// PID is the process that connected, or 0 if that is outside the supervisor's pid namespace.
	PID int32
	// Nesting is nil for most peers.
	Nesting *Nesting
}

// Identify asks the kernel about the peer of an accepted connection.
func Identify(conn syscall.Conn) (Peer, error) {
	raw, err := conn.SyscallConn()
	if err != nil {
		return Peer{}, err
	}
	var peer Peer
	var peerErr error
	err = raw.Control(func(fd uintptr) { peer, peerErr = identify(int(fd)) })
	return peer, errors.Join(err, peerErr)
}

func identify(fd int) (Peer, error) {
	cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return Peer{}, fmt.Errorf("SO_PEERCRED: %w", err)
	}
	groups, err := peerGroups(fd)
	if err != nil {
		return Peer{}, fmt.Errorf("SO_PEERGROUPS: %w", err)
	}
	// The accepted end of a Unix socket is made in the client's namespace.
	cookie, err := unix.GetsockoptUint64(fd, unix.SOL_SOCKET, unix.SO_NETNS_COOKIE)
	if err != nil {
		return Peer{}, fmt.Errorf("SO_NETNS_COOKIE: %w", err)
	}
	nesting, err := nestingOf(fd, cred.Pid)
	return Peer{Identity: Identity{UID: cred.Uid, GID: cred.Gid, Groups: groups}, NetNS: cookie, PID: cred.Pid, Nesting: nesting}, err
}

func peerGroups(fd int) ([]uint32, error) {
	const gidSize = 4
	groups := make([]uint32, 32)
	for {
		size := uint32(len(groups) * gidSize)
		_, _, errno := unix.Syscall6(unix.SYS_GETSOCKOPT, uintptr(fd), unix.SOL_SOCKET, unix.SO_PEERGROUPS,
			uintptr(unsafe.Pointer(&groups[0])), uintptr(unsafe.Pointer(&size)), 0)
		switch errno {
		case 0:
			return groups[:size/gidSize], nil
		case unix.ERANGE:
			groups = make([]uint32, size/gidSize)
		default:
			return nil, errno
		}
	}
}

// do runs fn on a thread of its own that has the caller's rights and no others.
func (id Identity) do(fn func() error) error {
	if id.IsRoot() {
		return fn()
	}
	return osthread.Do(func() error {
		if err := id.become(); err != nil {
			return fmt.Errorf("act as uid %d: %w", id.UID, err)
		}
		return fn()
	})
}

// become gives the calling thread the caller's credentials. It uses raw calls,
// since the library's would change every thread. The
// real and saved ids stay root's: were they the caller's, the caller could
// send this thread a SIGKILL, which would end the supervisor.
func (id Identity) become() error {
	const keep = ^uintptr(0)
	groups := uintptr(len(id.Groups))
	if _, _, errno := unix.RawSyscall(unix.SYS_SETGROUPS, groups, uintptr(unsafe.Pointer(unsafe.SliceData(id.Groups))), 0); errno != 0 {
		return fmt.Errorf("setgroups: %w", errno)
	}
	if _, _, errno := unix.RawSyscall(unix.SYS_SETRESGID, keep, uintptr(id.GID), keep); errno != 0 {
		return fmt.Errorf("setresgid: %w", errno)
	}
	if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, keep, uintptr(id.UID), keep); errno != 0 {
		return fmt.Errorf("setresuid: %w", errno)
	}
	// Clear the capabilities: a change of uid does not do so for uid 0, or under some securebits.
	var none [2]unix.CapUserData
	return unix.Capset(&unix.CapUserHeader{Version: unix.LINUX_CAPABILITY_VERSION_3}, &none[0])
}
