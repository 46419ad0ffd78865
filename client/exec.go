package client

import (
	"context"
	"errors"
	"io"
	"syscall"
	"time"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// brokenPipeGrace is how long a command may go on writing to an output that
// nobody reads. One that ignores SIGPIPE, as Python and Node do, would learn of
// a local broken pipe from EPIPE, but here its writes keep succeeding.
const brokenPipeGrace = time.Second

// execution is a command on an Exec stream.
type execution struct {
	*session
	stdout, stderr outlet
}

func (s *Sandbox) start(ctx context.Context, c *Cmd, command *cordonv1.Command) (process, error) {
	session := newSession(ctx, s)
	stream, err := s.client.rpc.Exec(session.ctx, withFrames())
	if err != nil {
		return nil, session.abort(err)
	}
	session.stream = stream
	session.send = func(input *cordonv1.Input) error {
		return stream.Send(&cordonv1.ExecRequest{Request: &cordonv1.ExecRequest_Input{Input: input}})
	}
	start := &cordonv1.ExecStart{Sandbox: s.ref, Command: command}
	if err := session.begin(stream.Send(&cordonv1.ExecRequest{Request: &cordonv1.ExecRequest_Start{Start: start}})); err != nil {
		return nil, err
	}

	if c.Stdin == nil {
		session.endInput()
	} else {
		go session.feed(c.Stdin)
	}
	e := &execution{session, outlet{session: session, w: c.Stdout}, outlet{session: session, w: c.Stderr}}
	go session.receive(e.stdout.write, e.stderr.write)
	return e, nil
}

func (s *Sandbox) detach(ctx context.Context, command *cordonv1.Command, openStdin bool) (*cordonv1.CommandInfo, error) {
	resp, err := s.client.rpc.StartCommand(ctx, &cordonv1.StartCommandRequest{Sandbox: s.ref, Command: command, OpenStdin: openStdin})
	return resp.GetCommand(), s.client.translate(ctx, err)
}

func (e *execution) wait() (*cordonv1.Result, error) {
	result, err := e.session.wait()
	if lost := errors.Join(e.stdout.err, e.stderr.err); lost != nil {
		err = errors.Join(err, lost)
	}
	return result, err
}

// outlet makes a failed writer look to the command like a broken pipe.
type outlet struct {
	session *session
	w       io.Writer
	err     error
	broke   time.Time
	killed  bool
}

func (o *outlet) write(output *cordonv1.Output) error {
	// The signals are best effort: a command that cannot be signalled has ended
	// or is out of reach, and the stream says which.
	switch {
	case o.err == nil:
		if _, o.err = write(o.w, output.GetData()); o.err != nil {
			_ = o.session.signal(syscall.SIGPIPE)
			o.broke = time.Now()
		}
	case !o.killed && time.Since(o.broke) > brokenPipeGrace:
		o.killed = o.session.signal(syscall.SIGKILL) == nil
	}
	return nil
}
