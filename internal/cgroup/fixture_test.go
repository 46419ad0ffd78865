package cgroup_test

import (
	"bufio"
	"context"
	"crypto/rand"
	"fmt"
	"io"
	"io/fs"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/test/testenv"
)

const (
	initUID = 54321
	mib     = 1 << 20
	roleVar = "CGROUP_TEST_ROLE"
)

// Keeping the main thread for the main goroutine means that start never forks on it.
func init() { runtime.LockOSThread() }

func TestMain(m *testing.M) {
	var err error
	switch os.Getenv(roleVar) {
	case "init":
		err = playInit()
	case "supervisor":
		err = playSupervisor()
	default:
		os.Exit(m.Run())
	}
	if err != nil {
		fmt.Println(err)
		os.Exit(1)
	}
}

// role returns a command that runs this binary as one of TestMain's roles.
func role(name string, args ...string) *exec.Cmd {
	cmd := exec.Command("/proc/self/exe", args...)
	cmd.Env = append(os.Environ(), roleVar+"="+name, "GORACE=atexit_sleep_ms=0")
	cmd.Dir = "/"
	return cmd
}

// must fails the test, by panicking, on an error from a step of its set-up.
func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

func check(t testing.TB, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func patient(t testing.TB) context.Context {
	ctx, cancel := context.WithTimeout(context.Background(), testenv.Patience)
	t.Cleanup(cancel)
	return ctx
}

// host is an open Root and the directories that it is expected to use.
type host struct {
	*cgroup.Root
	instance string
	dirs     cgroup.Group
}

// newHost opens a Root. Its clean-up fails the test if any group is left.
func newHost(t testing.TB) host {
	t.Helper()
	own := testenv.RequireCgroups(t)
	instance := "test-" + rand.Text()
	root, err := cgroup.Open(instance)
	check(t, err)
	h := host{root, instance, own.Child("cordon-" + instance)}
	t.Cleanup(func() {
		check(t, root.Close())
		if left := groupsIn(h.dirs); len(left) != 0 {
			t.Errorf("left behind: %v", left)
		}
	})
	return h
}

func (h host) sandbox(t testing.TB, id string, limits cgroup.Limits) *cgroup.Sandbox {
	t.Helper()
	s, err := h.NewSandbox(cgroup.Owner{}, id, limits, initUID)
	check(t, err)
	t.Cleanup(func() { check(t, s.Destroy(patient(t))) })
	return s
}

// groupsIn lists the directories of g and of everything beneath it.
func groupsIn(g cgroup.Group) []string {
	var found []string
	for _, dir := range g.Dirs() {
		_ = filepath.WalkDir(dir, func(path string, entry fs.DirEntry, err error) error {
			if err == nil && entry.IsDir() {
				found = append(found, path)
			}
			return nil
		})
	}
	return found
}

// start starts cmd in p, from a thread that dies afterwards.
func start(p cgroup.Placement, cmd *exec.Cmd) error {
	if cmd.SysProcAttr == nil {
		cmd.SysProcAttr = new(syscall.SysProcAttr)
	}
	cmd.SysProcAttr.UseCgroupFD, cmd.SysProcAttr.CgroupFD = true, int(p.Dir.Fd())
	result := make(chan error)
	var thread int
	go func() {
		runtime.LockOSThread()
		thread = syscall.Gettid()
		for _, tasks := range p.Tasks {
			if _, err := tasks.WriteString("0"); err != nil {
				result <- err
				return
			}
		}
		result <- cmd.Start()
	}()
	err := <-result
	// Until the thread is gone it counts as a member of the v1 groups.
	for syscall.Tgkill(os.Getpid(), thread, 0) == nil {
		runtime.Gosched()
	}
	return err
}

// process is a started command with pipes to its input and output.
type process struct {
	*exec.Cmd
	in  io.WriteCloser
	out *bufio.Reader
}

func launch(t testing.TB, cmd *exec.Cmd, start func(*exec.Cmd) error) process {
	t.Helper()
	p := process{cmd, must(cmd.StdinPipe()), bufio.NewReader(must(cmd.StdoutPipe()))}
	check(t, start(cmd))
	t.Cleanup(func() {
		_ = cmd.Process.Kill()
		_ = cmd.Wait()
	})
	return p
}

// shell runs script in p, and closes p.
func shell(t testing.TB, p cgroup.Placement, script string) process {
	t.Helper()
	defer p.Close()
	return launch(t, exec.Command("/bin/sh", "-c", script), func(cmd *exec.Cmd) error { return start(p, cmd) })
}

// command runs script in a new leaf.
func command(t testing.TB, s *cgroup.Sandbox, script string) (*cgroup.Leaf, process) {
	t.Helper()
	leaf, p, err := s.NewLeaf()
	check(t, err)
	return leaf, shell(t, p, script)
}

func (p process) line() string {
	line, _ := p.out.ReadString('\n')
	return strings.TrimSuffix(line, "\n")
}

func (p process) expect(t testing.TB, want string) {
	t.Helper()
	if got := p.line(); got != want {
		t.Fatalf("the process wrote %q, want %q", got, want)
	}
}

func (p process) expectKilled(t testing.TB) {
	t.Helper()
	if err := p.Wait(); err == nil || err.Error() != "signal: killed" {
		t.Fatalf("the process ended with %v, want SIGKILL", err)
	}
}

// running reports whether pid is a process that has not begun to exit.
func running(pid string) bool {
	_, err := os.Readlink("/proc/" + pid + "/exe")
	return err == nil
}

// touch is a script that writes to n MiB of memory.
func touch(n int) string {
	return fmt.Sprintf("exec dd if=/dev/zero of=/dev/null bs=%dM count=1 iflag=fullblock", n)
}

// idle is a script that says "ready" and waits to be killed.
const idle = "echo ready; exec sleep 600"
