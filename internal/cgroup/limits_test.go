package cgroup_test

import (
	"errors"
	"math"
	"os"
	"slices"
	"strconv"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/internal/cgroup"
	"github.com/cordon/cordon/test/testenv"
)

// On a host with swap, such as the test VM, this also shows that swap is no way out.
func TestMemoryLimitKillsOnlyTheCommandThatExceedsIt(t *testing.T) {
	s := newHost(t).sandbox(t, "a", cgroup.Limits{MemoryBytes: 32 * mib})

	greedy, p := command(t, s, touch(96))
	p.expectKilled(t)
	if u := must(greedy.Usage()); u.OOMKills != 1 || u.PeakMemoryBytes < 24*mib || u.PeakMemoryBytes > 64*mib {
		t.Errorf("over the limit: %+v, want one kill at a peak near 32 MiB", u)
	}

	modest, p := command(t, s, touch(8))
	check(t, p.Wait())
	if u := must(modest.Usage()); u.OOMKills != 0 || u.PeakMemoryBytes < 8*mib || u.PeakMemoryBytes > 20*mib {
		t.Errorf("within the limit: %+v, want no kill and a peak of its own, near 8 MiB", u)
	}

	before := must(s.Usage())
	greedy.Release()
	if after := must(s.Usage()); before.OOMKills != 1 || after.OOMKills != 1 {
		t.Errorf("the sandbox counts %d kills before Release and %d after, want 1", before.OOMKills, after.OOMKills)
	}
}

func TestInitAndTheGatewayAreOutsideTheWorkloadsLimits(t *testing.T) {
	s := newHost(t).sandbox(t, "a", cgroup.Limits{MemoryBytes: 8 * mib, Pids: 1})
	script := "/bin/true && " + touch(32)
	check(t, shell(t, must(s.InitPlacement()), script).Wait())
	check(t, shell(t, must(s.GatewayPlacement(cgroup.Limits{})), script).Wait())
	if u := must(s.Usage()); u.UserCPU+u.SystemCPU != 0 || u.PeakMemoryBytes > mib {
		t.Errorf("the workload was charged %+v", u)
	}
}

func TestGatewayHasLimitsOfItsOwn(t *testing.T) {
	s := newHost(t).sandbox(t, "a", cgroup.Limits{})
	shell(t, must(s.GatewayPlacement(cgroup.Limits{MemoryBytes: 16 * mib})), touch(48)).expectKilled(t)
	check(t, shell(t, must(s.GatewayPlacement(cgroup.Limits{MemoryBytes: 96 * mib})), touch(48)).Wait())

	const three = "sleep 600 & sleep 600 &"
	if shell(t, must(s.GatewayPlacement(cgroup.Limits{Pids: 2})), three).Wait() == nil {
		t.Error("three processes fit in a limit of two")
	}
	check(t, shell(t, must(s.GatewayPlacement(cgroup.Limits{Pids: 8})), three).Wait())
}

func TestPidLimitRefusesForksAndCountsThemForGood(t *testing.T) {
	s := newHost(t).sandbox(t, "a", cgroup.Limits{Pids: 4})
	// A zombie still takes a pid, and the host's init may never reap it.
	check(t, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0))
	defer func() { check(t, unix.Prctl(unix.PR_SET_CHILD_SUBREAPER, 0, 0, 0, 0)) }()
	// The shell gives up at its first failed fork.
	for round := range uint64(2) {
		leaf, p := command(t, s, "read go; for i in 1 2 3; do sleep 600 & echo $!; done; read go; sleep 600 & echo over")
		must(p.in.Write([]byte("\n")))
		jobs := []string{p.line(), p.line(), p.line()}
		if hits := must(s.PidLimitHits()); hits != round {
			t.Errorf("%d hits at the limit, want %d", hits, round)
		}
		if inLeaf, inAll := must(leaf.Usage()).Pids, must(s.Usage()).Pids; inLeaf != 4 || inAll != 4 {
			t.Errorf("%d pids in the leaf and %d in the sandbox, want 4", inLeaf, inAll)
		}
		check(t, p.in.Close())
		if p.Wait() == nil {
			t.Fatal("a fifth process started")
		}
		check(t, leaf.Kill(patient(t)))
		leaf.Release()
		if hits := must(s.PidLimitHits()); hits != round+1 {
			t.Errorf("%d hits after the leaf is gone, want %d", hits, round+1)
		}
		for _, job := range jobs {
			must(unix.Wait4(must(strconv.Atoi(job)), nil, 0, nil))
		}
	}
}

