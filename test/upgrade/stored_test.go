//go:build upgrade

package upgrade

import (
	"os"
	"path/filepath"
	"syscall"
	"testing"

	"google.golang.org/protobuf/proto"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// imageDirectory returns a root directory with a shell, whose /says holds "stored".
func imageDirectory(t *testing.T, c harness.Caller) string {
	dir := c.TempDir(harness.File{Name: "says", Content: "stored\n"})
	c.In(dir).Env("BUSYBOX=" + testenv.RequireTool(t, "busybox")).Script(`mkdir bin; cp "$BUSYBOX" bin; ln -s busybox bin/sh; ln -s busybox bin/cat`).OK()
	return dir
}

func images(c harness.Caller) []*cordonv1.StoredImage {
	return harness.JSON[cordonv1.ListImagesResponse](c.Supctl("images", "-o", "json")).GetImages()
}

func schedule(c harness.Caller, name string) *cordonv1.Schedule {
	return harness.JSON[cordonv1.Schedule](c.Supctl("schedule", "inspect", name, "-o", "json"))
}

func TestWhatTheReleaseStoredOpensWhole(t *testing.T) {
	withEachSupctl(t, func(t *testing.T, s *harness.Supervisor, before, after harness.Caller) {
		edited := repository(before)
		before.Sh(edit, "--name", "edit", "--workspace", edited, "--cow").OK()

		// The commits are kept because their repository is away at the teardown.
		committed := filepath.Join(before.TempDir(), "repository")
		harness.Check(t, os.Rename(repository(before), committed))
		box := before.Launch("--workspace", committed, "--git", "private")
		box.Sh(commit).OK()
		harness.Check(t, os.Rename(committed, committed+".away"))
		box.Supctl("teardown").WantErr("supctl git export")
		harness.Check(t, os.Rename(committed+".away", committed))

		reports := before.TempDir()
		before.Supctl("schedule", "add", "nightly", "--cron", "0 3 29 2 *", "--tz", "Europe/Berlin", "--workspace", reports,
			"--allow", "a.test", "--env", "MODE=quiet", "--", "sh", "-c", "curl -sS http://a.test/$MODE | tee -a /workspace/log").OK()
		const report = "a.test /quiet via 192.0.2.10\n"
		before.Supctl("schedule", "run", "nightly").WantOut(report)
		before.Supctl("schedule", "run", "nightly").WantOut(report)
		scheduled := schedule(before, "nightly")

		image := imageDirectory(t, before)
		before.Run("--image", image, "--", "cat", "/says").WantOut("stored\n")
		stored := images(before)

		s.End(syscall.SIGUSR1)
		s.Upgrade()

		wantEditApplies(after, "edit", edited)

		after.Supctl("git", "export", box.ID).OK()
		wantCommitArrived(after, box.ID, committed)

		if got := schedule(after, "nightly"); len(got.GetRuns()) != 2 || !proto.Equal(got, scheduled) {
			t.Errorf("the schedule was\n%v\nand is\n%v", scheduled, got)
		}
		after.Supctl("schedule", "logs", "nightly", "--run", "1").WantOut(report)
		after.Supctl("schedule", "run", "nightly").WantOut(report)
		after.In(reports).Host("cat", "log").WantOut(report + report + report)

		if got := images(after); len(got) != 1 || !proto.Equal(got[0], stored[0]) {
			t.Errorf("the images were %v and are %v", stored, got)
		}
		after.Run("--image", image, "--", "cat", "/says").WantOut("stored\n")
		if got := images(after); len(got) != 1 {
			t.Errorf("the image was stored again: %v", got)
		}
	})
}

func TestTheWorkOfTheReleasesSandboxesSurvivesARebootIntoThisOne(t *testing.T) {
	s, before := startRelease(t)
	edited, committed := repository(before), repository(before)
	editor := before.Launch("--name", "editor", "--label", "team=docs", "--workspace", edited, "--cow")
	editor.Sh(edit).OK()
	committer := before.Launch("--workspace", committed, "--git", "private")
	committer.Sh(commit).OK()

	s.PowerOff()
	s.Upgrade()

	ended := s.List("-a", "--label", "team=docs")
	if len(ended) != 1 || ended[0].GetId() != editor.ID || ended[0].GetName() != "editor" || ended[0].GetState() != cordonv1.SandboxState_SANDBOX_STATE_ENDED {
		t.Errorf("the record reads %v", ended)
	}
	wantEditApplies(s.Caller, editor.ID, edited)
	s.Supctl("git", "export", committer.ID).OK()
	wantCommitArrived(s.Caller, committer.ID, committed)
}
