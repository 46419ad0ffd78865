package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func crashAndRestart(s *harness.Supervisor) {
	s.Kill()
	s.Restart()
}

func wantEndedSaying(t *testing.T, box harness.Sandbox, reason cordonv1.EventReason, says string) {
	t.Helper()
	if e := wantEnded(t, box, reason); !strings.Contains(e.GetMessage(), says) {
		t.Errorf("it ended with %v, which does not say %q", e, says)
	}
}

func TestNextSupervisorAdoptsASandboxAsItWas(t *testing.T) {
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		t.Run(signal.String(), func(t *testing.T) {
			s := harness.Start(t, harness.Survivable(), harness.Config("per_caller: {sandboxes: 1}"))
			broker := filepath.Join(s.TempDir(), "broker.sock")
			harness.ServeUnix(t, harness.Alice, broker, harness.Says("broker"))
			flags := []string{
				"--name", "dev", "--label", "team=docs", "--request-id", "once", "--env", "KEY=value", "--memory", "64MiB",
				"--allow", "a.test", "--broker", "unix:" + broker, "--workspace", s.TempDir(),
			}
			box := s.Launch(flags...)
			box.Sh("echo private >/tmp/f; curl -sSf http://a.test/; curl -s http://b.test/; setsid sleep 600 &").OK()
			was, events, denials := box.Inspect(), box.Events(), box.Counters().GetDenials()

			s.End(signal)
			if s.Running("sleep 600") != 1 {
				t.Fatalf("the job did not outlive the supervisor: %v", s.Processes())
			}
			s.Restart()

			if is := s.Sandbox("dev").Inspect(); !proto.Equal(is.Sandbox, was.Sandbox) || !proto.Equal(is.Isolation, was.Isolation) {
				t.Errorf("it was\n%v\nand is\n%v", was, is)
			}
			now := box.Events()
			if len(now) <= len(events) || !slices.EqualFunc(now[:len(events)], events, func(a, b *cordonv1.Event) bool { return proto.Equal(a, b) }) {
				t.Errorf("its events were\n%v\nand are\n%v", events, now)
			}
			box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_ADOPTED, "")
			if now := box.Counters().GetDenials(); len(denials) != 1 || len(now) != 1 || !proto.Equal(now[0], denials[0]) {
				t.Errorf("its denials were %v, and are %v", denials, now)
			}
			box.Sh("cat /tmp/f; echo $KEY; curl -sS http://a.test/;" + callBrokerBySocket).WantOut("private\nvalue\na.test / via 192.0.2.10\nbroker /socket\n")
			box.Sh("curl -sS http://b.test/").WantCode(6)
			s.Supctl("cp", box.ID+":/tmp/f", s.TempDir()).OK()

			if again := s.Launch(flags...); again.ID != box.ID {
				t.Errorf("the same request gave %s, and not %s", again.ID, box.ID)
			}
			s.Supctl("launch", "--name", "dev").WantCode(125).WantErr("is the name of sandbox " + box.ID)
			s.Supctl("launch").WantCode(125).WantErr("per_caller.sandboxes")
			box.Teardown()
			if left := s.Processes(); len(left) != 1 {
				t.Errorf("teardown left %v", left)
			}
			s.Launch("--name", "dev")
		})
	}
}

func TestAdoptedSandboxIsStillItsOwnersAndStillNoPeer(t *testing.T) {
	s := harness.Start(t)
	supctl := harness.Binary(t, "supctl")
	argv := []string{supctl, "--socket", s.Socket, "launch"}
	box := s.Launch("--mount", supctl, "--mount", filepath.Dir(s.Socket))
	crashAndRestart(s)

	refusal := "no calls from inside a sandbox"
	if harness.UnderGVisor() {
		refusal = "connection refused" // A directory's sockets are out of its reach.
	}
	box.Exec(argv...).WantCode(125).WantErr(refusal)
	s.As(harness.Bob).Supctl("inspect", box.ID).WantCode(125).WantErr("no sandbox")
	s.Supctl("ls", "-q").WantOut(box.ID + "\n")
	s.Host(argv[0], argv[1:]...).OK()
}

