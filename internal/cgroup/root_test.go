package cgroup_test

import (
	"context"
	"errors"
	"fmt"
	"io"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/test/testenv"
)

// playSupervisor runs one limited command and writes its pid. At the end of its
// input it cleans up, and says whether it is back in the groups it began in.
func playSupervisor() error {
	began := string(must(os.ReadFile("/proc/self/cgroup")))
	if len(os.Args) > 1 {
		if err := remountAsInAContainer(os.Args[1], os.Args[2]); err != nil {
			return err
		}
	}
	root, err := cgroup.Open("main")
	if errors.Is(err, cgroup.ErrUnsupported) {
		return fmt.Errorf("ErrUnsupported: %w", err)
	} else if err != nil {
		return err
	}
	s := must(root.NewSandbox(cgroup.Owner{}, "a", cgroup.Limits{MemoryBytes: 64 * mib, Pids: 8, CPUs: 1}, initUID))
	_, p, err := s.NewLeaf()
	if err != nil {
		return err
	}
	cmd := exec.Command("/bin/sleep", "600")
	if err := start(p, cmd); err != nil {
		return err
	}
	fmt.Println(cmd.Process.Pid)
	must(io.ReadAll(os.Stdin))
	if err := errors.Join(s.Destroy(context.Background()), root.Close()); err != nil {
		return err
	}
	fmt.Println("back:", began == string(must(os.ReadFile("/proc/self/cgroup"))))
	return nil
}

// remountAsInAContainer leaves this mount namespace with only the process's own
// groups, mounted beneath dir. The view is "subtree" (bind mounts), "readonly"
// (the same, read-only) or "namespace" (fresh mounts in a cgroup namespace).
func remountAsInAContainer(view, dir string) error {
	if view == "namespace" {
		return mountAfresh(dir)
	}
	for i, group := range must(cgroup.Own()).Dirs() {
		point := fmt.Sprintf("%s/tree %d", dir, i)
		if err := errors.Join(os.Mkdir(point, 0o700), syscall.Mount(group, point, "", syscall.MS_BIND, "")); err != nil {
			return err
		}
		if view == "readonly" {
			if err := syscall.Mount("", point, "", syscall.MS_BIND|syscall.MS_REMOUNT|syscall.MS_RDONLY, ""); err != nil {
				return err
			}
		}
	}
	// The host's mounts stay in mountinfo, but hidden.
	return syscall.Mount("none", "/sys/fs/cgroup", "tmpfs", 0, "")
}

func mountAfresh(dir string) error {
	for line := range strings.Lines(string(must(os.ReadFile("/proc/self/cgroup")))) {
		fields := strings.Split(line, ":")
		point, controllers, kind := dir+"/"+fields[0], fields[1], "cgroup"
		if controllers == "" {
			kind = "cgroup2"
		} else if !slices.ContainsFunc(strings.Split(controllers, ","), func(c string) bool { return c == "memory" || c == "pids" || c == "cpu" }) {
			continue
		}
		if err := errors.Join(os.Mkdir(point, 0o700), syscall.Mount("none", point, kind, 0, controllers)); err != nil {
			return err
		}
	}
	return nil
}

// supervise starts playSupervisor in c, and returns the pid of its command.
func supervise(t *testing.T, c *testenv.Cgroup, cmd *exec.Cmd) (process, string) {
	t.Helper()
	supervisor := launch(t, cmd, c.Start)
	pid := supervisor.line()
	if !running(pid) {
		t.Fatalf("the supervisor wrote %q, want the pid of its command", pid)
	}
	groups := string(must(os.ReadFile("/proc/" + pid + "/cgroup")))
	if n := strings.Count(groups, filepath.Base(c.Unified)+"/cordon-main/0.work/a"); n != len(c.Dirs()) {
		t.Errorf("the command is not beneath the supervisor's group in every hierarchy:\n%s", groups)
	}
	return supervisor, pid
}

func (p process) expectUnsupported(t *testing.T, words ...string) {
	t.Helper()
	got := p.line()
	for _, word := range append(words, "ErrUnsupported") {
		if !strings.Contains(got, word) {
			t.Errorf("the supervisor wrote %q, which lacks %q", got, word)
		}
	}
	_ = p.Wait()
}

func expectUndivided(t *testing.T, c *testenv.Cgroup) {
	t.Helper()
	if groups := groupsIn(c.Group); !slices.Equal(groups, c.Dirs()) {
		t.Errorf("left behind: %v", groups)
	}
	if enabled := strings.TrimSpace(string(must(os.ReadFile(c.Unified + "/cgroup.subtree_control")))); enabled != "" {
		t.Errorf("left enabled: %s", enabled)
	}
}

