package harness

import (
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
)

// Checkout returns the path of a file in the module around the working directory.
// Other users may be unable to reach it.
func Checkout(t testing.TB, name string) string {
	t.Helper()
	dir, err := os.Getwd()
	Check(t, err)
	for !Exists(filepath.Join(dir, "go.mod")) {
		if dir == "/" {
			t.Fatal("the working directory is in no module")
		}
		dir = filepath.Dir(dir)
	}
	return filepath.Join(dir, name)
}

// Page is the fenced code blocks of a page of the manual, for a test to run.
//
//	page := harness.ReadPage(t, "docs/python.md")
//	s.Script(page.Block("sh", "python first.py")).WantOut(page.Block("text", "refused"))
//	page.WantAllUsed()
type Page struct {
	t      testing.TB
	name   string
	blocks []block
}

type block struct {
	language, text string
	used           bool
}

var fenced = regexp.MustCompile("(?ms)^```(\\w*)[^\\n]*\\n(.*?)^```$")

// ReadPage reads a Markdown file, named from the top of the checkout.
func ReadPage(t testing.TB, name string) *Page {
	t.Helper()
	p := &Page{t: t, name: name}
	for _, match := range fenced.FindAllStringSubmatch(ReadFile(t, Checkout(t, name)), -1) {
		p.blocks = append(p.blocks, block{language: match[1], text: match[2]})
	}
	return p
}

// Block returns the one block in that language that contains text.
func (p *Page) Block(language, text string) string {
	p.t.Helper()
	var found []string
	for i, b := range p.blocks {
		if b.language == language && strings.Contains(b.text, text) {
			p.blocks[i].used, found = true, append(found, b.text)
		}
	}
	if len(found) != 1 {
		p.t.Fatalf("%s has %d %s blocks with %q, want 1", p.name, len(found), language, text)
	}
	return found[0]
}

// WantAllUsed fails the test if Block has not returned each of the page's blocks,
// so that an example cannot be added without a test. Blocks in the languages
// given are exempt.
func (p *Page) WantAllUsed(exempt ...string) {
	p.t.Helper()
	for _, b := range p.blocks {
		if !b.used && !slices.Contains(exempt, b.language) {
			p.t.Errorf("no test runs this block of %s:\n%s", p.name, b.text)
		}
	}
}

// Script runs shell commands on the host as the user, and stops at the first that fails.
func (c Caller) Script(commands string) Result {
	c.t.Helper()
	return c.Host("bash", "-euo", "pipefail", "-c", commands)
}
