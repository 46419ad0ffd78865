package main

import (
	"fmt"
	"os"
	"strings"
	"testing"
	"time"

	"github.com/cordon/cordon/client"
	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/test/harness"
)

const (
	cyclesPerRound = 200
	crowd          = 1000
	// quiet is longer than any delay after which a supervisor clears up.
	quiet = 3 * time.Second
)

func sustained() measurement {
	return measurement{
		name: "sustained", about: fmt.Sprint(cyclesPerRound, " times launch, exec and teardown, with no pause"), rounds: 10,
		prepare: func(t testing.TB) []contender {
			s := harness.Start(t)
			cycle, runc := launchAndExec(t, "Cordon", s), peersOf(t, s).runcTrue()
			cycles, first := repeat(inTurn(cycle.run, cycle.after)), memoryInUse(t)
			var before cpuUse
			cycle.run = func() error {
				before = cpuUsed(t, s)
				return cycles()
			}
			// What the kernel has yet to clear up shows as memory, and as dying cgroups.
			cycle.after = func() error {
				stat := s.Cgroup.Unified + "/cgroup.stat"
				fmt.Printf("straight after a round: %+d MiB on the machine; %d cgroups, and %d dying; %s\n",
					(memoryInUse(t)-first)>>20, field(t, stat, "nr_descendants"), field(t, stat, "nr_dying_descendants"),
					cpuUsed(t, s).perCycleSince(before))
				return nil
			}
			runc.run = repeat(runc.run)
			return []contender{cycle, runc}
		},
	}
}

// cpuUse has three totals, each of which includes the one before.
type cpuUse struct{ supervisor, cordon, machine time.Duration }

func cpuUsed(t testing.TB, s *harness.Supervisor) cpuUse {
	ticks := func(n int64) time.Duration { return time.Duration(n) * 10 * time.Millisecond }
	var user, nice, system, idle, waiting, irq, softIRQ int64
	_, err := fmt.Sscanf(harness.ReadFile(t, "/proc/stat"), "cpu %d %d %d %d %d %d %d", &user, &nice, &system, &idle, &waiting, &irq, &softIRQ)
	harness.Check(t, err)
	// Not cpuTime, which leaves out the threads that have ended.
	return cpuUse{ticks(int64(harness.CPUTicks(t, s.PID()))), cgroupCPU(t, s), ticks(user + nice + system + irq + softIRQ)}
}

func (u cpuUse) perCycleSince(before cpuUse) string {
	each := func(d time.Duration) float64 { return d.Seconds() * 1000 / cyclesPerRound }
	supervisor, cordon, machine := each(u.supervisor-before.supervisor), each(u.cordon-before.cordon), each(u.machine-before.machine)
	return fmt.Sprintf("CPU per cycle: supervisor %.1f ms, its children %.1f ms, the client and kernel threads %.1f ms",
		supervisor, cordon-supervisor, machine-cordon)
}

// cgroupCPU is the time that a supervisor and all its sandboxes have used.
func cgroupCPU(t testing.TB, s *harness.Supervisor) time.Duration {
	return time.Duration(field(t, s.Cgroup.Unified+"/cpu.stat", "usage_usec")) * time.Microsecond
}

func repeat(run func() error) func() error {
	return func() (err error) {
		for i := 0; i < cyclesPerRound && err == nil; i++ {
			err = run()
		}
		return err
	}
}

// crowded times launches before and after the crowd is there, since it would
// also slow an empty supervisor on the same kernel. Bubblewrap shows by how much.
func crowded() measurement {
	return measurement{
		name: "crowd", about: fmt.Sprint("launches beside ", crowd, " live sandboxes, and what those cost"), rounds: 100, rest: settle,
		prepare: func(t testing.TB) []contender {
			s := harness.Start(t, harness.Wrapper("prlimit", "--nofile=20000:20000"), harness.Config("per_caller: {descriptors: 19000}"))
			contenders := []contender{launchAndExec(t, "Launch + Exec", s), peersOf(t, s).bwrapTrue()}
			fmt.Println("with none:")
			results, err := interleave(t.Context(), contenders, 100, settle)
			harness.Check(t, err)
			harness.Check(t, tabulate(os.Stdout, results))

			api, boxes := s.As(harness.Root).Client(), make([]*client.Sandbox, crowd)
			time.Sleep(quiet)
			empty := memoryInUse(t)
			for i := range boxes {
				boxes[i], err = api.Launch(t.Context(), usualSpec())
				harness.Check(t, err)
				harness.Check(t, boxes[i].Command(t.Context(), "true").Run())
			}
			describeIdle(t, s, "that have run a command", empty)
			for _, box := range boxes {
				harness.Check(t, box.Command(t.Context(), "curl", "-sSf", "http://a.test/").Run())
			}
			used := time.Now()
			describeIdle(t, s, "that have just used their network", empty)
			time.Sleep(time.Until(used.Add(egress.DefaultIdleTimeout * 5 / 4)))
			describeIdle(t, s, "whose gateways have ended", empty)
			fmt.Printf("with %d:\n", crowd)
			return contenders
		},
	}
}

func describeIdle(t testing.TB, s *harness.Supervisor, which string, empty int64) {
	time.Sleep(quiet)
	each, held := float64(memoryInUse(t)-empty)/crowd/(1<<20), s.Footprint()
	fmt.Printf("%d sandboxes %s: %.2f MiB each; %d processes; %d descriptors in the supervisor and %d in its keeper; %v\n",
		crowd, which, each, len(s.Processes()), held.Descriptors, held.Kept, idleCPU(t, s))
}

// idleCPU is the time that a supervisor and all its sandboxes use when left alone.
func idleCPU(t testing.TB, s *harness.Supervisor) string {
	const window = 10 * time.Second
	before := cgroupCPU(t, s)
	time.Sleep(window)
	return fmt.Sprintf("%v of CPU in %v", cgroupCPU(t, s)-before, window)
}

// memoryInUse is all of the machine's that is neither free nor a cache of files.
// It includes the kernel's, also the part that it could reclaim.
func memoryInUse(t testing.TB) int64 {
	kib := func(name string) int64 { return field(t, "/proc/meminfo", name+":") }
	return (kib("MemTotal") - kib("MemFree") - kib("Active(file)") - kib("Inactive(file)")) << 10
}

func field(t testing.TB, path, name string) (value int64) {
	_, rest, _ := strings.Cut(harness.ReadFile(t, path), name)
	_, err := fmt.Sscan(rest, &value)
	harness.Check(t, err)
	return value
}
