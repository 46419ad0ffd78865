package e2e

import (
	"fmt"
	"path/filepath"
	"testing"
	"time"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// touch256MiB would pass under a limit that left swap out, on a host that has some.
const touch256MiB = "dd if=/dev/zero of=/dev/null bs=256M count=1"

func TestMemoryLimitEndsTheCommandAndNotTheSandbox(t *testing.T) {
	harness.NativeOnly(t, harness.NotInRunsc) // One large read cannot be interrupted, so the host ends the whole sandbox.
	s := harness.Start(t)
	s.Sh(touch256MiB, "--memory", "512MiB").OK()

	report := filepath.Join(s.TempDir(), "report.json")
	box := s.Launch("--memory", "64MiB")
	box.Sh("exec "+touch256MiB, "--report", report).WantCode(137).WantErr("out of memory", "64MiB")
	if got := harness.ReadReport(t, report).Result; got.GetOutcome() != cordonv1.Outcome_OUTCOME_OUT_OF_MEMORY {
		t.Errorf("the result is %v", got)
	}
	box.Exec("true").OK()
	// The same signal is not taken for the same cause.
	box.Sh("kill -KILL $$").WantCode(137).WantNowhere("out of memory")
}

func TestChildKilledForMemoryIsMentionedEvenIfTheCommandSucceeds(t *testing.T) {
	harness.NativeOnly(t, harness.NotInRunsc) // One large read cannot be interrupted, so the host ends the whole sandbox.
	harness.Start(t).Sh(touch256MiB+"; true", "--memory", "64MiB").WantCode(0).WantErr("out of memory")
}

func TestFullPrivateFilesLeaveRoomToRemoveThem(t *testing.T) {
	box := harness.Start(t).Launch("--memory", "64MiB")
	box.Sh("head -c 128M /dev/zero >/tmp/big").WantFailure().WantErr("No space left")
	box.Sh("rm /tmp/big && head -c 16M /dev/zero >/tmp/small").OK()
}

func TestForkLoopMeetsThePidLimitAndTeardownIsClean(t *testing.T) {
	const forks = "for i in $(seq 64); do sleep 600 & done"
	s := harness.Start(t)
	s.Sh(forks, "--pids", "128").OK()
	before := s.Footprint()

	box := s.Launch("--pids", "32")
	box.Sh(forks).WantFailure().WantErr("limit of 32 processes")
	if got := box.Inspect(); got.Usage.GetPids() != 31 || got.Sandbox.GetState() != cordonv1.SandboxState_SANDBOX_STATE_RUNNING {
		t.Errorf("usage %v in state %v, want the 31 jobs in a running sandbox", got.Usage, got.Sandbox.GetState())
	}
	box.Exec("true").OK()
	box.Teardown()
	s.AwaitFootprint(before)
}

func TestOrphansDoNotUseUpThePidLimit(t *testing.T) {
	box := harness.Start(t).Launch("--pids", "16")
	for range 3 {
		box.Sh("for i in $(seq 6); do (true &); done").OK()
		testenv.Eventually(t, "init to reap the orphans", func() bool { return box.Inspect().Usage.GetPids() == 0 })
	}
}

func TestCPULimitBoundsTheShareOfABusyLoop(t *testing.T) {
	harness.NativeOnly(t, harness.HostsView)
	const cpus = 0.05
	s := harness.Start(t)
	report := filepath.Join(s.TempDir(), "report.json")
	// Several loops, so that even on a busy machine they would get more without the limit.
	s.Sh("for i in 1 2 3 4; do while :; do :; done & done; wait", "--cpus", fmt.Sprint(cpus), "--timeout", "2s", "--report", report).WantCode(124)

	result := harness.ReadReport(t, report).Result
	used := result.GetUsage().GetUserCpu().AsDuration() + result.GetUsage().GetSystemCpu().AsDuration()
	// The kernel enforces it in ticks, and exempts a process that is dying.
	if most := time.Duration(2 * cpus * float64(result.GetWallTime().AsDuration())); used <= 0 || used > most {
		t.Errorf("used %v of CPU in %v, want at most %v", used, result.GetWallTime().AsDuration(), most)
	}
}

func TestOperatorsDefaultLimitsApplyWhereTheSpecHasNone(t *testing.T) {
	s := harness.Start(t, harness.Config("defaults: {memory: 64MiB}"))
	s.Sh(touch256MiB).WantCode(137).WantErr("out of memory")
	s.Sh(touch256MiB, "--memory", "512MiB").OK()
}
