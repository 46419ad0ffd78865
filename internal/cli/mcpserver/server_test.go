package mcpserver

import (
	"context"
	"errors"
	"fmt"
	"net"
	"slices"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"google.golang.org/grpc"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/client/gate"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

// supervisor is a fake with one sandbox, in which every command has the same output.
type supervisor struct {
	cordonv1.UnimplementedSupervisorServiceServer
	isolation *cordonv1.Isolation
	stdout    string
	result    *cordonv1.Result
	file      string
	// commands receives each command that is run.
	commands chan *cordonv1.Command
}

func newSupervisor() *supervisor {
	return &supervisor{
		isolation: &cordonv1.Isolation{Status: cordonv1.IsolationStatus_ISOLATION_STATUS_SANDBOXED},
		result:    &cordonv1.Result{Outcome: cordonv1.Outcome_OUTCOME_EXITED},
		commands:  make(chan *cordonv1.Command, 8),
	}
}

func (*supervisor) Get(context.Context, *cordonv1.GetRequest) (*cordonv1.GetResponse, error) {
	return &cordonv1.GetResponse{Sandbox: &cordonv1.Sandbox{Spec: &cordonv1.Spec{Workspace: &cordonv1.Workspace{Target: "/workspace"}}}}, nil
}

func (s *supervisor) GetIsolation(context.Context, *cordonv1.GetIsolationRequest) (*cordonv1.GetIsolationResponse, error) {
	return &cordonv1.GetIsolationResponse{Isolation: s.isolation}, nil
}

func (s *supervisor) Exec(stream cordonv1.SupervisorService_ExecServer) error {
	first, err := stream.Recv()
	if err != nil {
		return err
	}
	s.commands <- first.GetStart().GetCommand()
	return errors.Join(
		stream.Send(&cordonv1.ExecResponse{Response: &cordonv1.ExecResponse_Started{Started: &cordonv1.CommandInfo{Id: "1"}}}),
		stream.Send(&cordonv1.ExecResponse{Response: &cordonv1.ExecResponse_Stdout{Stdout: &cordonv1.Output{Data: []byte(s.stdout)}}}),
		stream.Send(&cordonv1.ExecResponse{Response: &cordonv1.ExecResponse_Result{Result: s.result}}))
}

func (s *supervisor) ReadFile(_ *cordonv1.ReadFileRequest, stream cordonv1.SupervisorService_ReadFileServer) error {
	return errors.Join(
		stream.Send(&cordonv1.ReadFileResponse{Response: &cordonv1.ReadFileResponse_Info{Info: &cordonv1.FileInfo{SizeBytes: uint64(len(s.file))}}}),
		stream.Send(&cordonv1.ReadFileResponse{Response: &cordonv1.ReadFileResponse_Data{Data: []byte(s.file)}}))
}

func (*supervisor) Stat(context.Context, *cordonv1.StatRequest) (*cordonv1.StatResponse, error) {
	return &cordonv1.StatResponse{}, nil
}

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// connect serves the fake's sandbox to an MCP client. The client gives the answer to
// each review, or cannot ask its user if that is "".
func (s *supervisor) connect(t *testing.T, g gate.Gate, answer string) *mcp.ClientSession {
	t.Helper()
	// A relative path fits in a socket address, however long the test's name is.
	t.Chdir(t.TempDir())
	listener, err := net.Listen("unix", "socket")
	must(t, err)
	api := grpc.NewServer()
	cordonv1.RegisterSupervisorServiceServer(api, s)
	c, err := client.New("socket", client.Reconnect(0))
	must(t, err)

	ours, theirs := net.Pipe()
	var servers sync.WaitGroup
	servers.Go(func() { _ = api.Serve(listener) })
	servers.Go(func() {
		defer ours.Close()
		_ = serve(t.Context(), config{Sandbox: c.Sandbox("dev"), Gate: g, Timeout: time.Minute, Supctl: "supctl", Sayf: t.Logf}, ours, ours)
	})
	t.Cleanup(func() {
		_, _ = theirs.Close(), c.Close()
		api.Stop()
		servers.Wait()
	})
	options := &mcp.ClientOptions{}
	if answer != "" {
		options.ElicitationHandler = func(context.Context, *mcp.ElicitRequest) (*mcp.ElicitResult, error) {
			return &mcp.ElicitResult{Action: answer}, nil
		}
	}
	session, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, options).Connect(t.Context(), &mcp.IOTransport{Reader: theirs, Writer: theirs}, nil)
	must(t, err)
	return session
}

type arguments = map[string]any

// call returns the text blocks of a tool's result.
func call(t *testing.T, session *mcp.ClientSession, tool string, args arguments) (blocks []string, failed bool) {
	t.Helper()
	result, err := session.CallTool(t.Context(), &mcp.CallToolParams{Name: tool, Arguments: args})
	must(t, err)
	for _, block := range result.Content {
		blocks = append(blocks, block.(*mcp.TextContent).Text)
	}
	return blocks, result.IsError
}

func TestEveryToolIsOfferedUnlessItIsHidden(t *testing.T) {
	list, err := newSupervisor().connect(t, gate.Gate{Tools: map[string]gate.Setting{toolExec: gate.ToolHidden}}, "").ListTools(t.Context(), nil)
	must(t, err)
	var got []string
	for _, tool := range list.Tools {
		got = append(got, tool.Name)
	}
	if slices.Sort(got); !slices.Equal(got, []string{toolListFiles, toolNetworkReport, toolReadFile, toolWriteFile}) {
		t.Errorf("got %q", got)
	}
}

