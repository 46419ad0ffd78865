package stdio

import (
	"errors"
	"io"
	"os"
	"sync"
	"time"

	"golang.org/x/sys/unix"
)

// terminalBacklog is an upper bound on the output that a terminal buffers, which FIONREAD
// understates.
const terminalBacklog = 128 << 10

// Copy moves the command's output into s.Output until Finish is called, and then moves what is
// still buffered. It does not wait for EOF, since a background job may hold a stream open for ever.
// It returns the outputs that have not reached EOF. failed is called for a stream that could not be
// stored.
func (s *Streams) Copy(failed func(error)) (open []*os.File) {
	var ended [2]bool
	var copying sync.WaitGroup
	run := func(i int) {
		defer s.Output[i].close()
		c := copier{from: s.outputs[i], to: &s.Output[i], stage: s.stage}
		err := c.untilFinished()
		if errors.Is(err, os.ErrDeadlineExceeded) {
			err = c.backlog()
		}
		if ended[i] = errors.Is(err, io.EOF); !ended[i] && err != nil {
			s.Output[i].lose(err)
			failed(err)
		}
	}
	if s.terminal {
		s.Output[1].close()
	} else {
		copying.Go(func() { run(1) })
	}
	run(0)
	copying.Wait()
	for i, output := range s.outputs {
		if !ended[i] {
			open = append(open, output)
		}
	}
	return open
}

// Finish makes Copy store the buffered output and return. Call it when the command has ended.
func (s *Streams) Finish() {
	for _, output := range s.outputs {
		_ = output.SetReadDeadline(time.Now())
	}
}

// copier moves one output stream from a pipe or terminal into its Replay.
type copier struct {
	from *os.File
	to   *Replay
	// stage is the pipe that a terminal's output passes through, since a splice
	// needs one.
	stage   []*os.File
	widened bool
	scrap   []byte
}

// untilFinished copies output until Finish, and then returns os.ErrDeadlineExceeded. It returns
// io.EOF if the stream ends first.
func (c *copier) untilFinished() error {
	raw, err := c.from.SyscallConn()
	for err == nil {
		var moveErr error
		if err = raw.Read(func(fd uintptr) bool {
			_, moveErr = c.move(int(fd))
			return !errors.Is(moveErr, unix.EAGAIN)
		}); err == nil {
			err = moveErr
		}
	}
	return err
}

// backlog copies what is waiting, and returns io.EOF if the stream has ended.
func (c *copier) backlog() (err error) {
	control(c.from, func(fd int) {
		waiting, _ := unix.IoctlGetInt(fd, unix.TIOCINQ)
		for budget := waiting + terminalBacklog; budget > 0 && err == nil; {
			var n int
			n, err = c.move(fd)
			budget -= n
		}
	})
	if errors.Is(err, unix.EAGAIN) {
		return nil
	}
	return err
}

// move stores one piece of output, and returns EAGAIN if there is none.
func (c *copier) move(fd int) (n int, err error) {
	if c.stage == nil {
		n, err = c.store(fd)
	} else {
		// Empty the stage pipe first, since an earlier supervisor may have left output in it.
		control(c.stage[0], func(stage int) { n, err = c.store(stage) })
		if errors.Is(err, unix.EAGAIN) {
			control(c.stage[1], func(stage int) {
				var staged int64
				if staged, err = unix.Splice(fd, nil, stage, nil, smallChunk, unix.SPLICE_F_NONBLOCK); err == nil && staged == 0 {
					err = io.EOF
				}
			})
			n = 0
		}
	}
	switch {
	case errors.Is(err, unix.EINTR):
		return 0, nil
	case errors.Is(err, unix.EIO):
		// A terminal's master reports EIO in place of EOF.
		return 0, io.EOF
	}
	return n, err
}

// store moves one piece of output from pipe into the Replay, or discards it if the Replay takes no
// more.
func (c *copier) store(pipe int) (n int, err error) {
	if room := c.to.room(); room > 0 {
		n, err = c.to.store(pipe, room)
	} else {
		if c.scrap == nil {
			c.scrap = make([]byte, largeChunk)
		}
		n, err = unix.Read(pipe, c.scrap)
	}
	switch {
	case err != nil:
		return 0, err
	case n == 0:
		return 0, io.EOF
	case n > smallChunk && !c.widened:
		// Enlarge the pipe for a command with much output. A failure only costs speed.
		_, _ = unix.FcntlInt(uintptr(pipe), unix.F_SETPIPE_SZ, largeChunk)
		c.widened = true
	}
	return n, nil
}
