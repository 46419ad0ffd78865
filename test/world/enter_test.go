package world

import (
	"bufio"
	"context"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/testenv"
)

// roleVariable makes the test binary a program that enters a world of its own
// and then becomes the command in its arguments.
const roleVariable = "WORLD_TEST_PROGRAM"

func TestMain(m *testing.M) {
	if os.Getenv(roleVariable) == "" {
		Main(m)
	}
	w, err := Enter()
	if err == nil {
		err = syscall.Exec(os.Args[1], os.Args[1:], append(os.Environ(), "DIR="+w.Dir))
	}
	fmt.Fprintln(os.Stderr, err)
	os.Exit(125)
}

func must[T any](value T, err error) func(testing.TB) T {
	return func(t testing.TB) T {
		t.Helper()
		if err != nil {
			t.Fatal(err)
		}
		return value
	}
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func equal[T comparable](t testing.TB, what string, got, want T) {
	t.Helper()
	if got != want {
		t.Errorf("%s: got %#v, want %#v", what, got, want)
	}
}

func bounded(t *testing.T) context.Context {
	ctx, cancel := context.WithTimeout(t.Context(), testenv.Patience)
	t.Cleanup(cancel)
	return ctx
}

// program runs a shell script in a second world, within the tests' own.
func program(t *testing.T, script string, args ...string) *exec.Cmd {
	t.Helper()
	Get(t)
	args = append([]string{testenv.RequireTool(t, "sh"), "-c", script, "sh"}, args...)
	cmd := exec.CommandContext(bounded(t), must(os.Executable())(t), args...)
	cmd.Env = append(os.Environ(), roleVariable+"=1")
	return cmd
}

// startAndRead returns the first line of the command's output, and the rest.
func startAndRead(t *testing.T, cmd *exec.Cmd) (string, io.Reader) {
	t.Helper()
	out := bufio.NewReader(must(cmd.StdoutPipe())(t))
	check(t, cmd.Start())
	return strings.TrimSpace(must(out.ReadString('\n'))(t)), out
}

func exitCode(cmd *exec.Cmd) int {
	_ = cmd.Wait() // the state says all that the error would
	return cmd.ProcessState.ExitCode()
}

func TestProgramKeepsItsArgumentsStreamsAndEnvironmentButNoProxy(t *testing.T) {
	cmd := program(t, `read line; echo "$line|$1|$KEPT|$https_proxy$NO_PROXY|$PPID"; echo oops >&2`, "a b")
	cmd.Env = append(cmd.Env, "KEPT=yes", "https_proxy=http://a.test", "NO_PROXY=b.test")
	var stderr strings.Builder
	cmd.Stdin, cmd.Stderr = strings.NewReader("input\n"), &stderr
	equal(t, "stdout", string(must(cmd.Output())(t)), "input|a b|yes||1\n")
	equal(t, "stderr", stderr.String(), "oops\n")
}

func TestOriginalExitsWithTheProgramsStatus(t *testing.T) {
	for script, want := range map[string]int{"exit 0": 0, "exit 7": 7, "kill -KILL $$": 137} {
		cmd := program(t, script)
		check(t, cmd.Start())
		equal(t, script, exitCode(cmd), want)
	}
}

func TestSignalsReachTheProgram(t *testing.T) {
	for sig, want := range map[syscall.Signal]int{syscall.SIGINT: 3, syscall.SIGTERM: 4} {
		cmd := program(t, `trap 'exit 3' INT; trap 'exit 4' TERM; sleep 600 & echo ready; wait`)
		startAndRead(t, cmd)
		check(t, cmd.Process.Signal(sig))
		equal(t, sig.String(), exitCode(cmd), want)
	}
}

func TestNothingOutlivesTheProgram(t *testing.T) {
	cmd := program(t, `sleep 600 & echo "$DIR"`)
	dir, rest := startAndRead(t, cmd)
	awaitEnd(t, rest)
	equal(t, "status", exitCode(cmd), 0)
	if _, err := os.Stat(dir); dir == "" || !os.IsNotExist(err) {
		t.Errorf("directory %q was not removed: %v", dir, err)
	}
}

func TestNoProcessOutlivesAKilledOriginal(t *testing.T) {
	cmd := program(t, `sleep 600 & echo "$DIR"; wait`)
	dir, rest := startAndRead(t, cmd)
	t.Cleanup(func() { check(t, os.RemoveAll(dir)) })
	check(t, cmd.Process.Kill())
	awaitEnd(t, rest)
	equal(t, "status", exitCode(cmd), -1)
}

// awaitEnd waits until no process holds the other end of a pipe.
func awaitEnd(t *testing.T, pipe io.Reader) {
	t.Helper()
	ended := make(chan struct{})
	go func() {
		defer close(ended)
		_, _ = io.Copy(io.Discard, pipe)
	}()
	select {
	case <-ended:
	case <-bounded(t).Done():
		t.Fatal("a process of the world is still running")
	}
}

func TestOrphansAreReaped(t *testing.T) {
	Get(t)
	out := must(exec.CommandContext(bounded(t), testenv.RequireTool(t, "sh"), "-c", "sleep 600 >&- 2>&- & echo $!").Output())(t)
	orphan := must(strconv.Atoi(strings.TrimSpace(string(out))))(t)
	entry := fmt.Sprint("/proc/", orphan)
	must(os.Stat(entry))(t)
	check(t, unix.Kill(orphan, unix.SIGKILL))
	testenv.Eventually(t, "the orphan to be reaped", func() bool {
		_, err := os.Stat(entry)
		return os.IsNotExist(err)
	})
}

func TestStrayVariableCannotReconfigureANetworkInUse(t *testing.T) {
	cmd := program(t, "exit 0")
	cmd.Env = append(cmd.Env, dirVariable+"="+t.TempDir())
	if out, err := cmd.CombinedOutput(); err == nil || !strings.Contains(string(out), "is already up") {
		t.Errorf("got %q, %v; want a refusal", out, err)
	}
}

func TestMountsStayInsideTheWorld(t *testing.T) {
	cmd := program(t, `echo changed >/etc/hosts`)
	// Only a shared mount would show a world that forgot to make its own private.
	check(t, unix.Mount("", "/etc/hosts", "", unix.MS_SHARED, ""))
	t.Cleanup(func() { check(t, unix.Mount("", "/etc/hosts", "", unix.MS_PRIVATE, "")) })
	before := string(must(os.ReadFile("/proc/self/mountinfo"))(t))
	check(t, cmd.Run())
	equal(t, "mounts", string(must(os.ReadFile("/proc/self/mountinfo"))(t)), before)
	equal(t, "/etc/hosts", string(must(os.ReadFile("/etc/hosts"))(t)), DefaultHosts)
}

func TestResolverFilesCanBeRewrittenForOneTest(t *testing.T) {
	w := Get(t)
	for _, file := range []struct{ source, target, initial string }{
		{w.HostsFile, "/etc/hosts", DefaultHosts},
		{w.ResolvConf, "/etc/resolv.conf", DefaultResolvConf},
	} {
		t.Run(filepath.Base(file.target), func(t *testing.T) {
			Rewrite(t, file.source, "# changed\n")
			equal(t, "during", string(must(os.ReadFile(file.target))(t)), "# changed\n")
		})
		equal(t, "after", string(must(os.ReadFile(file.target))(t)), file.initial)
	}
}

func TestSymlinkIsCoveredEvenIfItDangles(t *testing.T) {
	w := Get(t)
	link := filepath.Join(t.TempDir(), "resolv.conf")
	check(t, os.Symlink("nowhere", link))
	check(t, bindOver(w.ResolvConf, link))
	t.Cleanup(func() { check(t, unix.Unmount(link, unix.UMOUNT_NOFOLLOW)) })
	equal(t, "content", string(must(os.ReadFile(link))(t)), DefaultResolvConf)
}

func TestEveryUserCanReadTheWorldsFiles(t *testing.T) {
	cmd := program(t, `cd "$DIR" && stat -c %a . ca.pem hosts resolv.conf`)
	defer unix.Umask(unix.Umask(0o077))
	equal(t, "modes", string(must(cmd.Output())(t)), "755\n644\n644\n644\n")
}
