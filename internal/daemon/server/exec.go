package server

import (
	"cmp"
	"context"
	"errors"
	"io"
	"sync"

	"golang.org/x/sys/unix"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/command"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

// errNoStart is the error for a stream that does not open with its start message.
func errNoStart(recvErr error) error {
	if recvErr != nil && !errors.Is(recvErr, io.EOF) {
		return recvErr
	}
	return invalid("start", "the first message must be a start")
}

// serialized lets stdout and stderr share a stream, which takes one Send at a time.
func serialized[T any](send func(T) error) func(T) error {
	var mu sync.Mutex
	return func(message T) error {
		mu.Lock()
		defer mu.Unlock()
		return send(message)
	}
}

// outputs returns the functions that send stdout and stderr. gRPC encodes a
// message before Send returns, so the data needs no copy.
func outputs[T any](send func(T) error, stdout, stderr func(*cordonv1.Output) T) (deliver [2]func(stdio.Chunk) error) {
	for i, wrap := range []func(*cordonv1.Output) T{stdout, stderr} {
		deliver[i] = func(c stdio.Chunk) error {
			return send(wrap(&cordonv1.Output{Data: c.Data, Offset: c.Offset, Dropped: c.Dropped}))
		}
	}
	return deliver
}

func execOptions(start *cordonv1.ExecStart) (command.StartOptions, error) {
	opts := command.StartOptions{
		Detached: start.GetDetached(), EmptyStdin: start.GetEmptyStdin(), CommandID: start.GetCommandId(),
		Offsets: [2]uint64{start.GetStdoutOffset(), start.GetStderrOffset()},
	}
	switch {
	case opts.EmptyStdin && start.GetCommand().GetTerminal() != nil:
		return opts, invalid("start.empty_stdin", "a terminal's input cannot be closed; send stdin_end")
	case opts.CommandID != "" && start.GetRequestId() == "":
		return opts, invalid("start.command_id", "only a call with a request_id can be resumed")
	case opts.CommandID == "" && opts.Offsets != [2]uint64{}:
		return opts, invalid("start.command_id", "it is required with an offset")
	}
	return opts, identify(&opts, "start.request_id", start.GetRequestId(), &cordonv1.ExecStart{Command: start.GetCommand(), EmptyStdin: opts.EmptyStdin, Detached: opts.Detached})
}

// Exec implements the API.
func (s *Server) Exec(stream cordonv1.SupervisorService_ExecServer) error {
	ctx, abort := context.WithCancelCause(stream.Context())
	defer abort(nil)
	first, err := stream.Recv()
	start := first.GetStart()
	if start == nil {
		return errNoStart(err)
	}
	opts, err := execOptions(start)
	if err != nil {
		return err
	}
	a, err := s.start(ctx, start.GetSandbox(), start.GetCommand(), "start.command", opts)
	if err != nil {
		return err
	}
	defer a.Close()
	if opts.Detached && opts.RequestID != "" {
		a.Follow(opts.CommandID != "")
	}
	// The command is described before new input can move its stdin_offset.
	info := commandToProto(a.Command)
	// This goroutine ends when the handler returns, which fails its Recv.
	go func() {
		if err := feed(ctx, a.Command, stream.Recv); err != nil {
			abort(err)
		} else if opts.RequestID == "" && !opts.Detached {
			a.CloseStdin(ctx)
		}
	}()

	send := serialized(stream.Send)
	if info.GetPid() != 0 {
		info.Result = nil
		// A failed Send has cancelled ctx, and the command must still be waited for.
		_ = send(&cordonv1.ExecResponse{Response: &cordonv1.ExecResponse_Started{Started: info}})
	}
	result, err := a.Copy(ctx, outputs(send,
		func(o *cordonv1.Output) *cordonv1.ExecResponse {
			return &cordonv1.ExecResponse{Response: &cordonv1.ExecResponse_Stdout{Stdout: o}}
		},
		func(o *cordonv1.Output) *cordonv1.ExecResponse {
			return &cordonv1.ExecResponse{Response: &cordonv1.ExecResponse_Stderr{Stderr: o}}
		},
	))
	if err = cmp.Or(context.Cause(ctx), err); err != nil {
		return err
	}
	last := func() error {
		return send(&cordonv1.ExecResponse{Response: &cordonv1.ExecResponse_Result{Result: resultToProto(result)}})
	}
	if opts.RequestID == "" {
		return last()
	}
	return s.untilReceived(ctx, last)
}

// untilReceived sends a result, and waits for the caller to confirm it by cancelling the call.
// A Send only queues its message, which a kill of the supervisor would still lose.
func (s *Server) untilReceived(ctx context.Context, send func() error) error {
	// The caller's next call may follow at once, so the wait is counted apart from per_caller.calls.
	release, full := s.confirmations.Take(callerOf(ctx).UID, s.manager.Config().PerCaller.Calls, "calls")
	connectionOf(ctx).releaseCall()
	if full != nil {
		return send()
	}
	defer release()
	if err := send(); err != nil {
		return err
	}
	select {
	case <-ctx.Done():
	case <-s.draining:
	}
	return nil
}

// Attach implements the API.
func (s *Server) Attach(stream cordonv1.SupervisorService_AttachServer) error {
	ctx, abort := context.WithCancelCause(stream.Context())
	defer abort(nil)
	first, err := stream.Recv()
	start := first.GetStart()
	if start == nil {
		return errNoStart(err)
	}
	c, err := s.findCommand(ctx, start.GetSandbox(), start.GetCommandId())
	if err != nil {
		return err
	}
	a, err := c.Attach(command.AttachOptions{
		Offsets: [2]uint64{start.GetStdoutOffset(), start.GetStderrOffset()}, Resumable: start.GetResumable(), Resumed: start.GetResumed(),
	})
	if err != nil {
		return err
	}
	defer a.Close()
	send := serialized(stream.Send)
	if err := send(&cordonv1.AttachResponse{Response: &cordonv1.AttachResponse_Started{Started: commandToProto(c)}}); err != nil {
		return err
	}
	go func() {
		if err := feed(ctx, c, stream.Recv); err != nil {
			abort(err)
		}
	}()
	result, err := a.Copy(ctx, outputs(send,
		func(o *cordonv1.Output) *cordonv1.AttachResponse {
			return &cordonv1.AttachResponse{Response: &cordonv1.AttachResponse_Stdout{Stdout: o}}
		},
		func(o *cordonv1.Output) *cordonv1.AttachResponse {
			return &cordonv1.AttachResponse{Response: &cordonv1.AttachResponse_Stderr{Stderr: o}}
		},
	))
	if err = cmp.Or(context.Cause(ctx), err); err != nil {
		return err
	}
	return send(&cordonv1.AttachResponse{Response: &cordonv1.AttachResponse_Result{Result: resultToProto(result)}})
}

// SendInput implements the API.
func (s *Server) SendInput(ctx context.Context, req *cordonv1.SendInputRequest) (*cordonv1.SendInputResponse, error) {
	c, err := s.findCommand(ctx, req.GetSandbox(), req.GetCommandId())
	if err != nil {
		return nil, err
	}
	switch info := c.Info(); {
	case !info.Detached:
		return nil, invalid("command_id", "command %s is not detached: its input comes from the call that started it", info.ID)
	case info.Result != nil:
		return nil, errdefs.New(errdefs.CommandNotFound, "command_id", "command %s has ended", info.ID)
	case info.StdinEnded && !info.Terminal && len(req.GetInput().GetStdin()) > 0:
		return nil, invalid("input.stdin", "the command's stdin is closed")
	}
	return &cordonv1.SendInputResponse{}, cmp.Or(apply(ctx, c, req.GetInput()), ctx.Err())
}

// feed applies a stream's inputs to a command, until the client closes its side.
func feed[Request interface{ GetInput() *cordonv1.Input }](ctx context.Context, c *command.Command, recv func() (Request, error)) error {
	for {
		req, err := recv()
		if errors.Is(err, io.EOF) {
			return nil
		}
		if err == nil {
			err = apply(ctx, c, req.GetInput())
		}
		if err != nil {
			return err
		}
	}
}

func apply(ctx context.Context, c *command.Command, input *cordonv1.Input) error {
	switch input := input.GetInput().(type) {
	case *cordonv1.Input_Stdin:
		return c.Streams().Write(ctx, input.Stdin)
	case *cordonv1.Input_StdinEnd:
		c.CloseStdin(ctx)
	case *cordonv1.Input_Signal:
		if err := spec.CheckSignal("input.signal", input.Signal); err != nil {
			return err
		}
		c.Signal(unix.Signal(input.Signal))
	case *cordonv1.Input_Resize:
		size := sizeFromProto(input.Resize)
		if err := size.Check("input.resize"); err != nil {
			return err
		}
		if err := c.Streams().Resize(size); errors.Is(err, stdio.ErrNoTerminal) {
			return invalid("input.resize", "%w", err)
		}
	default:
		return invalid("input", "every message after the first must be an input")
	}
	return nil
}
