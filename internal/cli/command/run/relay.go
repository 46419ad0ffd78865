package run

import (
	"context"
	"os"
	"os/signal"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"golang.org/x/sys/unix"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/terminal"
)

const (
	// startGrace is how long a signal waits for a command that has been asked
	// for, and so may already be running with a handler in place.
	startGrace = time.Second
	// signalTimeout is how long a signal may take to deliver, or the output of
	// a command that it ended may take to drain, before supctl leaves without it.
	signalTimeout = 3 * time.Second
	// repaintTime is how long a command is given another size, so that it notices and draws
	// its screen again.
	repaintTime = 200 * time.Millisecond
)

// recipient is the running command to which the relay sends signals and resizes.
type recipient struct {
	// signal is nil if signals are meant for supctl and not for the command.
	signal func(syscall.Signal) error
	wait   func(context.Context) (*cordonv1.Result, error)
	// resize sets the size of the command's terminal, and size returns that of the user's. Both
	// are nil without a terminal.
	resize func(*cordonv1.TerminalSize) error
	size   func() *cordonv1.TerminalSize
}

// relay passes supctl's signals on to a command. With no command to take it, a
// fatal signal cancels the job instead, as it would have ended a local process.
type relay struct {
	ctx     context.Context
	cancel  context.CancelCauseFunc
	console *terminal.Console

	signals, resizes  chan os.Signal
	handlersSet       chan struct{}
	expected, repaint atomic.Bool
	ready             chan struct{}
	to                recipient // set before ready is closed
	watchOnce         sync.Once
	workers           sync.WaitGroup
}

func startRelay(ctx context.Context, cancel context.CancelCauseFunc, console *terminal.Console) *relay {
	r := &relay{
		ctx: ctx, cancel: cancel, console: console, ready: make(chan struct{}), handlersSet: make(chan struct{}),
		signals: make(chan os.Signal, 16), resizes: make(chan os.Signal, 1),
	}
	// Catching signals starts three threads, which need not hold up a launch.
	r.workers.Go(func() {
		defer close(r.handlersSet)
		signal.Notify(r.signals, append(terminal.FatalSignals(), unix.SIGTSTP, unix.SIGCONT)...)
		signal.Notify(r.resizes, unix.SIGWINCH)
		// A closed stdout must be an error, which the command is told of. A read of
		// the terminal from the background must be one too, and not stop supctl.
		signal.Ignore(unix.SIGPIPE, unix.SIGTTIN)
	})
	r.workers.Go(r.relaySignals)
	r.workers.Go(r.relayResizes)
	return r
}

// awaitHandlers returns once the signal handlers are installed. Until then a signal may
// end supctl at once, so call it before doing anything that needs cleaning up.
func (r *relay) awaitHandlers() { <-r.handlersSet }

// expect records that the command is about to be started, so that a signal waits for it.
func (r *relay) expect() { r.expected.Store(true) }

// deliverTo records that the command has started, and where its signals go.
func (r *relay) deliverTo(to recipient) {
	r.to = to
	close(r.ready)
}

// resizeSoon sends the terminal's size, which may have changed unannounced.
func (r *relay) resizeSoon() {
	select {
	case r.resizes <- unix.SIGWINCH:
	default:
	}
}

// repaintSoon makes the command draw its screen again, by changing its size for a moment.
func (r *relay) repaintSoon() {
	r.repaint.Store(true)
	r.resizeSoon()
}

// stop waits for the relay's goroutines, once its context has ended. The handlers stay
// installed, so that a late signal cannot replace supctl's exit code.
func (r *relay) stop() { r.workers.Wait() }

func (r *relay) relaySignals() {
	defer r.console.RestoreOnPanic()
	for {
		select {
		case <-r.ctx.Done():
			return
		case s := <-r.signals:
			r.handle(s.(syscall.Signal))
		}
	}
}

// relayResizes sends the terminal's size to the command at each change. It has its own
// goroutine, because a resize waits behind unread input.
func (r *relay) relayResizes() {
	defer r.console.RestoreOnPanic()
	select {
	case <-r.ctx.Done():
		return
	case <-r.ready:
	}
	for r.to.resize != nil {
		select {
		case <-r.ctx.Done():
			return
		case <-r.resizes:
			// If the stream has failed, the job hears of it from Wait.
			if size := r.to.size(); r.repaint.Swap(false) && size.GetColumns() > 1 {
				size.Columns--
				_ = r.to.resize(size)
				time.Sleep(repaintTime)
			}
			_ = r.to.resize(r.to.size())
		}
	}
}

func (r *relay) handle(s syscall.Signal) {
	switch s {
	case unix.SIGTSTP:
		// The command leads a session of its own, where SIGTSTP would be discarded.
		r.send(unix.SIGSTOP)
		r.console.Suspend()
		_ = unix.Kill(os.Getpid(), unix.SIGSTOP)
	case unix.SIGCONT:
		r.console.Resume()
		r.send(unix.SIGCONT)
		r.resizeSoon()
	default:
		giveUp := time.AfterFunc(signalTimeout, func() { r.cancel(interrupted(s)) })
		defer giveUp.Stop()
		if !r.send(s) {
			r.cancel(interrupted(s))
			return
		}
		r.watchOnce.Do(func() { r.workers.Go(r.cancelIfOutputStalls) })
	}
}

// send sends a signal to the command, and reports whether it was delivered.
func (r *relay) send(s syscall.Signal) bool {
	if !r.expected.Load() {
		return false
	}
	select {
	case <-r.ready:
		return r.to.signal != nil && r.to.signal(s) == nil
	case <-time.After(startGrace):
		return false
	}
}

// cancelIfOutputStalls cancels the job if a signal has ended the command and the rest of
// its output is not read in time.
func (r *relay) cancelIfOutputStalls() {
	result, err := r.to.wait(r.ctx)
	if err != nil || result.GetOutcome() != cordonv1.Outcome_OUTCOME_SIGNALED {
		return
	}
	select {
	case <-r.ctx.Done():
	case <-time.After(signalTimeout):
		r.cancel(interrupted(result.GetSignal()))
	}
}
