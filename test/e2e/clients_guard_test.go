//go:build clients

package e2e

import (
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// nodeProject makes a project that depends on a package with a program, and files that would be held elsewhere.
const nodeProject = `mkdir -p package/.vscode; echo {} >package/.vscode/settings.json; echo A=1 >package/.env
	printf '#!/usr/bin/env node\nconsole.log("hello")' >package/cli.js
	echo '{"name": "dep", "version": "1.0.0", "bin": {"dep": "cli.js"}}' >package/package.json
	tar --mtime=@1 --sort=name -czf dep.tgz package; rm -r package; echo '{"name": "app", "dependencies": {"dep": "file:dep.tgz"}}' >package.json`

func TestClientsBuildInAGuardedWorkspaceAsOnTheHost(t *testing.T) {
	s := harness.Start(t)
	tools := s.TempDir()
	for name, source := range map[string]string{
		"go": toolchainAsk(t, "go", "env", "GOROOT"), "pnpm": harness.Checkout(t, ".cache/pnpm/node_modules"), "rust": toolchainAsk(t, "rustc", "--print", "sysroot"),
	} {
		harness.Bind(t, harness.Alice, source, tools+"/"+name)
	}
	testenv.RequireTool(t, "/usr/bin/pip3")
	// varies matches the files whose names or contents hold times and the like.
	for name, c := range map[string]struct{ start, script, varies string }{
		"npm":  {nodeProject, `npm install --offline --no-audit >/dev/null; npm ci --offline --no-audit >/dev/null; node_modules/.bin/dep`, "^$"},
		"pnpm": {nodeProject, `pnpm install --offline --store-dir .store --silent; pnpm exec dep`, `\.store/|\.modules\.yaml|workspace-state`},
		"cargo": {":", `cargo new -q app; cd app; cargo run -q --offline; echo // >>src/main.rs; cargo run -q --offline; git status --porcelain`,
			`incremental|fingerprint|rustc_info|debug/app$|deps/`},
		"go": {`echo 'module app' >go.mod; echo 'package main; func main() { println("hello") }' >main.go`, `go build -trimpath; ./app 2>&1; go fmt`, "^$"},
		"pip": {`mkdir -p dep-1.dist-info; echo 'print("hello")' >dep.py; printf 'Metadata-Version: 2.1\nName: dep\nVersion: 1\n' >dep-1.dist-info/METADATA
			printf 'Wheel-Version: 1.0\nTag: py3-none-any\n' >dep-1.dist-info/WHEEL; touch dep-1.dist-info/RECORD; python3 -m zipfile -c dep-1-py3-none-any.whl dep*; rm dep.py`,
			`python3 -m venv --without-pip --system-site-packages .venv; for n in 1 2; do .venv/bin/python -m pip -q install --no-index --force-reinstall *.whl; done; .venv/bin/python -m dep`,
			`\.pyc$|RECORD|direct_url|\.whl$`},
		"c": {`for n in $(seq 12); do echo "int f$n(void) { return $n; }" >f$n.c; done; printf 'int f7(void);\nint main(void) { return f7() - 7; }' >main.c
			printf 'app: main.o lib.a\n\tcc -o $@ $^\nlib.a: $(patsubst %%.c,%%.o,$(wildcard f*.c))\n\tar rcsD $@ $^\n' >Makefile`,
			`make -s -j4; ./app; strip app; make -q && echo fresh`, "^$"},
	} {
		t.Run(name, func(t *testing.T) {
			g := newGitShell(t, s.Caller, ":")
			script := `export HOME=$(mktemp -d) PATH=/usr/bin:` + tools + `/go/bin:` + tools + `/pnpm/.bin; PATH=` + tools + `/rust/bin:$PATH; ` + c.script + `; rm -rf "$HOME"`
			tree := `cd w; { find . -type f -exec cksum {} +; find . -printf '%M %p %l\n'; } | grep -Ev '` + c.varies + `' | sed 's/ $//' | grep -Ev '` + c.varies + `' | sort`
			g.host("mkdir w; cd w;" + c.start)
			want, wantTree := g.host("cd w;"+script), g.host(tree)
			g.host("rm -rf w; mkdir w; cd w;" + c.start)
			g.inside(script, "--mount", tools).WantOut(want + "\n").WantNowhere("held")
			wantSameLines(t, g.host(tree), wantTree)
		})
	}
}
