package client

import (
	"context"
	"errors"
	"io"

	"github.com/cordon/cordon/client/internal/frame"
	"github.com/cordon/cordon/client/internal/writers"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// Attachment joins a detached command, running or ended. It comes from
// [Sandbox.Attach], and runs once. Whatever happens to it, the command goes on.
type Attachment struct {
	// Stdin, if not nil, is sent to the command, and its end is the end of
	// the command's input. Wait does not wait for a Read in progress.
	Stdin io.Reader
	// Stdout and Stderr receive the output, one Write at a time; nil discards
	// it. A failed Write ends the attachment.
	Stdout, Stderr io.Writer
	// StdoutOffset and StderrOffset are the first bytes wanted. Once Wait has
	// returned, they are where another attachment would carry on.
	StdoutOffset, StderrOffset uint64
	// Dropped, if not nil, is called between Writes where n bytes of stream,
	// "stdout" or "stderr", had left the replay buffer. Without it, Wait returns
	// a [*LostOutputError] for those that a restart of the supervisor has cost.
	Dropped func(stream string, n uint64)

	// Info is the command's record. Start sets it.
	Info *cordonv1.CommandInfo
	// Result says how the command ended. Wait sets it.
	Result *cordonv1.Result

	ctx     context.Context
	sandbox *Sandbox
	id      string
	session *session
	// lost counts the bytes of stdout and stderr that nobody has been told are missing.
	lost [2]uint64
}

// Attach prepares to join the detached command with the given id. The
// attachment ends with the command or with ctx.
func (s *Sandbox) Attach(ctx context.Context, id string) *Attachment {
	return &Attachment{ctx: ctx, sandbox: s, id: id}
}

// Start joins the command. After a successful Start, Wait must be called.
func (a *Attachment) Start() error {
	if a.session != nil {
		return errStarted
	}
	session, err := a.begin(a.sandbox.client.reconnectWait > 0)
	if errors.Is(err, ErrUnknownField) {
		// The supervisor is too old to resume anything.
		session, err = a.begin(false)
	}
	if err != nil {
		return err
	}
	a.session, a.Info = session, session.info
	if a.Stdin != nil {
		go session.feed(a.Stdin)
	}
	go session.receive(a.sink("stdout", a.Stdout, &a.StdoutOffset, &a.lost[0]), a.sink("stderr", a.Stderr, &a.StderrOffset, &a.lost[1]))
	return nil
}

func (a *Attachment) begin(resumable bool) (*session, error) {
	session := &session{subject: "command " + a.id, offsets: [2]uint64{a.StdoutOffset, a.StderrOffset}}
	session.open = func(ctx context.Context) (*link, error) {
		stream, err := a.sandbox.client.rpc.Attach(ctx, frame.CallOption())
		if err != nil {
			return nil, err
		}
		start := &cordonv1.AttachStart{
			Sandbox: a.sandbox.ref, CommandId: a.id, StdoutOffset: session.offsets[0], StderrOffset: session.offsets[1],
			Resumable: resumable, Resumed: session.info != nil,
		}
		return newLink(stream, &cordonv1.AttachRequest{Request: &cordonv1.AttachRequest_Start{Start: start}},
			func(input *cordonv1.Input) *cordonv1.AttachRequest {
				return &cordonv1.AttachRequest{Request: &cordonv1.AttachRequest_Input{Input: input}}
			})
	}
	return session, session.begin(a.ctx, a.sandbox, resumable)
}

func (a *Attachment) sink(stream string, w io.Writer, offset, lost *uint64) func(*cordonv1.Output) error {
	return func(output *cordonv1.Output) error {
		skipped := 0
		if output.GetDropped() > 0 {
			// A character that has lost its start is dropped whole.
			skipped = writers.RestOfCharacter(output.GetData())
			if dropped := output.GetDropped() + uint64(skipped); a.Dropped != nil {
				a.Dropped(stream, dropped)
			} else if a.session.resumed {
				*lost += dropped
			}
		}
		n, err := writers.Write(w, output.GetData()[skipped:])
		*offset = output.GetOffset() + uint64(skipped+n)
		return err
	}
}

// Wait waits until the command has ended and its output has been written. Its
// errors are those of [Cmd.Wait].
func (a *Attachment) Wait() error {
	if a.session == nil {
		return errNotStarted
	}
	var err error
	a.Result, err = a.session.wait()
	if lost := lostOutput(a.lost[0], a.lost[1]); lost != nil {
		err = errors.Join(err, lost)
	}
	return waitError(a.Result, err)
}

// Run joins the command and waits for it.
func (a *Attachment) Run() error {
	if err := a.Start(); err != nil {
		return err
	}
	return a.Wait()
}

// Resize changes the size of the command's terminal. After Start has returned,
// it may be called from any goroutine.
func (a *Attachment) Resize(size *cordonv1.TerminalSize) error {
	if a.session == nil {
		return errNotStarted
	}
	return a.session.resize(size)
}

// SendInput gives stdin, its end, a signal or a new size to the running detached command with
// the given id. It waits while the command does not read.
func (s *Sandbox) SendInput(ctx context.Context, id string, input *cordonv1.Input) error {
	_, err := s.client.rpc.SendInput(ctx, &cordonv1.SendInputRequest{Sandbox: s.ref, CommandId: id, Input: input})
	return s.client.translate(ctx, err)
}
