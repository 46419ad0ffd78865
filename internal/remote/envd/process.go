package envd

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"net/http"
	"slices"
	"strings"
	"syscall"
	"time"

	"connectrpc.com/connect"
	"google.golang.org/protobuf/encoding/protojson"
	"google.golang.org/protobuf/proto"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	envdv1 "github.com/cordon/cordon/gen/envd/v1"
	"github.com/cordon/cordon/internal/remote/access"
	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/web"
)

const (
	// annotationPrefix begins the annotation of a command, which is a stored format. What
	// List says of the command follows, in JSON.
	annotationPrefix = "envd/1 "
	maxAnnotation    = 64 << 10
	maxTag           = 1 << 10
)

func (s *Service) addProcess(prefix string) {
	streaming(s, prefix+"Start", (*call).start)
	streaming(s, prefix+"Connect", (*call).connect)
	unary(s, prefix+"List", (*call).list)
	unary(s, prefix+"Update", (*call).update)
	unary(s, prefix+"SendInput", (*call).sendInput)
	unary(s, prefix+"CloseStdin", (*call).closeStdin)
	unary(s, prefix+"SendSignal", (*call).sendSignal)
	s.handlers[prefix+"StreamInput"] = connect.NewClientStreamHandlerSimple(prefix+"StreamInput",
		func(ctx context.Context, stream *connect.ClientStream[envdv1.StreamInputRequest]) (*envdv1.Empty, error) {
			c := callIn(ctx)
			return &envdv1.Empty{}, c.toConnect(ctx, c.streamInput(ctx, stream))
		}, options())
}

// start starts a command that outlives the call. The call's deadline is also the command's.
func (c *call) start(ctx context.Context, req *envdv1.StartRequest, out *sender[envdv1.ProcessResponse]) error {
	var cmd *client.Cmd
	var stdout, stderr *output
	try := func() (_ *cordonv1.CommandInfo, err error) {
		if cmd, err = c.command(ctx, req); err != nil {
			return nil, err
		}
		stdout, stderr = outputsTo(out, cmd.Terminal != nil)
		cmd.Stdout, cmd.Stderr = stdout, stderr
		err = cmd.Start()
		return cmd.Info, err
	}
	err := c.begin(out, try)
	if errors.Is(err, client.ErrSandboxNotRunning) {
		if _, err = access.Running(ctx, c.node, c.sandbox, true); err == nil {
			err = c.begin(out, try)
		}
	}
	if exit, ok := errors.AsType[*client.ExitError](err); ok {
		if _, err := c.readHome(ctx); err != nil {
			return err
		}
		return web.Invalid("cannot start the command: %s", exit.Result.GetMessage())
	} else if err != nil {
		return err
	}
	if err = cmd.Wait(); errors.Is(ctx.Err(), context.Canceled) {
		return c.leave(ctx, cmd.Info, [2]uint64{stdout.sent, stderr.sent})
	}
	return c.end(ctx, out, cmd.Result, err)
}

func (c *call) command(ctx context.Context, req *envdv1.StartRequest) (*client.Cmd, error) {
	program := req.GetProcess()
	if len(req.GetTag()) > maxTag {
		return nil, web.Invalid("a tag has at most %d bytes", maxTag)
	}
	cmd := c.sandbox.Box.Command(ctx, program.GetCmd(), program.GetArgs()...)
	cmd.User, cmd.Detach, cmd.OpenStdin, cmd.Annotation = c.user, true, req.Stdin == nil || req.GetStdin(), annotate(req)
	for name, value := range program.GetEnvs() {
		if strings.Contains(name, "=") {
			return nil, web.Invalid("envs: the name %.64q has an equals sign", name)
		}
		cmd.Env = append(cmd.Env, name+"="+value)
	}
	if pty := req.GetPty(); pty != nil {
		cmd.Terminal = sizeOf(pty)
	}
	cmd.Dir, cmd.DirFromHome = c.expand(program.GetCwd()), true
	if deadline, ok := ctx.Deadline(); ok {
		cmd.Timeout = max(time.Until(deadline), time.Millisecond)
	}
	return cmd, nil
}

func sizeOf(pty *envdv1.Terminal) *cordonv1.TerminalSize {
	return &cordonv1.TerminalSize{Columns: pty.GetSize().GetCols(), Rows: pty.GetSize().GetRows()}
}

