// Package mcpserver offers one sandbox to a model as tools of the Model Context
// Protocol. It runs with the user's rights. No tool launches a sandbox or changes
// a policy, so the model has what the user gave it and cannot widen that.
package mcpserver

import (
	"context"
	"fmt"
	"io"
	"path"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/client/gate"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/clip"
	"github.com/cordon/cordon/internal/model/version"
)

const (
	toolExec          = "exec"
	toolReadFile      = "read_file"
	toolWriteFile     = "write_file"
	toolListFiles     = "list_files"
	toolNetworkReport = "network_report"
)

func toolNames() []string {
	return []string{toolExec, toolReadFile, toolWriteFile, toolListFiles, toolNetworkReport}
}

// config is what a server offers, and on what terms.
type config struct {
	Sandbox *client.Sandbox
	Gate    gate.Gate
	// Timeout is the longest that a command may run.
	Timeout time.Duration
	// Supctl is the command with which the user reaches the supervisor, for advice.
	Supctl string
	// Sayf prints a line for the user.
	Sayf func(format string, args ...any)
}

type server struct {
	config
	mcp *mcp.Server
	// spec is the sandbox's, with its defaults filled in.
	spec *cordonv1.Spec
	// start is where relative paths start: the workspace, or an image's working directory.
	start   string
	reviews reviews
	seen    seenFiles
	// launchMounts are the sandbox's mounts before the first call.
	launchMounts []*cordonv1.MountInfo
	// life cancels the calls in progress when it ends. The SDK would otherwise wait for
	// them.
	life context.Context
}

// serve speaks the protocol on in and out, until in or ctx ends.
func serve(ctx context.Context, c config, in io.ReadCloser, out io.Writer) error {
	record, err := c.Sandbox.Get(ctx)
	if err != nil {
		return err
	}
	report, err := c.Sandbox.Isolation(ctx)
	if err != nil {
		return err
	}
	s := &server{config: c, spec: record.GetSpec(), launchMounts: report.GetMechanisms().GetMounts(), life: ctx}
	if s.start = s.workspace(); s.spec.GetImage() != nil {
		info, err := c.Sandbox.Stat(ctx, ".")
		if err != nil {
			return err
		}
		s.start = string(info.GetPath())
	}
	s.mcp = mcp.NewServer(&mcp.Implementation{Name: "cordon", Version: version.String()}, &mcp.ServerOptions{
		Instructions: fmt.Sprintf("These tools act in one Linux sandbox, whose files last for this session. "+
			"Relative paths start at the workspace, %s. Only the hosts that %s lists can be reached, and only the user can allow more.",
			s.start, toolNetworkReport),
	})
	s.addExec()
	s.addFileTools()
	s.addNetworkReport()
	return s.mcp.Run(ctx, newTransport(ctx, in, out, c.Sayf))
}

func (s *server) workspace() string { return s.spec.GetWorkspace().GetTarget() }

// An input is the arguments of a tool's call.
type input interface {
	// subject returns the command or the path that the call is about, for the log.
	subject() string
}

// add offers a tool, unless it is hidden. Every call passes the gate first.
func add[In input](s *server, kind gate.Kind, tool *mcp.Tool, run func(context.Context, In) (*mcp.CallToolResult, error)) {
	if !s.Gate.Visible(tool.Name) {
		return
	}
	tool.Annotations = &mcp.ToolAnnotations{ReadOnlyHint: kind == gate.KindReadOnly, OpenWorldHint: new(kind == gate.KindShell)}
	mcp.AddTool(s.mcp, tool, func(ctx context.Context, req *mcp.CallToolRequest, in In) (*mcp.CallToolResult, any, error) {
		ctx, cancel := context.WithCancel(ctx)
		defer cancel()
		defer context.AfterFunc(s.life, cancel)()

		call := gate.Call{Tool: tool.Name, Kind: kind, Workspace: s.start}
		if exec, ok := any(in).(execInput); ok {
			call.Script, call.Stdin, call.Dir = exec.Command, exec.Stdin, s.inside(ctx, exec.Cwd)
		}
		result, err := s.admit(ctx, req, call, in)
		if result == nil && err == nil {
			result, err = run(ctx, in)
		}
		return result, nil, err
	})
}

// inside resolves an absolute directory to its path in the sandbox, which the gate needs.
// A model may name the workspace by its host path, and a command can start there.
func (s *server) inside(ctx context.Context, dir string) string {
	if path.IsAbs(dir) {
		if info, err := s.Sandbox.Stat(ctx, dir); err == nil {
			return string(info.GetPath())
		}
	}
	return dir
}

// admit returns a question for the user, a refusal, or neither if the call may run.
func (s *server) admit(ctx context.Context, req *mcp.CallToolRequest, call gate.Call, in input) (*mcp.CallToolResult, error) {
	report, err := s.Sandbox.Isolation(ctx)
	if err != nil {
		return nil, err
	}
	// Do not ask the user about a call that cannot run.
	if reason := report.GetReason(); reason == cordonv1.IsolationReason_ISOLATION_REASON_ENDED ||
		reason == cordonv1.IsolationReason_ISOLATION_REASON_NO_SUCH_SANDBOX {
		return nil, fmt.Errorf("the sandbox is gone (%s); the user must restart this server to get another", report.GetMessage())
	}
	decision := s.Gate.Decide(call, report)
	switch decision.Verdict {
	case gate.Allow:
		s.logDecision("allow", call.Tool, in, decision.Reason)
		return nil, nil
	case gate.Review:
		question, err := s.reviews.review(req, decision.Reason, in)
		switch {
		case err != nil:
			s.logDecision("deny", call.Tool, in, err.Error())
		case question != nil:
			s.logDecision("review", call.Tool, in, decision.Reason)
		default:
			s.logDecision("allow", call.Tool, in, "the user approved it")
		}
		return question, err
	default:
		s.logDecision("deny", call.Tool, in, decision.Reason)
		return nil, fmt.Errorf("denied: %s", decision.Reason)
	}
}

// logDecision prints one line for the user. It leaves out a file's content and a command's input.
func (s *server) logDecision(verdict, tool string, in input, reason string) {
	const maxLogged = 2 << 10
	s.Sayf("%s gate: %s %s %q: %s", time.Now().UTC().Format(time.RFC3339), verdict, tool, clip.Middle(in.subject(), maxLogged, "[...]"), reason)
}

func text(parts ...string) *mcp.CallToolResult {
	result := &mcp.CallToolResult{}
	for _, part := range parts {
		result.Content = append(result.Content, &mcp.TextContent{Text: part})
	}
	return result
}
