package caller

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"time"

	"github.com/jpillora/backoff"
	"golang.org/x/sys/unix"
)

// ErrNotSocket marks a path that holds something other than a socket.
var ErrNotSocket = errors.New("not a socket")

// Socket is a Unix socket that can be dialled again after its server has
// restarted: its directory is held open, and its name looked up each time.
type Socket struct {
	id   Identity
	dir  *os.File
	name string
	// dialling is a semaphore that allows one connection attempt at a time, since each takes a
	// thread.
	dialling chan struct{}
}

// OpenSocket opens the directory of the socket at path, which need not exist yet.
func (o *Opener) OpenSocket(path string) (socket *Socket, exists bool, err error) {
	dir, _, err := o.Open(filepath.Dir(path))
	if err != nil {
		return nil, false, err
	}
	socket = o.id.SocketIn(dir, filepath.Base(path))
	err = socket.withInode(func(fd int) error {
		return unix.Faccessat2(fd, "", unix.W_OK, unix.AT_EACCESS|unix.AT_EMPTY_PATH)
	})
	if err != nil && !errors.Is(err, unix.ENOENT) {
		return nil, false, errors.Join(fmt.Errorf("%s: %w", path, err), dir.Close())
	}
	return socket, err == nil, nil
}

// Close releases the directory.
func (s *Socket) Close() error { return s.dir.Close() }

// Dial connects with the caller's credentials, which are also what the server
// sees. The result is non-blocking.
func (s *Socket) Dial(ctx context.Context) (*os.File, error) {
	fd, err := unix.Socket(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return nil, os.NewSyscallError("socket", err)
	}
	if err := s.connect(ctx, fd); err != nil {
		_ = unix.Close(fd)
		return nil, err
	}
	return os.NewFile(uintptr(fd), s.name), nil
}

func (s *Socket) connect(ctx context.Context, fd int) error {
	const giveUpAfter = 5 * time.Second
	ctx, cancel := context.WithTimeout(ctx, giveUpAfter)
	defer cancel()
	pauses := backoff.Backoff{Min: time.Millisecond, Max: time.Second}
	for {
		err := s.attempt(ctx, fd)
		if err == nil {
			return refuseSupervisor(fd)
		}
		// EAGAIN means a full backlog, and a Unix socket cannot be polled for room in it.
		if !errors.Is(err, unix.EAGAIN) {
			return err
		}
		select {
		case <-time.After(pauses.Duration()):
		case <-ctx.Done():
			return errors.New("it accepts no connections")
		}
	}
}

func (s *Socket) attempt(ctx context.Context, fd int) error {
	select {
	case s.dialling <- struct{}{}:
		defer func() { <-s.dialling }()
	case <-ctx.Done():
		return unix.EAGAIN
	}
	return s.id.do(func() error {
		return s.withInode(func(inode int) error {
			return unix.Connect(fd, &unix.SockaddrUnix{Name: fmt.Sprintf("/proc/self/fd/%d", inode)})
		})
	})
}

// withInode passes fn an O_PATH descriptor of the socket. The name may lie in
// the workspace, where the workload could swap in a link to any other socket
// of the caller's, so no link is followed.
func (s *Socket) withInode(fn func(fd int) error) error {
	raw, err := s.dir.SyscallConn()
	if err != nil {
		return err
	}
	var fd int
	var openErr error
	if err := raw.Control(func(dir uintptr) {
		fd, openErr = unix.Openat(int(dir), s.name, unix.O_PATH|unix.O_NOFOLLOW|unix.O_CLOEXEC, 0)
	}); err != nil {
		return err
	}
	if openErr != nil {
		return openErr
	}
	defer unix.Close(fd)
	var stat unix.Stat_t
	if err := unix.Fstat(fd, &stat); err != nil {
		return err
	}
	switch stat.Mode & unix.S_IFMT {
	case unix.S_IFSOCK:
		return fn(fd)
	case unix.S_IFLNK:
		return fmt.Errorf("%w but a symbolic link; name the link's target itself", ErrNotSocket)
	}
	return ErrNotSocket
}

// refuseSupervisor fails if fd is connected to the supervisor itself. A workload could otherwise
// call the API with its caller's rights: the connection starts outside the sandbox, so the API
// would take it for the caller's own.
func refuseSupervisor(fd int) error {
	cred, err := unix.GetsockoptUcred(fd, unix.SOL_SOCKET, unix.SO_PEERCRED)
	if err != nil {
		return err
	}
	if int(cred.Pid) == os.Getpid() {
		return errors.New("it is the supervisor's own socket")
	}
	return nil
}

// Dir returns the socket's open directory. The caller must not close it.
func (s *Socket) Dir() *os.File { return s.dir }

// SocketIn returns the Socket of that name in dir, and takes ownership of dir. OpenSocket
// must have opened dir for this caller, possibly under an earlier supervisor.
func (id Identity) SocketIn(dir *os.File, name string) *Socket {
	return &Socket{id: id, dir: dir, name: name, dialling: make(chan struct{}, 1)}
}