func TestAdoptedSandboxComesUnderTheNewConfig(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--allow", "a.test", "--allow", "b.test")
	box.Sh("curl -sSf http://a.test/ http://b.test/").OK()
	s.Kill()
	harness.WriteFile(t, harness.Root, s.ConfigFile, "network: {deny: [b.test]}")
	s.Restart()
	box.Sh("curl -sSf http://a.test/").OK()
	box.Sh("curl -sSf http://b.test/").WantFailure()
}

func TestPauseOutlivesTheSupervisor(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch()
	box.Supctl("pause").OK()
	crashAndRestart(s)
	box.Exec("true").WantCode(125).WantErr("paused")
	box.Supctl("resume").OK()
	crashAndRestart(s)
	box.Exec("true").OK()
}

func TestDeadlinesRunOnWithoutASupervisor(t *testing.T) {
	const limit = 3 * time.Second
	s := harness.Start(t)
	patient := s.Launch("--max-age", "1h", "--idle-timeout", "1h")
	old, idle := s.Launch("--max-age", limit.String()), s.Launch("--idle-timeout", limit.String())
	due := time.Now().Add(limit)
	s.Kill()
	testenv.Eventually(t, "the deadlines to pass", func() bool { return time.Now().After(due) })
	restarted := time.Now()
	s.Restart()

	wantEnded(t, old, cordonv1.EventReason_EVENT_REASON_MAX_AGE)
	wantEnded(t, idle, cordonv1.EventReason_EVENT_REASON_IDLE)
	for _, box := range []harness.Sandbox{old, idle} {
		if took := box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_ENDED, "").GetTime().AsTime().Sub(restarted); took >= limit {
			t.Errorf("its time began again: it ended %v after the restart", took)
		}
	}
	patient.Exec("true").OK()
}

func TestSandboxThatEndsWithItsClientWaitsForItToComeBack(t *testing.T) {
	s := harness.Start(t, harness.Survivable())
	ctx := harness.Context(t)
	request := func(id string) *cordonv1.LaunchRequest {
		return &cordonv1.LaunchRequest{RequestId: id, Spec: &cordonv1.Spec{Name: id, Lifetime: &cordonv1.Lifetime{EndsWithClient: true}}}
	}
	for _, id := range []string{"returns", "stays-away"} {
		_, err := s.Stub().Launch(ctx, request(id))
		harness.Check(t, err)
	}
	crashAndRestart(s)
	conn := s.Conn()
	_, err := cordonv1.NewSupervisorServiceClient(conn).Launch(ctx, request("returns"))
	harness.Check(t, err)
	s.Sandbox("returns").Exec("true").OK()
	harness.Check(t, conn.Close())
	wantEndedSaying(t, s.Sandbox("returns"), cordonv1.EventReason_EVENT_REASON_CLIENT_GONE, "has gone")

	s.Sandbox("stays-away").Exec("true").OK()
	s.Kill()
	harness.Survivable("--client-grace", "10ms")(s)
	s.Restart()
	wantEndedSaying(t, s.Sandbox("stays-away"), cordonv1.EventReason_EVENT_REASON_CLIENT_GONE, "did not come back within 10ms")
}

func TestAdoptedSandboxKeepsItsCommitsAndChanges(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `repo w`)
	private, view := g.launch("--git", "private", "--cow"), g.launch()
	untouched := newCowBed(t, s.Caller, "").launch("true")
	private.Sh(gitCommit).OK()
	crashAndRestart(s)

	view.Sh("git log -1 --format=%s").WantOut("second\n")
	view.Teardown()
	untouched.inside("echo new >f")
	untouched.wantChanges("added f")
	untouched.box.Supctl("discard").WantCode(125).WantErr("still using its changes")
	private.Sh("git commit -q --allow-empty -m more").OK()
	private.Supctl("teardown").WantCode(0).WantErr("2 new commits arrived", "1 change to")
	g.want(gitArrived, "heads/main more")
	wantNoGitDirectories(t, s)
}

func TestAdoptedSandboxKeepsItsImageAndItsIDs(t *testing.T) {
	s := harness.Start(t, harness.Config("images: {root_sandboxes: 1}"))
	image := imageArchive(t, imageSaying(t, "original"))
	box := s.Launch("--image", image, "--root")
	box.Sh("echo changed >/says").OK()
	was := box.Inspect().Isolation
	crashAndRestart(s)

	box.Sh("id -u; cat /says").WantOut("0\nchanged\n")
	if is := box.Inspect().Isolation; !proto.Equal(is, was) {
		t.Errorf("its isolation was %v, and is %v", was, is)
	}
	s.Supctl("images", "prune", image).WantCode(125).WantErr("in use")
	s.Sh("true", "--image", image, "--root").WantCode(125).WantErr("root_sandboxes")
	box.Teardown()
	s.Sh("true", "--image", image, "--root").OK()
	s.Supctl("images", "prune", image).OK()
}

