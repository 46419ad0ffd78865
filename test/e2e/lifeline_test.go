package e2e

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"net"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// impatient starts a supervisor whose grace period is over at once.
func impatient(t *testing.T) *harness.Supervisor { return restartable(t, "--client-grace", "10ms") }

// restartPastTheGrace kills the supervisor, calls meanwhile, and returns once the
// next has stopped waiting for a client that has no lifeline.
func restartPastTheGrace(t *testing.T, s *harness.Supervisor, meanwhile func()) {
	t.Helper()
	tied, err := s.Stub().Launch(harness.Context(t), &cordonv1.LaunchRequest{Spec: &cordonv1.Spec{Lifetime: &cordonv1.Lifetime{EndsWithClient: true}}})
	harness.Check(t, err)
	s.Kill()
	meanwhile()
	s.Restart()
	wantEndedSaying(t, s.Sandbox(tied.GetSandbox().GetId()), cordonv1.EventReason_EVENT_REASON_CLIENT_GONE, "did not come back")
}

// blockedSupctl is a supctl whose stdout is a pipe that nobody reads yet.
type blockedSupctl struct {
	*harness.Process
	out *bufio.Reader
}

// startBlocked returns once the first output has arrived.
func startBlocked(t *testing.T, c harness.Caller, args ...string) blockedSupctl {
	t.Helper()
	r, w, err := os.Pipe()
	harness.Check(t, err)
	defer w.Close()
	t.Cleanup(func() { _ = r.Close() })
	cmd := c.Command(harness.Binary(t, "supctl"), args...)
	cmd.Stdout = w
	b := blockedSupctl{c.Spawn(cmd), bufio.NewReader(r)}
	harness.Check(t, w.Close())
	_, err = b.out.Peek(1)
	harness.Check(t, err)
	return b
}

func (b blockedSupctl) wantSeq(t *testing.T, lines, code int) {
	t.Helper()
	var want strings.Builder
	for n := range lines {
		fmt.Fprintln(&want, n+1)
	}
	got, err := io.ReadAll(b.out)
	harness.Check(t, err)
	if r := b.Wait(); string(got) != want.String() || r.Code != code || r.Stderr != "" {
		t.Errorf("%s: %d bytes of %d, exit code %d, and %q", b, len(got), want.Len(), r.Code, r.Stderr)
	}
}

func TestABlockedOrSuspendedClientLosesNothingInRestarts(t *testing.T) {
	s := impatient(t)
	dir := s.TempDir()
	box := s.Launch("--mount", dir+":/gate")
	const long = "seq 1000000; exit 3"
	detached := box.Sh("cd /gate; echo 1; "+gated+"seq 2 1000000; exit 3", "--detach").OK()
	var clients []blockedSupctl
	for _, suspend := range []bool{false, true} {
		for _, args := range [][]string{{"run", "--", "sh", "-c", long}, {"exec", box.ID, "--", "sh", "-c", long}, {"attach", box.ID, detached}} {
			c := startBlocked(t, s.Caller, args...)
			if clients = append(clients, c); suspend {
				c.Signal(syscall.SIGSTOP)
			}
		}
	}
	harness.WriteFile(t, harness.Alice, filepath.Join(dir, "go"), "")
	restartPastTheGrace(t, s, func() {})
	restartPastTheGrace(t, s, func() {})

	// Together, since the two attachments hold back one command.
	var reading sync.WaitGroup
	for _, c := range clients {
		c.Signal(syscall.SIGCONT)
		reading.Go(func() { c.wantSeq(t, 1_000_000, 3) })
	}
	reading.Wait()
}

func TestTheUnreadOutputOfAnEndedSandboxOutlastsRestarts(t *testing.T) {
	s := impatient(t)
	box := s.Launch()
	c := startBlocked(t, s.Caller, "exec", box.ID, "--", "sh", "-c", "echo 1; sleep 601; seq 2 80000; exit 3")
	c.Signal(syscall.SIGSTOP)
	testenv.Eventually(t, "the command to wait", func() bool { return s.Running("sleep 601") == 1 })
	box.Sh("pkill sleep").OK()
	box.Supctl("wait", "1").WantCode(3)
	box.Teardown()
	restartPastTheGrace(t, s, func() {})
	restartPastTheGrace(t, s, func() {})
	c.Signal(syscall.SIGCONT)
	got, err := io.ReadAll(c.out)
	if c.Wait().WantCode(3); err != nil || strings.Count(string(got), "\n") != 80000 {
		t.Errorf("%d bytes arrived: %v", len(got), err)
	}
}

