package e2e

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"unicode/utf8"

	"github.com/modelcontextprotocol/go-sdk/mcp"
	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func TestStdoutAndStderrKeepTheirOrderWhereTheyAreOneFile(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	const script = `for i in $(seq 300); do echo out$i; echo err$i >&2; done`
	want := s.Host("sh", "-c", "exec 2>&1; "+script).Stdout
	box := s.Launch()
	user := s.In(s.TempDir()).Env("SCRIPT="+script, "BOX="+box.ID)
	for _, line := range []string{
		`supctl run -- sh -c "$SCRIPT" 2>&1`,
		`supctl exec $BOX -- sh -c "$SCRIPT" >log 2>&1; cat log`,
		`rm log; supctl exec $BOX -- sh -c "$SCRIPT" >>log 2>>log; cat log`,
	} {
		user.Host("sh", "-c", line).WantOut(want)
	}
	supctlOnTerminal(t, s.Caller, "exec", box.ID, "--", "sh", "-c", script).expect(strings.ReplaceAll(want, "\n", "\r\n"))
	if r := box.Sh("echo out; echo err >&2"); r.Stdout != "out\n" || r.Stderr != "err\n" {
		t.Errorf("apart: %v", r)
	}

	ctx, api := harness.Context(t), s.Client().Sandbox(box.ID)
	var runs client.Runs
	harness.Check(t, runs.BindHost(client.RunKey{Run: "r"}))
	host, _ := runs.Lookup(ctx, client.RunKey{Run: "r"})
	for _, cmd := range []*client.Cmd{api.Command(ctx, "sh", "-c", script), host.Command(ctx, "sh", "-c", script)} {
		if out, err := cmd.CombinedOutput(); string(out) != want {
			t.Errorf("CombinedOutput: %.60q, %v", out, err)
		}
	}
	resp, err := api.Run(ctx, &cordonv1.RunRequest{Command: &cordonv1.Command{Argv: client.Argv("sh", "-c", script), MergeStderr: true}})
	if string(resp.GetStdout()) != want || len(resp.GetStderr()) > 0 {
		t.Errorf("Run: %.60q and %.60q, %v", resp.GetStdout(), resp.GetStderr(), err)
	}
}

func TestNoOutputIsCutInsideACharacter(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	// Three bytes each, and no limit is a multiple of three.
	const script, size = `yes € | head -n 400000 | tr -d '\n'`, 1_200_000
	whole := func(where, text string) {
		t.Helper()
		if text == "" || len(text) >= size || strings.Trim(text, "€") != "" {
			t.Errorf("%s kept %d bytes, with %q among the characters", where, len(text), strings.ReplaceAll(text, "€", ""))
		}
	}
	ctx, box := harness.Context(t), s.Launch()
	api := s.Client().Sandbox(box.ID)

	result, err := startMCP(t, s.In(s.TempDir()), nil, "--tool", "exec=allow").session.CallTool(ctx, mcpExec(script))
	if harness.Check(t, err); result.IsError {
		t.Fatal(result.Content[0])
	}
	parts := strings.Split(result.Content[1].(*mcp.TextContent).Text, "\n")
	whole("MCP's start", parts[1])
	whole("MCP's end", parts[3])
	if want := fmt.Sprintf("[%d bytes left out]", size-len(parts[1])-len(parts[3])); parts[2] != want {
		t.Errorf("MCP says %s, want %s", parts[2], want)
	}

	resp, err := api.Run(ctx, &cordonv1.RunRequest{Command: &cordonv1.Command{Argv: client.Argv("sh", "-c", script)}})
	harness.Check(t, err)
	whole("Run", string(resp.GetStdout()))
	_, err = api.Command(ctx, "sh", "-c", script+" >&2; false").Output()
	whole("ExitError", string(err.(*client.ExitError).Stderr)) //nolint:errorlint // Nothing else has failed.

	detached := box.Sh(script+" # "+strings.Repeat("€", 2000), "--detach").OK()
	box.Supctl("wait", detached).OK()
	replay := box.Supctl("attach", detached)
	whole("attach", replay.Stdout)
	replay.WantErr(fmt.Sprint(size-len(replay.Stdout), " bytes of stdout dropped"))
	commands, err := api.Commands(ctx)
	harness.Check(t, err)
	if argv := commands[len(commands)-1].GetArgv(); !utf8.Valid(argv[2]) {
		t.Errorf("the record's argv ends in %q", argv[2][len(argv[2])-6:])
	}

	scheduleAdd(s.Caller, "euros", script).OK()
	s.Supctl("schedule", "run", "euros").OK()
	whole("a schedule", s.Supctl("schedule", "logs", "euros", "--wait").Stdout)
}

func TestAuditFileHasOnlyWholeLinesAndMarksAFullDisk(t *testing.T) {
	t.Parallel()
	disk := harness.TempDir(t, harness.Root)
	harness.Check(t, unix.Mount("tmpfs", disk, "tmpfs", 0, "size=256k,mode=700"))
	t.Cleanup(func() { harness.Check(t, unix.Unmount(disk, unix.MNT_DETACH)) })
	// As a power failure leaves it, and so near the end of a block that the next line is split.
	torn := strings.Repeat("x", os.Getpagesize()-20)
	harness.WriteFile(t, harness.Root, disk+"/audit", torn)
	if err := os.WriteFile(disk+"/filler", make([]byte, 1<<20), 0o600); err == nil {
		t.Fatal("the disk is not full")
	}
	s := harness.Start(t, harness.Config("audit_log: "+disk+"/audit"))
	box := s.Launch()
	box.Exec("true").OK()
	box.Teardown()
	testenv.Eventually(t, "the failure to be logged", func() bool { return strings.Contains(s.Log(), "cannot write the audit log") })
	testenv.Eventually(t, "the file to be as it was", func() bool { return harness.ReadFile(t, disk+"/audit") == torn })

	harness.Check(t, os.Remove(disk+"/filler"))
	s.Stop()
	lines, _ := strings.CutPrefix(harness.ReadFile(t, disk+"/audit"), torn+"\n")
	var got []string
	for line := range strings.Lines(lines) {
		e := harness.Decode[cordonv1.Event](t, line)
		got = append(got, strings.TrimPrefix(e.GetType().String(), "EVENT_TYPE_"))
	}
	if strings.Join(got, " ") != "GAP LAUNCHED COMMAND_STARTED COMMAND_ENDED ENDED" || !strings.Contains(lines, "no space left") {
		t.Errorf("the audit file has\n%s", lines)
	}
}
