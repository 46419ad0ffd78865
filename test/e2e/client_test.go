package e2e

import (
	"bufio"
	"bytes"
	"context"
	"crypto/rand"
	"errors"
	"io"
	"net"
	"slices"
	"strings"
	"syscall"
	"testing"
	"testing/iotest"
	"time"

	"golang.org/x/net/nettest"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// clientSandbox launches the empty spec on a new supervisor, through the Go client.
func clientSandbox(t *testing.T) (context.Context, *client.Sandbox) {
	t.Helper()
	api, ctx := harness.Start(t).Client(), harness.Context(t)
	box, err := api.Launch(ctx, &cordonv1.Spec{})
	harness.Check(t, err)
	return ctx, box
}

// startUntilReady starts a command and waits for its first line.
func startUntilReady(t *testing.T, cmd *client.Cmd) {
	t.Helper()
	r, w := io.Pipe()
	cmd.Stdout = w
	defer context.AfterFunc(harness.Context(t), func() { _ = w.Close() })()
	harness.Check(t, cmd.Start())
	_, err := bufio.NewReader(r).ReadString('\n')
	harness.Check(t, err)
}

func TestClientCarriesEveryByteOfACommand(t *testing.T) {
	ctx, box := clientSandbox(t)
	input := make([]byte, 8<<20)
	_, _ = rand.Read(input)
	cmd := box.Command(ctx, "sh", "-c", `cat; printf '[%s]' "$@" "$A" "$PWD" >&2; exit 3`, "sh", "a b", "", "\xff")
	cmd.Stdin, cmd.Env, cmd.Dir = bytes.NewReader(input), []string{"A=1", "A=b=c"}, "/tmp"
	output, err := cmd.Output()
	exit, ok := errors.AsType[*client.ExitError](err)
	if !ok || exit.ExitCode() != 3 || string(exit.Stderr) != "[a b][][\xff][b=c][/tmp]" {
		t.Fatalf("got %#v", err)
	}
	if !bytes.Equal(output, input) {
		t.Errorf("%d bytes came back, and differ from the %d sent", len(output), len(input))
	}
}

func TestClientErrorsMatchTheirSentinels(t *testing.T) {
	api, ctx := harness.Start(t).Client(), harness.Context(t)
	_, err := api.Launch(ctx, &cordonv1.Spec{Mounts: []*cordonv1.Mount{{Source: "/no/such"}}})
	if e, _ := errors.AsType[*client.Error](err); !errors.Is(err, client.ErrPathNotFound) || e.Field != "spec.mounts[0].source" {
		t.Errorf("a missing mount: %#v", err)
	}
	if err := api.Sandbox("nobody").Command(ctx, "true").Run(); !errors.Is(err, client.ErrSandboxNotFound) {
		t.Errorf("a missing sandbox: %v", err)
	}
	box, err := api.Launch(ctx, &cordonv1.Spec{})
	harness.Check(t, err)
	if exit, ok := errors.AsType[*client.ExitError](box.Command(ctx, "no-such-program").Start()); !ok || exit.ExitCode() != 127 {
		t.Errorf("a missing program: %v", exit)
	}
	if _, err := box.Dial(ctx, 3000); !errors.Is(err, client.ErrPortUnreachable) {
		t.Errorf("a closed port: %v", err)
	}
}

func TestClientSaysWhenTheSocketIsNotTheUsersToOpen(t *testing.T) {
	s := harness.Start(t, harness.Flags("--socket-group", "42002"))
	s.Supctl("ls").WantCode(125).WantErr("permission denied", "join the socket's group")
}

func TestClientWaitIgnoresAStdinThatNeverReturns(t *testing.T) {
	ctx, box := clientSandbox(t)
	stdin, w := io.Pipe()
	defer w.Close()
	cmd := box.Command(ctx, "true")
	cmd.Stdin = stdin
	harness.Check(t, cmd.Run())
}

type endlessInput struct{}

func (endlessInput) Read(p []byte) (int, error) { return len(p), nil }

func TestClientSignalOvertakesUnreadInput(t *testing.T) {
	ctx, box := clientSandbox(t)
	// The command is ready once its input has backed up.
	cmd := box.Command(ctx, "sh", "-c", `trap 'exit 7' INT; head -c 4000000 >/dev/null; echo ready; sleep 600 & wait`)
	cmd.Stdin = endlessInput{}
	startUntilReady(t, cmd)
	harness.Check(t, cmd.Signal(syscall.SIGINT))
	if err := cmd.Wait(); cmd.Result.GetExitCode() != 7 {
		t.Errorf("got %v", err)
	}
}

func TestClientNeverReportsSuccessForACommandCutShort(t *testing.T) {
	s := harness.Start(t)
	api, ctx := s.Client(), harness.Context(t)
	box, err := api.Launch(ctx, &cordonv1.Spec{})
	harness.Check(t, err)

	broken := errors.New("broken")
	cmd := box.Command(ctx, "cat")
	cmd.Stdin = iotest.ErrReader(broken)
	if err := cmd.Run(); !errors.Is(err, broken) {
		t.Errorf("with a failing stdin: %v", err)
	}

	r, w := io.Pipe()
	_ = r.CloseWithError(broken)
	cmd = box.Command(ctx, "sh", "-c", "trap '' PIPE; while :; do echo; done")
	cmd.Stdout = w
	if err := cmd.Run(); !errors.Is(err, broken) || cmd.Result.GetSignal() != uint32(syscall.SIGKILL) {
		t.Errorf("with a failing stdout: %v", err)
	}

	short, cancel := context.WithCancel(ctx)
	cmd = box.Command(short, "sleep", "600")
	harness.Check(t, cmd.Start())
	cancel()
	if err := cmd.Wait(); !errors.Is(err, context.Canceled) {
		t.Errorf("with a cancelled context: %v", err)
	}
	if result, err := box.WaitCommand(ctx, cmd.ID()); err != nil || result.GetExitCode() == 0 {
		t.Errorf("the cancelled command ended with %v, %v", result, err)
	}

	cmd = box.Command(ctx, "sleep", "600")
	harness.Check(t, cmd.Start())
	s.Stop()
	if err := cmd.Wait(); err == nil {
		t.Error("with a stopped supervisor: success")
	}
}

func TestClientReconnectsAfterARestart(t *testing.T) {
	s := harness.Start(t)
	api, ctx := s.As(harness.Root).Client(), harness.Context(t)
	_, err := api.Info(ctx)
	harness.Check(t, err)
	s.Stop()
	if _, err := api.Info(ctx); !errors.Is(err, client.ErrUnreachable) {
		t.Errorf("with no supervisor: %v", err)
	}
	s.Restart()
	testenv.Eventually(t, "the client to reconnect", func() bool { _, err := api.Info(ctx); return err == nil })
}

func TestClientIgnoresProxyVariables(t *testing.T) {
	const proxy = "=http://127.0.0.1:1"
	harness.Start(t).Env("HTTPS_PROXY"+proxy, "https_proxy"+proxy, "ALL_PROXY"+proxy).Run("echo", "ok").WantOut("ok\n")
}

func TestClientReceivesTheLargestRunResponse(t *testing.T) {
	ctx, box := clientSandbox(t)
	const limit = 16 << 20
	resp, err := box.Run(ctx, &cordonv1.RunRequest{
		Command:        &cordonv1.Command{Argv: client.Argv("sh", "-c", "head -c 17M /dev/zero; head -c 17M /dev/zero >&2")},
		MaxOutputBytes: limit,
	})
	if err != nil || len(resp.GetStdout()) != limit || len(resp.GetStderr()) != limit || !resp.GetTruncated() {
		t.Errorf("got %d and %d bytes, truncated %v, %v", len(resp.GetStdout()), len(resp.GetStderr()), resp.GetTruncated(), err)
	}
}

func TestClientLaunchIsSafeToRetryAndEndsWithItsConnection(t *testing.T) {
	s := harness.Start(t)
	api, ctx := s.Client(), harness.Context(t)
	spec := &cordonv1.Spec{Lifetime: &cordonv1.Lifetime{EndsWithClient: true}}
	first, err := api.Launch(ctx, spec, client.NoWait(), client.RequestID("once"))
	harness.Check(t, err)
	second, err := api.Launch(ctx, spec, client.NoWait(), client.RequestID("once"))
	if err != nil || second.ID() != first.ID() {
		t.Fatalf("the retry gave %v, %v; want %s", second, err, first.ID())
	}
	harness.Check(t, first.Command(ctx, "true").Run())
	harness.Check(t, api.Close())
	testenv.Eventually(t, "the sandbox to end", func() bool { return len(s.List()) == 0 })
}

func TestClientAttachAccountsForEveryByte(t *testing.T) {
	ctx, box := clientSandbox(t)
	const written = 3_000_000
	cmd := box.Command(ctx, "sh", "-c", "head -c 3000000 /dev/zero")
	info, err := cmd.StartDetached()
	harness.Check(t, err)
	_, err = box.WaitCommand(ctx, info.GetId())
	harness.Check(t, err)

	var kept bytes.Buffer
	var dropped uint64
	at := box.Attach(ctx, info.GetId())
	at.Stdout, at.StdoutOffset = &kept, 10
	at.Dropped = func(_ string, n uint64) { dropped += n }
	harness.Check(t, at.Run())
	if dropped == 0 || 10+dropped+uint64(kept.Len()) != written || at.StdoutOffset != written {
		t.Errorf("%d dropped, %d kept, and the offset is %d", dropped, kept.Len(), at.StdoutOffset)
	}
}

func TestClientDetachedCommandOutlivesAnAttachment(t *testing.T) {
	ctx, box := clientSandbox(t)
	cmd := box.Command(ctx, "cat")
	cmd.OpenStdin = true
	info, err := cmd.StartDetached()
	harness.Check(t, err)

	short, cancel := context.WithCancel(ctx)
	at := box.Attach(short, info.GetId())
	harness.Check(t, at.Start())
	cancel()
	if err := at.Wait(); !errors.Is(err, context.Canceled) {
		t.Fatalf("got %v", err)
	}
	var out strings.Builder
	at = box.Attach(ctx, info.GetId())
	at.Stdin, at.Stdout = strings.NewReader("still here"), &out
	if err := at.Run(); err != nil || out.String() != "still here" {
		t.Errorf("got %q, %v", out.String(), err)
	}
}

func TestClientCursorResumesWithNoRepeatAndNoGap(t *testing.T) {
	ctx, box := clientSandbox(t)
	harness.Check(t, box.Command(ctx, "true").Run())
	_, err := box.Teardown(ctx)
	harness.Check(t, err)
	options := client.EventOptions{Follow: true, Cursor: client.Cursor{}}
	var seen []uint64
	for range 6 {
		for event, err := range box.Events(ctx, options) {
			harness.Check(t, err)
			seen = append(seen, event.GetSequence())
			break
		}
	}
	// Launched, started, ended, and the sandbox's end.
	if !slices.Equal(seen, []uint64{1, 2, 3, 4}) {
		t.Errorf("got the events %v", seen)
	}
}

// joinPairs joins each two connections to port 3000, and passes half-closes on.
const joinPairs = `
import socket, threading
def pump(a, b):
    try:
        while data := a.recv(1 << 16):
            b.sendall(data)
        b.shutdown(socket.SHUT_WR)
    except OSError:
        pass
server = socket.create_server(("127.0.0.1", 3000))
print("ready", flush=True)
while True:
    a, b = server.accept()[0], server.accept()[0]
    for ends in (a, b), (b, a):
        ends[0].setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        threading.Thread(target=pump, args=ends).start()
`

func TestClientConnIsANetConnWithHalfClose(t *testing.T) {
	testenv.RequireTool(t, "python3")
	_, box := clientSandbox(t)
	startUntilReady(t, box.Command(t.Context(), "python3", "-c", joinPairs))
	pair := func() (a, b *client.Conn, err error) {
		// The context of a dial must not bound its connection.
		ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
		defer cancel()
		if a, err = box.Dial(ctx, 3000); err == nil {
			b, err = box.Dial(ctx, 3000)
		}
		return a, b, err
	}

	a, b, err := pair()
	harness.Check(t, err)
	for _, ends := range [][2]*client.Conn{{a, b}, {b, a}} {
		_, err := io.WriteString(ends[0], "all of it")
		harness.Check(t, errors.Join(err, ends[0].CloseWrite(), ends[1].SetDeadline(time.Now().Add(testenv.Patience))))
		if got, err := io.ReadAll(ends[1]); err != nil || string(got) != "all of it" {
			t.Errorf("got %q, %v", got, err)
		}
	}
	harness.Check(t, errors.Join(a.Close(), b.Close()))

	nettest.TestConn(t, func() (net.Conn, net.Conn, func(), error) {
		a, b, err := pair()
		return a, b, func() { _, _ = a.Close(), b.Close() }, err
	})
}

func TestRunsExecuteWhereTheirReportSays(t *testing.T) {
	s := harness.Start(t)
	api, ctx := s.Client(), harness.Context(t)
	var runs client.Runs
	bind := func(run string, spec *cordonv1.Spec) *client.Sandbox {
		box, err := api.Launch(ctx, spec, client.NoWait())
		harness.Check(t, err)
		harness.Check(t, runs.Bind(client.RunKey{Run: run, Conversation: "chat"}, box))
		return box
	}
	refused := func(run string, reason cordonv1.IsolationReason) {
		t.Helper()
		executor, report := runs.Lookup(ctx, client.RunKey{Run: run})
		err := executor.Command(ctx, "true").Run()
		if report.GetStatus() != cordonv1.IsolationStatus_ISOLATION_STATUS_UNKNOWN || report.GetReason() != reason || !errors.Is(err, client.ErrIsolationUnknown) {
			t.Errorf("%s: the report is %v and the command gave %v; want %v", run, report, err, reason)
		}
	}

	// Only building the root shows that this target is missing.
	bind("failed", &cordonv1.Spec{Mounts: []*cordonv1.Mount{{Source: s.TempDir(), Target: "/usr/no/such"}}})
	refused("failed", cordonv1.IsolationReason_ISOLATION_REASON_LAUNCH_FAILED)

	box := bind("good", &cordonv1.Spec{Env: map[string]string{"WHERE": "inside"}})
	runs.Release("failed")
	executor, report := runs.Lookup(ctx, client.RunKey{Conversation: "chat"})
	out, err := executor.Command(ctx, "printenv", "WHERE").Output()
	if report.GetStatus() != cordonv1.IsolationStatus_ISOLATION_STATUS_SANDBOXED || report.GetSandboxId() != box.ID() || string(out) != "inside\n" {
		t.Errorf("the report is %v and the command gave %q, %v", report, out, err)
	}

	_, err = box.Teardown(ctx)
	harness.Check(t, err)
	if err := executor.Command(ctx, "true").Run(); !errors.Is(err, client.ErrSandboxNotRunning) {
		t.Errorf("an executor that outlived its sandbox gave %v", err)
	}
	refused("good", cordonv1.IsolationReason_ISOLATION_REASON_ENDED)
	s.Stop()
	refused("good", cordonv1.IsolationReason_ISOLATION_REASON_UNREACHABLE)
}