func TestAClientThatDiesTakesItsSandboxAndItsCommandWithIt(t *testing.T) {
	s := impatient(t)
	box := s.Launch()
	box.Exec("true").OK()
	restartPastTheGrace(t, s, func() {})
	before := s.Footprint()
	start := func(name, sleep string) []*harness.Process {
		script := "echo ready; exec " + sleep
		both := []*harness.Process{s.Background("run", "--name", name, "--", "sh", "-c", script), box.Background("exec", "--", "sh", "-c", script)}
		for _, p := range both {
			p.AwaitOut("ready")
			p.Signal(syscall.SIGSTOP)
		}
		return both
	}
	kill := func(both []*harness.Process) {
		for _, p := range both {
			p.Signal(syscall.SIGKILL)
			p.Wait()
		}
	}
	early, late := start("early", "sleep 601"), start("late", "sleep 602")
	restartPastTheGrace(t, s, func() { kill(early) })
	wantEnded(t, s.Sandbox("early"), cordonv1.EventReason_EVENT_REASON_CLIENT_GONE)
	testenv.Eventually(t, "the dead client's command to end", func() bool { return s.Running("sleep 601") == 0 })
	if n := s.Running("sleep 602"); n != 2 {
		t.Fatalf("%d of the suspended clients' 2 commands run", n)
	}
	kill(late)
	wantEnded(t, s.Sandbox("late"), cordonv1.EventReason_EVENT_REASON_CLIENT_GONE)
	testenv.Eventually(t, "the other command to end", func() bool { return s.Running("sleep 602") == 0 })
	// Commands leave cgroups for later ones, but a lifeline must leave nothing.
	box.Teardown()
	s.AwaitFootprint(before)
}

func TestALiveClientThatLetsGoDuringARestartIsNotWaitedFor(t *testing.T) {
	s := impatient(t)
	root := s.As(harness.Root)
	closing := root.Client()
	tied, err := closing.Launch(t.Context(), &cordonv1.Spec{Lifetime: &cordonv1.Lifetime{EndsWithClient: true}})
	harness.Check(t, err)
	box := directBox(s)
	ctx, cancel := context.WithCancel(t.Context())
	defer cancel()
	harness.Check(t, box.Command(ctx, "sleep", "601").Start())
	kept := make(chan string)
	go func() {
		resp, err := box.Run(t.Context(), &cordonv1.RunRequest{Command: &cordonv1.Command{Argv: client.Argv("sh", "-c", "sleep 602; echo done")}})
		kept <- fmt.Sprint(string(resp.GetStdout()), err)
	}()
	testenv.Eventually(t, "the Run to start", func() bool { return s.Running("sleep 602") == 1 })
	restartPastTheGrace(t, s, func() {
		cancel()
		harness.Check(t, closing.Close())
	})
	wantEnded(t, root.Sandbox(tied.ID()), cordonv1.EventReason_EVENT_REASON_CLIENT_GONE)
	testenv.Eventually(t, "the cancelled command to end", func() bool { return s.Running("sleep 601") == 0 })
	harness.Check(t, box.Command(t.Context(), "pkill", "sleep").Run())
	if got := <-kept; got != "done\n<nil>" {
		t.Errorf("the Run that was still wanted gave %q", got)
	}
}

