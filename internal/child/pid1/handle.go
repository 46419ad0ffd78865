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

	"github.com/cordon/cordon/internal/model/rootplan"
	"github.com/cordon/cordon/internal/process/ipc"
	"github.com/cordon/cordon/internal/process/reexec"
)

// sendTimeout is how long init may leave a message unread before it counts as dead.
const sendTimeout = 30 * time.Second

// Init is the supervisor's handle on a sandbox's init. It believes only what
// answers a request of its own: any other message ends the connection.
type Init struct {
	process *reexec.Process
	sendMu  sync.Mutex
	witness uint32
	ledger  ledger

	// bucketMu orders Keep and Kill.
	bucketMu sync.Mutex
	bucket   Bucket

	lose sync.Once
	lost chan struct{}
	err  error
}

// ErrDied is why an init that nobody killed is lost.
var ErrDied = errors.New("init has died")

// Start starts an init in new namespaces and in the given cgroup v2 directory and v1 groups.
// It waits as root for Configure. Its owner must call Stop.
func Start(cgroup *os.File, tasks []*os.File) (*Init, error) {
	process, err := reexec.Start(role, reexec.Options{
		// The heap would otherwise grow to 4 MiB of garbage. Any lower, and set-up would wait for a collection.
		Env:         []string{"GOMAXPROCS=1", "GOGC=50"},
		Cloneflags:  unix.CLONE_NEWPID | unix.CLONE_NEWNS | unix.CLONE_NEWNET | unix.CLONE_NEWIPC | unix.CLONE_NEWUTS,
		CgroupDir:   cgroup,
		CgroupTasks: tasks,
		Limits:      ipc.Limits{Bytes: maxReportBytes},
	})
	if err != nil {
		return nil, err
	}
	return &Init{process: process, lost: make(chan struct{})}, nil
}

// Proc returns the path of an entry in init's /proc directory. It leads to no
// other process before Stop.
func (i *Init) Proc(name string) string { return i.process.Proc(name) }

// Configure sends init its set-up, and returns while init works on it.
func (i *Init) Configure(setup Setup, files []*os.File) error { return i.send(setup, files...) }

// Ready waits until init has built the root and given up its privileges. A bad
// mount target is a *rootplan.TargetError.
func (i *Init) Ready(ctx context.Context) error {
	if err := i.awaitReply(ctx); err != nil {
		return err
	}
	go func() { i.Kill(i.receive()) }()
	return nil
}

// Prepare has init build a rootfs.Base, and waits for that. The root that
// Configure then asks for must fit it.
func (i *Init) Prepare(ctx context.Context, hostname, resolver string) error {
	if err := i.send(Setup{Ahead: true, Root: rootplan.Plan{Hostname: hostname, Resolver: resolver}}); err != nil {
		return err
	}
	return i.awaitReply(ctx)
}

// Alive reports whether init has yet to end.
func (i *Init) Alive() bool { return i.process.Alive() }

func (i *Init) awaitReply(ctx context.Context) error {
	defer context.AfterFunc(ctx, func() { i.Kill(context.Cause(ctx)) })()
	var reply setupReply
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
	i.witness = reply.Witness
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
		var r report
		if _, err := i.process.Conn.Recv(&r); err != nil {
			return err
		}
		if !i.ledger.admit(r) {
			return fmt.Errorf("%w: init sent a report that answers no request", ipc.ErrProtocol)
		}
	}
}

func (i *Init) ask(r request, files ...*os.File) error {
	r.IDs = i.ledger.takeSettled()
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

// Spawn asks init to start program on stdio, under an id that no other command
// has had. The descriptors stay the caller's to close.
func (i *Init) Spawn(id uint64, program Program, stdio [3]*os.File, place Place) (*Command, error) {
	files := append(append(stdio[:], place.Dir), place.Tasks...)
	if program.Deadline != 0 {
		files = append(files, place.KillSwitch)
	}
	return i.ledger.expect(i, id), i.ask(request{Kind: askStart, ID: id, Program: program}, files...)
}

// Discard has init read outputs to their end. They stay the caller's to close.
func (i *Init) Discard(outputs []*os.File) error { return i.ask(request{Kind: askDiscard}, outputs...) }
