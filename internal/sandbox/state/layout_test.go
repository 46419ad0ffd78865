package state_test

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/cordon/cordon/internal/sandbox/state"
	"github.com/cordon/cordon/test/testenv"
)

func TestFilesOfInterruptedWritesAreRecognisedAndRemoved(t *testing.T) {
	testenv.RequireRoot(t)
	const work, image = "git/1000/0123456789abcdef/", "images/v1/tmp/1/"
	dir := t.TempDir()
	stays := map[string]bool{
		"schedules/1000/a/schedule.json": true, work + "record.json.new": true, image + "image.json": true,
		"schedules/1000/a/pending": false, "schedules/1000/a/.run-7.json123": false, work + ".record.json123": false,
		image + "image.json.new": false, image + ".image.json123": false,
	}
	for name := range stays {
		check(t, os.MkdirAll(filepath.Join(dir, filepath.Dir(name)), 0o700))
		check(t, os.WriteFile(filepath.Join(dir, name), nil, 0o600))
	}
	check(t, state.Check(dir, nil))
	check(t, state.RemoveLeftovers(dir, nil))
	for name, want := range stays {
		if _, err := os.Lstat(filepath.Join(dir, name)); (err == nil) != want {
			t.Errorf("%s: %v", name, err)
		}
	}
	check(t, os.WriteFile(filepath.Join(dir, ".notes1"), nil, 0o600))
	if state.Check(dir, nil) == nil {
		t.Error("a stranger's file passed as a temporary one")
	}
}