func TestInitKilledWithNoSupervisorEndsItsSandboxWithAnEvent(t *testing.T) {
	s := harness.Start(t)
	before, after, spared := s.Launch("--allow", "a.test"), s.Launch(), s.Launch()
	before.Sh("curl -sSf http://a.test/").OK()
	s.Kill()
	harness.Check(t, syscall.Kill(s.Helper(before, "init"), syscall.SIGKILL))
	s.Restart()
	harness.Check(t, syscall.Kill(s.Helper(after, "init"), syscall.SIGKILL))

	wantEnded(t, before, cordonv1.EventReason_EVENT_REASON_INIT_DIED)
	wantEnded(t, after, cordonv1.EventReason_EVENT_REASON_INIT_DIED)
	if harness.HostCounters(before.Counters(), "a.test").GetRxBytes() == 0 {
		t.Errorf("its counters were lost: %v", before.Counters())
	}
	spared.Exec("true").OK()
}

func TestStoppedInitDelaysNoOtherAdoption(t *testing.T) {
	s := harness.Start(t)
	stuck, other := s.Launch(), s.Launch()
	command := stuck.Supctl("exec", "-d", "--", "sleep", "600").OK()
	s.Kill()
	harness.Check(t, syscall.Kill(s.Helper(stuck, "init"), syscall.SIGSTOP))
	s.Restart()
	other.Exec("true").OK()
	if strings.Contains(s.Log(), "took over") {
		t.Fatal("the other sandbox had to wait until this one's adoption was over")
	}
	harness.Check(t, syscall.Kill(s.Helper(stuck, "init"), syscall.SIGCONT))
	stuck.Supctl("kill", command).OK()
	stuck.Exec("true").OK()
}

func TestWorkloadThatLocksItsPipesCannotKeepAKilledSupervisorAlive(t *testing.T) {
	harness.NativeOnly(t, harness.HostsView)
	s := harness.Start(t)
	box, paused := s.Launch(), s.Launch()
	paused.Sh("sleep 600 &").OK()
	paused.Supctl("pause").OK()
	// The splice waits for the socket with stdout locked, and gets there between a
	// write and the supervisor's read of it, since the supervisor is stopped.
	id := box.Supctl("exec", "--detach", "--", "python3", "-c", `import os, signal, socket
signal.alarm(120)
a, b = socket.socketpair()
def finish(*_): b.send(b'second')
signal.signal(signal.SIGUSR2, finish)
signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
open('/tmp/ready', 'w').close()
signal.sigwait([signal.SIGUSR1])
os.write(1, b'first ')
os.splice(a.fileno(), 1, 100)`).OK()
	box.Sh("until test -e /tmp/ready; do sleep 0.01; done").OK()
	members := s.Processes()
	workload := members[slices.IndexFunc(members, func(m harness.Member) bool { return strings.HasPrefix(m.Command, "python3") })].PID
	anyThread := func(pid int, file, text string) func() bool {
		return func() bool {
			paths, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/%s", pid, file))
			return slices.ContainsFunc(paths, func(path string) bool {
				content, _ := os.ReadFile(path) // The thread may have ended.
				return strings.Contains(string(content), text)
			})
		}
	}
	harness.Check(t, syscall.Kill(s.PID(), syscall.SIGSTOP))
	testenv.Eventually(t, "the supervisor to stop", func() bool { return !anyThread(s.PID(), "stat", ") S ")() && !anyThread(s.PID(), "stat", ") R ")() })
	harness.Check(t, syscall.Kill(workload, syscall.SIGUSR1))
	testenv.Eventually(t, "the splice", anyThread(workload, "syscall", fmt.Sprint(syscall.SYS_SPLICE, " 0x")))
	harness.Check(t, syscall.Kill(s.PID(), syscall.SIGCONT))
	testenv.Eventually(t, "the supervisor to wait for the lock", anyThread(s.PID(), "syscall", fmt.Sprint(syscall.SYS_SPLICE, " 0x")))

	crashAndRestart(s)
	harness.Check(t, syscall.Kill(workload, syscall.SIGUSR2))
	box.Supctl("attach", id).WantCode(0).WantOut("first second")
	frozen, _ := filepath.Glob(s.Cgroup.Unified + "/cordon-*/*.work/" + paused.ID + "/cgroup.freeze")
	if len(frozen) != 1 || harness.ReadFile(t, frozen[0]) != "1\n" {
		t.Errorf("the paused sandbox, at %q, is not frozen", frozen)
	}
}

