package cgroup_test

import (
	"context"
	"errors"
	"io"
	"os"
	"os/exec"
	"strconv"
	"strings"
	"sync"
	"syscall"
	"testing"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/test/testenv"
)

func TestLeafKillEndsTheWholeTreeAndNothingElse(t *testing.T) {
	s := newHost(t).sandbox(t, "a", cgroup.Limits{})
	_, other := command(t, s, "read go; echo alive")
	leaf, p := command(t, s, "setsid sh -c 'sleep 600 & echo $!'; wait; exec sleep 600")
	daemon := p.line()
	if !running(daemon) {
		t.Fatalf("the daemon %q is not running", daemon)
	}

	check(t, leaf.Kill(patient(t)))
	if running(daemon) || must(leaf.Usage()).Pids != 0 {
		t.Error("Kill returned before the tree had ended")
	}
	p.expectKilled(t)
	check(t, other.in.Close())
	other.expect(t, "alive")

	leaf.Release()
	check(t, leaf.Kill(patient(t)))
	_, next := command(t, s, "echo started")
	next.expect(t, "started")
}

// playInit shows the groups of a command started in the inherited Placement.
func playInit() error {
	p := cgroup.Placement{Dir: os.NewFile(3, "dir")}
	for i := range must(strconv.Atoi(os.Args[1])) {
		p.Tasks = append(p.Tasks, os.NewFile(uintptr(4+i), "tasks"))
	}
	cmd := exec.Command("/bin/cat", "/proc/self/cgroup")
	cmd.Stdout = os.Stdout
	if err := start(p, cmd); err != nil {
		return err
	}
	return cmd.Wait()
}

func TestOnlyItsUnprivilegedInitCanStartACommandInALeaf(t *testing.T) {
	h := newHost(t)
	s, other := h.sandbox(t, "a", cgroup.Limits{}), h.sandbox(t, "b", cgroup.Limits{})
	_, leaf, err := s.NewLeaf()
	check(t, err)
	defer leaf.Close()
	try := func(from *cgroup.Sandbox, uid uint32) string {
		cmd := role("init", strconv.Itoa(len(leaf.Tasks)))
		cmd.ExtraFiles = append([]*os.File{leaf.Dir}, leaf.Tasks...)
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: uid, Gid: uid}}
		p := must(from.InitPlacement())
		defer p.Close()
		return string(must(io.ReadAll(launch(t, cmd, func(cmd *exec.Cmd) error { return start(p, cmd) }).out)))
	}

	got := try(s, initUID)
	if strings.Count(got, "/0.work/a") != 1+len(leaf.Tasks) || !strings.Contains(got, "/0.work/a/cmd-1\n") {
		t.Errorf("the command is not under work in every hierarchy:\n%s", got)
	}
	if got := try(s, initUID+1); !strings.Contains(got, "permission denied") {
		t.Errorf("another user: %s", got)
	}

	// Another sandbox's init has only the directories of its own leaves.
	_, others, err := other.NewLeaf()
	check(t, err)
	defer others.Close()
	reaches := func(path string) bool {
		cmd := exec.Command("/bin/sh", "-c", `: >>"/proc/self/fd/3/$0/cgroup.procs"`, path)
		cmd.ExtraFiles = []*os.File{others.Dir}
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: initUID, Gid: initUID}}
		return cmd.Run() == nil
	}
	if own, foreign := reaches("../cmd-1"), reaches("../../a/cmd-1"); !own || foreign {
		t.Errorf("another sandbox's init reaches its own leaf: %t, and this one: %t", own, foreign)
	}
}

func TestInitsUserOnTheHostCannotReachItsFiles(t *testing.T) {
	h := newHost(t)
	h.sandbox(t, "a", cgroup.Limits{})
	writable := func() bool {
		cmd := exec.Command("/bin/sh", "-c", `: >>"$0"`, h.dirs.Unified+"/cgroup.procs")
		cmd.SysProcAttr = &syscall.SysProcAttr{Credential: &syscall.Credential{Uid: initUID, Gid: initUID}}
		return cmd.Run() == nil
	}
	if writable() {
		t.Error("the file is within reach")
	}
	check(t, os.Chmod(h.dirs.Unified, 0o711))
	if !writable() {
		t.Error("something other than the mode of the instance's directory refused")
	}
}

func TestGatewayRestartsEvenAfterItsGroupWasKilled(t *testing.T) {
	s := newHost(t).sandbox(t, "a", cgroup.Limits{})
	limits := cgroup.Limits{MemoryBytes: 64 * mib, Pids: 16}
	first := shell(t, must(s.GatewayPlacement(limits)), idle)
	first.expect(t, "ready")
	shell(t, must(s.GatewayPlacement(limits)), idle).expect(t, "ready")
	first.expectKilled(t)
}

func TestReleasedLeavesDoNotAccumulate(t *testing.T) {
	h := newHost(t)
	s := h.sandbox(t, "a", cgroup.Limits{})
	empty := len(groupsIn(h.dirs))
	churn := func() {
		for range 20 {
			leaf, p, err := s.NewLeaf()
			check(t, err)
			p.Close()
			leaf.Release()
			leaf.Release()
		}
	}

	var jobs []process
	for range 10 {
		leaf, p := command(t, s, "read go; echo alive")
		leaf.Release()
		jobs = append(jobs, p)
	}
	busy := len(groupsIn(h.dirs))
	churn()
	if n := len(groupsIn(h.dirs)); n != busy || busy <= empty {
		t.Errorf("%d groups with no job, %d with ten, and %d after more commands", empty, busy, n)
	}
	for _, job := range jobs {
		check(t, job.in.Close())
		job.expect(t, "alive")
		check(t, job.Wait())
	}
	testenv.Eventually(t, "the jobs' leaves to be swept", func() bool {
		churn()
		return len(groupsIn(h.dirs)) == empty
	})
}

