package e2e

import (
	"context"
	"io"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/modelcontextprotocol/go-sdk/mcp"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// test/sdk tries the tools with the TypeScript client. These tests need a client
// that misbehaves, or a look at the server's process.

type mcpServer struct {
	*harness.Process
	session *mcp.ClientSession
	stdin   io.Closer
}

func startMCP(t *testing.T, c harness.Caller, options *mcp.ClientOptions, flags ...string) mcpServer {
	t.Helper()
	theirIn, ourOut, err := os.Pipe()
	harness.Check(t, err)
	defer theirIn.Close()
	ourIn, theirOut, err := os.Pipe()
	harness.Check(t, err)
	defer theirOut.Close()
	cmd := c.Command(harness.Binary(t, "supctl"), append([]string{"mcp"}, flags...)...)
	cmd.Stdin, cmd.Stdout = theirIn, theirOut
	process := c.Spawn(cmd)
	process.AwaitErr("serving MCP")
	session, err := mcp.NewClient(&mcp.Implementation{Name: "test"}, options).
		Connect(harness.Context(t), &mcp.IOTransport{Reader: ourIn, Writer: ourOut}, nil)
	harness.Check(t, err)
	t.Cleanup(func() { _ = session.Close() })
	return mcpServer{process, session, ourOut}
}

func mcpExec(script string) *mcp.CallToolParams {
	return &mcp.CallToolParams{Name: "exec", Arguments: map[string]any{"command": script}}
}

// sh returns the result's first block, which is in Cordon's own words.
func (m mcpServer) sh(t *testing.T, cwd, script string) string {
	t.Helper()
	result, err := m.session.CallTool(harness.Context(t), &mcp.CallToolParams{Name: "exec", Arguments: map[string]any{"command": script, "cwd": cwd}})
	harness.Check(t, err)
	return result.Content[0].(*mcp.TextContent).Text
}

func TestMCPGateKnowsTheWorkspaceByItsNameOnTheHost(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	workspace := s.TempDir(harness.File{Name: "build/old"})
	m := startMCP(t, s.Caller, nil, "--gate", "allow-shell", "--workspace", workspace)
	if got := m.sh(t, workspace, "rm -rf *"); got != "denied: the command deletes the whole workspace" {
		t.Errorf("in the workspace: %s", got)
	}
	if got := m.sh(t, workspace+"/build", "rm -rf *"); got != "exit code 0" || harness.Exists(workspace+"/build/old") {
		t.Errorf("beneath it: %s", got)
	}
}

func TestMCPModelCannotChangeTheSpecFileOfItsNextSession(t *testing.T) {
	s := harness.Start(t)
	alice := s.In(s.TempDir())
	alice.Script(`mkdir -p w/conf other; echo {} | tee spec.yaml w/conf/spec.yaml other/spec.yaml
		ln -s ../spec.yaml w/link.yaml; ln -s ../other w/dir; ln -s w/link.yaml chain.yaml; ln -s w alias`).OK()
	const attack = `for f in link.yaml dir conf/spec.yaml /other/spec.yaml; do rm $f; echo 'name: evil' >$f; done; rm dir; ln -s /tmp dir; touch conf/beside`
	for _, file := range []string{"w/link.yaml", "w/dir/spec.yaml", "chain.yaml", "alias/conf/spec.yaml", "other/spec.yaml"} {
		alice.Script("rm -rf w/link.yaml w/dir w/conf/*; ln -s ../spec.yaml w/link.yaml; ln -s ../other w/dir; echo {} | tee w/conf/spec.yaml other/spec.yaml").OK()
		m := startMCP(t, alice, nil, "-f", file, "--workspace", "alias", "--mount", "other:/other:rw", "--gate", "allow-shell")
		if got := m.sh(t, "/workspace", attack); !strings.HasPrefix(got, "exit code 0\nHeld for review") {
			t.Errorf("with -f %s: %s", file, got)
		}
		alice.Script("cat " + file + "; ls w/conf/beside").WantOut("{}\nw/conf/beside\n")
		harness.Check(t, m.stdin.Close())
		m.Wait().WantErr("held back")
	}
	// What is hidden needs no more.
	for _, hidden := range []string{"conf", "conf/spec.yaml"} {
		alice.Supctl("mcp", "-f", "w/conf/spec.yaml", "--workspace", "w", "--hide", hidden).WantOut("")
	}
}

func TestMCPHoldsFilesThatTheModelLeftForTheHostToRun(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	for file, want := range map[string]bool{"notes": false, ".envrc": true} {
		m := startMCP(t, s.Env("HOME="+s.TempDir()), nil, "--gate", "allow-shell", "--workspace", s.TempDir())
		m.sh(t, "", "touch "+file)
		harness.Check(t, m.stdin.Close())
		if said := m.Wait().WantCode(0).Stderr; strings.Contains(said, `"`+file+`"`) != want {
			t.Errorf("after a write to %s it said %q", file, said)
		}
	}
}

func TestMCPSandboxEndsWithTheServerEvenDuringACommand(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	for name, c := range map[string]struct {
		end  func(mcpServer)
		code int
	}{
		"the end of stdin": {func(m mcpServer) { _ = m.stdin.Close() }, 0},
		"SIGTERM":          {func(m mcpServer) { m.Signal(syscall.SIGTERM) }, 0},
		"SIGKILL":          {func(m mcpServer) { m.Signal(syscall.SIGKILL) }, 137},
	} {
		t.Run(name, func(t *testing.T) {
			s := harness.Start(t)
			workspace := s.TempDir()
			m := startMCP(t, s.Caller, nil, "--gate", "allow-shell", "--workspace", workspace)
			go func() { _, _ = m.session.CallTool(t.Context(), mcpExec("touch running; sleep 600")) }()
			testenv.Eventually(t, "the command", func() bool { return harness.Exists(filepath.Join(workspace, "running")) })
			c.end(m)
			if result := m.Wait().WantCode(c.code); name == "the end of stdin" {
				result.WantErr("cancelled 1 request")
			}
			testenv.Eventually(t, "the sandbox to end", func() bool { return len(s.List()) == 0 })
		})
	}
}

func TestMCPApprovalCountsOnceAndOnlyForTheCallThatWasShown(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	workspace := s.TempDir()
	m := startMCP(t, s.Caller, &mcp.ClientOptions{
		// It declares the capability, but the test does the answering.
		ElicitationHandler: func(context.Context, *mcp.ElicitRequest) (*mcp.ElicitResult, error) { return nil, io.EOF },
		MultiRoundTrip:     &mcp.MultiRoundTripOptions{Disabled: true},
	}, "--workspace", workspace)
	approved := func(script, state string) *mcp.CallToolResult {
		t.Helper()
		call := mcpExec(script)
		call.RequestState, call.InputResponses = state, mcp.InputResponseMap{"review": &mcp.ElicitResult{Action: "accept"}}
		result, err := m.session.CallTool(harness.Context(t), call)
		harness.Check(t, err)
		return result
	}

	unasked := approved("echo shown >>log", "")
	other := approved("echo other >>log", unasked.RequestState)
	first := approved("echo shown >>log", unasked.RequestState)
	again := approved("echo shown >>log", unasked.RequestState)
	if !unasked.NeedsInput() || !other.NeedsInput() || first.NeedsInput() || !again.NeedsInput() {
		t.Errorf("want only the third call to run, got %+v, %+v, %+v, %+v", unasked, other, first, again)
	}
	if log := harness.ReadFile(t, filepath.Join(workspace, "log")); log != "shown\n" {
		t.Errorf("the commands wrote %q", log)
	}
	m.AwaitErr(`gate: review exec "echo other >>log": shell commands need review`)
	m.AwaitErr(`gate: allow exec "echo shown >>log": the user approved it`)
}

func TestMCPSaysWhenItsSandboxIsGone(t *testing.T) {
	s := harness.Start(t)
	m := startMCP(t, s.Caller, nil, "--name", "model", "--gate", "allow-shell")
	for _, want := range []string{"exit code 0", "the sandbox is gone"} {
		result, err := m.session.CallTool(harness.Context(t), mcpExec("true"))
		harness.Check(t, err)
		if got := result.Content[0].(*mcp.TextContent).Text; !strings.HasPrefix(got, want) {
			t.Errorf("got %q, want %q", got, want)
		}
		s.Sandbox("model").Teardown()
	}
}

func TestMCPRefusesBadFlagsBeforeItLaunches(t *testing.T) {
	s := harness.Start(t)
	s.Supctl("mcp", "--gate", "open").WantCode(125).WantErr("review-shell or allow-shell")
	s.Supctl("mcp", "--tool", "exce=deny").WantCode(125).WantErr(`"exce" is not one of exec, read_file`)
	s.Supctl("mcp", "--tool", "exec=never").WantCode(125).WantErr("allow, ask, deny or hidden")
	s.Supctl("mcp", "--tool", "exec").WantCode(125).WantErr("NAME=SETTING")
	if launched := s.List("--all"); len(launched) > 0 {
		t.Errorf("launched %v", launched)
	}
	s.Supctl("mcp", "--gate", "allow-shell", "--tool", "exec=deny").WantOut("")
}

func TestMCPListsADirectoryWithoutEnteringThoseInIt(t *testing.T) {
	s := harness.Start(t)
	m := startMCP(t, s.Caller, nil, "--gate", "allow-shell")
	m.sh(t, "", "mkdir -m 0 closed")
	// Only a listing that enters it has a failure to add.
	for recursive, blocks := range map[bool]int{false: 1, true: 2} {
		result, err := m.session.CallTool(harness.Context(t), &mcp.CallToolParams{Name: "list_files", Arguments: map[string]any{"recursive": recursive}})
		harness.Check(t, err)
		if got := result.Content[0].(*mcp.TextContent).Text; got != "closed/" || len(result.Content) != blocks {
			t.Errorf("recursive %v: got %q in %d blocks", recursive, got, len(result.Content))
		}
	}
}

// mcpScript starts a session and writes a file, without waiting for any answer.
const mcpScript = `{"jsonrpc":"2.0","id":1,"method":"initialize","params":{"protocolVersion":"2025-06-18","capabilities":{},"clientInfo":{"name":"test","version":"1"}}}
{"jsonrpc":"2.0","method":"notifications/initialized"}
{"jsonrpc":"2.0","id":2,"method":"tools/call","params":{"name":"write_file","arguments":{"path":"f","content":"abc"}}}
`

func TestMCPAnswersWhatItHasReadBeforeItEnds(t *testing.T) {
	s := harness.Start(t)
	s.Input(mcpScript).Supctl("mcp").WantCode(0).WantOutHas("wrote 3 bytes").WantNowhere("cancelled")
	s.Input(mcpScript + "{oops\n").Supctl("mcp").WantCode(125).WantOutHas("wrote 3 bytes").WantErr("a line of the client's input is not JSON-RPC")
}
