package e2e

import (
	"path/filepath"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func TestARefusedProgramIsToldWhyOnItsOwnStderr(t *testing.T) {
	testenv.RequireTool(t, "curl")
	testenv.RequireTool(t, "python3")
	s := harness.Start(t)
	box := s.Launch("--explain", "--workspace", s.TempDir(), "--allow", "a.test", "--allow", "mirror.test", "--deny", "c.test")
	told := "cordon: refused by the sandbox's network policy: b.test is not allowed. Only the user can allow it, from outside the sandbox: " +
		"ask them to run `supctl allow " + box.ID + " b.test`, then try again.\n"

	// Agents give their tools a pipe, a file or a socket. The lookup fails as it does without --explain.
	box.Sh("curl -s http://b.test/ 2>&1; echo $?").WantOut(told + "6\n")
	const logs = "{ echo before >&2; curl -s https://b.test/; echo after >&2; } "
	box.Sh(logs + "2>>added; cat added").WantOut("before\n" + told + "after\n")
	box.Sh(logs + "2>log; cat log").WantOut("before\n" + told + "after\n")
	box.Exec("python3", "-c", `
import socket, subprocess
ours, theirs = socket.socketpair()
subprocess.run(["getent", "ahosts", "b.test"], stderr=theirs, env={"RES_OPTIONS": "use-vc", "PATH": "/usr/bin"})
theirs.close()
print(ours.makefile().read(), end="")`).WantOut(told)

	// Only the process that asked is told, and only once.
	box.Sh("sleep 600 2>other & curl -s http://b.test/ http://b.test/ 2>&1; kill $!; cat other").WantOut(told)
	box.Sh("curl -s http://a.test/ 2>&1").WantOut("a.test / via 192.0.2.10\n")
	box.Sh("curl -s http://mirror.test/ 2>&1").WantOutHas("a private address.", "supctl allow "+box.ID+" --private 10.77.0.10`")
	box.Sh("curl -s http://c.test/ 2>&1 || true").WantOut("cordon: refused by the sandbox's network policy: c.test is denied by the rule \"c.test\".\n")

	// So is one whose connection the firewall refuses, by its address or its port.
	box.Supctl("allow", "x.wild.test:443").OK()
	for _, target := range []string{world.ServerC + ":80", "x.wild.test:80"} {
		box.Sh("curl -s http://" + target + "/ 2>&1; echo $?").WantOut(strings.ReplaceAll(told, "b.test", target) + "7\n")
		box.Supctl("allow", target).OK()
		box.Sh("curl -s http://" + target + "/ 2>&1").WantCode(0).WantOutHas(" / via ")
	}

	// A stderr that is full holds nothing up.
	box.Exec("python3", "-c", `
import os, subprocess
r, w = os.pipe()
os.write(w, b"x" * 65536)
print(subprocess.run(["curl", "-s", "http://b.test/"], stderr=w).returncode)`).WantOut("6\n")

	box.Supctl("allow", "b.test").OK()
	box.Sh("curl -s http://b.test/ 2>&1").WantCode(0).WantOutHas("b.test / via")
	s.Sh("curl -s http://b.test/ 2>&1; echo $?", "--allow", "a.test").WantOut("6\n")
}

func TestTellingTakesOneThreadWithOneCapabilityAndReachesRootInAnImage(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	s := harness.Start(t)
	const sets, tracer = "grep -h ^CapPrm /proc/self/status /proc/1/task/*/status | cut -f2 | grep -v '^0*$'", "0000000000080000\n"
	// One thread answers system calls in any case.
	s.Sh(sets, "--allow", "a.test").WantOut(tracer)
	s.Sh(sets, "--explain", "--allow", "a.test").WantOut(tracer + tracer)
	image := imageDirectory(t, s.User, imageBase(t)...)
	s.Sh("busybox nslookup b.test 2>&1", "--image", image, "--root", "--explain", "--allow", "a.test").WantOutHas("cordon: refused", " b.test`")
}

func TestAQuietHostIsRefusedWithNoQuestionAndNoWord(t *testing.T) {
	testenv.RequireTool(t, "curl")
	s := harness.Start(t)
	dir := s.TempDir()
	file := filepath.Join(dir, "spec.yaml")
	harness.WriteFile(t, s.User, file, "network: {quiet: [b.test, '*.wild.test', 'POST http://a.test/events/**'], explain: true, ask: true, ask_timeout: 1h}\n")
	script := "curl -s http://b.test/ http://x.wild.test/ 2>&1; echo $?"
	if r := s.Sh(script, "-f", file).WantOut("6\n"); strings.Contains(r.Stderr, ".test") {
		t.Errorf("supctl spoke of a quiet host: %s", r.Stderr)
	}
	s.Sh(script, "-f", file, "--allow", "b.test").WantOutHas("b.test / via")

	flags := []string{"-f", file, "--allow", "GET http://a.test/**", "--fail-on-denied"}
	s.Sh("curl -s -d x http://a.test/events/1", flags...).WantCode(0)
	s.Sh("curl -s -d x http://a.test/other", flags...).WantCode(123)
}
