package e2e

import (
	"fmt"
	"maps"
	"os"
	"path/filepath"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// wantStateRefused checks that a supervisor refuses dir for the given reason, and changes nothing in it.
func wantStateRefused(t *testing.T, s *harness.Supervisor, dir string, says ...string) {
	t.Helper()
	before := cowTree(t, dir)
	s.As(harness.Root).Host(harness.Binary(t, "supervisor"), "--socket", s.Socket+"2", "--state-dir", dir).WantCode(1).WantErr(says...)
	if after := cowTree(t, dir); !maps.Equal(before, after) {
		t.Errorf("the directory held %q, and now holds %q", before, after)
	}
}

func TestStateDirectoryThatHoldsSomethingElseIsRefusedUntouched(t *testing.T) {
	s := harness.Start(t)
	for file, named := range map[string]string{
		"git/proj/src/main.c": "git/proj", "git/2024/notes/n": "git/2024/notes", "git/7/0123456789abcdef/n": "0123456789abcdef/n",
		"changes/2024/n": "changes/2024", "images/v1/tmp/a.png": "a.png", "images/v1/tmp/2024/a.png": "2024/a.png", "images/v2/tmp/2024/a.png": "2024/a.png",
		"schedules/2024/june/rota": "june/rota", "sandboxes/plan.new": "plan.new", "sandboxes/plan.json": "plan.json", "thesis.tex": "thesis.tex",
	} {
		wantStateRefused(t, s, harness.TempDir(t, harness.Root, harness.File{Name: file, Content: "mine"}), named+`" was not made by Cordon`)
	}
	linked := harness.TempDir(t, harness.Root)
	harness.Check(t, os.Symlink(harness.TempDir(t, harness.Root), linked+"/git"))
	wantStateRefused(t, s, linked, "not made by Cordon")
}

func TestStateDirectoryThatAnotherUserControlsIsRefused(t *testing.T) {
	s := harness.Start(t)
	wantStateRefused(t, s, harness.TempDir(t, harness.Alice), fmt.Sprint("belongs to uid ", harness.Alice.UID))
	for _, mode := range []os.FileMode{0o775, 0o757, 0o777 | os.ModeSticky} {
		dir := harness.TempDir(t, harness.Root)
		harness.Check(t, os.Chmod(dir, mode))
		wantStateRefused(t, s, dir, "can be written by other users")
	}
	dir := harness.TempDir(t, harness.Root)
	harness.Mkdir(t, harness.Alice, dir+"/changes")
	wantStateRefused(t, s, dir, `changes" belongs to uid`)
}

func TestStateDirectoryMayHoldLostAndFoundAndTheOperatorsOwnFiles(t *testing.T) {
	dir := harness.TempDir(t, harness.Root, harness.File{Name: "lost+found/#12"}, harness.File{Name: "audit.jsonl.1.gz"})
	s := harness.Start(t, harness.Config("audit_log: "+dir+"/audit.jsonl"), func(s *harness.Supervisor) { s.StateDir, s.ConfigFile = dir, dir+"/config.yaml" })
	s.Restart()
	s.Sh("true").OK()
	if !harness.Exists(dir + "/lost+found/#12") {
		t.Error("lost+found was emptied")
	}
}

func TestWorkThatHasLostItsRecordIsNeverDeleted(t *testing.T) {
	s := harness.Start(t)
	g := newGitShell(t, s.Caller, `repo w`)
	box := g.launch("--git", "private", "--cow")
	box.Sh(gitCommit).OK()
	s.PowerOff()
	commits := fmt.Sprintf("%s/git/%d/%s/record.json", s.StateDir, harness.Alice.UID, box.ID)
	changes := filepath.Join(s.StateDir, "changes", box.ID, "record.json")
	aside := harness.TempDir(t, harness.Root)
	harness.Check(t, os.Rename(commits, aside+"/commits"))
	harness.Check(t, os.Rename(changes, aside+"/changes"))
	s.Restart()
	for _, record := range []string{commits, changes} {
		if !strings.Contains(s.Log(), filepath.Dir(record)) {
			t.Errorf("the log does not mention %s", filepath.Dir(record))
		}
	}

	// A rename that a power failure has undone leaves the record under this name.
	harness.Check(t, os.Rename(aside+"/commits", commits+".new"))
	harness.Check(t, os.Rename(aside+"/changes", changes))
	s.Restart()
	g.export(box.ID).OK()
	g.want(gitArrived, "heads/main work")
	box.Supctl("apply").OK()
	g.want("cat w/new", "new")
	wantNoGitDirectories(t, s)
}

func TestRemovalThatWasCutShortIsFinished(t *testing.T) {
	s := harness.Start(t)
	b := newCowBed(t, s.Caller, "").launch("mkdir d; touch d/f")
	s.Stop()
	dir := filepath.Join(s.StateDir, "changes", b.box.ID)
	harness.Check(t, os.Rename(dir+"/record.json", dir+"/abandoned"))
	s.Restart()
	wantNoChangeSets(t, s)
}

func TestRemoverHasNoCapabilityAndAFilter(t *testing.T) {
	// A disk that nothing shares is deleted whole, with no helper.
	s := harness.Start(t, harness.Config("disks: {enabled: false}"))
	b := newCowBed(t, s.Caller, "")
	harness.Check(t, os.MkdirAll(b.dir+"/sticky", 0o700))
	harness.Check(t, os.Chmod(b.dir+"/sticky", 0o777|os.ModeSticky))
	b.launch(`touch sticky/f; python3 -c 'import os; [os.makedirs(f"{i}/a/b") for i in range(1500)]'`).box.Teardown()
	discard := b.Background("discard", b.box.ID)
	// The helper waits for the supervisor at each claim. That runs only during a
	// look, so the helper cannot come and go between two.
	signal := func(sig syscall.Signal) { harness.Check(t, syscall.Kill(s.PID(), sig)) }
	defer signal(syscall.SIGCONT)
	var status string
	testenv.Eventually(t, "the helper to be confined", func() bool {
		signal(syscall.SIGCONT)
		defer signal(syscall.SIGSTOP)
		paths, _ := filepath.Glob("/proc/[0-9]*/cmdline")
		for _, path := range paths {
			if argv, _ := os.ReadFile(path); string(argv) == "cordon-discard\x00" {
				text, _ := os.ReadFile(filepath.Dir(path) + "/status")
				status = string(text)
			}
		}
		return strings.Contains(status, "Seccomp:\t2") && strings.Contains(status, "NoNewPrivs:\t1")
	})
	signal(syscall.SIGCONT)
	for _, set := range []string{"CapPrm", "CapEff", "CapBnd"} {
		if !strings.Contains(status, set+":\t0000000000000000") {
			t.Errorf("%s is not empty:\n%s", set, status)
		}
	}
	discard.Wait().WantCode(0)
	wantNoChangeSets(t, s)
}
