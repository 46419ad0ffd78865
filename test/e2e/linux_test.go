package e2e

import (
	"os"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// samplePrograms returns a workspace of Alice's with testdata/linux in it.
func samplePrograms(t *testing.T) string {
	t.Helper()
	paths, err := filepath.Glob("testdata/linux/*")
	harness.Check(t, err)
	var files []harness.File
	for _, path := range paths {
		files = append(files, harness.File{Name: filepath.Base(path), Content: harness.ReadFile(t, path)})
	}
	return harness.TempDir(t, harness.Alice, files...)
}

func TestEverydayProgramsWorkWithAndWithoutEgress(t *testing.T) {
	s := harness.Start(t)
	for _, c := range []struct{ name, needs, script string }{
		{"mktemp", "mktemp", `f=$(mktemp) && echo 42 >"$f" && cat "$f"`},
		{"process substitution", "bash", "bash -c 'cat <(echo 42)'"},
		{"python pool", "python3", "python3 pool.py"},
		{"python asyncio", "python3", "python3 loop.py"},
		{"python pty", "python3", `python3 -c 'import os; m, s = os.openpty(); os.write(m, b"42\n"); print(int(os.read(s, 3)))'`},
		{"gcc", "gcc", "gcc -pthread threads.c && ./a.out"},
		{"node", "node", "node system.js"},
		{"java", "javac", "javac Child.java && java Child"},
		{"strace", "strace", "strace -f -o /dev/null echo 42"},
		{"git", "git", `git init -q a && cd a && echo 42 >f && git add f &&
			git -c user.name=t -c user.email=t@a.test commit -qm one && git clone -q . ../b && cat ../b/f`},
		// Its own sandbox needs namespaces, which no workload may make.
		{"chromium", "chromium", `chromium --headless --no-sandbox --disable-gpu --disable-background-networking \
			--dump-dom "file://$PWD/page.html" | sed -n 's/.*>answer \([0-9]*\).*/\1/p'`},
	} {
		t.Run(c.name, func(t *testing.T) {
			testenv.RequireTool(t, "/usr/bin/"+c.needs)
			s.T(t).Sh(c.script, "--workspace", samplePrograms(t)).WantOut("42\n")
			s.T(t).Sh(c.script, "--workspace", samplePrograms(t), "--allow", "a.test").WantOut("42\n")
		})
	}
}

func TestCallerWithNoAccountHasANameAndAHome(t *testing.T) {
	s := harness.Start(t)
	s.Host("id", "-un").WantFailure()
	s.Sh(`id -un; id -gn >/dev/null && echo "$USER" >~/name && cat "$(getent passwd "$USER" | cut -d: -f6)/name"`).WantOut("cordon\ncordon\n")
}

func TestToolchainInTheHomeWorksWhenMountedAndIsNamedWhenNot(t *testing.T) {
	s := harness.Start(t)
	home := s.TempDir(harness.File{Name: ".tool/bin/tool", Content: "#!/bin/sh\necho tool ran\n"})
	alice, tool := s.Env("HOME="+home), filepath.Join(home, ".tool/bin/tool")
	alice.Run("--", tool).WantCode(127).WantErr(tool)
	alice.Run("--mount", "~/.tool", "--", tool).WantOut("tool ran\n")
	alice.Run("--mount", "~/.tool", "--env", "PATH="+filepath.Dir(tool), "--", "tool").WantOut("tool ran\n")
}

func TestWorkloadHasNoPrivilegeAndOnlyItsThreeStreams(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	box := harness.Start(t).Launch("--allow", "a.test")
	const none = "0000000000000000"
	box.Sh("grep -E '^(Cap|NoNewPrivs|Seccomp:|Sig(Blk|Ign))' /proc/self/status | cut -f2").
		WantOut(strings.Repeat(none+"\n", 7) + "1\n2\n")
	box.Sh("ls /proc/$$/fd").WantOut("0\n1\n2\n")
}

func TestDangerousCallsAreRefusedInsideAndNotOutside(t *testing.T) {
	harness.NativeOnly(t, harness.OwnKernel)
	testenv.RequireTool(t, "/usr/bin/gcc")
	s := harness.Start(t)
	project := samplePrograms(t)
	s.Sh("gcc -o calls calls.c && ./calls", "--workspace", project).
		WantOut("chmod 0\nsetuid-bit 1\nsetgid-file 0\nkeyctl 1\ntiocsti 1\nio_uring 1\nbpf 1\nmount 1\nuser-namespace 1\n")
	if info, err := os.Stat(filepath.Join(project, "plain")); err != nil || info.Mode() != 0o755 {
		t.Errorf("on the host the file is %v: %v", info, err)
	}
	// Hosts differ in the rest: some turn off io_uring, bpf or user namespaces for everybody.
	s.In(s.TempDir()).Host(filepath.Join(project, "calls")).WantOutHas("setuid-bit 0\n", "setgid-file 0\n", "tiocsti 25\n")
}

func TestWorkloadCannotSignalTraceOrLimitInit(t *testing.T) {
	testenv.RequireTool(t, "/usr/bin/strace")
	box := harness.Start(t).Launch()
	for _, attempt := range []string{
		"kill -TERM $pid", "kill -KILL $pid", "kill -SEGV $pid",
		"ls /proc/$pid/fd/", "cat /proc/$pid/environ",
		"prlimit --pid $pid --nofile=3:3",
		"echo 1000 >/proc/$pid/oom_score_adj",
	} {
		box.Sh("pid=1; " + attempt).WantFailure()
		box.Sh("sleep 600 & pid=$!; " + attempt).OK()
	}
	box.Sh("strace -p 1").WantFailure().WantErr("Operation not permitted")
	box.Sh("strace -o /dev/null true").OK()
	box.Sh("kill -KILL -1; echo alive").WantOut("alive\n")
	box.Exec("true").OK()
}

func TestWorkloadSeesNoProcessOutsideItsSandbox(t *testing.T) {
	s := harness.Start(t)
	s.Spawn(s.Command("sleep", "601"))
	box := s.Launch()
	box.Supctl("exec", "-d", "--", "sleep", "602").OK()
	const list = `cat /proc/[0-9]*/cmdline | tr '\0' ' '`
	box.Sh(list).WantOutHas("sleep 602").WantNowhere("sleep 601")
	s.Sh(list).WantOutHas("sh -c").WantNowhere("sleep 60")
}
