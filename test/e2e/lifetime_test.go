package e2e

import (
	"path/filepath"
	"syscall"
	"testing"
	"time"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func TestBackgroundJobDoesNotHoldUpItsCommandAndLivesUntilTeardown(t *testing.T) {
	s := harness.Start(t)
	s.Sh("sleep 600 & echo ok").WantOut("ok\n")

	box := s.Launch()
	// The job writes more than a pipe holds, after its command has ended.
	box.Sh("mkfifo go done; { read x <go; head -c 1M /dev/zero && echo wrote >done; exec sleep 600; } & echo ok").WantOut("ok\n")
	box.Sh("echo >go; cat done").WantOut("wrote\n")
	testenv.Eventually(t, "the job to go on", func() bool { return s.Running("sleep 600") == 1 })
	box.Teardown()
	if left := s.Processes(); len(left) != 1 {
		t.Errorf("teardown left %v", left)
	}
}

// timeToGetGoing returns a timeout within which a script can start, however slow
// the machine is.
func timeToGetGoing(box harness.Sandbox) string {
	began := time.Now()
	box.Sh("setsid -w sh -c 'sleep 0'").OK()
	return (time.Second + 4*time.Since(began)).String()
}

func TestTimeoutKillsTheWholeTreeAndNoOtherCommand(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch()
	box.Sh("mkfifo go").OK()
	other := box.Background("exec", "--", "sh", "-c", "echo ready; cat go")
	other.AwaitOut("ready")

	box.Sh("setsid sh -c 'echo started; exec sleep 600' & wait", "--timeout", timeToGetGoing(box)).WantCode(124).WantOutHas("started").WantErr("timed out")
	if n := s.Running("sleep 600"); n != 0 {
		t.Errorf("%d descendants outlived the timeout", n)
	}
	box.Sh("echo still here >go").OK()
	other.Wait().WantOut("ready\nstill here\n")
}

func TestSignalToSupctlReachesTheCommand(t *testing.T) {
	s := harness.Start(t)
	for _, c := range []struct {
		trap   string
		signal syscall.Signal
		want   int
	}{
		{"trap 'exit 7' INT", syscall.SIGINT, 7},
		{"trap 'exit 8' USR1", syscall.SIGUSR1, 8},
		{":", syscall.SIGINT, 130},
		{":", syscall.SIGTERM, 143},
		{":", syscall.SIGHUP, 129},
	} {
		run := s.Background("run", "--", "sh", "-c", c.trap+"; sleep 600 & echo ready; wait")
		run.AwaitOut("ready")
		run.Signal(c.signal)
		run.Wait().WantCode(c.want)
	}
}

func TestKilledRunLeavesNoSandbox(t *testing.T) {
	s := harness.Start(t)
	s.Sh("curl -sS http://a.test/", "--allow", "a.test").OK()
	before := s.Footprint()

	run := s.Background("run", "--name", "doomed", "--allow", "a.test", "--", "sh", "-c", "curl -s http://a.test/; setsid sleep 600")
	run.AwaitOut("via")
	run.Signal(syscall.SIGKILL)
	if e := s.Sandbox("doomed").AwaitEvent(cordonv1.EventType_EVENT_TYPE_ENDED, ""); e.GetReason() != cordonv1.EventReason_EVENT_REASON_CLIENT_GONE {
		t.Errorf("it ended with %v", e)
	}
	s.AwaitFootprint(before)
}

func TestKilledExecEndsItsCommandAndNotTheSandbox(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch()
	command := box.Background("exec", "--", "setsid", "-w", "sleep", "600")
	testenv.Eventually(t, "the command to start", func() bool { return s.Running("sleep 600") == 1 })
	command.Signal(syscall.SIGKILL)
	testenv.Eventually(t, "the command to end", func() bool { return s.Running("sleep 600") == 0 })
	box.Exec("true").OK()
}

func TestCommandCutShortNeverReportsSuccess(t *testing.T) {
	for name, c := range map[string]struct {
		cut  func(*harness.Supervisor, harness.Sandbox)
		want int
	}{
		"teardown":           {func(_ *harness.Supervisor, box harness.Sandbox) { box.Teardown() }, 137},
		"supervisor stopped": {func(s *harness.Supervisor, _ harness.Sandbox) { s.Stop() }, 137},
		"supervisor killed":  {func(s *harness.Supervisor, _ harness.Sandbox) { s.Kill() }, 125},
	} {
		t.Run(name, func(t *testing.T) {
			s := harness.Start(t)
			box := s.Env("CORDON_RECONNECT=100ms").Launch()
			command := box.Background("exec", "--", "sh", "-c", "trap 'exit 0' TERM HUP INT; sleep 600 & echo ready; wait")
			command.AwaitOut("ready")
			c.cut(s, box)
			command.Wait().WantCode(c.want)
		})
	}
}

func TestExitCodeAndOutcomeSayHowACommandEnded(t *testing.T) {
	s := harness.Start(t)
	dir := s.TempDir(harness.File{Name: "data"})
	box, report := s.Launch("--workspace", dir), filepath.Join(dir, "report.json")
	for _, c := range []struct {
		args    []string
		code    int
		outcome cordonv1.Outcome
	}{
		{[]string{"--", "sh", "-c", "exit 42"}, 42, cordonv1.Outcome_OUTCOME_EXITED},
		{[]string{"--", "sh", "-c", "exit 124"}, 124, cordonv1.Outcome_OUTCOME_EXITED},
		{[]string{"--", "sh", "-c", "kill -TERM $$"}, 143, cordonv1.Outcome_OUTCOME_SIGNALED},
		{[]string{"--timeout", "100ms", "--", "sleep", "600"}, 124, cordonv1.Outcome_OUTCOME_TIMED_OUT},
		{[]string{"--", "./data"}, 126, cordonv1.Outcome_OUTCOME_START_FAILED},
		{[]string{"--", "no-such-program"}, 127, cordonv1.Outcome_OUTCOME_START_FAILED},
	} {
		box.Supctl("exec", append([]string{"--report", report}, c.args...)...).WantCode(c.code)
		if got := harness.ReadReport(t, report).Result; got.GetOutcome() != c.outcome {
			t.Errorf("%q: the result is %v, want %v", c.args, got, c.outcome)
		}
	}
}

func TestSandboxEndsWhenItsInitIsKilledFromOutside(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch()
	harness.Check(t, syscall.Kill(s.Helper(box, "init"), syscall.SIGKILL))
	if e := box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_ENDED, ""); e.GetReason() != cordonv1.EventReason_EVENT_REASON_INIT_DIED {
		t.Errorf("it ended with %v", e)
	}
	box.Exec("true").WantCode(125)
}

func TestTimeoutAndTeardownDoNotDependOnInit(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch()
	command := box.Background("exec", "--timeout", timeToGetGoing(box), "--", "sh", "-c", "echo ready; exec sleep 600")
	command.AwaitOut("ready")
	harness.Check(t, syscall.Kill(s.Helper(box, "init"), syscall.SIGSTOP))
	command.Wait().WantCode(124)
	box.Teardown()
	if left := s.Processes(); len(left) != 1 {
		t.Errorf("teardown left %v", left)
	}
}
