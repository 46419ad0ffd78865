package e2e

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"strings"
	"sync"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// awaitProcess waits until a process with exactly this command line exists, or does not.
func awaitProcess(t *testing.T, s *harness.Supervisor, command string, exists bool) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprintf("%q to exist: %v", command, exists), func() bool {
		return (s.Running(command) > 0) == exists
	})
}

func wantEnded(t *testing.T, box harness.Sandbox, reason cordonv1.EventReason) *cordonv1.Event {
	t.Helper()
	ended := box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_ENDED, "")
	if ended.GetReason() != reason {
		t.Fatalf("it ended with %v, want %v", ended, reason)
	}
	return ended
}

func TestADetachedCommandIsListedSignalledAwaitedAndReplayed(t *testing.T) {
	box := harness.Start(t).Launch()
	id := box.Supctl("exec", "-d", "--", "sh", "-c", `trap 'echo bye; exit 9' TERM; echo ready; touch /tmp/ready; sleep 600 & wait`).OK()
	box.Sh(`until [ -e /tmp/ready ]; do sleep 0.01; done`).OK()
	listed := harness.JSON[cordonv1.ListCommandsResponse](box.Supctl("ps", "-o", "json")).GetCommands()[0]
	if listed.GetId() != id || !listed.GetDetached() || listed.GetResult() != nil {
		t.Fatalf("ps shows %v", listed)
	}
	box.Sh(fmt.Sprintf("cat /proc/%d/comm", listed.GetPid())).WantOut("sh\n")
	box.Supctl("kill", id).OK()
	box.Supctl("wait", id).WantCode(9)
	if got := box.Supctl("attach", id, "--stdout-offset", "2").WantCode(9).Stdout; got != "ady\nbye\n" {
		t.Errorf("replayed %q", got)
	}
	box.Supctl("wait", "999").WantCode(125).WantErr(`no command "999"`)
}

func TestShortCommandsDoNotPushOutADetachedCommandsResult(t *testing.T) {
	s := harness.Start(t)
	box, ctx := s.Launch(), harness.Context(t)
	id := box.Supctl("exec", "-d", "--", "sh", "-c", "head -c 3000000 /dev/zero; exit 4").OK()
	box.Supctl("wait", id).WantCode(4)
	api := s.Client().Sandbox(box.ID)
	for range 100 {
		harness.Check(t, api.Command(ctx, "true").Run())
	}
	replay := box.Supctl("attach", id).WantCode(4).WantErr(fmt.Sprint(3000000-1<<20, " bytes of stdout dropped"))
	if commands, err := api.Commands(ctx); len(replay.Stdout) != 1<<20 || err != nil || len(commands) != 65 {
		t.Errorf("replayed %d bytes; %d commands on record, %v", len(replay.Stdout), len(commands), err)
	}
}

func TestACancelledExecKillsItsTreeAndNoOther(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch()
	box.Sh("sleep 601 & echo").OK()
	exec := box.Background("exec", "--", "sh", "-c", "setsid sleep 602 & wait")
	awaitProcess(t, s, "sleep 602", true)
	exec.Signal(syscall.SIGKILL)
	awaitProcess(t, s, "sleep 602", false)
	box.Sh("pgrep -xf 'sleep 601'").OK()
}

func TestRunCapsItsOutputAndSaysSo(t *testing.T) {
	ctx, box := clientSandbox(t)
	for limit, want := range map[uint32]string{0: "hello oops false 3", 5: "hello oops false 3", 4: "hell oops true 3"} {
		resp, err := box.Run(ctx, &cordonv1.RunRequest{
			Command: &cordonv1.Command{Argv: client.Argv("sh", "-c", "cat; printf oops >&2; exit 3")}, Stdin: []byte("hello"), MaxOutputBytes: limit,
		})
		harness.Check(t, err)
		if got := fmt.Sprintf("%s %s %v %d", resp.GetStdout(), resp.GetStderr(), resp.GetTruncated(), resp.GetResult().GetExitCode()); got != want {
			t.Errorf("limit %d: got %q, want %q", limit, got, want)
		}
	}
	resp, err := box.Run(ctx, &cordonv1.RunRequest{Command: &cordonv1.Command{Argv: client.Argv("true")}, Stdin: make([]byte, 3<<20)})
	if err != nil || resp.GetResult().GetExitCode() != 0 {
		t.Errorf("input that is never read: %v, %v", resp, err)
	}
}

func TestCommandsWaitForALaunchAndAreRefusedIfItFails(t *testing.T) {
	s := harness.Start(t)
	api, ctx, dir := s.Client(), harness.Context(t), s.TempDir()
	launch := func(source string) *client.Sandbox {
		box, err := api.Launch(ctx, &cordonv1.Spec{Mounts: []*cordonv1.Mount{{Source: source, Target: "/data"}}}, client.NoWait())
		harness.Check(t, err)
		return box
	}
	harness.Check(t, launch(dir).Command(ctx, "test", "-d", "/data").Run())

	failed := launch(dir + "/missing")
	if err := failed.Command(ctx, "true").Run(); !errors.Is(err, client.ErrSandboxNotRunning) || !strings.Contains(err.Error(), "missing") {
		t.Errorf("a command in a failed sandbox: %v", err)
	}
	if record, err := failed.Get(ctx); err != nil || record.GetState() != cordonv1.SandboxState_SANDBOX_STATE_FAILED {
		t.Errorf("its record: %v, %v", record, err)
	}
}