func TestFreezeStopsCommandsButNotInit(t *testing.T) {
	s := newHost(t).sandbox(t, "a", cgroup.Limits{})
	leaf, p := command(t, s, "echo ready; while :; do :; done")
	p.expect(t, "ready")
	spent := func() int64 {
		u := must(leaf.Usage())
		return int64(u.UserCPU + u.SystemCPU)
	}

	check(t, s.Freeze(patient(t)))
	// Each run of init gives the loop time to show that it is running. The first
	// lets the kernel account the slice that ended in the freeze.
	check(t, shell(t, must(s.InitPlacement()), touch(16)).Wait())
	frozen := spent()
	check(t, shell(t, must(s.InitPlacement()), touch(64)).Wait())
	if now := spent(); now != frozen {
		t.Errorf("a frozen command used %d ns", now-frozen)
	}

	check(t, s.Thaw(patient(t)))
	testenv.Eventually(t, "the command to run again", func() bool { return spent() > frozen })
	check(t, s.Freeze(patient(t)))
	check(t, leaf.Kill(patient(t)))
	p.expectKilled(t)
}

func TestKillEndsEverythingAndAdmitsNothingMore(t *testing.T) {
	h := newHost(t)
	s := h.sandbox(t, "a", cgroup.Limits{})
	leaf, work := command(t, s, idle)
	all := []process{work, shell(t, must(s.InitPlacement()), idle), shell(t, must(s.GatewayPlacement(cgroup.Limits{})), idle)}
	for _, p := range all {
		p.expect(t, "ready")
	}

	check(t, s.Kill(patient(t)))
	for _, p := range all {
		p.expectKilled(t)
	}
	if u := must(s.Usage()); u.Pids != 0 || u.PeakMemoryBytes == 0 {
		t.Errorf("final usage is %+v", u)
	}
	_, _, leafErr := s.NewLeaf()
	_, initErr := s.InitPlacement()
	_, gatewayErr := s.GatewayPlacement(cgroup.Limits{})
	for _, err := range []error{leafErr, initErr, gatewayErr} {
		if !errors.Is(err, cgroup.ErrKilled) {
			t.Errorf("placement after Kill: %v", err)
		}
	}

	// Once destroyed, it has no hold on a successor with the same id.
	check(t, s.Destroy(patient(t)))
	_, successor := command(t, h.sandbox(t, "a", cgroup.Limits{}), "read go; echo alive")
	check(t, errors.Join(leaf.Kill(patient(t)), s.Kill(patient(t)), s.Destroy(patient(t))))
	if err := s.Freeze(patient(t)); !errors.Is(err, cgroup.ErrKilled) {
		t.Fatalf("Freeze after Destroy: %v", err)
	}
	leaf.Release()
	check(t, successor.in.Close())
	successor.expect(t, "alive")
}

func TestDestroyThatRanOutOfTimeCanBeRetried(t *testing.T) {
	h := newHost(t)
	s := h.sandbox(t, "a", cgroup.Limits{})
	// Freeing this much memory keeps the process in its group for a while.
	leaf, p := command(t, s, "exec dd if=/dev/zero of=/dev/null bs=128M")
	testenv.Eventually(t, "the command to fill its buffer", func() bool { return must(leaf.Usage()).MemoryBytes > 128*mib })

	expired, cancel := context.WithCancel(t.Context())
	cancel()
	if err := s.Destroy(expired); err != nil && !errors.Is(err, context.Canceled) {
		t.Errorf("Destroy with no time: %v", err)
	}
	p.expectKilled(t)
	check(t, s.Destroy(patient(t)))
	if left := groupsIn(h.dirs.Child("a")); len(left) != 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestDestroyRacingWithCommandsLeavesNothing(t *testing.T) {
	h := newHost(t)
	s := h.sandbox(t, "a", cgroup.Limits{MemoryBytes: 64 * mib})
	ctx := patient(t)
	var warm, done sync.WaitGroup
	for range 4 {
		warm.Add(1)
		done.Go(func() {
			ready := sync.OnceFunc(warm.Done)
			defer ready()
			for ctx.Err() == nil {
				leaf, p, err := s.NewLeaf()
				if err != nil {
					if !errors.Is(err, cgroup.ErrKilled) {
						t.Error(err)
					}
					return
				}
				if cmd := exec.Command("/bin/true"); start(p, cmd) == nil {
					_ = cmd.Wait()
				}
				p.Close()
				_, _ = s.Usage()
				leaf.Release()
				ready()
			}
		})
	}
	warm.Wait()
	for range 2 {
		done.Go(func() {
			if err := s.Destroy(ctx); err != nil {
				t.Error(err)
			}
		})
	}
	done.Wait()
	if left := groupsIn(h.dirs.Child("a")); len(left) != 0 {
		t.Errorf("left behind: %v", left)
	}
}

func TestIdleSandboxHoldsNoDescriptor(t *testing.T) {
	h := newHost(t)
	count := func() int { return len(must(os.ReadDir("/proc/self/fd"))) }
	before := count()
	limits := cgroup.Limits{MemoryBytes: 64 * mib, Pids: 8, CPUs: 1}
	s := h.sandbox(t, "a", limits)
	must(s.InitPlacement()).Close()
	must(s.GatewayPlacement(limits)).Close()
	leaf, p, err := s.NewLeaf()
	check(t, err)
	p.Close()
	must(leaf.Usage())
	must(s.Limits())
	check(t, errors.Join(s.Freeze(patient(t)), s.Thaw(patient(t)), leaf.Kill(patient(t))))
	if after := count(); after > before {
		t.Errorf("%d descriptors before, %d after", before, after)
	}
}
