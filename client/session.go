package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"sync"
	"syscall"

	"google.golang.org/grpc"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// session is an Exec or Attach stream whose first request has been sent.
type session struct {
	sandbox *Sandbox
	ctx     context.Context
	cancel  context.CancelFunc
	stream  grpc.ClientStream
	frame   frame

	sendMu sync.Mutex
	send   func(*cordonv1.Input) error

	info *cordonv1.CommandInfo
	// inputErr holds the error that cut the input short, if one did.
	inputErr chan error
	// done is closed once result and err are set.
	done   chan struct{}
	result *cordonv1.Result
	err    error
}

func newSession(ctx context.Context, sandbox *Sandbox) *session {
	s := &session{sandbox: sandbox, inputErr: make(chan error, 1), done: make(chan struct{})}
	s.ctx, s.cancel = context.WithCancel(ctx)
	return s
}

func (s *session) recv() (*frame, error) {
	return &s.frame, s.stream.RecvMsg(&s.frame)
}

// begin reads the first response, given the outcome of the first request.
func (s *session) begin(sendErr error) error {
	// io.EOF from a send means only that the reason is waiting to be received.
	if sendErr != nil && !errors.Is(sendErr, io.EOF) {
		return s.abort(sendErr)
	}
	first, err := s.recv()
	if err != nil {
		return s.abort(err)
	}
	if s.info = first.GetStarted(); s.info == nil {
		s.cancel()
		return &ExitError{Result: first.GetResult()}
	}
	return nil
}

// abort ends a stream that failed before its result, and says why.
func (s *session) abort(err error) error {
	defer s.cancel()
	if errors.Is(err, io.EOF) {
		return fmt.Errorf("the supervisor did not say how the command ended: %w", io.ErrUnexpectedEOF)
	}
	return s.sandbox.client.translate(s.ctx, err)
}

// receive passes output on until the result arrives or a sink fails.
func (s *session) receive(stdout, stderr func(*cordonv1.Output) error) {
	defer close(s.done)
	defer s.cancel()
	for s.result == nil && s.err == nil {
		resp, err := s.recv()
		switch {
		case err != nil:
			s.err = s.abort(err)
		case resp.GetStdout() != nil:
			s.err = stdout(resp.GetStdout())
		case resp.GetStderr() != nil:
			s.err = stderr(resp.GetStderr())
		default:
			s.result = resp.GetResult()
		}
	}
}

// feed sends stdin and then its end. A Read cannot be interrupted, so nothing
// waits for feed: it returns at the first Read after the stream has ended.
func (s *session) feed(stdin io.Reader) {
	// Most commands get little input, so the buffer starts small.
	buf := make([]byte, 4<<10)
	for !s.over() {
		n, err := stdin.Read(buf)
		if n > 0 && s.input(&cordonv1.Input{Input: &cordonv1.Input_Stdin{Stdin: buf[:n]}}) != nil {
			return
		}
		if err != nil {
			if !errors.Is(err, io.EOF) {
				s.inputErr <- fmt.Errorf("read stdin: %w", err)
			}
			s.endInput()
			return
		}
		if n == len(buf) && n < chunkSize {
			buf = make([]byte, chunkSize)
		}
	}
}

func (s *session) endInput() {
	// If the stream has failed, receive reports it.
	_ = s.input(&cordonv1.Input{Input: &cordonv1.Input_StdinEnd{StdinEnd: &cordonv1.StdinEnd{}}})
}

func (s *session) input(input *cordonv1.Input) error {
	s.sendMu.Lock()
	defer s.sendMu.Unlock()
	return s.send(input)
}

// over reports whether the stream has ended, for a reason that wait returns.
func (s *session) over() bool { return s.ctx.Err() != nil }

func (s *session) id() string { return s.info.GetId() }

func (s *session) signal(signal syscall.Signal) error {
	err := s.sandbox.SignalCommand(s.ctx, s.id(), signal)
	// The record of a command that ended can be gone before its output is read.
	if s.over() || errors.Is(err, ErrCommandNotFound) {
		return nil
	}
	return err
}

func (s *session) resize(size *cordonv1.TerminalSize) error {
	// The supervisor would end the stream, and with it the command, over either.
	if !s.info.GetTerminal() {
		return invalid("resize", "the command has no terminal")
	}
	if size == nil || max(size.GetColumns(), size.GetRows()) > 0xffff {
		return invalid("resize", "want at most 65535 columns and rows")
	}
	err := s.input(&cordonv1.Input{Input: &cordonv1.Input_Resize{Resize: size}})
	if s.over() || errors.Is(err, io.EOF) {
		return nil
	}
	return s.sandbox.client.translate(s.ctx, err)
}

func (s *session) wait() (*cordonv1.Result, error) {
	<-s.done
	if s.err != nil {
		return nil, s.err
	}
	select {
	case err := <-s.inputErr:
		return s.result, err
	default:
		return s.result, nil
	}
}

// write is w.Write for a writer that may be nil or careless.
func write(w io.Writer, data []byte) (int, error) {
	if w == nil || len(data) == 0 {
		return len(data), nil
	}
	n, err := w.Write(data)
	if err == nil && n < len(data) {
		err = io.ErrShortWrite
	}
	return n, err
}
