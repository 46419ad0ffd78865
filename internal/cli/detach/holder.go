package detach

import (
	"context"
	"crypto/rand"
	"errors"
	"fmt"
	"net"
	"os"
	"os/exec"
	"sync"
	"sync/atomic"
	"syscall"
	"time"

	"github.com/creack/pty"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cli/cmdline"
	"github.com/cordon/cordon/internal/cli/terminal"
	"github.com/cordon/cordon/internal/cli/terminal/escape"
)

const (
	// maxSaid bounds the closing messages that are kept for a run that ends detached.
	maxSaid = 64 << 10
	// takeoverTimeout is how long a terminal that is being replaced has to take its last output.
	takeoverTimeout = time.Second
)

// A holder keeps the pseudo-terminal of one run. Its goroutines end with the process.
type holder struct {
	master *os.File
	runner *exec.Cmd
	// toRunner is the link to the runner, and runnerGone is closed at its end.
	toRunner   *link
	runnerGone chan struct{}
	// said is set before runnerGone is closed.
	said string
	// info and attached can be read while a terminal that takes no output holds mu.
	info     atomic.Pointer[Info]
	attached atomic.Pointer[link]

	// mu keeps the output in order with the changes of terminal, and guards what follows.
	mu        sync.Mutex
	recorder  escape.Recorder
	size      unix.Winsize
	suspended bool
}

// Hold makes this process a run's holder if it was started as one, and then returns when the run has ended.
func Hold(ctx context.Context) (held bool, err error) {
	first, err := inherited(holderRole)
	if first == nil {
		return err != nil, err
	}
	h := &holder{runnerGone: make(chan struct{})}
	h.recorder.Query = h.answerQuery
	h.attached.Store(first)
	if err := h.start(ctx, first); err != nil {
		first.send(message{Data: fmt.Appendf(nil, "supctl: cannot make a terminal for the run: %v\r\n", err), Exit: new(cmdline.ExitFailure)})
		return true, err
	}
	go h.serveTerminal(first)
	go h.serveRunner()
	return true, h.finish(h.copyOutput())
}

// start listens for terminals, and starts the runner on a terminal like the first.
func (h *holder) start(ctx context.Context, first *link) error {
	m, err := first.receive()
	if err != nil {
		return err
	}
	h.info.Store(m.Info)
	listener, err := new(net.ListenConfig).Listen(ctx, "unix", socketPrefix()+rand.Text())
	if err != nil {
		return err
	}
	master, tty, err := pty.Open()
	if err != nil {
		return err
	}
	defer tty.Close()
	h.master, h.size = master, *m.Size
	// No shell could continue a runner that Ctrl-Z had stopped.
	m.Modes.Cc[unix.VSUSP] = 0
	if err := errors.Join(unix.IoctlSetTermios(int(tty.Fd()), unix.TCSETS, m.Modes), h.setSize(h.size)); err != nil {
		return err
	}
	h.runner = again()
	h.runner.Stdin, h.runner.Stdout, h.runner.Stderr = tty, tty, os.Stdout
	// The holder's stdout is the user's stderr. If that is the terminal, the runner has its own.
	if terminal.Is(os.Stdout) {
		h.runner.Stderr = tty
	}
	h.runner.SysProcAttr = &syscall.SysProcAttr{Setsid: true, Setctty: true}
	if h.toRunner, err = start(h.runner, runnerRole); err != nil {
		return err
	}
	go h.accept(listener)
	return unix.Dup3(unix.Stdin, unix.Stdout, 0)
}

func (h *holder) accept(listener net.Listener) {
	for {
		conn, err := listener.Accept()
		switch {
		case err != nil:
			time.Sleep(time.Second) // The process or the machine is out of descriptors.
		case !isOwn(conn):
			_ = conn.Close()
		default:
			l, info := newLink(conn), *h.info.Load()
			info.Attached = h.attached.Load() != nil
			l.send(message{Info: &info})
			go h.serveTerminal(l)
		}
	}
}

// serveTerminal carries out the messages of one connection, until it ends.
func (h *holder) serveTerminal(l *link) {
	defer l.Close()
	for m, err := l.receive(); err == nil; m, err = l.receive() {
		switch {
		case m.Attach && m.Size != nil:
			h.attach(l, *m.Size)
		case h.attached.Load() != l:
		case m.Size != nil:
			h.resize(*m.Size)
		case m.Signal != 0:
			_ = h.runner.Process.Signal(syscall.Signal(m.Signal)) // It may have ended.
		default:
			_, _ = h.master.Write(m.Data) // It fails once the runner has ended.
		}
	}
	if h.attached.CompareAndSwap(l, nil) {
		h.mu.Lock()
		defer h.mu.Unlock()
		h.resume()
		// There is no work to keep before the command has started.
		if h.info.Load().Sandbox == "" {
			_ = h.runner.Process.Signal(unix.SIGHUP)
		}
	}
}

