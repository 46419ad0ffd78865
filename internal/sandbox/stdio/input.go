package stdio

import (
	"context"
	"errors"
	"fmt"
	"io"
	"time"

	"golang.org/x/sys/unix"
)

// StdinOffset returns how many bytes Write has delivered or dropped.
func (s *Streams) StdinOffset() uint64 { return s.stdinOffset.Load() }

// lockStdin makes the caller the one writer of stdin, unless ctx ends first.
func (s *Streams) lockStdin(ctx context.Context) bool {
	select {
	case s.writing <- struct{}{}:
		return true
	case <-ctx.Done():
		return false
	}
}

// Write writes to stdin, and blocks while the command does not read, until ctx
// ends. What the command can no longer receive is dropped.
func (s *Streams) Write(ctx context.Context, data []byte) error {
	if !s.lockStdin(ctx) {
		return nil
	}
	defer func() { <-s.writing }()
	return s.write(ctx, data)
}

// WriteRest takes a command's whole input, and writes the part after StdinOffset, as Write does.
func (s *Streams) WriteRest(ctx context.Context, whole []byte) error {
	if !s.lockStdin(ctx) {
		return nil
	}
	defer func() { <-s.writing }()
	return s.write(ctx, whole[min(s.StdinOffset(), uint64(len(whole))):])
}

func (s *Streams) write(ctx context.Context, data []byte) error {
	if len(data) == 0 {
		return nil
	}
	if s.closed {
		s.stdinOffset.Add(uint64(len(data)))
		return nil
	}
	defer s.interruptAt(ctx)()
	s.midLine = data[len(data)-1] != '\n'
	for len(data) > 0 && ctx.Err() == nil {
		at, room := s.input.next()
		piece := data[:min(len(data), room, largeChunk)]
		if err := s.send(ctx, at, piece); err != nil {
			return err
		}
		data = data[len(piece):]
	}
	return nil
}

// send writes piece to the spool and sendfiles it to stdin, so that the kernel itself advances *at
// by what the command gets.
func (s *Streams) send(ctx context.Context, at *int64, piece []byte) error {
	// The pipe refers to the spool's pages, so punch them out: they must never be overwritten.
	defer punch(s.input.fd, s.input.base, s.input.size)
	defer func() { s.stdinOffset.Store(s.input.count()) }()
	end := *at + int64(len(piece))
	if _, err := s.spool.file.WriteAt(piece, *at); err != nil {
		return err
	}
	var err error
	if raw, closed := s.stdin.SyscallConn(); closed == nil {
		// raw.Write itself fails only once stdin is closed, or ctx has ended.
		_ = raw.Write(func(fd uintptr) bool {
			for err = nil; *at < end && (err == nil || errors.Is(err, unix.EINTR)); {
				var n int
				if n, err = unix.Sendfile(int(fd), s.input.fd, at, int(end-*at)); n == 0 && err == nil {
					err = io.ErrShortWrite
				}
			}
			return !errors.Is(err, unix.EAGAIN)
		})
	}
	switch {
	case ctx.Err() != nil:
	case err == nil, errors.Is(err, unix.EAGAIN), errors.Is(err, unix.EPIPE), errors.Is(err, unix.EIO):
		// Any bytes that remain are dropped, since the command's input is closed.
		*at = end
	default:
		return fmt.Errorf("write to stdin: %w", err)
	}
	return nil
}

// interruptAt fails writes to stdin once ctx ends, until undo.
func (s *Streams) interruptAt(ctx context.Context) (undo func()) {
	interrupted := make(chan struct{})
	stop := context.AfterFunc(ctx, func() {
		_ = s.stdin.SetWriteDeadline(time.Now())
		close(interrupted)
	})
	return func() {
		if !stop() {
			// Clear the deadline, since a detached command's stdin may get another writer.
			<-interrupted
			_ = s.stdin.SetWriteDeadline(time.Time{})
		}
	}
}

// CloseStdin ends the command's input. A terminal cannot be half closed, so
// there it types the end-of-file character.
func (s *Streams) CloseStdin(ctx context.Context) {
	if !s.terminal {
		_ = s.stdin.Close()
		return
	}
	if !s.lockStdin(ctx) {
		return
	}
	defer func() { <-s.writing }()
	defer s.interruptAt(ctx)()
	const eof = 0x04
	if s.midLine {
		// After an unfinished line, the first end-of-file character only flushes that line.
		_, _ = s.stdin.Write([]byte{eof})
	}
	_, _ = s.stdin.Write([]byte{eof})
	s.midLine = false
}