func TestCommandRunsOnlyIfTheGateOrTheUserAllowsIt(t *testing.T) {
	const gone, unreadable = cordonv1.IsolationReason_ISOLATION_REASON_ENDED, cordonv1.IsolationReason_ISOLATION_REASON_READ_BACK_FAILED
	for name, c := range map[string]struct {
		preset               gate.Preset
		unknown              cordonv1.IsolationReason
		script, answer, says string
	}{
		"allowed":       {gate.AllowShell, 0, "true", "", "exit code 0"},
		"approved":      {gate.ReviewShell, 0, "true", "accept", "exit code 0"},
		"declined":      {gate.ReviewShell, 0, "true", "decline", "did not approve"},
		"nobody to ask": {gate.ReviewShell, 0, "true", "", "cannot ask the user"},
		"destructive":   {gate.AllowShell, 0, "git reset --hard", "accept", "denied"},
		"not confirmed": {gate.AllowShell, unreadable, "true", "", "not confirmed"},
		"ended":         {gate.AllowShell, gone, "true", "accept", "the sandbox is gone"},
	} {
		t.Run(name, func(t *testing.T) {
			s := newSupervisor()
			if c.unknown != 0 {
				s.isolation = &cordonv1.Isolation{Status: cordonv1.IsolationStatus_ISOLATION_STATUS_UNKNOWN, Reason: c.unknown}
			}
			blocks, failed := call(t, s.connect(t, gate.Gate{Preset: c.preset}, c.answer), toolExec, arguments{"command": c.script})
			ran := len(s.commands) > 0
			if !strings.Contains(blocks[0], c.says) || ran != (c.says == "exit code 0") || failed == ran {
				t.Errorf("ran: %v, failed: %v, %q", ran, failed, blocks)
			}
		})
	}
}

func TestModelCanShortenTheTimeoutButNotLengthenOrRemoveIt(t *testing.T) {
	s := newSupervisor()
	session := s.connect(t, gate.Gate{Preset: gate.AllowShell}, "")
	for seconds, want := range map[float64]time.Duration{0: time.Minute, 1e-12: time.Millisecond, 5: 5 * time.Second, 1e30: time.Minute} {
		if blocks, failed := call(t, session, toolExec, arguments{"command": "true", "timeout_seconds": seconds}); failed {
			t.Fatal(blocks)
		}
		if got := (<-s.commands).GetTimeout().AsDuration(); got != want {
			t.Errorf("%v seconds gave %v", seconds, got)
		}
	}
}

func TestResultHasItsStatusApartFromOutputThatLosesItsMiddle(t *testing.T) {
	s := newSupervisor()
	s.stdout = "<" + strings.Repeat("\u00e9", 2*keptAtEachEnd) + ">"
	s.result.ExitCode, s.result.Denials = 7, []*cordonv1.Denial{{Host: "a.test", SuggestedRule: "a.test"}}
	blocks, failed := call(t, s.connect(t, gate.Gate{Preset: gate.AllowShell}, ""), toolExec, arguments{"command": "make"})
	if !failed || len(blocks) != 2 || !strings.HasPrefix(blocks[0], "exit code 7\n") || !strings.HasSuffix(blocks[0], "supctl allow dev a.test") {
		t.Fatalf("failed: %v, %.300q", failed, blocks)
	}
	end := strings.Repeat("\u00e9", keptAtEachEnd/2-1)
	if want := fmt.Sprintf("stdout:\n<%s\n[%d bytes left out]\n%[1]s>", end, len(s.stdout)-2*len(end)-2); blocks[1] != want {
		t.Errorf("got %d bytes, want %d", len(blocks[1]), len(want))
	}
}

func TestFileIsReadInPartsThatSplitNoCharacter(t *testing.T) {
	s := newSupervisor()
	s.file = strings.Repeat("a", maxRead-1) + "\u00e9z"
	session := s.connect(t, gate.Gate{}, "")
	first, _ := call(t, session, toolReadFile, arguments{"path": "f"})
	rest, _ := call(t, session, toolReadFile, arguments{"path": "f", "offset": maxRead - 1})
	if len(first) != 2 || !strings.Contains(first[1], fmt.Sprint("offset ", maxRead-1)) || first[0]+rest[0] != s.file {
		t.Errorf("got %.60q, then %q", first, rest)
	}
	if blocks, failed := call(t, session, toolReadFile, arguments{"path": "f", "offset": maxRead}); !failed {
		t.Errorf("half a character gave %q", blocks)
	}
}

func TestReviewShowsCharactersThatCouldHideTheRestOfACall(t *testing.T) {
	shown, err := show(toolExec, execInput{Command: "ls\u202e\x1b[2J"})
	if err != nil || !strings.Contains(shown, `ls\u202e\u001b[2J`) {
		t.Errorf("got %q, %v", shown, err)
	}
}

func TestFileToolsRefuseAPathThatStartsWithATilde(t *testing.T) {
	session := newSupervisor().connect(t, gate.Gate{}, "")
	for tool, args := range map[string]arguments{
		toolReadFile: {"path": "~/f"}, toolWriteFile: {"path": "~/f", "content": ""}, toolListFiles: {"path": "~"},
	} {
		if blocks, failed := call(t, session, tool, args); !failed || !strings.Contains(blocks[0], "give the whole path") {
			t.Errorf("%s: got %q", tool, blocks)
		}
	}
	if blocks, failed := call(t, session, toolReadFile, arguments{"path": "./~"}); failed {
		t.Errorf("./~: got %q", blocks)
	}
}
