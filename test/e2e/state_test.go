package e2e

import (
	"io/fs"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"

	"golang.org/x/sys/unix"
	"google.golang.org/grpc/codes"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func recordOf(s *harness.Supervisor, box harness.Sandbox) string {
	return filepath.Join(s.StateDir, "sandboxes", box.ID+".json")
}

func wantNoTraceOf(t *testing.T, s *harness.Supervisor, box harness.Sandbox) {
	t.Helper()
	if slices.ContainsFunc(s.Cgroups(), func(dir string) bool { return strings.Contains(dir, box.ID) }) || harness.Exists(recordOf(s, box)) {
		t.Errorf("sandbox %s has left its record, or one of the cgroups %q", box.ID, s.Cgroups())
	}
}

func TestStateIsRootsAloneAndHoldsNoSecret(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--env", "KEY=s3cr3t", "--label", "shown=plainly")
	var all string
	harness.Check(t, filepath.Walk(s.StateDir, func(path string, info fs.FileInfo, err error) error {
		if err == nil && info.Mode().Perm()&0o077 != 0 {
			t.Errorf("%s has mode %v", path, info.Mode())
		}
		if err == nil && info.Mode().IsRegular() {
			all += harness.ReadFile(t, path)
		}
		return err
	}))
	if strings.Contains(all, "s3cr3t") || !strings.Contains(all, "plainly") {
		t.Errorf("the state directory holds %s", all)
	}
	box.Teardown()
	wantNoTraceOf(t, s, box)
}

func TestSandboxesDieWithoutSupervisorAndKeeper(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--allow", "a.test")
	box.Sh("curl -sSf http://a.test/; setsid sleep 600 &").OK()
	s.PowerOff()
	testenv.Eventually(t, "every process to end", func() bool { return len(s.Processes()) == 0 })
	s.Restart()
	wantEndedSaying(t, box, cordonv1.EventReason_EVENT_REASON_NOT_ADOPTED, "keeper")
	wantNoTraceOf(t, s, box)
}

func TestAfterARebootTheOwnerLearnsWhatIsKept(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `repo w`)
	box := g.launch("--name", "dev", "--git", "private", "--cow")
	box.Sh(gitCommit).OK()
	s.PowerOff()
	record := regexp.MustCompile(`"boot_id":"[^"]+"`).ReplaceAllString(harness.ReadFile(t, recordOf(s, box)), `"boot_id":"earlier"`)
	harness.WriteFile(t, harness.Root, recordOf(s, box), record)
	s.Restart()
	crashAndRestart(s)

	wantEndedSaying(t, box, cordonv1.EventReason_EVENT_REASON_NOT_ADOPTED, "the host was restarted")
	s.Supctl("inspect", "dev").WantOutHas("supctl git export "+box.ID, "supctl apply "+box.ID)
	g.export("dev").OK()
	g.want(gitArrived, "heads/main work")
	g.Supctl("apply", "dev").OK()
	g.want("cat w/new", "new")
	wantNoTraceOf(t, s, box)
}

func TestDamagedRecordIsSetAsideAndOneOfALaterVersionIsReaped(t *testing.T) {
	s := harness.Start(t)
	damaged := s.Launch()
	later := newCowBed(t, s.Caller, "").launch("echo new >f; setsid sleep 600 &")
	s.Kill()
	harness.WriteFile(t, harness.Root, recordOf(s, damaged), `{"version":1,"i`)
	harness.WriteFile(t, harness.Root, recordOf(s, later.box), `{"version":2}`)
	s.Restart()

	for _, box := range []harness.Sandbox{damaged, later.box} {
		if aside := filepath.Join(s.StateDir, "sandboxes/aside", box.ID+".json"); !strings.Contains(s.Log(), aside) || !harness.Exists(aside) {
			t.Errorf("%s is not there, or not in the log", aside)
		}
	}
	damaged.Exec("true").OK()
	if !strings.Contains(harness.ReadFile(t, recordOf(s, damaged)), damaged.ID) {
		t.Error("the damaged record was not written again")
	}
	wantNoTraceOf(t, s, later.box)
	later.wantChanges("added f")
}

func TestFullDiskFailsTheLaunchAndNothingElse(t *testing.T) {
	disk := harness.TempDir(t, harness.Root)
	harness.Check(t, unix.Mount("tmpfs", disk, "tmpfs", 0, "size=1M,mode=700"))
	t.Cleanup(func() { harness.Check(t, unix.Unmount(disk, unix.MNT_DETACH)) })
	s := harness.Start(t, func(s *harness.Supervisor) { s.StateDir = disk + "/state" })
	box, api := s.Launch("--allow", "a.test"), s.Stub()
	_, err := api.List(harness.Context(t), &cordonv1.ListRequest{})
	harness.Check(t, err)
	before := s.Footprint()

	if err := os.WriteFile(disk+"/filler", make([]byte, 2<<20), 0o600); err == nil {
		t.Fatal("the disk is not full")
	}
	_, err = api.Launch(harness.Context(t), &cordonv1.LaunchRequest{Spec: &cordonv1.Spec{Name: "next"}})
	harness.Refusal{Code: codes.ResourceExhausted, Reason: "QUOTA_EXCEEDED", Says: "state directory is full"}.Check(t, err)
	s.AwaitFootprint(before)

	box.Supctl("allow", "b.test").OK()
	crashAndRestart(s)
	box.Sh("curl -sSf http://b.test/").OK()
	box.Teardown()
	harness.Check(t, os.Remove(disk+"/filler"))
	s.Launch("--name", "next")
}

func TestReleaseBinaryHasNoFaultPoints(t *testing.T) {
	faults := harness.TempDir(t, harness.Root, harness.File{Name: "fail launch: start init"})
	harness.Start(t, harness.Environment("CORDON_FAULTS="+faults)).Sh("true").OK()
	if strings.Contains(harness.ReadFile(t, harness.Binary(t, "supervisor")), "CORDON_FAULTS") {
		t.Error("the supervisor knows of CORDON_FAULTS")
	}
}
