package cli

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
)

const (
	// startGrace is how long a signal waits for a command that has been asked
	// for, and so may already be running with a handler in place.
	startGrace = time.Second
	// signalPatience is how long a signal may take to deliver, or the output of
	// a command that it ended may take to drain, before supctl leaves without it.
	signalPatience = 3 * time.Second
)

// fatalSignals end a process that does not handle them, and are sent on purpose.
// SIGHUP is left out under nohup.
func fatalSignals() []os.Signal {
	signals := []os.Signal{unix.SIGINT, unix.SIGTERM, unix.SIGQUIT, unix.SIGUSR1, unix.SIGUSR2, unix.SIGALRM, unix.SIGABRT}
	if !signal.Ignored(unix.SIGHUP) {
		signals = append(signals, unix.SIGHUP)
	}
	return signals
}

// recipient is a running command, as far as the relay needs one.
type recipient struct {
	// signal is nil if signals are meant for supctl and not for the command.
	signal func(syscall.Signal) error
	wait   func(context.Context) (*cordonv1.Result, error)
	// resize is nil without a terminal.
	resize func() error
}

// relay passes supctl's signals on to a command. With no command to take it, a
// fatal signal cancels the job instead, as it would have ended a local process.
type relay struct {
	ctx     context.Context
	cancel  context.CancelCauseFunc
	console *console

	signals, resizes chan os.Signal
	catching         chan struct{}
	expected         atomic.Bool
	ready            chan struct{}
	to               recipient // set before ready is closed
	watchOnce        sync.Once
	workers          sync.WaitGroup
}

func startRelay(ctx context.Context, cancel context.CancelCauseFunc, console *console) *relay {
	r := &relay{
		ctx: ctx, cancel: cancel, console: console, ready: make(chan struct{}), catching: make(chan struct{}),
		signals: make(chan os.Signal, 16), resizes: make(chan os.Signal, 1),
	}
	// Catching signals starts three threads, which need not hold up a launch.
	r.workers.Go(func() {
		defer close(r.catching)
		signal.Notify(r.signals, append(fatalSignals(), unix.SIGTSTP, unix.SIGCONT)...)
		signal.Notify(r.resizes, unix.SIGWINCH)
		// A closed stdout must be an error, which the command is told of. A read of
		// the terminal from the background must be one too, and not stop supctl.
		signal.Ignore(unix.SIGPIPE, unix.SIGTTIN)
	})
	r.workers.Go(r.relaySignals)
	r.workers.Go(r.relayResizes)
	return r
}

// awaitCatching comes before anything that supctl would have to undo. Until it
// returns, a signal may still end supctl at once.
func (r *relay) awaitCatching() { <-r.catching }

// expect says that the command is about to be asked for.
func (r *relay) expect() { r.expected.Store(true) }

// deliverTo says that the command runs.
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

// stop follows the end of the relay's context. The signals stay caught, since
// supctl is about to exit and one more must not replace its exit code.
func (r *relay) stop() { r.workers.Wait() }

func (r *relay) relaySignals() {
	defer r.console.restoreOnPanic()
	for {
		select {
		case <-r.ctx.Done():
			return
		case s := <-r.signals:
			r.handle(s.(syscall.Signal))
		}
	}
}

// relayResizes has its own goroutine because a resize waits behind unread input.
func (r *relay) relayResizes() {
	defer r.console.restoreOnPanic()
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
			_ = r.to.resize()
		}
	}
}

func (r *relay) handle(s syscall.Signal) {
	switch s {
	case unix.SIGTSTP:
		// The command leads a session of its own, where SIGTSTP would be discarded.
		r.send(unix.SIGSTOP)
		r.console.suspend()
		_ = unix.Kill(os.Getpid(), unix.SIGSTOP)
	case unix.SIGCONT:
		r.console.resume()
		r.send(unix.SIGCONT)
		r.resizeSoon()
	default:
		giveUp := time.AfterFunc(signalPatience, func() { r.cancel(interrupted(s)) })
		defer giveUp.Stop()
		if !r.send(s) {
			r.cancel(interrupted(s))
			return
		}
		r.watchOnce.Do(func() { r.workers.Go(r.watchForDeath) })
	}
}

// send reports whether a command got the signal.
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

// watchForDeath ends the job if a signal has ended the command but nobody reads
// the rest of its output.
func (r *relay) watchForDeath() {
	result, err := r.to.wait(r.ctx)
	if err != nil || result.GetOutcome() != cordonv1.Outcome_OUTCOME_SIGNALED {
		return
	}
	select {
	case <-r.ctx.Done():
	case <-time.After(signalPatience):
		r.cancel(interrupted(result.GetSignal()))
	}
}
