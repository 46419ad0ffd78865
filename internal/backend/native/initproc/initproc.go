// Package initproc is the supervisor's handle on a sandbox's init: it starts or adopts
// init, sends it its set-up, and has it run commands. It runs as root, and checks
// every message from init against the requests that are open.
package initproc

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

// sendTimeout is how long init may leave a message unread before it counts as dead.
const sendTimeout = 30 * time.Second

// Init is the supervisor's handle on a sandbox's init. A message from init that answers no open
// request ends the connection.
type Init struct {
	process  *reexec.Process
	sendMu   sync.Mutex
	probePID uint32
	tracker  tracker

	// bucketMu orders Keep and Kill.
	bucketMu sync.Mutex
	bucket   Bucket

	killOnce sync.Once
	lost     chan struct{}
	err      error
}

// ErrDied is the Err of an init that ended without being killed by the supervisor.
var ErrDied = errors.New("init has died")

// Start starts an init in new namespaces and in the given cgroup v2 directory and v1 groups. Init
// waits, as root, for Configure or Prepare. The caller must call Stop.
func Start(cgroup *os.File, tasks []*os.File) (*Init, error) {
	process, err := reexec.Start(initmsg.Role, reexec.Options{
		// The heap would otherwise grow to 4 MiB of garbage. Any lower, and set-up would wait for a collection.
		Env:         []string{"GOMAXPROCS=1", "GOGC=50"},
		Cloneflags:  unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
		CgroupDir:   cgroup,
		CgroupTasks: tasks,
		Limits:      ipc.Limits{Bytes: initmsg.MaxReportBytes},
	})
	if err != nil {
		return nil, err
	}
	return &Init{process: process, lost: make(chan struct{})}, nil
}

// Proc returns the path of an entry in init's /proc directory. The path cannot refer to another
// process before Stop, even if init dies.
func (i *Init) Proc(name string) string { return i.process.Proc(name) }

// Configure sends init its set-up and the files that the set-up names. It does not wait: see
// Ready.
func (i *Init) Configure(setup initmsg.Setup, files ipc.Files) error { return i.send(setup, files...) }

// Ready waits until init has built the root and given up its privileges. A bad
// mount target is a *rootplan.TargetError.
func (i *Init) Ready(ctx context.Context) error {
	if err := i.awaitReply(ctx); err != nil {
		return err
	}
	go func() { i.Kill(i.receive()) }()
	return nil
}

// Prepare makes init a spare: it has init build the base of a root, and waits for that. The plan
// that Configure later sends must satisfy [rootplan.Plan.FitsBase].
func (i *Init) Prepare(ctx context.Context, base rootplan.Plan) error {
	if err := i.send(initmsg.Setup{Spare: true, Root: base}); err != nil {
		return err
	}
	return i.awaitReply(ctx)
}

// Prepared waits for init's answer to a set-up that has a Boot.
func (i *Init) Prepared(ctx context.Context) error { return i.awaitReply(ctx) }

// Alive reports whether init is still running.
func (i *Init) Alive() bool { return i.process.Alive() }

func (i *Init) awaitReply(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { i.Kill(context.Cause(ctx)) })()
	var reply initmsg.SetupReply
	if _, err := i.process.Conn.Recv(&reply); err != nil {
		i.Kill(err)
		return i.Err()
	}
	switch {
	case reply.Field != "":
		return &rootplan.TargetError{Field: reply.Field, Problem: reply.Error}
	case reply.Error != "":
		return setupError{reply}
	}
	i.probePID = reply.ProbePID
	return nil
}

// ProbeDir returns the /proc directory of a zombie that took a command's credentials, so that the
// supervisor can check the user namespace. The zombie exists only if commands run as root of such a
// namespace, and only from Ready until the first Spawn.
func (i *Init) ProbeDir() string { return i.Proc(fmt.Sprint("root/proc/", i.probePID)) }

// Lost returns a channel that is closed once init has died or been killed.
func (i *Init) Lost() <-chan struct{} { return i.lost }

// Err waits until init is lost, and returns the reason.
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
	i.killOnce.Do(func() {
		if errors.Is(err, io.EOF) {
			err = ErrDied
		}
		i.err = err
		i.process.Kill()
		i.bucketMu.Lock()
		defer i.bucketMu.Unlock()
		if i.bucket != nil {
			i.bucket.Delete(bucketName)
		}
		_ = i.process.Conn.Close()
		close(i.lost)
	})
}

func (i *Init) receive() error {
	for {
		var r initmsg.Report
		if _, err := i.process.Conn.Recv(&r); err != nil {
			return err
		}
		if !i.tracker.admit(r) {
			return fmt.Errorf("%w: init sent a report that answers no request", ipc.ErrProtocol)
		}
	}
}

// request sends r to init, together with the ids of the commands that init may now forget.
func (i *Init) request(r initmsg.Request, files ...*os.File) error {
	r.IDs = i.tracker.takeForgettable()
	return i.send(&r, files...)
}

func (i *Init) send(message any, files ...*os.File) error {
	i.sendMu.Lock()
	defer i.sendMu.Unlock()
	err := i.process.Conn.SetWriteDeadline(time.Now().Add(sendTimeout))
	if err == nil {
		err = i.process.Conn.Send(message, files...)
	}
	if err != nil {
		i.Kill(fmt.Errorf("init does not take requests: %w", err))
		return i.Err()
	}
	return nil
}

// Place is a command's cgroup.
type Place struct {
	// Dir is the v2 directory, and Tasks are the v1 tasks files.
	Dir   *os.File
	Tasks []*os.File
	// KillSwitch is the group's cgroup.kill, which a program with a Deadline needs.
	KillSwitch *os.File
}

// Spawn asks init to start program on stdio, under an id that no other command has had. The caller
// must still close the descriptors.
func (i *Init) Spawn(id uint64, program initmsg.Program, stdio [3]*os.File, place Place) (*Command, error) {
	files := append(append(stdio[:], place.Dir), place.Tasks...)
	if program.Deadline != 0 {
		files = append(files, place.KillSwitch)
	}
	return i.tracker.expect(i, id), i.request(initmsg.Request{Kind: initmsg.RequestStart, ID: id, Program: program}, files...)
}

// Discard asks init to read outputs until EOF and discard the data. The caller must still close
// them.
func (i *Init) Discard(outputs []*os.File) error {
	return i.request(initmsg.Request{Kind: initmsg.RequestDiscard}, outputs...)
}

// Tell asks init to tell a process of a refusal, and then to close done, which Tell takes over.
func (i *Init) Tell(r initmsg.Refusal, done *os.File) {
	defer done.Close()
	_ = i.request(r.Request(), done) // A failure ends the sandbox.
}

// setupError is a failed SetupReply, as the supervisor returns it.
type setupError struct{ reply initmsg.SetupReply }

func (e setupError) Error() string { return e.reply.Error }
func (e setupError) Unwrap() error { return e.reply.Errno }

// CannotGuard reports whether Ready has failed because the kernel gave no seccomp listener to the
// guard, the part of init that checks commands' system calls.
func CannotGuard(err error) bool {
	failure, ok := errors.AsType[setupError](err)
	return ok && failure.reply.NoListener
}
