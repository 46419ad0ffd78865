package cli

import (
	"errors"
	"fmt"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
	"golang.org/x/term"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// backgroundPoll is how often a job in the background looks whether it has been
// brought forward: a shell sends no signal to a job that was not stopped.
const backgroundPoll = 100 * time.Millisecond

// console is supctl's stdin, and the terminal behind it if there is one.
type console struct {
	stdin *os.File
	// fd is stdin's descriptor if that is a terminal, and -1 otherwise.
	fd int

	// A prompt holds both, so that its answer does not go to the command and
	// the command's output does not run over it.
	keyboard, screen sync.Mutex

	mu      sync.Mutex
	wantRaw bool
	// saved is the state to go back to. It is set only while the terminal is raw.
	saved *term.State
}

func newConsole(stdin *os.File) *console {
	return &console{stdin: stdin, fd: terminalFD(stdin)}
}

// terminalFD returns the descriptor of a stream that is a terminal, or -1.
func terminalFD(stream any) int {
	if file, ok := stream.(*os.File); ok && file != nil && term.IsTerminal(int(file.Fd())) {
		return int(file.Fd())
	}
	return -1
}

// terminalSize returns the size of the user's terminal, or zero for the default.
func (a *app) terminalSize() *cordonv1.TerminalSize {
	for _, stream := range []any{a.stdout, a.stdin, a.stderr} {
		if size, err := unix.IoctlGetWinsize(terminalFD(stream), unix.TIOCGWINSZ); err == nil {
			return &cordonv1.TerminalSize{Columns: uint32(size.Col), Rows: uint32(size.Row)}
		}
	}
	return &cordonv1.TerminalSize{}
}

// makeRaw sends every key to the command, whose own terminal interprets them.
func (c *console) makeRaw() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.wantRaw = c.fd >= 0
	return c.enterRaw()
}

func (c *console) enterRaw() error {
	if !c.wantRaw {
		return nil
	}
	state, err := term.MakeRaw(c.fd)
	if err != nil {
		return fmt.Errorf("put the terminal in raw mode: %w", err)
	}
	if c.saved == nil {
		c.saved = state
	}
	return nil
}

func (c *console) leaveRaw() {
	if c.saved != nil {
		// This fails only for a terminal that has gone.
		_ = term.Restore(c.fd, c.saved)
		c.saved = nil
	}
}

// restore puts the terminal back for good.
func (c *console) restore() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.wantRaw = false
	c.leaveRaw()
}

// restoreOnPanic is deferred by goroutines, whose panics run no other's defers.
func (c *console) restoreOnPanic() {
	if p := recover(); p != nil {
		c.restore()
		panic(p)
	}
}

// suspend puts the terminal back until resume.
func (c *console) suspend() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.leaveRaw()
}

func (c *console) resume() {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Without raw mode the command still works, a line at a time.
	_ = c.enterRaw()
}

func (c *console) isRaw() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.saved != nil
}

// newline is what ends a line on the terminal in its present mode.
func (c *console) newline() string { return choose(c.isRaw(), "\r\n", "\n") }

// input returns the command's stdin.
func (c *console) input() io.Reader { return consoleInput{c} }

type consoleInput struct{ *console }

func (c consoleInput) Read(p []byte) (int, error) {
	defer c.restoreOnPanic()
	if c.fd < 0 {
		n, err := c.stdin.Read(p)
		// nohup leaves a stdin that is open only for writing.
		if errors.Is(err, unix.EBADF) {
			err = io.EOF
		}
		return n, err
	}
	for {
		// Waiting happens outside the lock, so that a prompt can take the keyboard.
		readable(c.fd, -1)
		n, err := c.readKeys(p)
		switch {
		case errors.Is(err, unix.EIO) && inBackground(c.fd):
			time.Sleep(backgroundPoll)
		case errors.Is(err, unix.EIO):
			return 0, io.EOF
		case n > 0 || err != nil:
			return n, err
		}
	}
}

func (c *console) readKeys(p []byte) (int, error) {
	c.keyboard.Lock()
	defer c.keyboard.Unlock()
	if !readable(c.fd, 0) {
		return 0, nil
	}
	return c.stdin.Read(p)
}

// readable waits up to the given milliseconds, or for ever if they are
// negative, until a read of fd would not block.
func readable(fd, milliseconds int) bool {
	n, err := unix.Poll([]unix.PollFd{{Fd: int32(fd), Events: unix.POLLIN}}, milliseconds)
	return err == nil && n > 0
}

func inBackground(fd int) bool {
	foreground, err := unix.IoctlGetInt(fd, unix.TIOCGPGRP)
	return err == nil && foreground != unix.Getpgrp()
}

// output returns w as a stream for the command.
func (c *console) output(w io.Writer) io.Writer {
	if terminalFD(w) >= 0 {
		w = consoleOutput{c, w}
	}
	return markingWriter{w}
}

type consoleOutput struct {
	*console
	w io.Writer
}

func (c consoleOutput) Write(p []byte) (int, error) {
	defer c.restoreOnPanic()
	c.screen.Lock()
	defer c.screen.Unlock()
	return c.w.Write(p)
}
