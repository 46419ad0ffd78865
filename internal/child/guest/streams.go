package guest

import (
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/child/mux"
	"github.com/cordon/cordon/internal/model/guestmsg"
)

// streams are the guest's ends of a command's pipes or terminal. They outlast the channels that they are attached to.
type streams struct {
	// child are the command's ends, until closeChild.
	child   [3]int
	input   *input
	outputs []*output
	// master is nil for pipes.
	master *os.File
}

// openStreams makes the streams that a Start asks for. If resumable, they keep the end of their output.
func openStreams(req *guestmsg.Request, resumable bool) (*streams, error) {
	s := &streams{child: [3]int{-1, -1, -1}}
	if req.Program.Terminal {
		err := s.openTerminal(req.Size)
		s.input, s.outputs = &input{file: s.master, isTerminal: true}, []*output{{file: s.master, resumable: resumable}}
		return s, err
	}
	var ours []*os.File
	for i := range s.child {
		if i == 2 && req.Channels[i] == 0 {
			s.child[i] = s.child[1]
			break
		}
		var ends [2]int
		if err := unix.Pipe2(ends[:], unix.O_CLOEXEC); err != nil {
			s.closeChild()
			for _, file := range ours {
				_ = file.Close()
			}
			return nil, fmt.Errorf("pipe: %w", err)
		}
		if i == 0 {
			slices.Reverse(ends[:])
		}
		_ = unix.SetNonblock(ends[0], true) // It cannot fail on a new descriptor.
		s.child[i], ours = ends[1], append(ours, os.NewFile(uintptr(ends[0]), "pipe"))
	}
	s.input = &input{file: ours[0]}
	for _, file := range ours[1:] {
		s.outputs = append(s.outputs, &output{file: file, resumable: resumable})
	}
	return s, nil
}

func (s *streams) openTerminal(size unix.Winsize) error {
	const flags = unix.O_RDWR | unix.O_NOCTTY | unix.O_CLOEXEC
	master, err := unix.Open("/dev/pts/ptmx", flags|unix.O_NONBLOCK, 0)
	if err != nil {
		return fmt.Errorf("open a terminal: %w", err)
	}
	number, err := unix.IoctlGetUint32(master, unix.TIOCGPTN)
	modes, modesErr := unix.IoctlGetTermios(master, unix.TCGETS)
	if err = errors.Join(err, modesErr); err == nil {
		modes.Iflag |= unix.IUTF8
		err = errors.Join(unix.IoctlSetTermios(master, unix.TCSETS, modes), unix.IoctlSetWinsize(master, unix.TIOCSWINSZ, &size), unix.IoctlSetPointerInt(master, unix.TIOCSPTLCK, 0))
	}
	var child int
	if err == nil {
		child, err = unix.Open(fmt.Sprint("/dev/pts/", number), flags, 0)
	}
	if err != nil {
		return errors.Join(fmt.Errorf("set up the terminal: %w", err), unix.Close(master))
	}
	s.master, s.child = os.NewFile(uintptr(master), "terminal"), [3]int{child, child, child}
	return nil
}

// started closes the command's ends of its pipes, once it has them. That of a terminal stays open
// until finish, or the terminal would hang up on a command that closes its streams and then opens /dev/tty.
func (s *streams) started() {
	if s.master == nil {
		s.closeChild()
	}
}

func (s *streams) closeChild() {
	for _, fd := range slices.Compact(s.child[:]) {
		if fd >= 0 {
			_ = unix.Close(fd)
		}
	}
}

// attach connects the streams to channels, in place of those of an earlier session. Output goes on from offsets.
func (s *streams) attach(channels [3]*mux.Channel, offsets [2]uint64) {
	s.input.earlier, s.input.channel = s.input.taken(), channels[0]
	before, fed := s.input.fed, make(chan struct{})
	s.input.fed = fed
	go s.input.feed(channels[0], before, fed)
	for i, channel := range channels[1:] {
		if i < len(s.outputs) && channel != nil {
			go s.outputs[i].send(channel, offsets[i])
		} else if channel != nil {
			channel.End()
			channel.Close()
		}
	}
}

// finish ends the streams after the output that is waiting. Call it when the command has ended.
func (s *streams) finish() {
	if s.master != nil {
		s.closeChild()
	}
	s.input.close()
	for _, o := range s.outputs {
		o.finish()
	}
}

func (s *streams) resize(size unix.Winsize) (err error) {
	if s.master == nil {
		return nil
	}
	// A terminal that is closed belongs to a command that has ended.
	_ = mux.Control(s.master, func(fd int) error {
		err = unix.IoctlSetWinsize(fd, unix.TIOCSWINSZ, &size)
		return nil
	})
	return err
}

type input struct {
	file       *os.File
	isTerminal bool
	// The rest belongs to the goroutine that serves requests. channel is the latest, and fed is closed
	// when that has been written. earlier counts the bytes of the others.
	channel *mux.Channel
	fed     chan struct{}
	earlier uint64
}

// taken returns how much input has reached the guest.
func (in *input) taken() uint64 {
	if in.channel == nil {
		return 0
	}
	return in.earlier + in.channel.Arrived()
}