func TestConcurrentRetriesOfALaunchMakeOneSandbox(t *testing.T) {
	s := harness.Start(t)
	api, ctx := s.Client(), harness.Context(t)
	ids := make([]string, 8)
	var launching sync.WaitGroup
	for i := range ids {
		launching.Go(func() {
			if box, err := api.Launch(ctx, &cordonv1.Spec{Name: "once"}, client.RequestID("r1")); err == nil {
				ids[i] = box.ID()
			}
		})
	}
	launching.Wait()
	if live := s.List(); len(live) != 1 || strings.Join(ids, "") != strings.Repeat(live[0].GetId(), len(ids)) {
		t.Fatalf("launched %q; live: %v", ids, live)
	}
	s.Supctl("launch", "--request-id", "r1", "--name", "other").WantCode(125).WantErr("request_id", "different spec")
	if other := s.As(harness.Bob).Launch("--request-id", "r1", "--name", "once"); other.ID == ids[0] {
		t.Error("another caller's request id gave this caller's sandbox")
	}
}

func TestMaxAgeEndsASandboxThatIsBusy(t *testing.T) {
	s := harness.Start(t)
	aged, other := s.Launch("--max-age", "2s"), s.Launch("--max-age", "1h")
	aged.Exec("sleep", "600").WantCode(137).WantErr("maximum age")
	wantEnded(t, aged, cordonv1.EventReason_EVENT_REASON_MAX_AGE)
	other.Exec("true").OK()
}

func TestIdleTimeStartsWhenTheLastCommandEnds(t *testing.T) {
	box := harness.Start(t).Launch("--idle-timeout", "1s")
	box.Exec("sleep", "1.5").OK()
	last := box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_COMMAND_ENDED, "")
	ended := wantEnded(t, box, cordonv1.EventReason_EVENT_REASON_IDLE)
	if idle := ended.GetTime().AsTime().Sub(last.GetTime().AsTime()); idle < time.Second {
		t.Errorf("it ended %v after its last command", idle)
	}
}

func TestPauseFreezesTheWorkloadUntilResume(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t)
	dir := s.TempDir()
	box := s.Launch("--workspace", dir)
	box.Supctl("exec", "-d", "--", "sh", "-c", "while :; do echo >>ticks; done").OK()
	ticks := func() int64 {
		if info, err := os.Stat(dir + "/ticks"); err == nil {
			return info.Size()
		}
		return 0
	}
	testenv.Eventually(t, "the first tick", func() bool { return ticks() > 0 })

	box.Supctl("pause").OK()
	frozenAt := ticks()
	box.Supctl("pause").OK()
	box.Exec("true").WantCode(125).WantErr("paused")
	if state := box.Inspect().Sandbox.GetState(); state != cordonv1.SandboxState_SANDBOX_STATE_PAUSED || ticks() != frozenAt {
		t.Fatalf("state %v, and %d ticks since the pause", state, ticks()-frozenAt)
	}
	box.Supctl("resume").OK()
	testenv.Eventually(t, "a tick after the resume", func() bool { return ticks() > frozenAt })
	box.Exec("true").OK()
	box.Teardown() // Or it would still be writing while its directory is removed.
}

func TestTimeoutsAndTeardownReachAPausedWorkload(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch()
	box.Supctl("exec", "-d", "--", "sleep", "603").OK()
	timed := box.Supctl("exec", "-d", "--timeout", "2s", "--", "sleep", "604").OK()
	box.Supctl("pause").OK()
	box.Supctl("wait", timed).WantCode(124)
	box.Teardown()
	awaitProcess(t, s, "sleep 603", false)
}

func TestStatsShowLiveMemoryPidsAndCPU(t *testing.T) {
	box := harness.Start(t).Launch()
	stats := func() *cordonv1.Usage { return harness.JSON[cordonv1.Usage](box.Supctl("stats", "-o", "json")) }
	if before := stats(); before.GetPids() != 0 || before.GetMemoryBytes() > 1<<20 && !harness.UnderGVisor() {
		t.Fatalf("with no command: %v", before)
	}
	box.Sh("head -c 33554432 /dev/zero >/tmp/held; for i in 1 2 3; do sleep 600 & done").OK()
	testenv.Eventually(t, "three processes", func() bool { return stats().GetPids() == 3 })
	if after := stats(); after.GetMemoryBytes() < 32<<20 || after.GetUserCpu().AsDuration()+after.GetSystemCpu().AsDuration() == 0 {
		t.Errorf("with 32 MiB in /tmp: %v", after)
	}
}