func TestAClientThatIsSuspendedWhileItWaitsForASupervisorStillTries(t *testing.T) {
	s := impatient(t)
	box := s.Launch()
	c := s.Env("CORDON_RECONNECT=2s").Sandbox(box.ID).Background("exec", "--", "sh", "-c", "echo ready; sleep 601; echo done")
	c.AwaitOut("ready")
	restartPastTheGrace(t, s, func() {
		// Each of these gives up after its wait, and so serves as a clock.
		s.Env("CORDON_RECONNECT=200ms").Supctl("ls").WantCode(125)
		c.Signal(syscall.SIGSTOP)
		s.Supctl("ls").WantCode(125)
		c.Signal(syscall.SIGCONT)
		s.Env("CORDON_RECONNECT=200ms").Supctl("ls").WantCode(125)
		c.Signal(syscall.SIGSTOP)
	})
	c.Signal(syscall.SIGCONT)
	box.Sh("pkill sleep").OK()
	c.Wait().WantOut("ready\ndone\n")
}

// withoutLifelines returns a socket that passes root's gRPC connections on, and no others.
func withoutLifelines(t *testing.T, s *harness.Supervisor) string {
	path := filepath.Join(harness.TempDir(t, harness.Root), "grpc.sock")
	listener, err := net.Listen("unix", path)
	harness.Check(t, err)
	t.Cleanup(func() { _ = listener.Close() })
	pass := func(near net.Conn) {
		defer near.Close()
		r := bufio.NewReader(near)
		if first, _ := r.Peek(3); string(first) != "PRI" {
			return
		}
		if far, err := net.Dial("unix", s.Socket); err == nil {
			go func() { _, _ = io.Copy(far, r); _ = far.Close() }()
			_, _ = io.Copy(near, far)
		}
	}
	go func() {
		for near, err := listener.Accept(); err == nil; near, err = listener.Accept() {
			go pass(near)
		}
	}()
	return path
}

func TestOutputThatCannotBeHadIsReportedWhateverTheCommandsStatus(t *testing.T) {
	harness.NativeOnly(t, harness.HostsView)
	s := impatient(t)
	root := s.As(harness.Root)
	dir := root.TempDir()
	box := root.Env("CORDON_SOCKET="+withoutLifelines(t, s)).Launch("--workspace", dir)
	var clients []*harness.Process
	for _, code := range []string{"0", "3"} {
		c := box.Background("exec", "--", "sh", "-c", "echo ready; "+gated+"echo the tail; exit "+code)
		c.AwaitOut("ready")
		c.Signal(syscall.SIGSTOP)
		clients = append(clients, c)
	}
	restartPastTheGrace(t, s, func() {
		harness.WriteFile(t, harness.Root, filepath.Join(dir, "go"), "")
		testenv.Eventually(t, "the commands to end", func() bool {
			return !strings.Contains(fmt.Sprint(s.Processes()), "the tail")
		})
	})
	box.Teardown()
	for i, says := range []string{"9 bytes of stdout", "9 bytes of stdout and 0 of stderr; the command's exit code was 3"} {
		clients[i].Signal(syscall.SIGCONT)
		clients[i].Wait().WantCode(125).WantErr("output was lost", says)
	}
}

func TestALifelineIsOnlyForOnesOwnSandboxAndWithinOnesQuota(t *testing.T) {
	t.Parallel()
	s := harness.Start(t)
	own, others := s.As(harness.Bob).Launch(), s.Launch()
	ask := func(line string) string {
		const script = `import socket, sys
s = socket.socket(socket.AF_UNIX); s.connect(sys.argv[1]); s.sendall(sys.argv[2].encode()); print(s.recv(999).decode())`
		return s.As(harness.Bob).Host("/usr/bin/python3", "-c", script, s.Socket, line).OK()
	}
	for line, want := range map[string]string{
		"LIFELINE " + own.ID + " sandbox\n":    "OK",
		"LIFELINE " + others.ID + " sandbox\n": "ERROR sandbox: there is no sandbox",
		"LIFELINE " + own.ID + " else\n":       "ERROR want LIFELINE",
		"LIFELINE " + strings.Repeat("x", 600): "ERROR want a line of at most 512 bytes",
	} {
		if got := ask(line); !strings.HasPrefix(got, want) {
			t.Errorf("%.60q: got %q, want %q", line, got, want)
		}
	}
	s.Reload("per_caller: {descriptors: 1}")
	if got := ask("LIFELINE " + own.ID + " sandbox\n"); !strings.Contains(got, "per_caller.descriptors") {
		t.Errorf("past the quota: %q", got)
	}
}
