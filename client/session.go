package client

import (
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"sync/atomic"
	"syscall"

	"google.golang.org/grpc"
	"google.golang.org/protobuf/proto"

	"github.com/cordon/cordon/client/internal/frame"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// session is a command's Exec or Attach stream, and those that replace it after
// restarts of the supervisor.
type session struct {
	sandbox *Sandbox
	ctx     context.Context
	cancel  context.CancelFunc
	// open starts a stream at offsets. While info is nil, that is the first stream.
	open      func(context.Context) (*link, error)
	resumable bool
	// subject identifies the command in its lifeline.
	subject  string
	lifeline *lifeline
	// resumed says that the first stream has been replaced.
	resumed bool

	link atomic.Pointer[link]
	in   input

	frame   frame.Frame
	offsets [2]uint64
	info    *cordonv1.CommandInfo
	// done is closed once result and err are set.
	done   chan struct{}
	result *cordonv1.Result
	err    error
}

// link is one stream of a session.
type link struct {
	stream grpc.ClientStream
	send   func(*cordonv1.Input) error
	// replaced is closed when the session has moved to another link.
	replaced chan struct{}
	// offset, ended and size are what this stream has sent. input.mu guards them.
	offset uint64
	ended  bool
	size   *cordonv1.TerminalSize
}

// newLink sends a stream's first request. wrap makes the later ones.
func newLink[Request any](stream grpc.ClientStream, first Request, wrap func(*cordonv1.Input) Request) (*link, error) {
	l := &link{stream: stream, replaced: make(chan struct{}), send: func(in *cordonv1.Input) error { return stream.SendMsg(wrap(in)) }}
	// io.EOF from a send means only that the reason is waiting to be received.
	if err := stream.SendMsg(first); !errors.Is(err, io.EOF) {
		return l, err
	}
	return l, nil
}

// begin opens the first stream and reads its first response.
func (s *session) begin(ctx context.Context, sandbox *Sandbox, resumable bool) error {
	s.sandbox, s.resumable, s.done, s.in.err = sandbox, resumable, make(chan struct{}), make(chan error, 1)
	s.ctx, s.cancel = context.WithCancel(ctx)
	l, err := s.connect()
	if err != nil {
		return s.abort(err)
	}
	if s.info = s.frame.GetStarted(); s.info == nil {
		s.cancel()
		return &ExitError{Result: s.frame.GetResult()}
	}
	l.offset, s.in.end = s.info.GetStdinOffset(), s.info.GetStdinOffset()
	s.link.Store(l)
	return nil
}

// connect opens a stream, and leaves its first response in the frame.
func (s *session) connect() (l *link, err error) {
	how := retryIfUnsent
	if s.resumable {
		how = retryAlways
	}
	err = s.sandbox.client.retry(s.ctx, how, s.info != nil, func() (sent bool, err error) {
		if l, err = s.open(s.ctx); err != nil {
			return false, err
		}
		return true, l.stream.RecvMsg(&s.frame)
	})
	if err == nil && s.resumable && s.frame.GetStarted() != nil {
		// The earlier lifeline tells the supervisor that this client has yet to reconnect,
		// so it is closed once the new one is open.
		earlier := s.lifeline
		s.lifeline = s.sandbox.client.openLifeline(s.ctx, s.sandbox.ref, s.subject)
		// Wait here, since writing the output may block.
		<-s.lifeline.answered
		earlier.close()
	}
	return l, err
}

// next receives a response into the frame, from a new stream if it must.
func (s *session) next() error {
	old := s.link.Load()
	if err := old.stream.RecvMsg(&s.frame); !s.resumable || !isLost(err) {
		return err
	}
	l, err := s.connect()
	if err != nil {
		return err
	}
	// With no started response the command is over, and wants no input.
	l.offset, l.ended = math.MaxUint64, true
	if info := s.frame.GetStarted(); info != nil {
		l.offset, l.ended = info.GetStdinOffset(), info.GetStdinEnded()
	}
	s.resumed = true
	s.link.Store(l)
	close(old.replaced)
	// Resend the input from another goroutine: the command may not read it until its
	// output is read.
	go s.updateInput(func(*input) {})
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
	pass := func(i int, output *cordonv1.Output, sink func(*cordonv1.Output) error) {
		s.offsets[i], s.err = output.GetOffset()+uint64(len(output.GetData())), sink(output)
	}
	for s.result == nil && s.err == nil {
		switch err := s.next(); {
		case err != nil:
			s.err = s.abort(err)
		case s.frame.GetStdout() != nil:
			pass(0, s.frame.GetStdout(), stdout)
		case s.frame.GetStderr() != nil:
			pass(1, s.frame.GetStderr(), stderr)
		default:
			s.result = s.frame.GetResult()
		}
	}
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
	// For either mistake the supervisor would end the stream, and with it the command.
	if !s.info.GetTerminal() {
		return invalid("resize", "the command has no terminal")
	}
	if size == nil || max(size.GetColumns(), size.GetRows()) > 0xffff {
		return invalid("resize", "want at most 65535 columns and rows")
	}
	s.updateInput(func(in *input) { in.size = proto.CloneOf(size) })
	return nil
}

func (s *session) wait() (*cordonv1.Result, error) {
	<-s.done
	if s.err != nil {
		return nil, s.err
	}
	select {
	case err := <-s.in.err:
		return s.result, err
	default:
		return s.result, nil
	}
}
