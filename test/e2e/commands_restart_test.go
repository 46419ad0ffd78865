package e2e

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// restartable starts a supervisor whose successors Alice can reach from their first moment.
func restartable(t *testing.T, flags ...string) *harness.Supervisor {
	t.Parallel()
	return harness.Start(t, harness.Flags(append(flags, "--socket-group", fmt.Sprint(harness.Alice.GID))...))
}

// directBox launches a sandbox for the Go client, which as root needs no relay.
func directBox(s *harness.Supervisor, flags ...string) *client.Sandbox {
	root := s.As(harness.Root)
	return root.Client().Sandbox(root.Launch(flags...).ID)
}

// gated is a script that waits until the test makes a file in the workspace.
const gated = "until [ -e go ]; do sleep 0.02; done; "

func TestCommandsOfEveryKindRunThroughARestart(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	for name, signal := range map[string]syscall.Signal{"killed": syscall.SIGKILL, "stopped": syscall.SIGTERM} {
		t.Run(name, func(t *testing.T) {
			s := restartable(t, "--on-exit", "keep")
			dir := s.TempDir()
			box := s.Launch("--workspace", dir)
			stdin, typing, err := os.Pipe()
			harness.Check(t, err)
			defer stdin.Close()
			defer typing.Close()

			run := s.Stdin(stdin).Background("run", "--", "sh", "-c", "echo ready; cat; exit 3")
			ending := box.Background("exec", "--", "sh", "-c", "echo before; "+gated+"echo meanwhile; echo err >&2; exit 4 # ending")
			detached := box.Sh("echo before; "+gated+"echo meanwhile; touch wrote; read line; echo $line; exit 5", "--detach", "--open-stdin").OK()
			attach, wait := box.Background("attach", detached), box.Background("wait", detached)
			u := supctlOnTerminal(t, s.Caller, "exec", box.ID, "-t", "--", "sh", "-c", `echo ready; read line; echo "got $line at $(stty size)"; exit 6`)
			run.AwaitOut("ready")
			ending.AwaitOut("before")
			attach.AwaitOut("before")
			u.expect("ready")

			s.End(signal)
			harness.WriteFile(t, harness.Alice, filepath.Join(dir, "go"), "")
			_, err = typing.WriteString("typed meanwhile\n")
			harness.Check(t, err)
			u.resize(90, 20)
			testenv.Eventually(t, "the commands to go on by themselves", func() bool {
				_, err := os.Stat(filepath.Join(dir, "wrote"))
				return err == nil && !slices.ContainsFunc(s.Processes(), func(m harness.Member) bool { return strings.HasSuffix(m.Command, "# ending") })
			})
			s.Restart()

			ending.Wait().WantCode(4).WantErr("err\n")
			run.AwaitOut("typed meanwhile\n")
			harness.Check(t, typing.Close())
			run.Wait().WantCode(3)
			s.Input("later\n").Sandbox(box.ID).Supctl("attach", detached, "--stdin").WantCode(5)
			attach.Wait().WantCode(5)
			wait.Wait().WantCode(5)
			u.press("keys\r")
			u.expect("got keys at 20 90")
			u.wantEnd(6)
			got := []string{ending.Stdout(), run.Stdout(), attach.Stdout()}
			if want := []string{"before\nmeanwhile\n", "ready\ntyped meanwhile\n", "before\nmeanwhile\nlater\n"}; !slices.Equal(got, want) {
				t.Errorf("the output was %q, want %q", got, want)
			}
		})
	}
}

// noise is an endless stream that is the same each time.
func noise() io.Reader { return rand.NewChaCha8([32]byte{}) }

// echoCheck feeds noise until it is told to stop, and checks what comes back.
type echoCheck struct {
	source, expected io.Reader
	stop             *atomic.Bool
	sent, received   atomic.Int64
	wrong            atomic.Bool
}

func (e *echoCheck) Read(p []byte) (int, error) {
	if e.stop.Load() {
		return 0, io.EOF
	}
	n, err := e.source.Read(p)
	e.sent.Add(int64(n))
	return n, err
}

func (e *echoCheck) Write(p []byte) (int, error) {
	want := make([]byte, len(p))
	if _, _ = e.expected.Read(want); !bytes.Equal(p, want) {
		e.wrong.Store(true)
	}
	e.received.Add(int64(len(p)))
	return len(p), nil
}

