package e2e

import (
	"errors"
	"fmt"
	"os"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// scheduleHeld adds a schedule whose runs last until its workspace has a file named go.
func scheduleHeld(s *harness.Supervisor) (workspace string) {
	workspace = s.TempDir()
	scheduleAdd(s.Caller, "job", "echo before; echo run >>runs; until test -e go; do sleep 0.02; done; echo after; touch done; exit 7", "--workspace", workspace).OK()
	return workspace
}

// scheduleAwaitRun waits for a run's line in the file runs, which the shell makes before it writes the line.
func scheduleAwaitRun(t *testing.T, workspace string) {
	t.Helper()
	testenv.Eventually(t, "a run to write its line", func() bool {
		text, _ := os.ReadFile(workspace + "/runs")
		return len(text) > 0
	})
}

func TestScheduledRunIsPickedUpAfterARestartAndNeverOverlapped(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t, harness.Survivable())
	dir := scheduleHeld(s)
	waiting := s.Background("schedule", "run", "job")
	scheduleAwaitRun(t, dir)
	for _, signal := range []syscall.Signal{syscall.SIGKILL, syscall.SIGTERM} {
		s.Supctl("schedule", "run", "job").WantCode(125).WantErr("run 1 of job is still under way")
		s.End(signal)
		scheduleBackdate(t, s, "job")
		s.Restart()
	}
	if _, err := s.Client().Schedule("job").Start(harness.Context(t)); !errors.Is(err, client.ErrScheduleRunning) {
		t.Errorf("a second run: %v", err)
	}
	harness.WriteFile(t, harness.Alice, dir+"/go", "")
	waiting.Wait().WantCode(7).WantOutHas("before\nafter\n")
	if runs := scheduleRuns(s.Caller, "job"); len(runs) != 1 || harness.ReadFile(t, dir+"/runs") != "run\n" {
		t.Errorf("the runs are %v", runs)
	}
	s.Supctl("ls", "-q").WantOut("")
}

func TestScheduledRunIsRecordedHoweverItEndsInAnOutage(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	for name, c := range map[string]struct {
		outage      func(t *testing.T, s *harness.Supervisor, dir string)
		stdout, why string
	}{
		"by itself": {func(t *testing.T, s *harness.Supervisor, dir string) {
			s.Kill()
			harness.WriteFile(t, harness.Alice, dir+"/go", "")
			scheduleAwaitFile(t, dir+"/done")
		}, "before\nafter\n", "failed with 7"},
		"torn down": {func(_ *testing.T, s *harness.Supervisor, _ string) { s.Stop() }, "before\n", "the supervisor was stopped"},
		"lost":      {func(_ *testing.T, s *harness.Supervisor, _ string) { s.PowerOff() }, "", "the run was lost"},
		"with its init": {func(t *testing.T, s *harness.Supervisor, _ string) {
			pid := s.Helper(harness.Sandbox{ID: s.Supctl("ls", "-q").OK()}, "init")
			s.Kill()
			harness.Check(t, syscall.Kill(pid, syscall.SIGKILL))
		}, "", "failed"},
	} {
		t.Run(name, func(t *testing.T) {
			s := harness.Start(t, harness.Survivable())
			dir := scheduleHeld(s)
			s.Supctl("schedule", "run", "job", "--no-wait").WantOut("1\n")
			scheduleAwaitRun(t, dir)
			c.outage(t, s, dir)
			s.Restart()
			s.Supctl("schedule", "logs", "job", "--wait").WantCode(0).WantOutHas(c.stdout).WantErr("run 1", c.why)
			harness.WriteFile(t, harness.Alice, dir+"/go", "")
			s.Supctl("schedule", "run", "job").WantCode(7)
			if runs := harness.ReadFile(t, dir+"/runs"); runs != "run\nrun\n" {
				t.Errorf("the command ran as %q", runs)
			}
		})
	}
}