// annotate returns what the supervisor is to keep of a request. Of one that is too large, that is only the tag.
func annotate(req *envdv1.StartRequest) string {
	// A message that was decoded can be encoded.
	text, _ := protojson.Marshal(&envdv1.ListResponse_Process{Config: req.GetProcess(), Tag: req.Tag})
	if len(annotationPrefix)+len(text) > maxAnnotation {
		text, _ = protojson.Marshal(&envdv1.ListResponse_Process{Tag: req.Tag})
	}
	return annotationPrefix + string(text)
}

// describe returns what List says of a command.
func describe(info *cordonv1.CommandInfo) *envdv1.ListResponse_Process {
	p := &envdv1.ListResponse_Process{}
	if text, ok := strings.CutPrefix(info.GetAnnotation(), annotationPrefix); !ok || protojson.Unmarshal([]byte(text), p) != nil {
		proto.Reset(p)
	}
	if p.Pid = info.GetPid(); p.Config == nil {
		p.Config = &envdv1.Program{}
		for i, arg := range info.GetArgv() {
			if i == 0 {
				p.Config.Cmd = text(arg)
			} else {
				p.Config.Args = append(p.Config.Args, text(arg))
			}
		}
	}
	return p
}

// text converts a name that need not be UTF-8.
func text(name []byte) string { return strings.ToValidUTF8(string(name), "\uFFFD") }

// connect joins a command at the first output that no client has been sent. It must be running, unless its client left before its end.
func (c *call) connect(ctx context.Context, req *envdv1.ProcessRequest, out *sender[envdv1.ProcessResponse]) error {
	unread := c.sandbox.Record.Unread
	info, err := c.find(ctx, req.GetProcess(), unread)
	if err != nil {
		return err
	}
	from, wasLeft := unread[node.UnreadKey(info)]
	if !wasLeft {
		from = [2]uint64{info.GetStdoutOffset(), info.GetStderrOffset()}
	}
	a := c.sandbox.Box.Attach(ctx, info.GetId())
	stdout, stderr := outputsTo(out, info.GetTerminal())
	a.StdoutOffset, a.StderrOffset, a.Stdout, a.Stderr = from[0], from[1], stdout, stderr
	if err := c.begin(out, func() (*cordonv1.CommandInfo, error) { return info, a.Start() }); err != nil {
		return err
	}
	if wasLeft {
		// After a failure, a later client gets some output again.
		_ = c.node.SetUnread(ctx, c.sandbox, info, nil)
	}
	if err = a.Wait(); errors.Is(ctx.Err(), context.Canceled) {
		return c.leave(ctx, info, [2]uint64{a.StdoutOffset - stdout.unsent, a.StderrOffset - stderr.unsent})
	}
	return c.end(ctx, out, a.Result, err)
}

// leave notes how far a stream had come when it was cut, and returns its error.
func (c *call) leave(ctx context.Context, command *cordonv1.CommandInfo, offsets [2]uint64) error {
	// If the sandbox has stopped or gone, so has the command.
	_ = c.node.SetUnread(context.WithoutCancel(ctx), c.sandbox, command, &offsets)
	return connect.NewError(connect.CodeUnavailable, errLeft)
}

var errLeft = errors.New("the stream was cut, as by a restart of cordon-api; the command runs on, and connect goes on from here")

func event(e *envdv1.ProcessEvent) *envdv1.ProcessResponse { return &envdv1.ProcessResponse{Event: e} }

// begin calls join, and sends the start event ahead of any output that join sets going.
func (c *call) begin(out *sender[envdv1.ProcessResponse], join func() (*cordonv1.CommandInfo, error)) error {
	out.mu.Lock()
	defer out.mu.Unlock()
	info, err := join()
	if err == nil {
		out.sendLocked(event(&envdv1.ProcessEvent{Kind: &envdv1.ProcessEvent_Start_{Start: &envdv1.ProcessEvent_Start{Pid: info.GetPid()}}}))
		out.keepAlive(c.header, event(&envdv1.ProcessEvent{Kind: &envdv1.ProcessEvent_Keepalive{Keepalive: &envdv1.Empty{}}}))
	}
	return err
}

// output sends one of a command's streams. It never fails, since the client would then signal the command.
type output struct {
	out                  *sender[envdv1.ProcessResponse]
	isTerminal, isStderr bool
	// unsent counts the bytes that came after the stream had been cut.
	sent, unsent uint64
}

