package server

import (
	"cmp"
	"context"

	"golang.org/x/sys/unix"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/sandbox"
	"github.com/cordon/cordon/internal/spec"
)

const (
	defaultRunOutput = 1 << 20
	maxRunOutput     = 16 << 20
)

// prepare checks a command and finds the sandbox that it is for.
func (s *Server) prepare(ctx context.Context, ref string, p *cordonv1.Command, field string) (*sandbox.Sandbox, spec.Command, error) {
	command, err := commandFromProto(p, field)
	if err != nil {
		return nil, command, err
	}
	box, err := s.find(ctx, ref)
	return box, command, err
}

func (s *Server) findCommand(ctx context.Context, ref, id string) (*sandbox.Command, error) {
	box, err := s.find(ctx, ref)
	if err != nil {
		return nil, err
	}
	return box.Command(id)
}

// cappedBuffer keeps the start of what is written to it, while its caller has room.
type cappedBuffer struct {
	account   *account
	data      []byte
	limit     int
	truncated bool
}

func (b *cappedBuffer) Write(data []byte) (int, error) {
	kept := min(len(data), b.limit-len(b.data))
	if b.truncated || !b.account.hold(kept) {
		kept = 0
	}
	b.data, b.truncated = append(b.data, data[:kept]...), b.truncated || kept < len(data)
	return len(data), nil
}

// Run implements the API.
func (s *Server) Run(ctx context.Context, req *cordonv1.RunRequest) (*cordonv1.RunResponse, error) {
	limit := int(cmp.Or(req.GetMaxOutputBytes(), defaultRunOutput))
	if limit > maxRunOutput {
		return nil, invalid("max_output_bytes", "%d; at most %d. Exec streams any amount", limit, maxRunOutput)
	}
	if req.GetCommand().GetTerminal() != nil {
		return nil, invalid("command.terminal", "Run has no terminal; use Exec")
	}
	box, command, err := s.prepare(ctx, req.GetSandbox(), req.GetCommand(), "command")
	if err != nil {
		return nil, err
	}
	c, err := box.Exec(ctx, command)
	if err != nil {
		return nil, err
	}
	// Collect closes stdin, which ends a write that the command never read.
	go func() {
		c.Streams().Write(ctx, req.GetStdin())
		c.Streams().CloseStdin(ctx)
	}()
	account := connectionOf(ctx).account
	stdout, stderr := cappedBuffer{account: account, limit: limit}, cappedBuffer{account: account, limit: limit}
	result := c.Collect(&stdout, &stderr)
	account.add(-len(stdout.data) - len(stderr.data)) // They are counted again as the response.
	return &cordonv1.RunResponse{
		Stdout: stdout.data, Stderr: stderr.data, Truncated: stdout.truncated || stderr.truncated, Result: resultToProto(result),
	}, ctx.Err()
}

// StartCommand implements the API.
func (s *Server) StartCommand(ctx context.Context, req *cordonv1.StartCommandRequest) (*cordonv1.StartCommandResponse, error) {
	box, command, err := s.prepare(ctx, req.GetSandbox(), req.GetCommand(), "command")
	if err != nil {
		return nil, err
	}
	c, err := box.Detach(ctx, command, req.GetOpenStdin())
	if err != nil {
		return nil, err
	}
	return &cordonv1.StartCommandResponse{Command: commandToProto(c)}, nil
}

// ListCommands implements the API.
func (s *Server) ListCommands(ctx context.Context, req *cordonv1.ListCommandsRequest) (*cordonv1.ListCommandsResponse, error) {
	box, err := s.find(ctx, req.GetSandbox())
	if err != nil {
		return nil, err
	}
	return &cordonv1.ListCommandsResponse{Commands: each(box.Commands(), commandToProto)}, nil
}

// SignalCommand implements the API.
func (s *Server) SignalCommand(ctx context.Context, req *cordonv1.SignalCommandRequest) (*cordonv1.SignalCommandResponse, error) {
	if err := spec.CheckSignal("signal", req.GetSignal()); err != nil {
		return nil, err
	}
	c, err := s.findCommand(ctx, req.GetSandbox(), req.GetCommandId())
	if err != nil {
		return nil, err
	}
	c.Signal(unix.Signal(req.GetSignal()))
	return &cordonv1.SignalCommandResponse{}, nil
}

// WaitCommand implements the API.
func (s *Server) WaitCommand(ctx context.Context, req *cordonv1.WaitCommandRequest) (*cordonv1.WaitCommandResponse, error) {
	c, err := s.findCommand(ctx, req.GetSandbox(), req.GetCommandId())
	if err != nil {
		return nil, err
	}
	result, err := c.Wait(ctx)
	return &cordonv1.WaitCommandResponse{Result: resultToProto(result)}, err
}
