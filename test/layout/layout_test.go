// Package layout checks which of the module's packages may import which.
package layout

import (
	"bytes"
	"go/build"
	"io/fs"
	"maps"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const (
	module = "github.com/cordon/cordon/"
	root   = "../.."
)

// allowed says, for each folder, which of the module's folders its code may import
// beside its own. A folder stands for one privilege, so root's code cannot reach a
// child's parsers, and a child or a user's program cannot reach root's mechanisms.
func allowed() map[string][]string {
	shared := []string{"internal/model", "internal/process"}
	kernel := append([]string{"internal/netns", "internal/nft", "internal/cgroup", "internal/seccomp"}, shared...)
	api := []string{"gen", "internal/model"}
	return map[string][]string{
		"cmd":              {"internal"},
		"internal/daemon":  append([]string{"gen", "internal/sandbox", "internal/backend", "internal/egress"}, kernel...),
		"internal/sandbox": append([]string{"internal/backend", "internal/egress"}, kernel...),
		"internal/backend": append([]string{"internal/egress"}, kernel...),
		"internal/egress":  kernel,
		"internal/netns":   shared,
		"internal/nft":     shared,
		"internal/cgroup":  shared,
		"internal/seccomp": shared,
		"internal/child":   shared,
		"internal/process": {"internal/model"},
		"internal/model":   nil,
		"internal/cli":     append([]string{"client", "internal/process/atomicfile", "internal/process/flock"}, api...),
		"internal/remote":  append([]string{"client", "internal/process/atomicfile", "internal/process/flock", "internal/process/hostsettings"}, api...),
		"client":           {"gen"},
		"gen":              nil,
	}
}

// folderOf returns the key of allowed that pkg lies in, or "".
func folderOf(pkg string) string {
	for folder := range allowed() {
		if within(folder, pkg) {
			return folder
		}
	}
	return ""
}

func within(top, pkg string) bool { return pkg == top || strings.HasPrefix(pkg, top+"/") }

// graph maps each of the product's packages to its imports, those of its tests
// aside. The module's own packages are named by their directories.
type graph map[string][]string

func load(t *testing.T) graph {
	t.Helper()
	g := graph{}
	for _, top := range []string{"client", "cmd", "gen", "internal"} {
		err := filepath.WalkDir(filepath.Join(root, top), func(dir string, entry fs.DirEntry, err error) error {
			switch {
			case err != nil || !entry.IsDir():
				return err
			case entry.Name() == "testdata":
				return fs.SkipDir
			}
			// A directory with no Go file is an error here, and one that does not parse is the compiler's.
			if pkg, _ := build.ImportDir(dir, 0); len(pkg.GoFiles) > 0 {
				name := strings.TrimPrefix(dir, root+"/")
				g[name] = nil
				for _, path := range pkg.Imports {
					g[name] = append(g[name], strings.TrimPrefix(path, module))
				}
			}
			return nil
		})
		if err != nil {
			t.Fatal(err)
		}
	}
	return g
}

func (g graph) owns(pkg string) bool {
	_, ok := g[pkg]
	return ok
}

// reach returns what pkg imports, directly or through the module's own packages.
func (g graph) reach(t *testing.T, pkg string) []string {
	t.Helper()
	if !g.owns(pkg) {
		t.Fatalf("there is no package %s", pkg)
	}
	reached := slices.Clone(g[pkg])
	for i := 0; i < len(reached); i++ {
		for _, next := range g[reached[i]] {
			if !slices.Contains(reached, next) {
				reached = append(reached, next)
			}
		}
	}
	return reached
}

func isThirdParty(path string) bool {
	host, _, _ := strings.Cut(path, "/")
	return strings.Contains(host, ".")
}

func TestImportsPointOneWay(t *testing.T) {
	g := load(t)
	for _, pkg := range slices.Sorted(maps.Keys(g)) {
		folder := folderOf(pkg)
		if folder == "" {
			t.Errorf("%s is in no folder of the layout", pkg)
			continue
		}
		for _, imported := range g[pkg] {
			permits := func(top string) bool { return within(top, imported) }
			if g.owns(imported) && !permits(folder) && !slices.ContainsFunc(allowed()[folder], permits) {
				t.Errorf("%s imports %s", pkg, imported)
			}
		}
	}
}

func TestOnlyTheEdgesKnowProtobuf(t *testing.T) {
	for pkg, imports := range load(t) {
		if slices.Contains([]string{"internal/daemon", "internal/cli", "internal/remote", "client", "cmd", "gen"}, folderOf(pkg)) {
			continue
		}
		for _, imported := range imports {
			if within("google.golang.org", imported) {
				t.Errorf("%s imports %s", pkg, imported)
			}
		}
	}
}

// Init takes over in a package initialiser, so each import of its own is start-up
// time and memory in every sandbox, and code within a workload's reach.
func TestInitNeedsOnlyTheStandardLibraryAndXSys(t *testing.T) {
	g := load(t)
	for _, imported := range g.reach(t, "internal/child/pid1") {
		// The OCI spec's package has only types, for runsc's bundle.
		if isThirdParty(imported) && !within("golang.org/x/sys", imported) && !within("github.com/opencontainers/runtime-spec", imported) {
			t.Errorf("init depends on %s", imported)
		}
		// Ready packages are initialised in the order of their names.
		if imported == "path/filepath" || imported == "net" {
			t.Errorf("init depends on %s, which is initialised after protobuf", imported)
		}
	}
}

func TestRootsCodeImportsNoParserOfTrafficOrArchives(t *testing.T) {
	g := load(t)
	parsers := []string{"net/http", "crypto/tls", "golang.org/x/net/dns", "golang.org/x/net/http2", "archive", "compress"}
	for _, pkg := range append(g.reach(t, "internal/daemon"), "internal/daemon") {
		for _, imported := range g[pkg] {
			// The meter reads the headers of the frames that gRPC is about to read.
			if slices.ContainsFunc(parsers, func(top string) bool { return within(top, imported) }) && pkg != "internal/daemon/meter" {
				t.Errorf("%s imports %s", pkg, imported)
			}
		}
	}
}

func TestNoPackageIsOver3000Lines(t *testing.T) {
	for pkg := range load(t) {
		lines := 0
		names, _ := filepath.Glob(filepath.Join(root, pkg, "*.go"))
		for _, name := range names {
			text, err := os.ReadFile(name)
			if err != nil {
				t.Fatal(err)
			}
			if !strings.HasSuffix(name, "_test.go") {
				lines += bytes.Count(text, []byte("\n"))
			}
		}
		if lines > 3000 && folderOf(pkg) != "gen" {
			t.Errorf("%s has %d lines; split it by job", pkg, lines)
		}
	}
}