func TestCloseLeavesTheSupervisorsGroupAsItWasFound(t *testing.T) {
	c := testenv.NewCgroup(t)
	supervisor, _ := supervise(t, c, role("supervisor"))
	check(t, supervisor.in.Close())
	supervisor.expect(t, "back: true")
	expectUndivided(t, c)
}

func TestOpenReapsWhatAKilledSupervisorLeft(t *testing.T) {
	c := testenv.NewCgroup(t)
	first, orphan := supervise(t, c, role("supervisor"))
	check(t, first.Process.Kill())
	first.expectKilled(t)
	// As if it had died between two hierarchies, building or removing another.
	partial := c.Child("cordon-main").Child("partial")
	check(t, os.Mkdir(partial.Pids, 0o700))
	if !running(orphan) {
		t.Fatal("the command did not outlive the supervisor")
	}

	supervise(t, c, role("supervisor"))
	if running(orphan) || len(groupsIn(partial)) != 0 {
		t.Error("the second supervisor kept what the first had left")
	}
}

func TestOpenSparesTheSandboxesOfALiveSupervisor(t *testing.T) {
	h := newHost(t)
	s := h.sandbox(t, "a", cgroup.Limits{})
	_, p := command(t, s, "echo ready; read go; echo alive; exec sleep 600")
	p.expect(t, "ready")
	if _, err := cgroup.Open(h.instance); err == nil || !strings.Contains(err.Error(), "another supervisor") {
		t.Fatalf("second Open: %v", err)
	}
	if err := h.Close(); err == nil {
		t.Error("Close did not report the sandbox that it left")
	}
	check(t, p.in.Close())
	p.expect(t, "alive")

	check(t, must(cgroup.Open(h.instance)).Close())
	p.expectKilled(t)
}

func TestOpenWorksInAContainersViewOfTheTree(t *testing.T) {
	inContainer := func(t *testing.T, view string) *exec.Cmd {
		cmd := role("supervisor", view, t.TempDir())
		cmd.SysProcAttr = &syscall.SysProcAttr{Unshareflags: syscall.CLONE_NEWNS}
		if view == "namespace" {
			cmd.SysProcAttr.Unshareflags |= syscall.CLONE_NEWCGROUP
		}
		return cmd
	}
	for _, view := range []string{"subtree", "namespace"} {
		t.Run(view, func(t *testing.T) {
			c := testenv.NewCgroup(t)
			supervisor, _ := supervise(t, c, inContainer(t, view))
			check(t, supervisor.in.Close())
			supervisor.expect(t, "back: true")
			expectUndivided(t, c)
		})
	}
	t.Run("readonly", func(t *testing.T) {
		c := testenv.NewCgroup(t)
		launch(t, inContainer(t, "readonly"), c.Start).expectUnsupported(t, "--container")
		expectUndivided(t, c)
	})
}

// On v1 a group may hold both processes and limited children.
func TestSharedGroupIsRefusedWithTheRemedyOnlyOnV2(t *testing.T) {
	c := testenv.NewCgroup(t)
	other := launch(t, exec.Command("/bin/sleep", "600"), c.Start)
	if len(c.V2Controllers()) > 0 {
		launch(t, role("supervisor"), c.Start).expectUnsupported(t, "other processes", "Delegate=yes")
		expectUndivided(t, c)
		check(t, other.Process.Kill())
		other.expectKilled(t)
	}
	supervise(t, c, role("supervisor"))
}

// Only v2 lets a parent withhold a controller.
func TestWithheldControllerIsNamedAndNeverTakenFromAnAncestor(t *testing.T) {
	parent := testenv.NewCgroup(t)
	c := *parent
	c.Group = parent.Child("service")
	for _, dir := range c.Dirs() {
		check(t, os.Mkdir(dir, 0o700))
	}
	for _, controller := range c.V2Controllers() {
		launch(t, role("supervisor"), c.Start).expectUnsupported(t, "the "+controller+" controller", "Delegate=yes")
		check(t, os.WriteFile(parent.Unified+"/cgroup.subtree_control", []byte("+"+controller), 0))
	}
	supervisor := launch(t, role("supervisor"), c.Start)
	if pid := supervisor.line(); !running(pid) {
		t.Errorf("with every controller, the supervisor wrote %q", pid)
	}
}

func TestLayoutSaysWhereTheControllersAre(t *testing.T) {
	want := "v2"
	for line := range strings.Lines(string(must(os.ReadFile("/proc/self/cgroup")))) {
		if strings.Contains(line, ":memory:") || strings.Contains(line, ":pids:") {
			want = "hybrid"
		}
	}
	if got := newHost(t).Layout(); got != want {
		t.Errorf("got %q, want %q", got, want)
	}
}
