package layout

import (
	"io/fs"
	"os"
	"path"
	"regexp"
	"strings"
	"testing"
)

const testName = `((?:Test|Fuzz)[A-Z]\w*)`

// readAll returns the text of each file in the checkout whose name has the suffix.
func readAll(t *testing.T, suffix string) map[string]string {
	t.Helper()
	texts, tree := map[string]string{}, os.DirFS(root)
	err := fs.WalkDir(tree, ".", func(name string, entry fs.DirEntry, err error) error {
		switch {
		case err != nil:
			return err
		case entry.IsDir() && name != "." && (entry.Name()[0] == '.' || entry.Name() == "node_modules"):
			return fs.SkipDir
		case !strings.HasSuffix(name, suffix):
			return nil
		}
		text, err := fs.ReadFile(tree, name)
		texts[name] = string(text)
		return err
	})
	if err != nil || len(texts) == 0 {
		t.Fatalf("found %d files named *%s: %v", len(texts), suffix, err)
	}
	return texts
}

func TestEveryTestThatThePagesNameExists(t *testing.T) {
	declared, named := regexp.MustCompile(`(?m)^func `+testName+`\(`), regexp.MustCompile(`\b`+testName)
	tests, count := map[string]bool{}, 0
	for _, text := range readAll(t, "_test.go") {
		for _, match := range declared.FindAllStringSubmatch(text, -1) {
			tests[match[1]] = true
		}
	}
	for page, text := range readAll(t, ".md") {
		for _, test := range named.FindAllString(text, -1) {
			if count++; !tests[test] {
				t.Errorf("%s names %s, which does not exist", page, test)
			}
		}
	}
	if count == 0 {
		t.Error("the pages name no test")
	}
}

var codeBlock = regexp.MustCompile("(?ms)^```.*?^```$")

// anchorsOf returns the anchors that GitHub gives to the headings of a page.
func anchorsOf(text string) map[string]bool {
	heading, dropped := regexp.MustCompile(`(?m)^#+ (.*)$`), regexp.MustCompile(`[^\w -]`)
	anchors := map[string]bool{}
	for _, match := range heading.FindAllStringSubmatch(codeBlock.ReplaceAllString(text, ""), -1) {
		anchors[strings.ReplaceAll(dropped.ReplaceAllString(strings.ToLower(match[1]), ""), " ", "-")] = true
	}
	return anchors
}

func TestEveryRelativeLinkLeadsToAFileAndAHeading(t *testing.T) {
	link := regexp.MustCompile(`\]\(([^):\s]+)\)`)
	pages, anchors := readAll(t, ".md"), map[string]map[string]bool{}
	for page, text := range pages {
		anchors[page] = anchorsOf(text)
	}
	for page, text := range pages {
		for _, match := range link.FindAllStringSubmatch(codeBlock.ReplaceAllString(text, ""), -1) {
			file, anchor, _ := strings.Cut(match[1], "#")
			target := page
			if file != "" {
				target = path.Join(path.Dir(page), file)
			}
			if _, err := fs.Stat(os.DirFS(root), target); err != nil {
				t.Errorf("%s links to %s, which does not exist", page, match[1])
			} else if anchor != "" && !anchors[target][anchor] {
				t.Errorf("%s links to %s, which has no such heading", page, match[1])
			}
		}
	}
}