func TestForwardReachesAServerInsideThroughAPortOfTheClients(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--workspace", s.TempDir(harness.File{Name: "page", Content: "from inside"}))
	api, ctx := s.Client().Sandbox(box.ID), harness.Context(t)
	if _, err := api.Dial(ctx, 3000); !errors.Is(err, client.ErrPortUnreachable) {
		t.Fatalf("with no server: %v", err)
	}
	// On ::1 alone, as Node's servers on "localhost" often are.
	server := box.Background("exec", "--", "python3", "-u", "-m", "http.server", "--bind", "::1", "3000")
	server.AwaitOut("Serving")
	if _, err := s.As(harness.Bob).Client().Sandbox(box.ID).Dial(ctx, 3000); !errors.Is(err, client.ErrSandboxNotFound) {
		t.Errorf("another caller: %v", err)
	}
	box.Supctl("forward", "81:3000").WantCode(125).WantErr("permission denied")

	forward := box.Background("forward", "0:3000")
	forward.AwaitOut("\n")
	req, err := http.NewRequestWithContext(ctx, http.MethodGet, "http://"+strings.TrimSpace(forward.Stdout())+"/page", nil)
	harness.Check(t, err)
	resp, err := http.DefaultClient.Do(req)
	harness.Check(t, err)
	defer resp.Body.Close()
	if body, err := io.ReadAll(resp.Body); err != nil || string(body) != "from inside" {
		t.Errorf("got %q, %v", body, err)
	}
}

func TestManyCommandsAtOnceEachGetTheirOwnOutputAndLeaveNothing(t *testing.T) {
	harness.NativeOnly(t, harness.HostsView)
	s := harness.Start(t)
	box, ctx := s.Client().Sandbox(s.Launch().ID), harness.Context(t)
	harness.Check(t, box.Command(ctx, "true").Run())
	before := s.Footprint()

	// Each waits for its input, so all of them run at the same time.
	const count = 200
	release, open := context.WithCancel(ctx)
	defer open()
	var running sync.WaitGroup
	for i := range count {
		r, w := io.Pipe()
		context.AfterFunc(release, func() { _, _ = fmt.Fprint(w, i); _ = w.Close() })
		var output strings.Builder
		cmd := box.Command(ctx, "cat")
		cmd.Stdin, cmd.Stdout = r, &output
		harness.Check(t, cmd.Start())
		running.Go(func() {
			if err := cmd.Wait(); err != nil || output.String() != fmt.Sprint(i) {
				t.Errorf("command %d: %q, %v", i, output.String(), err)
			}
		})
	}
	if usage, err := box.Usage(ctx); err != nil || usage.GetPids() != count {
		t.Errorf("while they wait: %v, %v", usage, err)
	}
	open()
	running.Wait()
	s.AwaitFootprint(before)
}

func TestATerminalOutlastsTheCommandsOwnStreams(t *testing.T) {
	// The pause lets the supervisor see the terminal with nobody on it.
	harness.Start(t).Sh("exec </dev/null >/dev/null 2>&1; sleep 0.2; echo prompt >/dev/tty", "-t").WantOut("prompt\r\n")
}

func TestACallCountsAgainstItsQuotaBeforeItsRequestIsRead(t *testing.T) {
	s := harness.Start(t, harness.Config("per_caller: {calls: 2}"))
	conn := s.Conn()
	unfinished, abandon := context.WithCancel(harness.Context(t))
	defer abandon()
	for range 2 {
		_, err := conn.NewStream(unfinished, &grpc.StreamDesc{ClientStreams: true}, cordonv1.SupervisorService_Get_FullMethodName)
		harness.Check(t, err)
	}
	list := func() error {
		_, err := cordonv1.NewSupervisorServiceClient(conn).List(harness.Context(t), &cordonv1.ListRequest{})
		return err
	}
	if st := status.Convert(list()); st.Code() != codes.ResourceExhausted || len(st.Details()) == 0 {
		t.Fatalf("a third call: %v", st.Proto())
	}
	s.As(harness.Bob).Supctl("ls").OK()
	abandon()
	testenv.Eventually(t, "the quota to come back", func() bool { return list() == nil })
}

func TestEveryFailedLaunchReachesTheAuditFileAndLeavesNoRecord(t *testing.T) {
	audit := harness.TempDir(t, harness.Root) + "/audit"
	s := harness.Start(t, harness.Config("audit_log: "+audit))
	for range 20 {
		s.Supctl("launch", "--name", "doomed", "--mount", "/no/such/path").WantCode(125)
	}
	s.Supctl("counters", "doomed").WantCode(125).WantErr("no sandbox")
	if left := s.List("-a"); len(left) != 0 {
		t.Errorf("on record: %v", left)
	}
	s.Stop()
	if n := strings.Count(harness.ReadFile(t, audit), "EVENT_REASON_LAUNCH_FAILED"); n != 20 {
		t.Errorf("%d of 20 failed launches were audited", n)
	}
}