func TestNoByteIsLostOrDoubledWheneverTheKillComes(t *testing.T) {
	s := restartable(t)
	box, ctx := directBox(s), t.Context()
	var stop atomic.Bool
	var copying sync.WaitGroup
	checks := map[string]*echoCheck{}
	for _, name := range []string{"attached", "detached", "terminal"} {
		checks[name] = &echoCheck{source: noise(), expected: noise(), stop: &stop}
	}

	attached := box.Command(ctx, "cat")
	attached.Stdin, attached.Stdout = checks["attached"], checks["attached"]
	cat := box.Command(ctx, "cat")
	cat.OpenStdin = true
	info, err := cat.StartDetached()
	harness.Check(t, err)
	attachment := box.Attach(ctx, info.GetId())
	attachment.Stdin, attachment.Stdout = checks["detached"], checks["detached"]
	for _, run := range []func() error{attached.Run, attachment.Run} {
		copying.Go(func() {
			if err := run(); err != nil {
				t.Error(err)
			}
		})
	}
	// A raw terminal has no end of input, so this one is sent none and is killed.
	raw := box.Command(ctx, "sh", "-c", "stty raw -echo; touch /tmp/raw; exec cat -u")
	raw.Terminal = &cordonv1.TerminalSize{}
	keys, typing := io.Pipe()
	defer typing.Close()
	raw.Stdin, raw.Stdout = keys, checks["terminal"]
	harness.Check(t, raw.Start())
	testenv.Eventually(t, "the terminal to be raw", func() bool { return box.Command(ctx, "test", "-e", "/tmp/raw").Run() == nil })
	copying.Go(func() { _, _ = io.Copy(typing, checks["terminal"]) })

	for range 8 {
		for name, e := range checks {
			before := e.received.Load()
			testenv.Eventually(t, "the "+name+" command to echo", func() bool { return e.received.Load() > before+200_000 })
		}
		s.Kill()
		s.Restart()
	}
	stop.Store(true)
	copying.Wait()
	for name, e := range checks {
		testenv.Eventually(t, "the rest from the "+name+" command", func() bool { return e.wrong.Load() || e.received.Load() >= e.sent.Load() })
		if e.wrong.Load() || e.received.Load() != e.sent.Load() {
			t.Errorf("%s: sent %d bytes and received %d; some were wrong: %v", name, e.sent.Load(), e.received.Load(), e.wrong.Load())
		}
	}
	harness.Check(t, raw.Signal(syscall.SIGKILL))
	if err := raw.Wait(); raw.Result.GetExitCode() != 137 {
		t.Errorf("the terminal's command: %v", err)
	}
}

func TestEachCommandRunsOnceAndReportsItsStatusWheneverTheKillComes(t *testing.T) {
	s := restartable(t)
	box, ctx := directBox(s), t.Context()
	ways := []func(argv []string) (string, *cordonv1.Result, error){
		func(argv []string) (string, *cordonv1.Result, error) {
			cmd := box.Command(ctx, argv[0], argv[1:]...)
			out, err := cmd.Output()
			return string(out), cmd.Result, err
		},
		func(argv []string) (string, *cordonv1.Result, error) {
			resp, err := box.Run(ctx, &cordonv1.RunRequest{Command: &cordonv1.Command{Argv: client.Argv(argv...)}, Stdin: []byte("unread")})
			return string(resp.GetStdout()), resp.GetResult(), err
		},
		func(argv []string) (string, *cordonv1.Result, error) {
			info, err := box.Command(ctx, argv[0], argv[1:]...).StartDetached()
			if err != nil {
				return "", nil, err
			}
			var out strings.Builder
			attachment := box.Attach(ctx, info.GetId())
			attachment.Stdout = &out
			err = attachment.Run()
			return out.String(), attachment.Result, err
		},
	}
	var count atomic.Int32
	var stop atomic.Bool
	var callers sync.WaitGroup
	for _, way := range slices.Repeat(ways, 2) {
		callers.Go(func() {
			for !stop.Load() {
				n := count.Add(1)
				out, result, err := way([]string{"sh", "-c", fmt.Sprintf("echo %d >>ran; echo %[1]d; exit %d", n, n%100)})
				if out != fmt.Sprintln(n) || result.GetOutcome() != cordonv1.Outcome_OUTCOME_EXITED || result.GetExitCode() != n%100 {
					t.Errorf("command %d wrote %q and ended with %v: %v", n, out, result, err)
				}
			}
		})
	}
	for range 12 {
		before := count.Load()
		testenv.Eventually(t, "more commands", func() bool { return count.Load() > before+20 })
		s.Kill()
		s.Restart()
	}
	stop.Store(true)
	callers.Wait()
	out, err := box.Command(ctx, "sh", "-c", "wc -l <ran; sort -u ran | wc -l").Output()
	if want := strings.Repeat(fmt.Sprintln(count.Load()), 2); string(out) != want {
		t.Errorf("the runs and the distinct runs are %q, want %q: %v", out, want, err)
	}
}

func TestATimeoutHoldsWithNoSupervisorAndUnderTheNext(t *testing.T) {
	harness.NativeOnly(t, harness.HostsView)
	s := restartable(t)
	box := s.Launch()
	during := box.Sh("setsid sleep 601 & wait", "--detach", "--timeout", "1s").OK()
	s.Kill()
	testenv.Eventually(t, "init to end the command", func() bool { return len(s.Processes()) == 1 })
	s.Restart()
	box.Supctl("wait", during).WantCode(124).WantErr("timed out after 1s")

	// A stopped init stands for one that will not help.
	after := box.Sh("setsid sleep 602 & wait", "--detach", "--timeout", "3s").OK()
	s.Kill()
	s.Restart()
	harness.Check(t, syscall.Kill(s.Helper(box, "init"), syscall.SIGSTOP))
	box.Supctl("wait", after).WantCode(124)
	if s.Running("sleep 602") != 0 {
		t.Error("a descendant outlived the timeout")
	}
}

