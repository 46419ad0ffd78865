// Package stdio holds the supervisor's ends of a command's pipes or terminal.
// It runs as root and moves the bytes without looking at them. They pass through
// a Spool, from which another supervisor can go on with none lost or doubled.
package stdio

import (
	"cmp"
	"errors"
	"fmt"
	"os"
	"sync/atomic"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/process/ipc"
)

// ErrNoTerminal is the error for resizing pipes.
var ErrNoTerminal = errors.New("the command has no terminal")

// Owner is the user that owns the command's ends of its pipes or terminal. The kernel checks the
// owner when the command reopens /dev/stdout.
type Owner struct{ UID, GID int }

// Options say what streams a command is to have.
type Options struct {
	Owner Owner
	// Terminal is nil for pipes. Otherwise it comes from the multiplexer at Ptmx, or if
	// that is empty, a socket carries the bytes of a terminal that lies elsewhere.
	Terminal *spec.TerminalSize
	Ptmx     string
	// EmptyStdin gives the command a stdin pipe that is already at EOF.
	EmptyStdin bool
	// MergeStderr gives the command its stdout as its stderr too.
	MergeStderr bool
	// Head, if not zero, keeps that much of the start of each output, and not its end.
	Head int
}

// Streams are the standard streams of one command.
type Streams struct {
	// Child are the command's stdin, stdout and stderr, until CloseChild.
	Child [3]*os.File
	// Output are stdout and stderr, as far as Copy has got.
	Output [2]Replay
	// ResizeElsewhere sets the size of a terminal that lies elsewhere. It is set before the streams are shared.
	ResizeElsewhere func(unix.Winsize)

	spool *Spool
	slot  int
	head  int
	// users counts how many of the three streams still need the slot.
	users atomic.Int32

	stdin *os.File
	// outputs are stdout and stderr, or a terminal's master alone.
	outputs  []*os.File
	stage    []*os.File
	terminal bool

	stdinOffset atomic.Uint64
	// writing is held by the one writer of stdin, and guards what follows.
	writing chan struct{}
	input   area
	midLine bool
	closed  bool
}

// Open returns new streams. Their owner calls Close and Drop.
func Open(spool *Spool, opts Options) (*Streams, error) {
	slot, err := spool.take(opts.Terminal != nil)
	if err != nil {
		return nil, err
	}
	s := &Streams{terminal: opts.Terminal != nil, head: opts.Head, writing: make(chan struct{}, 1)}
	s.useSlot(spool, slot)
	switch {
	case !s.terminal:
		err = s.openPipes(opts)
	case opts.Ptmx == "":
		err = s.openSocket()
	default:
		err = s.openTerminal(opts)
	}
	if err != nil {
		s.Close()
		s.Drop()
		return nil, err
	}
	return s, nil
}

// openPipes makes three pipes. Made by root, they do not count against the pipe
// budget of a user who has other work.
func (s *Streams) openPipes(opts Options) error {
	for i := range s.Child {
		var fds [2]int
		if err := unix.Pipe2(fds[:], unix.O_CLOEXEC); err != nil {
			return fmt.Errorf("pipe: %w", err)
		}
		ours, theirs := fds[0], fds[1]
		if i == 0 {
			ours, theirs = theirs, ours
		}
		s.Child[i] = os.NewFile(uintptr(theirs), "pipe")
		err := unix.Fchown(theirs, opts.Owner.UID, opts.Owner.GID)
		if i == 0 && opts.EmptyStdin {
			err = errors.Join(err, unix.Close(ours))
		} else {
			// Only our end is non-blocking: programs do not expect it of theirs.
			_, setErr := unix.FcntlInt(uintptr(ours), unix.F_SETFL, unix.O_NONBLOCK)
			if file := os.NewFile(uintptr(ours), "pipe"); i == 0 {
				s.stdin = file
			} else {
				s.outputs = append(s.outputs, file)
			}
			err = errors.Join(err, setErr)
		}
		if err != nil {
			return fmt.Errorf("pipe: %w", err)
		}
	}
	if opts.MergeStderr {
		// Stderr is then a stream like any other, which is empty and has ended.
		unused := s.Child[2]
		s.Child[2] = s.Child[1]
		return unused.Close()
	}
	return nil
}

