package envd

import (
	"context"
	"slices"
	"syscall"
	"time"

	"connectrpc.com/connect"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	envdv1 "github.com/cordon/cordon/gen/envd/v1"
	"github.com/cordon/cordon/internal/remote/web"
)

const (
	// inputChunk is well within the supervisor's limit on a request.
	inputChunk = 1 << 20
	// killPatience bounds the wait for a command that has been killed.
	killPatience = 5 * time.Second
)

func (c *call) write(ctx context.Context, info *cordonv1.CommandInfo, input *envdv1.Input) error {
	data := input.GetStdin()
	if _, toTerminal := input.GetStream().(*envdv1.Input_Pty); toTerminal != info.GetTerminal() {
		return web.Invalid("a command on a terminal takes its input as pty, and any other as stdin")
	} else if toTerminal {
		data = input.GetPty()
	}
	for chunk := range slices.Chunk(data, inputChunk) {
		if err := c.sandbox.Box.SendInput(ctx, info.GetId(), &cordonv1.Input{Input: &cordonv1.Input_Stdin{Stdin: chunk}}); err != nil {
			return err
		}
	}
	return nil
}

func (c *call) sendInput(ctx context.Context, req *envdv1.SendInputRequest) (*envdv1.Empty, error) {
	info, err := c.find(ctx, req.GetProcess(), nil)
	if err != nil {
		return nil, err
	}
	return &envdv1.Empty{}, c.write(ctx, info, req.GetInput())
}

func (c *call) streamInput(ctx context.Context, stream *connect.ClientStream[envdv1.StreamInputRequest]) (err error) {
	var info *cordonv1.CommandInfo
	for err == nil && stream.Receive() {
		switch req := stream.Msg(); {
		case req.GetStart() != nil:
			info, err = c.find(ctx, req.GetStart().GetProcess(), nil)
		case info == nil:
			err = web.Invalid("the first message must be a start")
		case req.GetData() != nil:
			err = c.write(ctx, info, req.GetData().GetInput())
		}
	}
	if err != nil {
		return err
	}
	return stream.Err()
}

func (c *call) closeStdin(ctx context.Context, req *envdv1.ProcessRequest) (*envdv1.Empty, error) {
	info, err := c.find(ctx, req.GetProcess(), nil)
	if err != nil {
		return nil, err
	} else if info.GetTerminal() {
		return nil, web.Invalid("a terminal's input cannot be closed; send it Ctrl-D")
	}
	return &envdv1.Empty{}, c.sandbox.Box.SendInput(ctx, info.GetId(), &cordonv1.Input{Input: &cordonv1.Input_StdinEnd{StdinEnd: &cordonv1.StdinEnd{}}})
}

func (c *call) update(ctx context.Context, req *envdv1.UpdateRequest) (*envdv1.Empty, error) {
	info, err := c.find(ctx, req.GetProcess(), nil)
	if err == nil && req.GetPty() != nil {
		err = c.sandbox.Box.SendInput(ctx, info.GetId(), &cordonv1.Input{Input: &cordonv1.Input_Resize{Resize: sizeOf(req.GetPty())}})
	}
	return &envdv1.Empty{}, err
}

func (c *call) sendSignal(ctx context.Context, req *envdv1.SendSignalRequest) (*envdv1.Empty, error) {
	signal := syscall.Signal(req.GetSignal())
	if signal != syscall.SIGKILL && signal != syscall.SIGTERM {
		return nil, web.Unsupported("the signal "+req.GetSignal().String(), "only SIGKILL and SIGTERM can be sent")
	}
	info, err := c.find(ctx, req.GetProcess(), nil)
	if err == nil {
		err = c.sandbox.Box.SignalCommand(ctx, info.GetId(), signal)
	}
	if err == nil && signal == syscall.SIGKILL {
		// So that the caller's next command finds it gone. The signal has been sent either way.
		ctx, cancel := context.WithTimeout(ctx, killPatience)
		defer cancel()
		_, _ = c.sandbox.Box.WaitCommand(ctx, info.GetId())
	}
	return &envdv1.Empty{}, err
}
