package server

import (
	"context"
	"errors"
	"io"
	"sync"

	"golang.org/x/sys/unix"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/sandbox"
	"github.com/cordon/cordon/internal/spec"
	"github.com/cordon/cordon/internal/stdio"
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

// outputWriter turns writes into Output messages. gRPC encodes a message before
// Send returns, so the data needs no copy.
type outputWriter struct {
	offset uint64
	send   func(*cordonv1.Output) error
}

func (w *outputWriter) Write(data []byte) (int, error) {
	err := w.send(&cordonv1.Output{Data: data, Offset: w.offset})
	w.offset += uint64(len(data))
	return len(data), err
}

// Exec implements the API.
func (s *Server) Exec(stream cordonv1.SupervisorService_ExecServer) error {
	ctx, abort := context.WithCancelCause(stream.Context())
	defer abort(nil)
	first, err := stream.Recv()
	if first.GetStart() == nil {
		return errNoStart(err)
	}
	box, command, err := s.prepare(ctx, first.GetStart().GetSandbox(), first.GetStart().GetCommand(), "start.command")
	if err != nil {
		return err
	}
	c, err := box.Exec(ctx, command)
	if err != nil {
		return err
	}
	// It ends when this handler returns, which fails its Recv.
	go func() {
		if err := feed(ctx, c, stream.Recv); err != nil {
			abort(err)
		} else {
			c.Streams().CloseStdin(ctx)
		}
	}()

	send := serialized(stream.Send)
	if info := commandToProto(c); info.GetPid() != 0 {
		info.Result = nil
		// A failed Send has cancelled ctx, and the command must still be collected.
		_ = send(&cordonv1.ExecResponse{Response: &cordonv1.ExecResponse_Started{Started: info}})
	}
	result := c.Collect(
		&outputWriter{send: func(o *cordonv1.Output) error {
			return send(&cordonv1.ExecResponse{Response: &cordonv1.ExecResponse_Stdout{Stdout: o}})
		}},
		&outputWriter{send: func(o *cordonv1.Output) error {
			return send(&cordonv1.ExecResponse{Response: &cordonv1.ExecResponse_Stderr{Stderr: o}})
		}},
	)
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	return send(&cordonv1.ExecResponse{Response: &cordonv1.ExecResponse_Result{Result: resultToProto(result)}})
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
	send := serialized(stream.Send)
	ready := func() error {
		go func() {
			if err := feed(ctx, c, stream.Recv); err != nil {
				abort(err)
			}
		}()
		return send(&cordonv1.AttachResponse{Response: &cordonv1.AttachResponse_Started{Started: commandToProto(c)}})
	}
	output := func(c stdio.Chunk) *cordonv1.Output {
		return &cordonv1.Output{Data: c.Data, Offset: c.Offset, Dropped: c.Dropped}
	}
	result, err := c.Attach(ctx, [2]uint64{start.GetStdoutOffset(), start.GetStderrOffset()}, ready, [2]func(stdio.Chunk) error{
		func(c stdio.Chunk) error {
			return send(&cordonv1.AttachResponse{Response: &cordonv1.AttachResponse_Stdout{Stdout: output(c)}})
		},
		func(c stdio.Chunk) error {
			return send(&cordonv1.AttachResponse{Response: &cordonv1.AttachResponse_Stderr{Stderr: output(c)}})
		},
	})
	if ctx.Err() != nil {
		return context.Cause(ctx)
	}
	if err != nil {
		return err
	}
	return send(&cordonv1.AttachResponse{Response: &cordonv1.AttachResponse_Result{Result: resultToProto(result)}})
}

// feed applies a stream's inputs to a command, until the client closes its side.
func feed[Request interface{ GetInput() *cordonv1.Input }](ctx context.Context, c *sandbox.Command, recv func() (Request, error)) error {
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

func apply(ctx context.Context, c *sandbox.Command, input *cordonv1.Input) error {
	switch input := input.GetInput().(type) {
	case *cordonv1.Input_Stdin:
		c.Streams().Write(ctx, input.Stdin)
	case *cordonv1.Input_StdinEnd:
		c.Streams().CloseStdin(ctx)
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
