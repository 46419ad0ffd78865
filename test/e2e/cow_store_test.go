package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/sandbox/changes"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func TestCowChangesSurviveEveryEnding(t *testing.T) {
	for name, end := range map[string]func(*harness.Supervisor, *harness.Process){
		"a killed run":    func(_ *harness.Supervisor, run *harness.Process) { run.Signal(syscall.SIGKILL) },
		"a shutdown":      func(s *harness.Supervisor, _ *harness.Process) { s.Restart() },
		"a power failure": func(s *harness.Supervisor, _ *harness.Process) { s.PowerOff(); s.Restart() },
	} {
		t.Run(name, func(t *testing.T) {
			s := harness.Start(t)
			b := newCowBed(t, s.Caller, "echo old > f")
			run := b.Background("run", "--name", "dev", "--workspace", ".", "--cow", "--", "sh", "-c", "echo new > f; echo ready; sleep 600")
			run.AwaitOut("ready")
			end(s, run)
			run.Wait()
			testenv.Eventually(t, "the set to be kept", func() bool { return strings.Contains(b.Supctl("changes").OK(), "kept") })
			id := b.Supctl("changes", "-q").OK()
			for _, ref := range []string{id, id[:4], "dev"} {
				b.Supctl("diff", ref).WantOutHas("modified")
			}
			b.Supctl("apply", "dev").OK()
			b.Host("cat", "f").WantOut("new\n")
			wantNoChangeSets(t, s)
		})
	}
}

func TestCowRunSaysHowToGetItsChanges(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "echo old > f")
	result := b.Sh("echo new > f", "--workspace", ".", "--cow").WantOut("")
	id := b.Supctl("changes", "-q").OK()
	result.WantErr("1 change to "+b.dir+" is kept", "supctl diff "+id, "supctl apply "+id, "supctl discard "+id)
}

func TestCowEmptyChangeSetLeavesNothing(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "mkdir d; echo old > d/f")
	b.Sh("true", "--workspace", ".", "--cow").OK()
	before := s.Footprint()
	for _, script := range []string{"cat d/f", "touch d/f d/temp; rm d/temp", "rm -r d; mkdir -m 755 d; echo old > d/f; chmod 644 d/f"} {
		b.Sh(script, "--workspace", ".", "--cow").WantCode(0).WantNowhere("kept")
		wantNoChangeSets(t, s)
	}
	b.Sh("true", "--workspace", ".", "--cow", "--mount", b.dir+":/workspace/missing").WantCode(125).WantErr("does not exist")
	wantNoChangeSets(t, s)
	s.AwaitFootprint(before)

	b.launch("true")
	s.PowerOff()
	s.Restart()
	wantNoChangeSets(t, s)
}

func TestCowChangesAreTheirOwnersAlone(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "").launch("echo secret > f")
	b.box.Teardown()
	s.As(harness.Bob).Supctl("changes", "-q").WantOut("")
	for _, verb := range []string{"diff", "apply", "discard"} {
		s.As(harness.Bob).Supctl(verb, b.box.ID).WantCode(125).WantErr("there is no change set")
	}
	b.Host("ls", filepath.Join(s.StateDir, "changes", b.box.ID)).WantFailure()
	s.As(harness.Root).Supctl("apply", b.box.ID).WantCode(125).WantErr("uid 41001 alone")
	b.wantChanges("added f")
	s.As(harness.Root).Supctl("discard", b.box.ID).OK()
	wantNoChangeSets(t, s)
}

func TestCowDiscardFollowsNoLinkAndLeavesNothing(t *testing.T) {
	s := harness.Start(t)
	outside := s.TempDir(harness.File{Name: "precious", Content: "x"})
	b := newCowBed(t, s.Caller, "")
	harness.Mkdir(t, harness.Root, filepath.Join(b.dir, "roots"))
	harness.Mkdir(t, harness.Alice, filepath.Join(b.dir, "roots/mine"))
	b.launch("ln -s " + outside + ` link; touch roots/mine/f; mkdir -p shut/in; chmod 0 shut/in shut
		half=$(printf 'directory/%.0s' $(seq 300)); mkdir -p $half; cd $half; mkdir -p $half`)
	b.box.Supctl("discard").WantCode(125).WantErr("tear it down first")
	b.box.Teardown()
	b.box.Supctl("diff").WantOutHas("SKIPPED: its path is too long", "roots/mine/f")
	b.box.Supctl("discard").OK()
	wantNoChangeSets(t, s)
	b.Host("cat", filepath.Join(outside, "precious")).WantOut("x")
	b.Host("ls").WantOut("roots\n")
}

