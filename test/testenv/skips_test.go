package testenv

import (
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"
)

// A direct skip would pass in CI too, where nobody would see that the test never ran.
func TestTestsSkipOnlyThroughThisPackage(t *testing.T) {
	skip := regexp.MustCompile(`\b(?:t|tb|b|f)\.Skip(?:f|Now)?\((?:"([^"]*)")?`)
	module := os.DirFS("../..")
	files := 0
	err := fs.WalkDir(module, ".", func(path string, entry fs.DirEntry, err error) error {
		if err != nil {
			return err
		}
		if entry.IsDir() && path != "." && (strings.HasPrefix(entry.Name(), ".") || entry.Name() == "node_modules") {
			return fs.SkipDir
		}
		if !strings.HasSuffix(path, "_test.go") {
			return nil
		}
		files++
		source, err := fs.ReadFile(module, path)
		for _, match := range skip.FindAllStringSubmatch(string(source), -1) {
			t.Errorf("%s calls %s; use testenv.Unavailable, RunsElsewhere or Slow", path, match[0])
		}
		return err
	})
	if err != nil || files < 100 {
		t.Errorf("read %d test files: %v", files, err)
	}
}
