package stdio

import (
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/ipc"
)

const (
	// A stream starts with a small buffer, as most commands say little, and
	// gets a large one and a larger pipe once it has filled that.
	smallBuffer = 4 << 10
	largeBuffer = 256 << 10
	// terminalBacklog is more than a terminal holds, which FIONREAD understates.
	terminalBacklog = 128 << 10
)

// Copy copies the command's output until Finish, and then what had been written
// by that time. It does not wait for the end of a stream, which a background job
// may hold open for ever, and returns the outputs that are still held.
func (s *Streams) Copy(stdout, stderr io.Writer) (open []*os.File) {
	writers := []io.Writer{stdout, stderr}
	ended := make([]bool, len(s.outputs))
	var copying sync.WaitGroup
	for i, output := range s.outputs {
		copying.Go(func() {
			c := copier{from: output, to: writers[i], buffer: make([]byte, smallBuffer)}
			ended[i] = c.untilFinished() || c.backlog()
		})
	}
	copying.Wait()
	for i, output := range s.outputs {
		if !ended[i] {
			open = append(open, output)
		}
	}
	return open
}

// Finish says that the command has ended.
func (s *Streams) Finish() {
	ipc.CloseAll(s.Child[:])
	for _, output := range s.outputs {
		_ = output.SetReadDeadline(time.Now())
	}
}

type copier struct {
	from   *os.File
	to     io.Writer
	buffer []byte
}

// untilFinished reports whether the stream ended first. A terminal ends with EIO.
func (c *copier) untilFinished() bool {
	for {
		n, err := c.from.Read(c.buffer)
		c.deliver(n)
		if err != nil {
			return !errors.Is(err, os.ErrDeadlineExceeded)
		}
	}
}

// backlog copies what is waiting, and reports whether the stream has ended.
func (c *copier) backlog() (ended bool) {
	control(c.from, func(fd int) {
		waiting, _ := unix.IoctlGetInt(fd, unix.TIOCINQ)
		for budget := waiting + terminalBacklog; budget > 0; {
			n, err := unix.Read(fd, c.buffer)
			if errors.Is(err, unix.EINTR) {
				continue
			}
			if n <= 0 {
				ended = !errors.Is(err, unix.EAGAIN)
				return
			}
			c.deliver(n)
			budget -= n
		}
	})
	return ended
}

func (c *copier) deliver(n int) {
	if n == 0 {
		return
	}
	if _, err := c.to.Write(c.buffer[:n]); err != nil {
		c.to = io.Discard
	}
	if n == smallBuffer && len(c.buffer) == smallBuffer {
		c.buffer = make([]byte, largeBuffer)
		// Only for speed, and it does not apply to a terminal.
		control(c.from, func(fd int) { _, _ = unix.FcntlInt(uintptr(fd), unix.F_SETPIPE_SZ, largeBuffer) })
	}
}
