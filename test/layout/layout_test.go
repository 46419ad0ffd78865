// Package layout checks which of the module's packages may import which.
package layout

import (
	"go/build"
	"io/fs"
	"maps"
	"path/filepath"
	"slices"
	"strings"
	"testing"
)

const (
	module = "github.com/cordon/cordon/"
	root   = "../.."
)

// layers run from the top down. A package imports only from layers below its own,
// and from the packages nested in it. A new package must be given its place here.
func layers() [][]string {
	return [][]string{
		{"cmd/supervisor", "cmd/supctl"},
		{"internal/daemon", "internal/cli", "internal/container"},
		{"internal/profile", "internal/mcpserver", "internal/trust"},
		{"internal/server", "client", "internal/specfile", "internal/toolchain"},
		{"internal/userenv"},
		{"internal/doctor", "internal/metrics", "internal/unattended", "gen/cordon/v1"},
		{"internal/sandbox", "internal/schedule"},
		{"internal/config"},
		// These drive a child process or several mechanisms.
		{"internal/egress", "internal/gitview", "internal/image", "internal/pid1"},
		{"internal/guard", "internal/fanotify"},
		// The mechanisms, of which none knows another.
		{
			"internal/caller", "internal/cgroup", "internal/cow", "internal/events", "internal/files", "internal/gateway",
			"internal/idmap", "internal/netns", "internal/nft", "internal/nsmount", "internal/procfs", "internal/quota",
			"internal/rootfs", "internal/seccomp", "internal/stdio", "internal/tmpfs",
		},
		{"internal/keeper", "internal/disk"},
		{"internal/spec", "internal/broker", "internal/reexec"},
		{"internal/route", "internal/cacerts", "internal/obeyed"},
		{
			"internal/policy", "internal/errdefs", "internal/harden", "internal/ipc", "internal/osthread",
			"internal/fault", "internal/flock", "internal/sparse", "internal/state", "internal/version", "internal/yamlfile",
		},
		{"internal/clip", "internal/gitconfig", "internal/guardmsg", "internal/held", "internal/redact", "internal/refusal"},
	}
}

func layerOf(pkg string) int {
	return slices.IndexFunc(layers(), func(layer []string) bool {
		return slices.ContainsFunc(layer, func(top string) bool { return within(top, pkg) })
	})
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
		if layerOf(pkg) < 0 {
			t.Errorf("%s is in no layer", pkg)
			continue
		}
		for _, imported := range g[pkg] {
			if layer := layerOf(imported); g.owns(imported) && layer >= 0 && layer <= layerOf(pkg) && !within(pkg, imported) {
				t.Errorf("%s imports %s, which is not in a layer below it", pkg, imported)
			}
		}
	}
}

func TestNothingBelowTheServerKnowsProtobuf(t *testing.T) {
	for pkg, imports := range load(t) {
		if layerOf(pkg) <= layerOf("internal/server") || within("gen", pkg) {
			continue
		}
		for _, imported := range imports {
			if within("google.golang.org", imported) || within("gen", imported) {
				t.Errorf("%s imports %s", pkg, imported)
			}
		}
	}
}

func TestSupctlAndTheClientKnowNothingOfTheSupervisor(t *testing.T) {
	g := load(t)
	for _, imported := range g.reach(t, "client") {
		if g.owns(imported) && within("internal", imported) {
			t.Errorf("the public client depends on %s", imported)
		}
	}
	for _, imported := range g.reach(t, "cmd/supctl") {
		if imported == "internal/sandbox" || layerOf(imported) == layerOf("internal/cgroup") {
			t.Errorf("supctl depends on %s", imported)
		}
	}
}

// Init takes over in a package initialiser, so each import of its own is start-up
// time and memory in every sandbox, and code within a workload's reach.
func TestInitNeedsOnlyTheStandardLibraryAndXSys(t *testing.T) {
	helpers := []string{
		"internal/cacerts", "internal/clip", "internal/gitconfig", "internal/guard", "internal/guardmsg", "internal/harden", "internal/held",
		"internal/ipc", "internal/keeper", "internal/obeyed", "internal/osthread", "internal/redact", "internal/reexec", "internal/refusal", "internal/rootfs",
	}
	g := load(t)
	for _, imported := range g.reach(t, "internal/pid1") {
		if g.owns(imported) && !slices.Contains(helpers, imported) || isThirdParty(imported) && !within("golang.org/x/sys", imported) {
			t.Errorf("init depends on %s", imported)
		}
		// Ready packages are initialised in the order of their names.
		if imported == "path/filepath" || imported == "net" {
			t.Errorf("init depends on %s, which is initialised after protobuf", imported)
		}
	}
}

// The gateway's own package also holds the messages that the supervisor exchanges
// with it, so it is the parsers' packages that must stay out of root's reach.
func TestOnlyTheGatewayImportsParsersOfTraffic(t *testing.T) {
	parsers := []string{"internal/gateway/wire", "internal/gateway/resolve", "golang.org/x/net/dns/dnsmessage", "crypto/tls", "internal/broker"}
	for pkg, imports := range load(t) {
		for _, imported := range imports {
			if slices.Contains(parsers, imported) && !within("internal/gateway", pkg) && !within("internal/broker", pkg) {
				t.Errorf("%s imports %s", pkg, imported)
			}
		}
	}
}