func (s *Streams) openTerminal(opts Options) error {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	fd, err := unix.Open(opts.Ptmx, flags|unix.O_NONBLOCK|unix.O_NOFOLLOW, 0)
	if err != nil {
		return fmt.Errorf("open a terminal: %w", err)
	}
	s.stdin = os.NewFile(uintptr(fd), "terminal")
	s.outputs = []*os.File{s.stdin}
	if err := unix.IoctlSetPointerInt(fd, unix.TIOCSPTLCK, 0); err != nil {
		return fmt.Errorf("unlock the terminal: %w", err)
	}
	// By descriptor, so that no path in the sandbox is involved.
	peer, _, errno := unix.Syscall(unix.SYS_IOCTL, uintptr(fd), unix.TIOCGPTPEER, flags)
	if errno != 0 {
		return fmt.Errorf("open the terminal's other end: %w", errno)
	}
	slave := os.NewFile(peer, "terminal")
	s.Child = [3]*os.File{slave, slave, slave}
	r, w, err := os.Pipe()
	s.stage = []*os.File{r, w}
	if err := errors.Join(err, slave.Chown(opts.Owner.UID, opts.Owner.GID), useUTF8(fd), s.Resize(*opts.Terminal)); err != nil {
		return fmt.Errorf("set up the terminal: %w", err)
	}
	return nil
}

func (s *Streams) openSocket() error {
	fds, err := unix.Socketpair(unix.AF_UNIX, unix.SOCK_STREAM|unix.SOCK_NONBLOCK|unix.SOCK_CLOEXEC, 0)
	if err != nil {
		return os.NewSyscallError("socketpair", err)
	}
	ours, theirs := os.NewFile(uintptr(fds[0]), "terminal"), os.NewFile(uintptr(fds[1]), "terminal")
	r, w, err := os.Pipe()
	s.stdin, s.outputs, s.stage, s.Child = ours, []*os.File{ours}, []*os.File{r, w}, [3]*os.File{theirs, theirs, theirs}
	return err
}

// useUTF8 makes a terminal erase a whole character at a time, and not one byte of it.
func useUTF8(fd int) error {
	modes, err := unix.IoctlGetTermios(fd, unix.TCGETS)
	if err != nil {
		return err
	}
	modes.Iflag |= unix.IUTF8
	return unix.IoctlSetTermios(fd, unix.TCSETS, modes)
}

// CloseChild closes the command's ends of pipes, once they have been handed on.
// A terminal's stays open until Close: with none open the master reads as
// ended, though the command can still open /dev/tty.
func (s *Streams) CloseChild() {
	if !s.terminal {
		ipc.CloseAll(s.Child[:])
	}
}

// Close closes every end. The workload can block this call for as long as it lives, by holding a
// pipe's lock, so the caller must hold no lock of its own.
func (s *Streams) Close() {
	ipc.CloseAll(s.Child[:])
	ipc.CloseAll([]*os.File{s.stdin})
	ipc.CloseAll(s.outputs)
	ipc.CloseAll(s.stage)
	// Wait for any writer of stdin, whose write now fails. Later writers see closed, and leave the
	// slot alone.
	s.writing <- struct{}{}
	if !s.closed {
		s.closed = true
		s.releaseSlot()
	}
	<-s.writing
}

// Resize sets the terminal's size, which signals its foreground job.
func (s *Streams) Resize(size spec.TerminalSize) error {
	if !s.terminal {
		return ErrNoTerminal
	}
	winsize := unix.Winsize{Col: uint16(cmp.Or(size.Columns, 80)), Row: uint16(cmp.Or(size.Rows, 24)), Xpixel: size.WidthPixels, Ypixel: size.HeightPixels}
	if s.ResizeElsewhere != nil {
		s.ResizeElsewhere(winsize)
		return nil
	}
	var err error
	// A terminal that is closed already, or a socket that leads to none, belongs to a command that has ended.
	if control(s.stdin, func(fd int) { err = unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &winsize) }); errors.Is(err, unix.ENOTTY) {
		return nil
	}
	return err
}

// control calls fn with the descriptor of f, unless f is closed.
func control(f *os.File, fn func(fd int)) {
	if raw, err := f.SyscallConn(); err == nil {
		_ = raw.Control(func(fd uintptr) { fn(int(fd)) })
	}
}
