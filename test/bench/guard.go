package main

import (
	"fmt"
	"os"
	"os/exec"
	"strings"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
)

const (
	// guardTree makes a directory of $2 small files, 20 to a directory.
	guardTree = `tree() { python3 -c '
import os, sys
for n in range(int(sys.argv[2])):
    dir = f"{sys.argv[1]}/p{n // 400}/d{n // 20}"; os.makedirs(dir, exist_ok=True); open(f"{dir}/f{n}.js", "w").write(f"// {n}\n" * 200)' "$@"; };`
	guardRepository = guardTree + `tree . 5000; git init -q; git add .; git -c user.name=A -c user.email=a@a.test commit -qm all; sleep 1; git status`
	guardPackages   = guardTree + `tree package 100; for n in $(seq 50); do echo "{\"name\": \"p$n\", \"version\": \"1.0.0\"}" >package/package.json; tar czf p$n.tgz package; done
		echo {} >package.json; HOME=$PWD npm install --offline --no-audit ./p*.tgz; rm -r node_modules`
)

// guardCosts compare a guarded workspace with an unguarded one, and with the host.
func guardCosts() []measurement {
	job := func(name, about string, rounds int, setUp, script, clearUp string) measurement {
		return measurement{name: "guard-" + name, about: about, rounds: rounds, prepare: func(t testing.TB) []contender {
			s := harness.Start(t)
			c := s.In(s.TempDir()).Env("PATH=/usr/bin:/bin:" + os.Getenv("PATH"))
			shell := func(script string) *exec.Cmd { return c.Command("sh", "-ec", script) }
			if out, err := shell(setUp).CombinedOutput(); err != nil {
				t.Fatalf("set up: %v\n%s", err, out)
			}
			unix.Sync()
			inside := func(name string, flags ...string) contender {
				box := c.Launch(append(flags, "--workspace", ".")...)
				return program(name, func() *exec.Cmd {
					return c.Command(harness.Binary(t, "supctl"), "exec", box.ID, "--", "sh", "-ec", script)
				})
			}
			all := []contender{inside("--unguarded", "--unguarded").asBaseline("× unguarded"), inside("guarded"),
				program("the host", func() *exec.Cmd { return shell(script) }).asBaseline("× the host")}
			for i := range all {
				all[i].after = func() error { return shell(clearUp).Run() }
			}
			return all
		}}
	}
	return []measurement{
		job("status", "git status of 5,000 files, ten times", 40, guardRepository, "for n in $(seq 10); do git --no-optional-locks status; done >/dev/null", ":"),
		job("read", "grep through 5,000 files", 60, guardRepository, "grep -rc nothing p* >/dev/null || :", ":"),
		job("mixed", "copy 5,000 files, then git status, grep and delete them", 15, guardRepository+"; mkdir tree; git mv p* tree; git -c user.name=A -c user.email=a@a.test commit -qm moved",
			"cp -r tree copy; git --no-optional-locks status -uall >/dev/null; grep -rc nothing copy >/dev/null || :; rm -r copy", "sync -f ."),
		job("unpack", "unpack 20,000 files", 8, guardTree+"tree out 20000; tar cf all.tar out; rm -r out", "tar xf all.tar", "rm -r out; sync -f ."),
		job("npm", "npm ci of 50 packages with 5,000 files", 8, guardPackages, "HOME=$PWD npm ci --offline --no-audit >/dev/null", "rm -r node_modules; sync -f ."),
		{name: "guard-launch", about: "run a command in a new sandbox with a workspace", rounds: 200, rest: settle, prepare: func(t testing.TB) []contender {
			s := harness.Start(t)
			dir := s.TempDir()
			run := func(flags ...string) contender {
				return program(fmt.Sprint("run ", strings.Join(flags, " ")), func() *exec.Cmd {
					return s.In(dir).Command(harness.Binary(t, "supctl"), append(append([]string{"run"}, flags...), "--", "true")...)
				})
			}
			return []contender{run("--workspace", ".", "--unguarded").asBaseline("× unguarded"), run("--workspace", "."), run()}
		}},
	}
}