func TestCowKeptSetsAreBoundedByRefusingLaunches(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "")
	flags := []string{"--workspace", ".", "--cow", "--name", "dev"}
	for range changes.MaxKeptSets {
		b.Sh("touch f", flags...).OK()
	}
	b.Sh("true", flags...).WantCode(125).WantErr("apply or discard")
	newCowBed(t, s.As(harness.Bob), "").launch("true")
	b.Supctl("discard", "dev").WantCode(125).WantErr("matches 64 change sets")
	ids := strings.Fields(b.Supctl("changes", "-q").OK())
	if len(ids) != changes.MaxKeptSets {
		t.Fatalf("%d sets are kept", len(ids))
	}
	b.Supctl("discard", ids[0]).OK()
	b.Sh("true", flags...).OK()
}

func TestCowSetOfANewerSupervisorIsLeftAlone(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "").launch("touch f")
	s.Stop()
	record := filepath.Join(s.StateDir, "changes", b.box.ID, "record.json")
	text := harness.ReadFile(t, record)
	harness.Check(t, os.WriteFile(record, []byte(strings.Replace(text, `"version":2`, `"version":3`, 1)), 0o600))
	s.Restart()
	if !strings.Contains(s.Log(), "has version 3") {
		t.Error("the log does not mention the set")
	}
	harness.Check(t, os.WriteFile(record, []byte(text), 0o600))
	s.Restart()
	b.wantChanges("added f")
}

func TestCowCommandsNameWhatIsMissing(t *testing.T) {
	s := harness.Start(t)
	s.Launch().Supctl("diff").WantCode(125).WantErr("no copy-on-write workspace")
	s.Supctl("apply", "nothing").WantCode(125).WantErr(`no change set "nothing"`)
	newCowBed(t, s.Caller, "").launch("true").box.Supctl("diff").WantOut("").WantErr("no changes")
}

func TestCowChangesThatFillTheStateDirectoryCanStillBeApplied(t *testing.T) {
	s := harness.Start(t, harness.Config("disks: {enabled: false}"))
	store := filepath.Join(s.StateDir, "changes")
	cowMount(t, store, 0)
	harness.Check(t, unix.Mount("", store, "", unix.MS_REMOUNT, "size=4m"))
	if err := unix.Setxattr(store, "user.test", nil, 0); err != nil {
		testenv.Unavailable(t, "tmpfs takes user.* attributes from Linux 6.6 on: %v", err)
	}
	b := newCowBed(t, s.Caller, "").launch("for i in $(seq 200); do echo $i >f$i; done; ! cat /dev/zero >big")
	b.box.Supctl("apply").WantCode(125).WantErr("is full", "tear it down")
	b.box.Teardown()
	b.box.Supctl("diff").WantOutHas("f99")
	b.box.Supctl("apply").OK()
	b.Host("sh", "-ec", "cat f* | wc -l").WantOut("200\n")
	wantNoChangeSets(t, s)
}

func TestCowLongNamesCannotSwellAHelper(t *testing.T) {
	s := harness.Start(t)
	// Each change has 4,000 bytes of path, and as many of target.
	b := newCowBed(t, s.Caller, "").launch(`deep=$(printf '%0249d/' $(seq 16)); mkdir -p $deep; cd $deep; ln -s $deep link
		python3 -c 'import os; [os.link("link", str(i), follow_symlinks=False) for i in range(35000)]'`)
	b.box.Supctl("diff", "-o", "json", "missing").WantCode(125).WantErr("too many to review")
}