// v2 applies the lower of the two limits instead.
func TestCPULimitAboveTheSupervisorsOwnIsExplainedOnV1(t *testing.T) {
	h := newHost(t)
	onV1 := h.dirs.CPU != h.dirs.Unified
	file := "/cpu.max"
	if onV1 {
		file = "/cpu.cfs_quota_us"
	}
	check(t, os.WriteFile(h.dirs.CPU+file, []byte("50000"), 0))
	h.sandbox(t, "within", cgroup.Limits{CPUs: 0.5})
	if !onV1 {
		h.sandbox(t, "above", cgroup.Limits{CPUs: 0.6})
	} else if _, err := h.NewSandbox(cgroup.Owner{}, "above", cgroup.Limits{CPUs: 0.6}, initUID); !errors.Is(err, cgroup.ErrUnsupported) {
		t.Errorf("got %v, want ErrUnsupported", err)
	}
}

func TestCPULimitThrottles(t *testing.T) {
	const cpus, work = 0.1, 150 * time.Millisecond
	s := newHost(t).sandbox(t, "a", cgroup.Limits{CPUs: cpus})
	began := time.Now()
	leaf, _ := command(t, s, "while :; do :; done")
	testenv.Eventually(t, "the loop to use CPU time", func() bool {
		u := must(leaf.Usage())
		return u.UserCPU+u.SystemCPU >= work
	})
	// A busy machine only makes it slower. Half allows for whole periods and ticks.
	if took, least := time.Since(began), time.Duration(float64(work)/cpus/2); took < least {
		t.Errorf("%v of CPU time took %v, want over %v", work, took, least)
	}
	if u := must(s.Usage()); u.UserCPU == 0 || u.UserCPU+u.SystemCPU < work {
		t.Errorf("the sandbox used %+v, less than its command", u)
	}
}

func TestLimitsAreReadFromTheKernel(t *testing.T) {
	h := newHost(t)
	if got := must(h.sandbox(t, "free", cgroup.Limits{}).Limits()); got != (cgroup.Limits{}) {
		t.Errorf("no limits read back as %+v", got)
	}
	want := cgroup.Limits{MemoryBytes: 64 * mib, Pids: 32, CPUs: 0.29}
	s := h.sandbox(t, "bound", want)
	if got := must(s.Limits()); got != want {
		t.Errorf("got %+v, want %+v", got, want)
	}

	work := h.dirs.Child("0.work").Child("bound")
	check(t, os.WriteFile(work.Pids+"/pids.max", []byte("7"), 0))
	if got := must(s.Limits()); got.Pids != 7 {
		t.Errorf("got %+v after root set pids.max to 7", got)
	}

	file, none := work.Memory+"/memory.memsw.limit_in_bytes", "-1"
	if work.Memory == work.Unified {
		file, none = work.Memory+"/memory.swap.max", "max"
	}
	if _, err := os.Stat(file); err != nil {
		testenv.Unavailable(t, "needs swap accounting: %v", err)
	}
	check(t, os.WriteFile(file, []byte(none), 0))
	if got := must(s.Limits()); got.MemoryBytes != 0 {
		t.Errorf("got %+v after root lifted the bound on swap", got)
	}
}

func TestRefusedSandboxLeavesNothingAndHarmsNoOther(t *testing.T) {
	h := newHost(t)
	_, neighbour := command(t, h.sandbox(t, "taken", cgroup.Limits{Pids: cgroup.MaxPids, CPUs: 1}), idle)
	neighbour.expect(t, "ready")
	before := groupsIn(h.dirs)
	refuse := func(id string, limits cgroup.Limits) {
		t.Helper()
		if _, err := h.NewSandbox(cgroup.Owner{}, id, limits, initUID); err == nil {
			t.Errorf("accepted %q with %+v", id, limits)
		}
		if after := groupsIn(h.dirs); !slices.Equal(before, after) {
			t.Fatalf("after %q with %+v the groups are %v, want %v", id, limits, after, before)
		}
	}
	for _, id := range []string{"taken", "", "..", "../a", "a/b", "cgroup.procs"} {
		refuse(id, cgroup.Limits{})
	}
	for _, limits := range []cgroup.Limits{
		{MemoryBytes: math.MaxUint64}, {Pids: cgroup.MaxPids + 1},
		{CPUs: -1}, {CPUs: 1e-9}, {CPUs: math.NaN()}, {CPUs: math.Inf(1)},
	} {
		refuse("a", limits)
	}

	// Have the kernel refuse each of the sandbox's v2 groups in turn.
	const existing = 5 // taken, with its init, work and leaf, and the total
	allow := func(n int) {
		check(t, os.WriteFile(h.dirs.Unified+"/cgroup.max.descendants", []byte(strconv.Itoa(existing+n)), 0))
	}
	for n := range 3 {
		allow(n)
		refuse("a", cgroup.Limits{})
	}
	allow(3)
	h.sandbox(t, "a", cgroup.Limits{})
}
