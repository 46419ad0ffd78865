package layout

import (
	"go/ast"
	"go/parser"
	"go/token"
	"path/filepath"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"
)

// Root says what can be done in the API's terms, with package advice, and supctl words that.
func TestRootsCodeNamesNeitherSupctlNorItsFlags(t *testing.T) {
	ownFlags := []string{"--cgroup", "--config", "--container", "--socket", "--socket-group", "--state-dir"}
	// These belong to other programs, or are run rather than advised.
	others := map[string][]string{
		"internal/daemon/doctor/doctor.go": {"supctl", "--version"},
		"internal/daemon/standalone.go":    {"--scope", "--quiet", "--collect", "--property", "--description"},
		"internal/cgroup/delegate.go":      {"--scope"},
		"internal/model/obeyed/git.go":     {"--show-toplevel"},
		"internal/sandbox/git/notices.go":  {"--format", "--stdin"},
	}
	named := regexp.MustCompile(`supctl( \S+)?|\B--[a-z][a-z-]*`)
	g, files, literals := load(t), token.NewFileSet(), 0
	for _, pkg := range append(g.reach(t, "internal/daemon"), "internal/daemon") {
		if !g.owns(pkg) || folderOf(pkg) == "gen" {
			continue
		}
		names, _ := filepath.Glob(filepath.Join(root, pkg, "*.go"))
		for _, name := range slices.DeleteFunc(names, func(name string) bool { return strings.HasSuffix(name, "_test.go") }) {
			file, err := parser.ParseFile(files, name, nil, parser.SkipObjectResolution)
			if err != nil {
				t.Fatal(err)
			}
			for node := range ast.Preorder(file) {
				literal, ok := node.(*ast.BasicLit)
				if !ok || literal.Kind != token.STRING {
					continue
				}
				literals++
				text, _ := strconv.Unquote(literal.Value)
				for _, word := range named.FindAllString(text, -1) {
					if !slices.Contains(ownFlags, word) && !slices.Contains(others[strings.TrimPrefix(name, root+"/")], word) {
						t.Errorf("%s names %s; give the advice with package advice, and word it in internal/cli/reword", files.Position(literal.Pos()), word)
					}
				}
			}
		}
	}
	if literals == 0 {
		t.Error("found no string in root's code")
	}
}
