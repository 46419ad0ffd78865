package pid1

import (
	"encoding/binary"
	"errors"
	"os"
	"os/signal"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/process/ipc"
)

// The main thread does a command's whole round by itself, in one poll: handing
// each event to a goroutine would cost more than the command does. A child's exit
// interrupts that poll as a rule. The reaper catches those that come just too early.

// reaperAfter is how long after the first command the reaper starts. It takes three
// threads, which a sandbox for one short command never pays for.
const reaperAfter = 10 * time.Millisecond

// awaitRequest reaps and reports until the supervisor has something to say.
func (js *jobs) awaitRequest(conn *ipc.Conn) error {
	const supervisor, bell, listener, firstChild = 0, 1, 2, 3
	for {
		if js.reap() {
			js.ring()
		}
		js.mu.Lock()
		polled := append(js.polled[:0], pollFor(conn.Descriptor()), pollFor(js.bell), pollFor(js.listener))
		if len(js.outbox) > 0 {
			polled[supervisor].Events |= unix.POLLOUT
		}
		js.mu.Unlock()
		for _, j := range js.starting {
			polled = append(polled, pollFor(j.child.failures))
		}
		js.polled = polled
		if err := poll(polled, js.patience()); err != nil {
			return err
		}
		js.settle(polled[firstChild:])
		if polled[listener].Revents&unix.POLLIN != 0 {
			js.refuseOne()
		}
		if polled[bell].Revents != 0 {
			_, _ = unix.Read(js.bell, make([]byte, 8)) // It is ready, and only this reads it.
		}
		if polled[supervisor].Revents&unix.POLLOUT != 0 {
			js.sendOne(conn)
		}
		if polled[supervisor].Revents&^unix.POLLOUT != 0 {
			// Half a message can hold this thread until the next supervisor comes.
			if js.reaperDue != 0 {
				js.startReaper()
			}
			return nil
		}
	}
}

func pollFor(fd int) unix.PollFd {
	return unix.PollFd{Fd: int32(fd), Events: unix.POLLIN} //nolint:gosec // A descriptor is a C int.
}

// poll also returns when a signal comes.
func poll(polled []unix.PollFd, timeout *unix.Timespec) error {
	if _, err := unix.Ppoll(polled, timeout, nil); !errors.Is(err, unix.EINTR) {
		return os.NewSyscallError("ppoll", err)
	}
	return nil
}

// patience is how long a poll may last, or nil for ever. It starts a reaper that is due.
func (js *jobs) patience() *unix.Timespec {
	if js.reaperDue == 0 {
		return nil
	}
	if left := js.reaperDue.Sub(Now()); left > 0 {
		return new(unix.NsecToTimespec(left.Nanoseconds()))
	}
	js.startReaper()
	return nil
}

func (js *jobs) startReaper() {
	js.reaperDue, js.hasReaper = 0, true
	children := make(chan os.Signal, 1)
	signal.Notify(children, unix.SIGCHLD)
	go func() {
		// It begins with any child that has ended unheard.
		for ; ; <-children {
			if js.reap() {
				js.ring()
			}
		}
	}()
}

// ring makes the main thread's poll return.
func (js *jobs) ring() {
	_, _ = unix.Write(js.bell, binary.NativeEndian.AppendUint64(nil, 1)) // It cannot fill up.
}

// settle reports the children whose pipes say that they have reached their exec, or will not.
func (js *jobs) settle(pipes []unix.PollFd) {
	waiting := js.starting[:0]
	for i, j := range js.starting {
		if pipes[i].Revents == 0 {
			waiting = append(waiting, j)
			continue
		}
		failure := j.child.awaitExec()
		js.mu.Lock()
		j.child = nil
		js.started(j, failure)
		js.mu.Unlock()
	}
	clear(js.starting[len(waiting):])
	js.starting = waiting
}

// sendOne does not wait, since a socket that polls as writable has room for any report.
func (js *jobs) sendOne(conn *ipc.Conn) {
	js.mu.Lock()
	next := js.outbox[0]
	js.outbox = js.outbox[1:]
	js.mu.Unlock()
	if next.Kind == saidExited {
		js.beforeExit()
	}
	// It fails only once nobody holds the other end, which ends serve too.
	_ = conn.Send(&next)
}
