// Package terminal manages the user's terminal for supctl: raw mode, sharing it between a
// command and a prompt, and full-screen views. It runs with the user's rights.
package terminal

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
	"github.com/cordon/cordon/internal/cli/output"
)

// Console is supctl's stdin, and the terminal behind it if there is one.
type Console struct {
	stdin *os.File
	// fd is stdin's descriptor if that is a terminal, and -1 otherwise.
	fd int

	// keyboard is held during each read of the terminal, and screen during each write.
	keyboard, screen sync.Mutex

	mu      sync.Mutex
	wantRaw bool
	// saved is the state to go back to. It is set only while the terminal is raw.
	saved *term.State
}

// backgroundPoll is how often a job in the background looks whether it has been
// brought forward: a shell sends no signal to a job that was not stopped.
const backgroundPoll = 100 * time.Millisecond

// NewConsole returns the console that reads from stdin.
func NewConsole(stdin *os.File) *Console {
	return &Console{stdin: stdin, fd: terminalFD(stdin)}
}

// terminalFD returns the descriptor of a stream that is a terminal, or -1.
func terminalFD(stream any) int {
	if file, ok := stream.(*os.File); ok && file != nil && term.IsTerminal(int(file.Fd())) {
		return int(file.Fd())
	}
	return -1
}

// Size returns the size of the first of the streams that is a terminal, or zero if none
// is.
func Size(streams ...any) *cordonv1.TerminalSize {
	for _, stream := range streams {
		if size, err := unix.IoctlGetWinsize(terminalFD(stream), unix.TIOCGWINSZ); err == nil {
			return &cordonv1.TerminalSize{Columns: uint32(size.Col), Rows: uint32(size.Row), WidthPixels: uint32(size.Xpixel), HeightPixels: uint32(size.Ypixel)}
		}
	}
	return &cordonv1.TerminalSize{}
}

// MakeRaw puts the terminal in raw mode, if stdin is one, so that every key goes to the
// command.
func (c *Console) MakeRaw() error {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.wantRaw = c.fd >= 0
	return c.enterRaw()
}

// enterRaw applies raw mode if MakeRaw has asked for it. The caller holds mu.
func (c *Console) enterRaw() error {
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

// leaveRaw restores the saved mode, if there is one. The caller holds mu.
func (c *Console) leaveRaw() {
	if c.saved != nil {
		// This fails only for a terminal that has gone.
		_ = term.Restore(c.fd, c.saved)
		c.saved = nil
	}
}

// Restore leaves raw mode for good.
func (c *Console) Restore() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.wantRaw = false
	c.leaveRaw()
}

// RestoreOnPanic leaves raw mode if its goroutine is panicking. Each goroutine must defer
// it, since a panic runs only that goroutine's deferred calls.
func (c *Console) RestoreOnPanic() {
	if p := recover(); p != nil {
		c.Restore()
		panic(p)
	}
}

// Suspend leaves raw mode until Resume, while supctl is stopped.
func (c *Console) Suspend() {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.leaveRaw()
}

// Resume undoes Suspend.
func (c *Console) Resume() {
	c.mu.Lock()
	defer c.mu.Unlock()
	// Without raw mode the command still works, a line at a time.
	_ = c.enterRaw()
}

// IsRaw reports whether the terminal is in raw mode now.
func (c *Console) IsRaw() bool {
	c.mu.Lock()
	defer c.mu.Unlock()
	return c.saved != nil
}

// Newline is what ends a line on the terminal in its present mode.
func (c *Console) Newline() string { return output.Choose(c.IsRaw(), "\r\n", "\n") }

// Input returns the reader for the command's stdin. On a terminal it waits during a
// prompt, and while supctl is in the background.
func (c *Console) Input() io.Reader { return consoleInput{c} }

type consoleInput struct{ *Console }

func (c consoleInput) Read(p []byte) (int, error) {
	defer c.RestoreOnPanic()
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

// HasInput waits up to limit until a read of the terminal would not block.
func (c *Console) HasInput(limit time.Duration) bool {
	return readable(c.fd, int(limit.Milliseconds())+1)
}

func (c *Console) readKeys(p []byte) (int, error) {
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

// InBackground reports whether a stream is a terminal on which another job is in the foreground.
func InBackground(stream any) bool { return inBackground(terminalFD(stream)) }

func inBackground(fd int) bool {
	foreground, err := unix.IoctlGetInt(fd, unix.TIOCGPGRP)
	return err == nil && foreground != unix.Getpgrp()
}

// Output returns w as a writer for the command's output. On a terminal it waits during a
// prompt.
func (c *Console) Output(w io.Writer) io.Writer {
	if terminalFD(w) >= 0 {
		return consoleOutput{c, w}
	}
	return w
}

type consoleOutput struct {
	*Console
	w io.Writer
}

func (c consoleOutput) Write(p []byte) (int, error) {
	defer c.RestoreOnPanic()
	c.screen.Lock()
	defer c.screen.Unlock()
	return c.w.Write(p)
}

// IsTerminal reports whether stdin is a terminal.
func (c *Console) IsTerminal() bool { return c.fd >= 0 }

// Reserve stops the command's input and output until release is called, so that a
// prompt's answer does not reach the command and output does not cover the prompt.
func (c *Console) Reserve() (release func()) {
	c.keyboard.Lock()
	c.screen.Lock()
	return func() {
		c.screen.Unlock()
		c.keyboard.Unlock()
	}
}

// Is reports whether a stream is a terminal.
func Is(stream any) bool { return terminalFD(stream) >= 0 }