func TestKilledKeeperCostsNothing(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--allow", "a.test")
	box.Sh("curl -sSf http://a.test/; setsid sleep 600 &").OK()
	// The first keeper is the supervisor's child, and the second its predecessor's.
	for range 2 {
		harness.Check(t, syscall.Kill(s.Keeper(), syscall.SIGKILL))
		testenv.Eventually(t, "another keeper", func() bool { return strings.Contains(s.Log(), "a new keeper") })
		crashAndRestart(s)
		box.Sh("curl -sSf http://a.test/").OK()
	}
	if s.Running("sleep 600") != 1 {
		t.Errorf("the job has gone: %v", s.Processes())
	}
}

func TestEndedSandboxStaysOnRecordAcrossACrash(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--name", "dev", "--allow", "a.test")
	box.Sh("curl -sSf http://a.test/").OK()
	box.Teardown()
	s.Supctl("launch", "--mount", "/no/such/path").WantCode(125)
	successor := s.Launch("--name", "dev")
	counters := box.Counters()
	crashAndRestart(s)

	wantEnded(t, box, cordonv1.EventReason_EVENT_REASON_TORN_DOWN)
	if now := box.Counters(); !proto.Equal(now, counters) || len(now.GetHosts()) != 1 {
		t.Errorf("its counters were %v, and are %v", counters, now)
	}
	if all := s.List("-a"); len(all) != 2 || s.Sandbox("dev").Inspect().Sandbox.GetId() != successor.ID {
		t.Errorf("on record: %v", all)
	}
}

func TestAuditFileRepeatsNothingAfterARestart(t *testing.T) {
	audit := harness.TempDir(t, harness.Root) + "/audit"
	s := harness.Start(t, harness.Config("audit_log: "+audit))
	box := s.Launch()
	count := func(kind string) int { return strings.Count(harness.ReadFile(t, audit), "EVENT_TYPE_"+kind) }
	// With a later event in the file, the first is known to have been written.
	testenv.Eventually(t, "the launch to be audited", func() bool { return count("LAUNCHED") == 1 })
	box.Supctl("pause").OK()
	testenv.Eventually(t, "the pause to be audited", func() bool { return count("PAUSED") == 1 })
	crashAndRestart(s)
	s.Stop()
	if got := fmt.Sprint(count("LAUNCHED"), count("ADOPTED"), count("ENDED")); got != "1 1 1" {
		t.Errorf("the audit file has\n%s", harness.ReadFile(t, audit))
	}
}

func TestSupervisorThatStartsInAnotherCgroupStillAdopts(t *testing.T) {
	elsewhere := testenv.NewCgroup(t)
	s := harness.Start(t)
	box := s.Launch("--memory", "64MiB")
	s.Kill()
	first := *s
	s.Cgroup = elsewhere
	s.Restart()
	box.Exec("true").OK()
	s.Sh("true").OK()
	s.Stop()
	if left := first.Cgroups(); len(left) > 0 {
		t.Errorf("left in the first supervisor's cgroup: %q", left)
	}
}

func TestSupervisorThatCannotStartLeavesTheSandboxesAlone(t *testing.T) {
	s := harness.Start(t, harness.Survivable())
	box := s.Launch()
	s.End(syscall.SIGTERM).WantCode(0)
	start := func(flags ...string) harness.Result {
		return s.As(harness.Root).Host(harness.Binary(t, "supervisor"), append([]string{"--socket", s.Socket, "--state-dir", s.StateDir}, flags...)...)
	}
	start("--socket-group", "no-such-group").WantCode(1).WantErr("--socket-group")
	start("--on-exit", "maybe").WantCode(1).WantErr("teardown or keep")
	s.Restart()
	box.Exec("true").OK()
}
