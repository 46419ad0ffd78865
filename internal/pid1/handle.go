package pid1

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/ipc"
	"github.com/cordon/cordon/internal/reexec"
	"github.com/cordon/cordon/internal/rootfs"
)

// sendTimeout is how long init may leave a message unread before it counts as dead.
const sendTimeout = 30 * time.Second

// Init is the supervisor's handle on a sandbox's init. It believes only what
// answers a request of its own: any other message ends the connection.
type Init struct {
	process *reexec.Process
	sendMu  sync.Mutex
	witness uint32

	mu       sync.Mutex
	commands map[uint64]*Command
	lastID   uint64

	lose sync.Once
	lost chan struct{}
	err  error
}

// Command is a command that init was asked to start.
type Command struct {
	// Started receives once: the command's pid inside, or why there is none.
	Started chan Started
	// Exited receives once, after a successful start.
	Exited chan unix.WaitStatus

	init    *Init
	id      uint64
	running bool
}

// Started is the outcome of starting a command.
type Started struct {
	PID int
	Err *StartError
}

// Start starts an init in new namespaces and in the given cgroup v2 directory and v1 groups.
// It waits as root for Configure. Its owner must call Stop.
func Start(cgroup *os.File, tasks []*os.File) (*Init, error) {
	process, err := reexec.Start(role, reexec.Options{
		Env:         []string{"GOMAXPROCS=1"},
		Cloneflags:  unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
		CgroupDir:   cgroup,
		CgroupTasks: tasks,
		Limits:      ipc.Limits{Bytes: maxReportBytes},
	})
	if err != nil {
		return nil, err
	}
	return &Init{process: process, commands: map[uint64]*Command{}, lost: make(chan struct{})}, nil
}

// Proc returns the path of an entry in init's /proc directory. The pid is not
// reused before Stop.
func (i *Init) Proc(name string) string { return fmt.Sprintf("/proc/%d/%s", i.process.PID, name) }

// Configure sends init its set-up, and returns while init works on it.
func (i *Init) Configure(setup Setup, files []*os.File) error { return i.send(setup, files...) }

// Ready waits until init has built the root and given up its privileges. A bad
// mount target is a *rootfs.TargetError.
func (i *Init) Ready(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { i.Kill(context.Cause(ctx)) })()
	var reply setupReply
	if _, err := i.process.Conn.Recv(&reply); err != nil {
		i.Kill(err)
		return i.Err()
	}
	switch {
	case reply.Field != "":
		return &rootfs.TargetError{Field: reply.Field, Problem: reply.Error}
	case reply.Error != "":
		return setupError{reply}
	}
	i.witness = reply.Witness
	go func() { i.Kill(i.receive()) }()
	return nil
}

// Witness returns the /proc directory of a process that has the credentials of
// a command that is root. It is there from Ready until the first Spawn.
func (i *Init) Witness() string { return i.Proc(fmt.Sprint("root/proc/", i.witness)) }

// Lost is closed once init can no longer be heard.
func (i *Init) Lost() <-chan struct{} { return i.lost }

// Err says why init was lost, once it is.
func (i *Init) Err() error {
	<-i.lost
	return i.err
}

// Stop kills init and waits until no process of the sandbox is left.
func (i *Init) Stop() error {
	i.Kill(errors.New("init was stopped"))
	return i.process.Stop()
}

// Kill kills init, and with it every process in the sandbox. Unless init is
// lost already, err becomes its Err.
func (i *Init) Kill(err error) {
	i.lose.Do(func() {
		if errors.Is(err, io.EOF) {
			err = errors.New("init has died")
		}
		i.err = err
		i.process.Kill()
		_ = i.process.Conn.Close()
		close(i.lost)
	})
}

func (i *Init) receive() error {
	for {
		var r report
		if _, err := i.process.Conn.Recv(&r); err != nil {
			return err
		}
		if !i.deliver(r) {
			return fmt.Errorf("%w: init sent a report that answers no request", ipc.ErrProtocol)
		}
	}
}

func (i *Init) deliver(r report) bool {
	i.mu.Lock()
	defer i.mu.Unlock()
	c := i.commands[r.ID]
	switch {
	case c == nil:
		return false
	case !c.running && r.Failed != nil && r.Failed.Code >= CodeFailed && r.Failed.Code <= CodeNotFound:
		c.Started <- Started{Err: r.Failed}
		delete(i.commands, r.ID)
	case !c.running && r.PID > 1:
		c.running = true
		c.Started <- Started{PID: int(r.PID)}
	case c.running && r.Status != nil:
		c.Exited <- unix.WaitStatus(*r.Status)
		delete(i.commands, r.ID)
	default:
		return false
	}
	return true
}

func (i *Init) send(message any, files ...*os.File) error {
	i.sendMu.Lock()
	defer i.sendMu.Unlock()
	err := i.process.Conn.SetWriteDeadline(time.Now().Add(sendTimeout))
	if err == nil {
		err = i.process.Conn.Send(message, files...)
	}
	if err != nil {
		// Half a frame may have gone out, so nothing more can follow it.
		i.Kill(fmt.Errorf("init does not take requests: %w", err))
		return i.Err()
	}
	return nil
}

// Spawn asks init to start program on stdio, in the cgroup that dir and tasks
// stand for. The descriptors stay the caller's to close.
func (i *Init) Spawn(program Program, stdio [3]*os.File, dir *os.File, tasks []*os.File) (*Command, error) {
	c := &Command{Started: make(chan Started, 1), Exited: make(chan unix.WaitStatus, 1), init: i}
	i.mu.Lock()
	i.lastID++
	c.id = i.lastID
	i.commands[c.id] = c
	i.mu.Unlock()
	return c, i.send(request{ID: c.id, Start: &program}, append(append(stdio[:], dir), tasks...)...)
}

// Signal signals the command's process group, unless the command has ended.
func (c *Command) Signal(sig unix.Signal) error {
	return c.init.send(request{ID: c.id, Signal: int(sig)})
}

// Discard has init read outputs to their end. They stay the caller's to close.
func (i *Init) Discard(outputs []*os.File) error { return i.send(request{Discard: true}, outputs...) }
