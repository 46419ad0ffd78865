// Package stdio holds the supervisor's ends of a command's pipes or terminal.
// It runs as root and moves the bytes without looking at them.
package stdio

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"os"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/ipc"
	"github.com/cordon/cordon/internal/spec"
)

// ErrNoTerminal is the error for resizing pipes.
var ErrNoTerminal = errors.New("the command has no terminal")

// Owner is who the command's ends belong to. Reopening /dev/stdout checks that.
type Owner struct{ UID, GID int }

// Streams are the standard streams of one command.
type Streams struct {
	// Child are the command's stdin, stdout and stderr, until CloseChild.
	Child [3]*os.File

	stdin *os.File
	// outputs are stdout and stderr, or a terminal's master alone.
	outputs  []*os.File
	terminal bool
	// writing is held by the one writer of stdin.
	writing chan struct{}
	midLine bool
}

// OpenPipes returns streams made of three pipes. Made by root, they do not
// count against the pipe budget of a user who has other work.
func OpenPipes(owner Owner) (*Streams, error) {
	s := &Streams{writing: make(chan struct{}, 1)}
	for i := range s.Child {
		var fds [2]int
		if err := unix.Pipe2(fds[:], unix.O_CLOEXEC); err != nil {
			return nil, s.abandon("pipe", err)
		}
		ours, theirs := fds[0], fds[1]
		if i == 0 {
			ours, theirs = theirs, ours
		}
		// Only our end is non-blocking: programs do not expect it of theirs.
		err := errors.Join(unix.SetNonblock(ours, true), unix.Fchown(theirs, owner.UID, owner.GID))
		s.Child[i] = os.NewFile(uintptr(theirs), "pipe")
		if file := os.NewFile(uintptr(ours), "pipe"); i == 0 {
			s.stdin = file
		} else {
			s.outputs = append(s.outputs, file)
		}
		if err != nil {
			return nil, s.abandon("pipe", err)
		}
	}
	return s, nil
}

// OpenTerminal returns streams on a new terminal from the multiplexer at ptmx.
func OpenTerminal(ptmx string, owner Owner, size spec.TerminalSize) (*Streams, error) {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	fd, err := unix.Open(ptmx, flags|unix.O_NONBLOCK|unix.O_NOFOLLOW, 0)
	if err != nil {
		return nil, fmt.Errorf("open a terminal: %w", err)
	}
	master := os.NewFile(uintptr(fd), "terminal")
	s := &Streams{stdin: master, outputs: []*os.File{master}, terminal: true, writing: make(chan struct{}, 1)}
	if err := unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0); err != nil {
		return nil, s.abandon("unlock the terminal", err)
	}
	// By descriptor, so that no path in the sandbox is involved.
	peer, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.TIOCGPTPEER, flags)
	if errno != 0 {
		return nil, s.abandon("open the terminal's other end", errno)
	}
	slave := os.NewFile(peer, "terminal")
	s.Child = [3]*os.File{slave, slave, slave}
	if err := errors.Join(slave.Chown(owner.UID, owner.GID), s.Resize(size)); err != nil {
		return nil, s.abandon("set up the terminal", err)
	}
	return s, nil
}

func (s *Streams) abandon(what string, err error) error {
	s.Close()
	return fmt.Errorf("%s: %w", what, err)
}

// CloseChild closes the command's ends of pipes, once they have been handed on.
// A terminal's stays open until Finish: with none open the master reads as
// ended, though the command can still open /dev/tty.
func (s *Streams) CloseChild() {
	if !s.terminal {
		ipc.CloseAll(s.Child[:])
	}
}

// Close closes every end.
func (s *Streams) Close() {
	ipc.CloseAll(s.Child[:])
	ipc.CloseAll([]*os.File{s.stdin})
	ipc.CloseAll(s.outputs)
}

// Write writes to stdin, and blocks while the command does not read, until ctx
// ends. What the command can no longer receive is dropped.
func (s *Streams) Write(ctx context.Context, data []byte) {
	select {
	case s.writing <- struct{}{}:
		defer func() { <-s.writing }()
	case <-ctx.Done():
		return
	}
	s.write(ctx, data)
}

func (s *Streams) write(ctx context.Context, data []byte) {
	if len(data) == 0 {
		return
	}
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = s.stdin.SetWriteDeadline(time.Now())
		close(interrupted)
	})
	_, _ = s.stdin.Write(data)
	s.midLine = data[len(data)-1] != '\n'
	if !stop() {
		// A detached command's stdin may have another writer to come.
		<-interrupted
		_ = s.stdin.SetWriteDeadline(time.Time{})
	}
}

// CloseStdin ends the command's input. A terminal cannot be half closed, so
// there it types the end-of-file character.
func (s *Streams) CloseStdin(ctx context.Context) {
	if !s.terminal {
		_ = s.stdin.Close()
		return
	}
	select {
	case s.writing <- struct{}{}:
		defer func() { <-s.writing }()
	case <-ctx.Done():
		return
	}
	const eof = 0x04
	if s.midLine {
		// The first only hands over the unfinished line.
		s.write(ctx, []byte{eof})
	}
	s.write(ctx, []byte{eof})
	s.midLine = false
}

// Resize sets the terminal's size, which signals its foreground job.
func (s *Streams) Resize(size spec.TerminalSize) error {
	if !s.terminal {
		return ErrNoTerminal
	}
	winsize := unix.Winsize{Col: uint16(cmp.Or(size.Columns, 80)), Row: uint16(cmp.Or(size.Rows, 24))}
	var err error
	// A terminal that is closed already belongs to a command that has ended.
	control(s.stdin, func(fd int) { err = unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &winsize) })
	return err
}

// control calls fn with the descriptor of f, unless f is closed.
func control(f *os.File, fn func(fd int)) {
	if raw, err := f.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { fn(int(fd)) })
	}
}
