package client

import (
	"context"
	"errors"
	"io"
	"syscall"
	"time"

	"github.com/cordon/cordon/client/internal/frame"
	"github.com/cordon/cordon/client/internal/writers"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// brokenPipeGrace is how long a command may go on writing to an output that
// nobody reads. One that ignores SIGPIPE, as Python and Node do, would learn of
// a local broken pipe from EPIPE, but here its writes keep succeeding.
const brokenPipeGrace = time.Second

// execution is a command on an Exec stream.
type execution struct {
	*session
	stdout, stderr outputWriter
}

func (s *Sandbox) start(ctx context.Context, c *Cmd, command *cordonv1.Command) (process, error) {
	var session *session
	var requestID string
	emptyStdin, leaveOpen := false, c.Detach && (c.OpenStdin || c.Terminal != nil)
	err := s.client.withRequestID(&requestID, func() error {
		// A supervisor that does not know RequestId does not know EmptyStdin either.
		emptyStdin = requestID != "" && c.Stdin == nil && c.Terminal == nil && !leaveOpen
		session = s.execSession(&cordonv1.ExecStart{Sandbox: s.ref, Command: command, RequestId: requestID, EmptyStdin: emptyStdin, Detached: c.Detach})
		return session.begin(ctx, s, requestID != "")
	})
	switch {
	case err != nil:
		return nil, err
	case c.Stdin != nil:
		go session.feed(c.Stdin)
	case !emptyStdin && !leaveOpen:
		go session.endInput()
	}
	c.Info = session.info
	e := &execution{session, outputWriter{session: session, w: c.Stdout}, outputWriter{session: session, w: c.Stderr}}
	go session.receive(e.stdout.write, e.stderr.write)
	return e, nil
}

func (s *Sandbox) execSession(start *cordonv1.ExecStart) *session {
	session := &session{subject: "request " + start.GetRequestId()}
	session.open = func(ctx context.Context) (*link, error) {
		stream, err := s.client.rpc.Exec(ctx, frame.CallOption())
		if err != nil {
			return nil, err
		}
		start.CommandId, start.StdoutOffset, start.StderrOffset = session.id(), session.offsets[0], session.offsets[1]
		return newLink(stream, &cordonv1.ExecRequest{Request: &cordonv1.ExecRequest_Start{Start: start}},
			func(input *cordonv1.Input) *cordonv1.ExecRequest {
				return &cordonv1.ExecRequest{Request: &cordonv1.ExecRequest_Input{Input: input}}
			})
	}
	return session
}

func (s *Sandbox) detach(ctx context.Context, command *cordonv1.Command, openStdin bool) (*cordonv1.CommandInfo, error) {
	req := &cordonv1.StartCommandRequest{Sandbox: s.ref, Command: command, OpenStdin: openStdin}
	var resp *cordonv1.StartCommandResponse
	err := s.client.withRequestID(&req.RequestId, func() (err error) {
		resp, err = s.client.rpc.StartCommand(ctx, req)
		return s.client.translate(ctx, err)
	})
	return resp.GetCommand(), err
}

func (e *execution) wait() (*cordonv1.Result, error) {
	result, err := e.session.wait()
	if lost := errors.Join(e.stdout.err, e.stderr.err, lostOutput(e.stdout.dropped, e.stderr.dropped)); lost != nil {
		err = errors.Join(err, lost)
	}
	return result, err
}

// outputWriter writes one of a command's output streams. If a write fails, it signals the
// command as a broken pipe would.
type outputWriter struct {
	session *session
	w       io.Writer
	err     error
	broke   time.Time
	killed  bool
	// dropped counts the bytes that a resumed stream could not be given.
	dropped uint64
}

func (o *outputWriter) write(output *cordonv1.Output) error {
	o.dropped += output.GetDropped()
	// The signals are best effort: a command that cannot be signalled has ended
	// or is out of reach, and the stream says which.
	switch {
	case o.err == nil:
		if _, o.err = writers.Write(o.w, output.GetData()); o.err != nil {
			_ = o.session.signal(syscall.SIGPIPE)
			o.broke = time.Now()
		}
	case !o.killed && time.Since(o.broke) > brokenPipeGrace:
		o.killed = o.session.signal(syscall.SIGKILL) == nil
	}
	return nil
}
