package reexec

import (
	"errors"
	"fmt"
	"os"
	"sync"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/ipc"
)

// ErrNoStatus is what Wait returns once an adopted process has ended: only a process's parent can
// learn its exit status.
var ErrNoStatus = errors.New("it was started by an earlier supervisor, so its exit status is unknown")

// Bucket stands for *keeper.Bucket, which cannot be named here since package keeper imports this
// one.
type Bucket interface {
	Put(name string, value any, files ...*os.File) error
	Get(name string, value any) ([]*os.File, error)
}

// kept is the value that the keeper stores with a process's pidfd and the supervisor's end of its
// connection.
type kept struct {
	PID   int `json:"pid"`
	Value any `json:"value"`
}

// Keep stores the child's pidfd and connection in bucket, with value. The connection then stays
// open if the supervisor dies, so the child keeps running. Delete the entry when the child is
// stopped.
func (p *Process) Keep(bucket Bucket, name string, value any) error {
	return bucket.Put(name, kept{PID: p.PID, Value: value}, p.pidfd, p.Conn.File())
}

// Adopt returns the process that an earlier supervisor kept, alive or not, and
// decodes the value that was kept with it into what value points to.
func Adopt(bucket Bucket, name string, value any, limits ipc.Limits) (*Process, error) {
	record := kept{Value: value}
	files, err := bucket.Get(name, &record)
	if err != nil {
		return nil, err
	}
	if len(files) != 2 {
		ipc.CloseAll(files)
		return nil, fmt.Errorf("%s was kept with %d descriptors", name, len(files))
	}
	p := &Process{PID: record.PID, pidfd: files[0], procDir: "/proc/0"}
	if p.Conn, err = ipc.FromFile(files[1], limits); err != nil {
		return nil, errors.Join(err, p.pidfd.Close())
	}
	// An adopted process is reaped by its new parent, so its pid may be reused at any moment. A
	// /proc directory that was opened while the process was alive never refers to another.
	dir, err := os.OpenFile(fmt.Sprint("/proc/", p.PID), unix.O_PATH|unix.O_DIRECTORY, 0)
	if p.Alive() {
		if err != nil {
			return nil, errors.Join(err, p.pidfd.Close(), p.Conn.Close())
		}
		p.procDir = fmt.Sprintf("/proc/%d/fd/%d", os.Getpid(), dir.Fd())
	}
	p.wait = sync.OnceValues(func() (unix.WaitStatus, error) {
		defer ipc.CloseAll([]*os.File{p.pidfd, dir})
		raw, err := p.pidfd.SyscallConn()
		if err == nil {
			err = raw.Read(hasEnded)
		}
		if err == nil {
			err = ErrNoStatus
		}
		return 0, err
	})
	return p, nil
}

// Alive reports whether the process is still running.
func (p *Process) Alive() (alive bool) {
	if raw, err := p.pidfd.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { alive = !hasEnded(fd) })
	}
	return alive
}

func hasEnded(pidfd uintptr) bool {
	for {
		n, err := unix.Poll([]unix.PollFd{{Fd: int32(pidfd), Events: unix.POLLIN}}, 0) //nolint:gosec // A descriptor is a C int.
		if !errors.Is(err, unix.EINTR) {
			return n > 0
		}
	}
}

// Proc returns the path of an entry in the process's /proc directory. Until Wait or Stop returns,
// the path is safe from pid reuse, also when a child of the supervisor opens it.
func (p *Process) Proc(name string) string { return p.procDir + "/" + name }
