package server

import (
	"cmp"
	"context"
	"crypto/sha256"
	"time"

	"golang.org/x/sys/unix"
	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/daemon/meter"
	"github.com/cordon/cordon/internal/model/clip"
	"github.com/cordon/cordon/internal/model/errdefs"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/command"
	"github.com/cordon/cordon/internal/sandbox/stdio"
)

const (
	defaultRunOutput = 1 << 20
	maxRunOutput     = 16 << 20
	// runRetention is how long the output of a repeatable Run is kept after its
	// response is queued. A call with one response cannot say that it arrived.
	runRetention = 3 * time.Second
)

// start checks a command, and starts it in the sandbox that it is for.
func (s *Server) start(ctx context.Context, ref string, p *cordonv1.Command, field string, opts command.StartOptions) (*command.Attachment, error) {
	command, err := commandFromProto(p, field)
	if err != nil {
		return nil, err
	}
	box, err := s.find(ctx, ref)
	if err != nil {
		return nil, err
	}
	return box.Start(ctx, command, opts)
}

// identify makes a start repeatable if it has a request id. A repeat must have the same
// id and the same fields in compared.
func identify(opts *command.StartOptions, field, requestID string, compared proto.Message) error {
	if requestID == "" {
		return nil
	}
	if len(requestID) > maxRequestID {
		return invalid(field, "%d bytes; at most %d", len(requestID), maxRequestID)
	}
	encoded, err := proto.MarshalOptions{Deterministic: true}.MarshalAppend([]byte(proto.MessageName(compared)), compared)
	sum := sha256.Sum256(encoded)
	opts.RequestID, opts.Fingerprint = requestID, sum[:]
	return err
}

func (s *Server) findCommand(ctx context.Context, ref, id string) (*command.Command, error) {
	box, err := s.find(ctx, ref)
	if err != nil {
		return nil, err
	}
	return box.Command(id)
}

// cappedBuffer keeps the start of a stream, while its caller has room.
type cappedBuffer struct {
	held      *meter.Call
	source    *stdio.Replay
	data      []byte
	limit     int
	truncated bool
}

func (b *cappedBuffer) add(c stdio.Chunk) error {
	if c.Dropped > 0 {
		return errdefs.New(errdefs.AlreadyExists, "request_id", "its command has run already, and the output is no longer kept")
	}
	kept := min(len(c.Data), b.limit-len(b.data))
	if b.truncated || !b.held.TryAdd(kept) {
		kept = 0
		b.source.Cut()
	}
	b.data, b.truncated = append(b.data, c.Data[:kept]...), b.truncated || kept < len(c.Data)
	return nil
}

// bytes returns what was kept, without a character that has been cut.
func (b *cappedBuffer) bytes() []byte {
	if b.truncated {
		return clip.TrimEnd(b.data)
	}
	return b.data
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
	// One byte more tells output that was cut from output that just fits.
	opts := command.StartOptions{Head: limit + 1, EmptyStdin: len(req.GetStdin()) == 0}
	compared := &cordonv1.RunRequest{Command: req.GetCommand(), Stdin: req.GetStdin(), MaxOutputBytes: req.GetMaxOutputBytes()}
	if err := identify(&opts, "request_id", req.GetRequestId(), compared); err != nil {
		return nil, err
	}
	ctx, abort := context.WithCancelCause(ctx)
	defer abort(nil)
	a, err := s.start(ctx, req.GetSandbox(), req.GetCommand(), "command", opts)
	if err != nil {
		return nil, err
	}
	if !opts.EmptyStdin {
		// The command's end closes stdin, which ends a write that it never read.
		go func() {
			if err := a.Streams().WriteRest(ctx, req.GetStdin()); err != nil {
				abort(err)
			}
			a.CloseStdin(ctx)
		}()
	}
	held := connectionOf(ctx).held
	stdout := cappedBuffer{held: held, limit: limit, source: &a.Streams().Output[0]}
	stderr := cappedBuffer{held: held, limit: limit, source: &a.Streams().Output[1]}
	result, err := a.Copy(ctx, [2]func(stdio.Chunk) error{stdout.add, stderr.add})
	held.Add(-len(stdout.data) - len(stderr.data)) // They are counted again as the response.
	if err = cmp.Or(context.Cause(ctx), err); err != nil || opts.RequestID == "" {
		a.Close()
	} else {
		a.CloseAfter(runRetention)
	}
	return &cordonv1.RunResponse{
		Stdout: stdout.bytes(), Stderr: stderr.bytes(), Truncated: stdout.truncated || stderr.truncated, Result: resultToProto(result),
	}, err
}

// StartCommand implements the API.
func (s *Server) StartCommand(ctx context.Context, req *cordonv1.StartCommandRequest) (*cordonv1.StartCommandResponse, error) {
	opts := command.StartOptions{Detached: true, EmptyStdin: !req.GetOpenStdin() && req.GetCommand().GetTerminal() == nil}
	compared := &cordonv1.StartCommandRequest{Command: req.GetCommand(), OpenStdin: req.GetOpenStdin()}
	if err := identify(&opts, "request_id", req.GetRequestId(), compared); err != nil {
		return nil, err
	}
	a, err := s.start(ctx, req.GetSandbox(), req.GetCommand(), "command", opts)
	if err != nil {
		return nil, err
	}
	defer a.Close()
	if a.Info().PID == 0 {
		// The command could not start. Its result, which says why, is ready once Copy returns.
		nowhere := func(stdio.Chunk) error { return nil }
		if _, err := a.Copy(ctx, [2]func(stdio.Chunk) error{nowhere, nowhere}); err != nil {
			return nil, err
		}
	}
	return &cordonv1.StartCommandResponse{Command: commandToProto(a.Command)}, nil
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
