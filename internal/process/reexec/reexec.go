// Package reexec starts this binary again in another role, as root, and
// watches the child. The child gives up root itself, with package harden: one
// that began as its user could be traced before it had closed itself to debuggers.
//
// A role's package calls Main from its init function. Go initialises packages
// as soon as their imports are ready, so a role with few imports takes over
// before gRPC and protobuf have built their tables.
package reexec

import (
	"errors"
	"fmt"
	"math"
	"os"
	"sync"
	"syscall"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/osthread"
)

const (
	controlFD = 3
	childEnv  = "CORDON_CHILD"
	// Without this the Go runtime keeps the host's cgroup files open.
	noCgroupFiles = "GODEBUG=containermaxprocs=0"
)

// IsChild reports whether Start started this process.
func IsChild() bool { return os.Getenv(childEnv) != "" }

// Main runs fn and exits if this process was started in role, and otherwise returns
// at once. If an init function calls Main, fn is locked to the main thread.
func Main(role string, fn func(supervisor *ipc.Conn) error) {
	if len(os.Args) != 1 || os.Args[0] != role {
		return
	}
	conn, err := ipc.FromFD(controlFD, ipc.Limits{Bytes: ipc.MaxBytes, Files: ipc.MaxFiles})
	if err == nil {
		err = fn(conn)
	}
	if err != nil {
		fmt.Fprintf(os.Stderr, "%s: %v\n", role, err)
		os.Exit(1)
	}
	os.Exit(0)
}

// Options say how to start a child.
type Options struct {
	// Env is the child's environment. It inherits nothing.
	Env []string
	// Cloneflags are the namespaces to create for it.
	Cloneflags uintptr
	// Network, unless nil, is the network namespace that it is born in.
	Network *os.File
	// UIDMappings and GIDMappings go with CLONE_NEWUSER.
	UIDMappings, GIDMappings []syscall.SysProcIDMap
	// Capabilities, unless 0, are what the child keeps in its new user namespace, which need not map
	// its uid. It may then call setgroups.
	Capabilities uint64
	// SetGroups allows setgroups in that namespace.
	SetGroups bool
	// CgroupDir is the cgroup v2 directory that the child is born in, if any.
	CgroupDir *os.File
	// CgroupTasks are cgroup v1 tasks files of the groups that it is born in.
	CgroupTasks []*os.File
	// Limits bound the child's messages.
	Limits ipc.Limits
}

// Process is a running child. Its owner must call Stop, or Wait and close Conn.
type Process struct {
	// Conn is the child's only channel. What it writes to stderr arrives here
	// too, as the text of a protocol error.
	Conn *ipc.Conn
	// PID is the child's pid. It is not reused until Wait or Stop reaps the child, but an adopted
	// process's can be reused at any time.
	PID int

	pidfd   *os.File
	procDir string
	wait    func() (unix.WaitStatus, error)
}

// Start starts a child in role, in a session of its own.
func Start(role string, opts Options) (*Process, error) {
	conn, peer, err := ipc.Pair(opts.Limits)
	if err != nil {
		return nil, err
	}
	defer peer.Close()

	p := &Process{Conn: conn}
	start := func() error { return p.forkExec(role, opts, peer) }
	if len(opts.CgroupTasks) > 0 || opts.Network != nil {
		err = osthread.Do(start)
	} else {
		err = start()
	}
	if err != nil {
		return nil, errors.Join(fmt.Errorf("start %s: %w", role, err), conn.Close())
	}
	p.procDir, p.wait = fmt.Sprint("/proc/", p.PID), sync.OnceValues(p.reap)
	return p, nil
}

func (p *Process) forkExec(role string, opts Options, peer *os.File) error {
	// Descriptors that this process inherited must not reach the child.
	if err := unix.CloseRange(uint(unix.Stderr+1), math.MaxUint32, unix.CLOSE_RANGE_CLOEXEC); err != nil {
		return os.NewSyscallError("close_range", err)
	}
	null, err := os.OpenFile(os.DevNull, os.O_RDWR, 0)
	if err != nil {
		return err
	}
	defer null.Close()

	// Move only this thread into the v1 groups, and let the child inherit them. That avoids the
	// machine-wide lock that moving a process takes.
	for _, tasks := range opts.CgroupTasks {
		if _, err := tasks.WriteString("0"); err != nil {
			return err
		}
	}
	if opts.Network != nil {
		if err := unix.Setns(int(opts.Network.Fd()), unix.CLONE_NEWNET); err != nil {
			return os.NewSyscallError("setns", err)
		}
	}
	pidfd := -1
	sys := &syscall.SysProcAttr{
		Setsid:      true,
		Cloneflags:  opts.Cloneflags,
		UidMappings: opts.UIDMappings,
		GidMappings: opts.GIDMappings,

		GidMappingsEnableSetgroups: opts.SetGroups,
		PidFD:                      &pidfd,
	}
	for capability := range uintptr(unix.CAP_LAST_CAP + 1) {
		if opts.Capabilities&(1<<capability) != 0 {
			sys.AmbientCaps, sys.GidMappingsEnableSetgroups = append(sys.AmbientCaps, capability), true
		}
	}
	if opts.CgroupDir != nil {
		sys.UseCgroupFD, sys.CgroupFD = true, int(opts.CgroupDir.Fd())
	}
	p.PID, err = syscall.ForkExec("/proc/self/exe", []string{role}, &syscall.ProcAttr{
		Dir:   "/",
		Env:   append([]string{childEnv + "=1", noCgroupFiles}, opts.Env...),
		Files: []uintptr{null.Fd(), null.Fd(), peer.Fd(), controlFD: peer.Fd()},
		Sys:   sys,
	})
	if err != nil {
		return err
	}
	// Non-blocking puts it in the runtime's poller, so waiting costs no thread.
	// F_SETFL cannot fail on a descriptor that was just made.
	_ = unix.SetNonblock(pidfd, true)
	p.pidfd = os.NewFile(uintptr(pidfd), "pidfd")
	return nil
}

// Kill sends SIGKILL. It does nothing once the child has been reaped.
func (p *Process) Kill() {
	if raw, err := p.pidfd.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { _ = unix.PidfdSendSignal(int(fd), unix.SIGKILL, nil, 0) })
	}
}

// Wait blocks until the child has ended. Any number of goroutines may call it.
func (p *Process) Wait() (unix.WaitStatus, error) { return p.wait() }

// Stop kills the child, reaps it and closes its connection.
func (p *Process) Stop() error {
	p.Kill()
	_, err := p.Wait()
	_ = p.Conn.Close() // its reader may have closed it already
	if errors.Is(err, ErrNoStatus) {
		return nil
	}
	return err
}

func (p *Process) reap() (unix.WaitStatus, error) {
	defer p.pidfd.Close()
	raw, err := p.pidfd.SyscallConn()
	if err != nil {
		return 0, err
	}
	var status unix.WaitStatus
	var waitErr error
	err = raw.Read(func(uintptr) bool {
		var pid int
		pid, waitErr = unix.Wait4(p.PID, &status, unix.WNOHANG, nil)
		return pid != 0
	})
	return status, errors.Join(err, waitErr)
}
