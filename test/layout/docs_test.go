package layout

import (
	"io/fs"
	"os"
	"regexp"
	"strings"
	"testing"
)

func TestEveryTestThatThePagesNameExists(t *testing.T) {
	const name = `((?:Test|Fuzz)[A-Z]\w*)`
	declared, named := regexp.MustCompile(`(?m)^func `+name+`\(`), regexp.MustCompile(`\b`+name)
	tests, pages := map[string]bool{}, map[string]string{}
	tree := os.DirFS(root)
	err := fs.WalkDir(tree, ".", func(path string, entry fs.DirEntry, err error) error {
		isPage := strings.HasSuffix(path, ".md")
		switch {
		case err != nil:
			return err
		case entry.IsDir() && path != "." && (entry.Name()[0] == '.' || entry.Name() == "node_modules"):
			return fs.SkipDir
		case !isPage && !strings.HasSuffix(path, "_test.go"):
			return nil
		}
		text, err := fs.ReadFile(tree, path)
		if isPage {
			for _, test := range named.FindAllString(string(text), -1) {
				pages[test] = path
			}
		} else {
			for _, match := range declared.FindAllStringSubmatch(string(text), -1) {
				tests[match[1]] = true
			}
		}
		return err
	})
	if err != nil || len(pages) == 0 {
		t.Fatalf("the pages name %d tests: %v", len(pages), err)
	}
	for test, page := range pages {
		if !tests[test] {
			t.Errorf("%s names %s, which does not exist", page, test)
		}
	}
}
