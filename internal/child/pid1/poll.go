package pid1

import (
	"encoding/binary"
	"errors"
	"os"
	"os/signal"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/initmsg"
	"github.com/cordon/cordon/internal/process/ipc"
)

// The main thread starts, reaps and reports a command by itself, from one poll loop:
// handing each event to a goroutine would cost more than a short command does. SIGCHLD
// usually interrupts the poll. A reaper goroutine catches the exits that come just before it.

// reaperAfter is how long after the first command the reaper starts. The reaper costs three
// threads, and the delay spares them in a sandbox that runs one short command.
const reaperAfter = 10 * time.Millisecond

// awaitRequest reaps children and sends reports until a request can be read.
func (js *jobs) awaitRequest(conn *ipc.Conn) error {
	const supervisor, wakeFD, firstChild = 0, 1, 2
	for {
		if js.reap() {
			js.wake()
		}
		js.mu.Lock()
		polled := append(js.polled[:0], pollFor(conn.Descriptor()), pollFor(js.wakeFD))
		if len(js.outbox) > 0 {
			polled[supervisor].Events |= unix.POLLOUT
		}
		js.mu.Unlock()
		for _, j := range js.starting {
			polled = append(polled, pollFor(j.child.failures))
		}
		js.polled = polled
		if err := poll(polled, js.pollTimeout()); err != nil {
			return err
		}
		js.reportStarts(polled[firstChild:])
		if polled[wakeFD].Revents != 0 {
			_, _ = unix.Read(js.wakeFD, make([]byte, 8)) // It is ready, and only this reads it.
		}
		if polled[supervisor].Revents&unix.POLLOUT != 0 {
			js.sendOne(conn)
		}
		if polled[supervisor].Revents&^unix.POLLOUT != 0 {
			// Start the reaper now: if the supervisor dies in mid-message, the read blocks this
			// thread until the next supervisor connects.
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

// poll waits for an event, the timeout or a signal.
func poll(polled []unix.PollFd, timeout *unix.Timespec) error {
	if _, err := unix.Ppoll(polled, timeout, nil); !errors.Is(err, unix.EINTR) {
		return os.NewSyscallError("ppoll", err)
	}
	return nil
}

// pollTimeout returns how long the next poll may last, or nil for no limit. It starts the reaper
// if that is due.
func (js *jobs) pollTimeout() *unix.Timespec {
	if js.reaperDue == 0 {
		return nil
	}
	if left := js.reaperDue.Sub(initmsg.Now()); left > 0 {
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
		// The first round reaps any child that ended before Notify.
		for ; ; <-children {
			if js.reap() {
				js.wake()
			}
		}
	}()
}

// wake makes the main thread's poll return.
func (js *jobs) wake() {
	_, _ = unix.Write(js.wakeFD, binary.NativeEndian.AppendUint64(nil, 1)) // The eventfd's counter cannot overflow.
}

// reportStarts reports each starting child whose pipe is ready, and which has therefore reached
// its exec or failed.
func (js *jobs) reportStarts(pipes []unix.PollFd) {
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

// sendOne sends the oldest report. It does not block, since a socket that polls as writable has
// room for any report.
func (js *jobs) sendOne(conn *ipc.Conn) {
	js.mu.Lock()
	next := js.outbox[0]
	js.outbox = js.outbox[1:]
	js.mu.Unlock()
	if next.Kind == initmsg.ReportExited {
		js.beforeExit()
	}
	// It fails only once nobody holds the other end, which ends serve too.
	_ = conn.Send(&next)
}