func TestTheCommandOfAClientThatStaysAwayIsKilledAndOneThatReturnsIsNot(t *testing.T) {
	s := restartable(t, "--client-grace", "3s")
	root, ctx := s.As(harness.Root), t.Context()
	// This client has no call under way, and must come back by itself.
	tied, err := root.Client().Launch(ctx, &cordonv1.Spec{Lifetime: &cordonv1.Lifetime{EndsWithClient: true}})
	harness.Check(t, err)
	box := s.Launch()
	leaves := s.Env("CORDON_RECONNECT=0").Sandbox(box.ID).Background("exec", "--", "sh", "-c", "setsid sleep 601 & echo ready; wait")
	returns := box.Background("exec", "--", "sh", "-c", "echo ready; sleep 602")
	leaves.AwaitOut("ready")
	returns.AwaitOut("ready")

	s.Kill()
	leaves.Wait().WantCode(125).WantErr("cannot reach the supervisor")
	s.Restart()
	testenv.Eventually(t, "the abandoned command to be killed", func() bool { return s.Running("sleep 601") == 0 })
	harness.Check(t, tied.Command(ctx, "true").Run())
	returns.Signal(syscall.SIGTERM)
	returns.Wait().WantCode(143)
}

func TestIDsResultsAndOutputOfEndedCommandsOutlastRestarts(t *testing.T) {
	s := restartable(t)
	box := s.Launch()
	id := box.Sh("echo kept; exit 9", "--detach").OK()
	box.Supctl("wait", id).WantCode(9)
	box.Exec("no-such-program").WantCode(127)
	box.Sh("(sleep 0.1; while echo tick; do sleep 0.05; touch alive; done) &").OK()
	before := box.Supctl("ps", "-o", "json").OK()
	for range 2 {
		s.Kill()
		s.Restart()
	}
	if after := box.Supctl("ps", "-o", "json").OK(); after != before {
		t.Errorf("the commands were\n%s\nand are\n%s", before, after)
	}
	if r := box.Supctl("attach", id).WantCode(9); r.Stdout != "kept\n" {
		t.Errorf("the replay is %q", r.Stdout)
	}
	// The background job can still write, and ids go on from where they were.
	next := box.Sh("rm -f alive; until [ -e alive ]; do sleep 0.02; done", "--detach").OK()
	if box.Supctl("wait", next).OK(); next != "4" {
		t.Errorf("the next command is %s", next)
	}
}

func TestARequestIDStartsOneCommandAndNoOther(t *testing.T) {
	s := restartable(t)
	stub, ctx, box := s.Stub(), harness.Context(t), s.Launch()
	start := func(script string) (string, error) {
		resp, err := stub.StartCommand(ctx, &cordonv1.StartCommandRequest{
			Sandbox: box.ID, RequestId: "once", Command: &cordonv1.Command{Argv: client.Argv("sh", "-c", script)},
		})
		return resp.GetCommand().GetId(), err
	}
	var repeats sync.WaitGroup
	for range 8 {
		repeats.Go(func() {
			if id, err := start("true"); id != "1" {
				t.Errorf("a repeat got command %q: %v", id, err)
			}
		})
	}
	repeats.Wait()
	_, err := start("false")
	harness.Refusal{Code: codes.AlreadyExists, Reason: "ALREADY_EXISTS", Field: "request_id"}.Check(t, err)

	stream, err := stub.Exec(ctx)
	harness.Check(t, err)
	harness.Check(t, stream.Send(&cordonv1.ExecRequest{Request: &cordonv1.ExecRequest_Start{Start: &cordonv1.ExecStart{
		Sandbox: box.ID, RequestId: "forgotten", CommandId: "7", Command: &cordonv1.Command{Argv: client.Argv("true")},
	}}}))
	_, err = stream.Recv()
	harness.Refusal{Code: codes.NotFound, Reason: "COMMAND_NOT_FOUND", Field: "command_id"}.Check(t, err)
}

func TestTheWaitForASupervisorIsBounded(t *testing.T) {
	s := restartable(t)
	id := s.As(harness.Root).Launch().ID
	api, err := client.New(s.Socket, client.Reconnect(200*time.Millisecond))
	harness.Check(t, err)
	defer api.Close()
	cmd := api.Sandbox(id).Command(harness.Context(t), "sleep", "600")
	harness.Check(t, cmd.Start())
	patient, cancel := context.WithCancel(t.Context())
	other := s.As(harness.Root).Client().Sandbox(id).Command(patient, "sleep", "600")
	harness.Check(t, other.Start())

	s.Kill()
	if err := cmd.Wait(); !errors.Is(err, client.ErrUnreachable) {
		t.Errorf("past the wait: %v", err)
	}
	cancel()
	if err := other.Wait(); !errors.Is(err, context.Canceled) {
		t.Errorf("cancelled during the wait: %v", err)
	}
	s.Env("CORDON_RECONNECT=soon").Supctl("ls").WantCode(125).WantErr("CORDON_RECONNECT")
	s.Restart()
}