// attach makes l the run's terminal, in place of any other, and draws the screen on it.
func (h *holder) attach(l *link, size unix.Winsize) {
	// The other terminal may be on a dead connection, with a write to it holding mu.
	if other := h.attached.Load(); other != nil && other != l {
		_ = other.SetWriteDeadline(time.Now().Add(takeoverTimeout))
	}
	h.resize(size)
	h.mu.Lock()
	defer h.mu.Unlock()
	if other := h.attached.Swap(l); other != nil && other != l {
		other.send(message{Detach: "another terminal has attached", Info: h.info.Load()})
		// If it is suspended, it must not take the run back when it continues.
		_ = other.Close()
	}
	l.send(message{Data: []byte(h.recorder.Redraw(int(size.Row)))})
	h.resume()
	if !h.recorder.Exact() {
		h.toRunner.send(message{Repaint: true})
	}
}

func (h *holder) resize(size unix.Winsize) {
	h.mu.Lock()
	defer h.mu.Unlock()
	if size != h.size {
		h.size = size
		h.recorder.Resized()
		_ = h.setSize(size) // It fails only for a descriptor that is no terminal.
	}
}

func (h *holder) setSize(size unix.Winsize) error {
	return unix.IoctlSetWinsize(int(h.master.Fd()), unix.TIOCSWINSZ, &size)
}

// resume ends a suspension, if there is one. The caller holds mu.
func (h *holder) resume() {
	if h.suspended {
		h.suspended = false
		h.toRunner.send(message{Suspend: true})
	}
}

// shownOn returns the terminal that shows the output now, or nil. The caller holds mu.
func (h *holder) shownOn() *link {
	if h.suspended {
		return nil
	}
	return h.attached.Load()
}

func (h *holder) serveRunner() {
	defer close(h.runnerGone)
	for m, err := h.toRunner.receive(); err == nil; m, err = h.toRunner.receive() {
		switch {
		case m.Sandbox != "":
			info := *h.info.Load()
			info.Sandbox = m.Sandbox
			h.info.Store(&info)
		case m.Said != "":
			h.said += m.Said[:min(len(m.Said), maxSaid-len(h.said))]
		default:
			h.leave(m)
		}
	}
}

// leave passes a Detach or a Suspend on to the terminal, which gets no output after it.
func (h *holder) leave(m message) {
	h.mu.Lock()
	defer h.mu.Unlock()
	m.Info, h.suspended = h.info.Load(), m.Suspend
	l := h.attached.Load()
	if l == nil {
		h.resume()
		return
	}
	if !m.Suspend {
		h.attached.Store(nil)
	}
	l.send(m)
}

// answerQuery stands in for a terminal while there is none, for the two queries that programs wait on.
func (h *holder) answerQuery(query string) {
	reply := map[string]string{"\x1b[c": "\x1b[?62c", "\x1b[0c": "\x1b[?62c", "\x1b[6n": fmt.Sprintf("\x1b[%d;1R", h.size.Row)}[query]
	// A program that asks and never reads must not block the holder.
	writable := []unix.PollFd{{Fd: int32(h.master.Fd()), Events: unix.POLLOUT}} //nolint:gosec // A descriptor is a C int.
	if reply == "" || h.shownOn() != nil {
		return
	}
	if n, _ := unix.Poll(writable, 0); n > 0 {
		_, _ = h.master.WriteString(reply)
	}
}

// copyOutput records the runner's output and passes it on, and returns the runner's exit code.
func (h *holder) copyOutput() int {
	// The terminal has no end while a program that the runner started has it open, so wait for the runner too.
	const checkRunner = 1000
	polled := []unix.PollFd{{Fd: int32(h.master.Fd()), Events: unix.POLLIN}} //nolint:gosec // A descriptor is a C int.
	for data := make([]byte, 32<<10); ; {
		if n, err := unix.Poll(polled, checkRunner); err != nil || n == 0 && !isClosed(h.runnerGone) {
			continue
		} else if n == 0 {
			break
		}
		n, err := h.master.Read(data)
		if err != nil {
			break
		}
		h.mu.Lock()
		h.recorder.Record(data[:n])
		if l := h.shownOn(); l != nil {
			l.send(message{Data: data[:n]})
		}
		h.mu.Unlock()
	}
	_ = h.runner.Wait() // The state has the outcome.
	if status := h.runner.ProcessState.Sys().(syscall.WaitStatus); status.Signaled() {
		return cmdline.ExitSignalBase + int(status.Signal())
	}
	return h.runner.ProcessState.ExitCode()
}

func isClosed(c <-chan struct{}) bool {
	select {
	case <-c:
		return true
	default:
		return false
	}
}

// finish tells the terminal how the run has ended. With no terminal, it keeps that for the user's return.
func (h *holder) finish(code int) error {
	<-h.runnerGone
	// The lock is kept, so that no terminal attaches from here on.
	h.mu.Lock()
	var err error
	if info := *h.info.Load(); h.shownOn() == nil && info.Sandbox != "" {
		err = Ended{Info: info, Time: time.Now(), ExitCode: code, Said: h.said}.save()
	}
	if l := h.attached.Load(); l != nil {
		l.send(message{Exit: &code})
	}
	return err
}
