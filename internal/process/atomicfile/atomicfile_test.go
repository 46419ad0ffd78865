package atomicfile

import (
	"os"
	"path/filepath"
	"testing"

	"github.com/google/renameio/v2"
)

func TestWriteReplacesAFileWithAPrivateOneAndLeavesNothingElse(t *testing.T) {
	dir := t.TempDir()
	path := filepath.Join(dir, "a.json")
	if err := os.WriteFile(path, []byte("the old content"), 0o644); err != nil {
		t.Fatal(err)
	}
	if err := Write(path, []byte("new")); err != nil {
		t.Fatal(err)
	}
	text, _ := os.ReadFile(path)
	entries, _ := os.ReadDir(dir)
	if info, err := os.Stat(path); err != nil || info.Mode() != 0o600 || string(text) != "new" || len(entries) != 1 {
		t.Errorf("the file holds %q, the directory %v: %v, %v", text, entries, info, err)
	}
}

func TestTargetRecognisesTheLibrarysTemporaryFiles(t *testing.T) {
	dir := t.TempDir()
	pending, err := renameio.TempFile(dir, filepath.Join(dir, "a.json"))
	if err != nil {
		t.Fatal(err)
	}
	defer pending.Cleanup() //nolint:errcheck // The directory is removed anyway.
	if target, isTemp := Target(filepath.Base(pending.Name())); target != "a.json" || !isTemp {
		t.Errorf("%s: %q, %v", pending.Name(), target, isTemp)
	}
	for _, name := range []string{"a.json", ".a.json", "a.json1"} {
		if _, isTemp := Target(name); isTemp {
			t.Errorf("%s counts as temporary", name)
		}
	}
}
