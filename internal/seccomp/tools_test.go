package seccomp

import (
	"os"
	"os/exec"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/testenv"
)

// Each script has testdata in its directory, and prints ok if the tool did its work.
func TestCommonToolsWorkUnderTheWorkloadFilters(t *testing.T) {
	for _, c := range []struct{ name, needs, script string }{
		{"gcc", "gcc", "gcc -O1 -pthread -o threads threads.c && ./threads"},
		{"go", "go", "go run listen.go"},
		{"java", "javac", "javac Workload.java && java Workload"},
		{"node", "node", "node workload.js"},
		{"python", "/usr/bin/python3", "/usr/bin/python3 workload.py"},
		{"strace", "strace", `strace -f -o trace sh -c 'true & wait' && grep -q exit_group trace && echo ok`},
		{"tar", "tar", `mkdir -p a/b to && echo ok >a/b/f && ln -s b/f a/link && tar czf a.tgz a && tar xpf a.tgz -C to && cat to/a/link`},
		{"git", "git", `git init -q -b main a && cd a && echo ok >f && git add f &&
			git -c user.name=t -c user.email=t@a.test commit -qm one && git gc -q &&
			git clone -q "file://$PWD" ../b && cat ../b/f`},
	} {
		t.Run(c.name, func(t *testing.T) {
			testenv.RequireTool(t, c.needs)
			cmd := child(t, asWorkload, "exec", "/bin/sh", "-c", c.script)
			if err := os.CopyFS(cmd.Dir, os.DirFS("testdata")); err != nil {
				t.Fatal(err)
			}
			if c.name == "go" {
				// An empty cache would mean compiling the standard library.
				cache := output(t, exec.CommandContext(t.Context(), "go", "env", "GOCACHE"))
				cmd.Env = append(cmd.Env, "GOCACHE="+strings.TrimSpace(cache), "CGO_ENABLED=0")
			}
			if out := output(t, cmd); out != "ok\n" {
				t.Errorf("got %q", out)
			}
		})
	}
}
