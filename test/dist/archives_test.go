//go:build dist

// Package dist tests what make dist has built, and the ways to install Cordon
// that need no systemd.
package dist

import (
	"debug/elf"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/spf13/cobra"

	"github.com/cordon/cordon/internal/cli"
	"github.com/cordon/cordon/test/harness"
)

func TestMain(m *testing.M) { harness.Main(m) }

func manPages(cmd *cobra.Command) []string {
	pages := []string{"/usr/share/man/man1/" + strings.ReplaceAll(cmd.CommandPath(), " ", "-") + ".1.gz"}
	for _, sub := range cmd.Commands() {
		if sub.IsAvailableCommand() {
			pages = append(pages, manPages(sub)...)
		}
	}
	return pages
}

func wantStatic(t *testing.T, path string, machine elf.Machine) {
	t.Helper()
	file, err := elf.Open(path)
	harness.Check(t, err)
	defer file.Close()
	if dynamic := slices.ContainsFunc(file.Progs, func(p *elf.Prog) bool { return p.Type == elf.PT_INTERP }); dynamic || file.Machine != machine {
		t.Errorf("%s is for %v, and dynamic: %v", path, file.Machine, dynamic)
	}
}

func TestEachPackageHasStaticBinariesForItsArchitectureAndTheirManuals(t *testing.T) {
	root, dist := harness.NewCaller(t, "").As(harness.Root), harness.Checkout(t, "dist")
	root.In(dist).Host("sha256sum", "--check", "SHA256SUMS").OK()
	files := append(manPages(cli.Commands()), "/usr/share/man/man8/supervisor.8.gz", "/usr/bin/supervisor", "/etc/cordon/config.yaml",
		"/usr/lib/systemd/system/cordon.service", "/usr/share/bash-completion/completions/supctl", "/_supctl", "/supctl.fish",
		"/usr/lib/systemd/system/cordon-api.service", "/usr/share/man/man8/cordon-api-serve.8.gz",
		"/usr/share/doc/cordon/CHANGELOG.md", "/usr/share/doc/cordon/supervisor.md", "/usr/share/doc/cordon/guide/install.md", "/usr/share/doc/cordon/generated/spec.md")
	for _, arch := range []struct {
		name, rpm string
		machine   elf.Machine
	}{{"amd64", "x86_64", elf.EM_X86_64}, {"arm64", "aarch64", elf.EM_AARCH64}} {
		dir := root.TempDir()
		shell := root.In(dir).Env("DIST="+dist, "ARCH="+arch.name, "RPM="+arch.rpm)
		shell.Script(`dpkg-deb -vx "$DIST"/*_$ARCH.deb .; test "$(dpkg-deb -f "$DIST"/*_$ARCH.deb Architecture)" = $ARCH`).WantCode(0).WantOutHas(files...)
		shell.Script(`rpm -qp --dump "$DIST"/*.$RPM.rpm`).WantCode(0).WantOutHas(files...).
			WantOutHas(shell.Script("sha256sum usr/bin/supervisor | cut -c-64").OK())
		shell.Script(`tar -xf "$DIST"/*_$ARCH.tar.gz`).OK()
		for _, binary := range []string{"supctl", "supctl-mcp", "supervisor", "cordon-api"} {
			wantStatic(t, filepath.Join(dir, binary), arch.machine)
			wantStatic(t, filepath.Join(dir, "usr/bin", binary), arch.machine)
		}
		shell.Script("zcat usr/share/man/man1/supctl-run.1.gz").WantOutHas("--fail-on-denied", "*.a.test", "EXAMPLE")
		shell.Script("zcat usr/share/man/man8/supervisor.8.gz").WantOutHas("--socket-group", "EXAMPLE")
		shell.Script(". usr/share/bash-completion/completions/supctl; complete -p supctl").OK()
	}
}

func TestAVersionThatNoPackageCanHaveIsRefusedAndTheLastPackagesStay(t *testing.T) {
	root := harness.NewCaller(t, "").As(harness.Root).In(harness.Checkout(t, "."))
	root.Env("VERSION=latest").Host("scripts/dist", "false", "amd64").WantCode(1).WantErr("latest is not like 1.2.3")
	root.Host("test", "-s", "dist/SHA256SUMS").OK()
}