func TestScheduledRunIsMaskedAfterARestartWithTheSecretsThatItWasGiven(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	t.Parallel()
	s := harness.Start(t, harness.Survivable())
	dir, keys := s.TempDir(), s.TempDir(harness.File{Name: "a", Content: "5ecret-one"}, harness.File{Name: "b", Content: "5ecret-two"})
	scheduleAdd(s.Caller, "job", "touch runs; until test -e go; do sleep 0.02; done; echo $A $B $MODE", "--workspace", dir,
		"--env", "MODE=a-setting", "--env-from-file", "A="+keys+"/a", "--env-from-file", "B="+keys+"/b").OK()
	s.Supctl("schedule", "run", "job", "--no-wait").OK()
	scheduleAwaitFile(t, dir+"/runs")
	s.Supctl("inspect", s.Supctl("ls", "-q").OK(), "-o", "json").WantOutHas("MODE").WantNowhere("5ecret")
	s.Kill()
	s.As(harness.Root).Host("grep", "-rq", "5ecret", s.StateDir).WantCode(1)
	harness.WriteFile(t, harness.Alice, keys+"/a", "its successor")
	harness.Check(t, os.Remove(keys+"/b"))
	s.Restart()
	harness.WriteFile(t, harness.Alice, dir+"/go", "")
	s.Supctl("schedule", "logs", "job", "--wait").WantOut("********** ********** a-setting\n")
}

func TestSchedulesThatWereMissedRunOnceAndInTurn(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t, harness.Survivable(), harness.Config("schedules: {max_running: 1}"))
	dir, names := s.TempDir(), []string{"a", "b", "c", "disabled"}
	for _, name := range names {
		scheduleAdd(s.Caller, name, fmt.Sprintf("echo %s >>order; sleep 0.05; echo %[1]s >>order", name), "--workspace", dir).OK()
	}
	s.Supctl("schedule", "disable", "disabled").OK()
	s.Stop()
	for _, name := range names {
		scheduleBackdate(t, s, name)
	}
	s.Restart()
	testenv.Eventually(t, "the last to start", func() bool { return len(scheduleRuns(s.Caller, "c")) > 0 })
	s.Supctl("schedule", "logs", "c", "--wait").OK()
	s.Supctl("schedule", "enable", "disabled").OK()
	s.Restart()
	s.Supctl("schedule", "ls").WantNowhere("running").WantNowhere("2004")
	if order := harness.ReadFile(t, dir+"/order"); order != "a\na\nb\nb\nc\nc\n" {
		t.Errorf("they ran as %q", order)
	}
}

func TestScheduleThatIsDamagedIsSetAsideAndItsRunIsStillNotOverlapped(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	s := harness.Start(t, harness.Survivable())
	dir := scheduleHeld(s)
	s.Supctl("schedule", "run", "job", "--no-wait").OK()
	scheduleAwaitRun(t, dir)
	s.Kill()
	harness.Check(t, os.Truncate(scheduleFile(s, "job"), 40))
	s.Restart()
	s.Supctl("schedule", "ls", "-q").WantOut("")
	scheduleAdd(s.Caller, "job", "true").OK()
	s.Supctl("schedule", "run", "job").WantCode(125).WantErr("of an earlier run is still there")
	s.Supctl("teardown", s.Supctl("ls", "-q").OK()).OK()
	s.Supctl("schedule", "run", "job").OK()
}

func TestScheduleOnAFullDiskFailsOnlyTheRequest(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	disk := harness.TempDir(t, harness.Root)
	harness.Check(t, unix.Mount("tmpfs", disk, "tmpfs", 0, "size=1M,mode=700"))
	t.Cleanup(func() { harness.Check(t, unix.Unmount(disk, unix.MNT_DETACH)) })
	s := harness.Start(t, func(s *harness.Supervisor) { s.StateDir = disk })
	dir := scheduleHeld(s)
	scheduleAdd(s.Caller, "idle", "true").OK()
	scheduleAdd(s.Caller, "spare", "true").OK()
	waiting := s.Background("schedule", "run", "job")
	scheduleAwaitRun(t, dir)
	if err := os.WriteFile(disk+"/filler", make([]byte, 2<<20), 0o600); err == nil {
		t.Fatal("the disk is not full")
	}

	scheduleAdd(s.Caller, "new", "true").WantCode(125).WantErr("state directory is full")
	s.Supctl("schedule", "disable", "idle").WantCode(125).WantErr("state directory is full")
	s.Supctl("schedule", "run", "idle").WantCode(125).WantErr("state directory is full")
	s.Supctl("schedule", "ls").WantNowhere("disabled").WantNowhere("new")
	harness.WriteFile(t, harness.Alice, dir+"/go", "")
	waiting.Wait().WantCode(7)
	s.Supctl("schedule", "logs", "job").WantOut("before\nafter\n")
	s.Supctl("schedule", "rm", "spare").OK()

	harness.Check(t, os.Remove(disk+"/filler"))
	s.Supctl("schedule", "run", "idle").OK()
	s.Restart()
	s.Supctl("schedule", "ls", "-q").WantOut("idle\njob\n")
}