func outputsTo(out *sender[envdv1.ProcessResponse], isTerminal bool) (stdout, stderr *output) {
	return &output{out: out, isTerminal: isTerminal}, &output{out: out, isTerminal: isTerminal, isStderr: true}
}

func (o *output) Write(p []byte) (int, error) {
	data := &envdv1.ProcessEvent_Data{Stream: &envdv1.ProcessEvent_Data_Stdout{Stdout: p}}
	if o.isTerminal {
		data.Stream = &envdv1.ProcessEvent_Data_Pty{Pty: p}
	} else if o.isStderr {
		data.Stream = &envdv1.ProcessEvent_Data_Stderr{Stderr: p}
	}
	if o.out.send(event(&envdv1.ProcessEvent{Kind: &envdv1.ProcessEvent_Data_{Data: data}})) {
		o.sent += uint64(len(p))
	} else {
		o.unsent += uint64(len(p))
	}
	return len(p), nil
}

// end sends the end event, or returns why there is none. waitErr came with the result.
func (c *call) end(ctx context.Context, out *sender[envdv1.ProcessResponse], result *cordonv1.Result, waitErr error) error {
	if lost, ok := errors.AsType[*client.LostOutputError](waitErr); ok {
		return connect.NewError(connect.CodeDataLoss, lost)
	} else if result == nil || ctx.Err() != nil {
		return cmp.Or(ctx.Err(), waitErr)
	} else if result.GetOutcome() == cordonv1.Outcome_OUTCOME_TIMED_OUT {
		return web.Errorf(http.StatusGatewayTimeout, "the command %s", result.GetMessage())
	}
	end := &envdv1.ProcessEvent_End{ExitCode: result.GetExitCode(), Exited: true, Status: fmt.Sprint("exit status ", result.GetExitCode())}
	if signal := result.GetSignal(); signal != 0 {
		// It may have ended with its sandbox.
		if _, err := access.Running(ctx, c.node, c.sandbox, false); errors.Is(err, access.ErrGone) || errors.Is(err, access.ErrPaused) {
			return err
		}
		end = &envdv1.ProcessEvent_End{ExitCode: -1, Status: "signal: " + syscall.Signal(signal).String()}
	}
	if end.GetExitCode() != 0 {
		end.Error = new(end.GetStatus())
	}
	if result.GetOutcome() == cordonv1.Outcome_OUTCOME_OUT_OF_MEMORY {
		end.Error = new(end.GetStatus() + ": " + result.GetMessage())
	}
	out.send(event(&envdv1.ProcessEvent{Kind: &envdv1.ProcessEvent_End_{End: end}}))
	return nil
}

// commands returns the commands that run or are among unread, oldest first.
func (c *call) commands(ctx context.Context, unread map[string][2]uint64) (running []*cordonv1.CommandInfo, _ error) {
	all, err := c.sandbox.Box.Commands(ctx)
	for _, info := range all {
		if _, isUnread := unread[node.UnreadKey(info)]; info.GetDetached() && (info.GetResult() == nil || isUnread) && info.GetPid() != 0 {
			running = append(running, info)
		}
	}
	return running, err
}

func (c *call) find(ctx context.Context, selector *envdv1.Selector, unread map[string][2]uint64) (*cordonv1.CommandInfo, error) {
	if selector.GetBy() == nil {
		return nil, web.Invalid("process must have a pid or a tag")
	}
	running, err := c.commands(ctx, unread)
	if err != nil {
		return nil, err
	}
	tag := selector.GetTag()
	for _, info := range slices.Backward(running) {
		if info.GetPid() == selector.GetPid() || tag != "" && describe(info).GetTag() == tag {
			return info, nil
		}
	}
	if tag != "" {
		return nil, web.Errorf(http.StatusNotFound, "no running command has the tag %.64q", tag)
	}
	return nil, web.Errorf(http.StatusNotFound, "no running command has the pid %d", selector.GetPid())
}

func (c *call) list(ctx context.Context, _ *envdv1.Empty) (*envdv1.ListResponse, error) {
	running, err := c.commands(ctx, nil)
	resp := &envdv1.ListResponse{}
	for _, info := range running {
		resp.Processes = append(resp.Processes, describe(info))
	}
	return resp, err
}