// feed writes a channel's input, after that which came before a checkpoint.
func (in *input) feed(channel *mux.Channel, before, fed chan struct{}) {
	defer close(fed)
	defer channel.Close()
	if before != nil {
		<-before
	}
	var to io.Writer = in.file
	if in.isTerminal {
		to = keyboard{in.file}
	}
	if err := channel.To(to); !errors.Is(err, mux.ErrClosed) {
		in.close()
	}
}

func (in *input) close() {
	if !in.isTerminal {
		_ = in.file.Close() // It may be closed already.
	} else {
		_ = in.file.SetWriteDeadline(time.Now())
	}
}

const (
	// keptOutput covers all that can be between the guest and the supervisor's spool: a channel's
	// window and a pipe. A restored copy sends that part again.
	keptOutput = 3 * mux.Window
	// terminalBacklog is more than a terminal buffers, which FIONREAD understates.
	terminalBacklog = 256 << 10
)

type output struct {
	file      *os.File
	resumable bool
	finishing atomic.Bool

	// mu is held by the one reader of file, and guards the rest.
	mu sync.Mutex
	// kept are the last bytes of the total that have been read.
	kept  []byte
	total uint64
	// over is set when no more will be added.
	over bool
}

// interrupt makes the reader of the file look at its channel and at finishing.
func (o *output) interrupt() { _ = o.file.SetReadDeadline(time.Now()) }

// send sends the output from an offset, until it is over or the channel is.
func (o *output) send(channel *mux.Channel, sent uint64) {
	defer channel.Close()
	o.interrupt()
	o.mu.Lock()
	defer o.mu.Unlock()
	// A supervisor that kept only the start of the output is further behind than what is kept. Its count stands.
	o.total = min(o.total, sent+uint64(len(o.kept)))
	for {
		unsent := min(o.total-min(sent, o.total), uint64(len(o.kept)))
		if _, err := channel.Write(o.kept[uint64(len(o.kept))-unsent:]); err != nil {
			return
		}
		if sent = o.total; o.over {
			channel.End()
			return
		}
		if !o.resumable {
			o.kept = o.kept[:0]
		} else if len(o.kept) > keptOutput+keptOutput/2 {
			o.kept = o.kept[:copy(o.kept, o.kept[len(o.kept)-keptOutput:])]
		}
		// The deadline is cleared before the checks, so that no interruption is missed.
		_ = o.file.SetReadDeadline(time.Time{})
		select {
		case <-channel.Done():
			return
		default:
		}
		if o.finishing.Load() {
			o.takeBacklog()
		} else if err := mux.ReadOnce(o.file, o.keep); err != nil && !errors.Is(err, os.ErrDeadlineExceeded) {
			o.over = true
			_ = o.file.Close()
		}
	}
}

func (o *output) keep(p []byte) error {
	o.kept, o.total = append(o.kept, p...), o.total+uint64(len(p))
	return nil
}

func (o *output) finish() {
	o.finishing.Store(true)
	o.interrupt()
	// This is for when there is no channel.
	go func() {
		o.mu.Lock()
		defer o.mu.Unlock()
		o.takeBacklog()
	}()
}

// takeBacklog reads what is waiting, and no more: a background job may hold the stream open for ever. The caller holds mu.
func (o *output) takeBacklog() {
	if o.over {
		return
	}
	o.over = true
	_ = mux.Control(o.file, func(fd int) error {
		waiting, _ := unix.IoctlGetUint32(fd, unix.TIOCINQ)
		buffer := make([]byte, 4<<10)
		for budget := int(waiting) + terminalBacklog; budget > 0; {
			n, err := unix.Read(fd, buffer)
			if n <= 0 && !errors.Is(err, unix.EINTR) {
				break
			}
			n = max(n, 0)
			budget -= n
			_ = o.keep(buffer[:n])
		}
		return nil
	})
	go o.discard()
}

// discard reads the output of a command that has ended, so that its background jobs neither block nor die of SIGPIPE.
func (o *output) discard() {
	defer o.file.Close()
	raw, err := o.file.SyscallConn()
	buffer := make([]byte, 16<<10)
	// The channel of a restored copy may interrupt this.
	for err == nil || errors.Is(err, os.ErrDeadlineExceeded) {
		_ = o.file.SetReadDeadline(time.Time{})
		if err = raw.Read(func(fd uintptr) bool { return drain(int(fd), buffer) }); err == nil {
			return
		}
	}
}

// drain reads all that is waiting, and reports whether the stream has ended.
func drain(fd int, buffer []byte) (ended bool) {
	for {
		switch n, err := unix.Read(fd, buffer); {
		case errors.Is(err, unix.EAGAIN):
			// In gVisor a terminal's master never reads as ended.
			polled := []unix.PollFd{{Fd: int32(fd)}} //nolint:gosec // A descriptor is a C int.
			_, _ = unix.Poll(polled, 0)
			return polled[0].Revents&unix.POLLHUP != 0
		case n <= 0 && !errors.Is(err, unix.EINTR):
			return true
		}
	}
}
