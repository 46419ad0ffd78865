package main

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"testing"
	"time"

	"golang.org/x/sync/errgroup"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

const (
	storedSchedules = 10_000
	// idleWindow takes in a collection, which Go forces after two minutes and notices within a third.
	idleWindow = 190 * time.Second
)

// idleSchedules prints what two supervisors use while nothing is asked of them,
// and then times a run on each.
func idleSchedules() measurement {
	return measurement{
		name: "schedules", about: "idle cost of 10,000 stored schedules, then `supctl schedule run` of true", rounds: 50,
		prepare: func(t testing.TB) []contender {
			names := []string{"1 schedule", "10,000 schedules"}
			supervisors := []*harness.Supervisor{withSchedules(t, 1), withSchedules(t, storedSchedules)}
			var before []time.Duration
			for i, s := range supervisors {
				s.Stop()
				began := time.Now()
				s.Restart()
				fmt.Printf("%s: serving %.0f ms after its start\n", names[i], time.Since(began).Seconds()*1000)
			}
			for _, s := range supervisors {
				before = append(before, cpuTime(t, s.PID()))
			}
			select {
			case <-time.After(idleWindow):
			case <-t.Context().Done():
			}
			var contenders []contender
			for i, s := range supervisors {
				used := cpuTime(t, s.PID()) - before[i]
				fmt.Printf("%s: %.1f ms of CPU in %v idle (%.4f%% of a core), %s resident\n",
					names[i], used.Seconds()*1000, idleWindow, 100*float64(used)/float64(idleWindow), harness.ProcStatus(t, s.PID())["VmRSS"])
				contenders = append(contenders, program(names[i], func() *exec.Cmd {
					return s.Command(harness.Binary(t, "supctl"), "schedule", "run", "s0")
				}))
			}
			return contenders
		},
	}
}

// withSchedules starts a supervisor with n enabled daily schedules, none of which is due for hours.
func withSchedules(t testing.TB, n int) *harness.Supervisor {
	s := harness.Start(t, harness.Config(fmt.Sprintf("per_caller: {schedules: %d}", n)))
	api, hour := s.Client(), time.Now().UTC().Hour()
	job := &cordonv1.ScheduleJob{Command: &cordonv1.Command{Argv: [][]byte{[]byte("true")}}}
	var adding errgroup.Group
	adding.SetLimit(16)
	for i := range n {
		adding.Go(func() error {
			_, err := api.AddSchedule(t.Context(), &cordonv1.AddScheduleRequest{
				Name: fmt.Sprint("s", i), Cron: fmt.Sprintf("%d %d * * *", i%60, (hour+4+i/60%16)%24), Job: job,
			})
			return err
		})
	}
	harness.Check(t, adding.Wait())
	harness.Check(t, api.Close())
	return s
}

// cpuTime adds up the time that a process's threads have run, which the scheduler counts in nanoseconds.
func cpuTime(t testing.TB, pid int) (total time.Duration) {
	threads, _ := filepath.Glob(fmt.Sprintf("/proc/%d/task/*/schedstat", pid))
	if len(threads) == 0 {
		t.Fatal("this kernel has no /proc/PID/schedstat")
	}
	for _, path := range threads {
		var ran int64
		_, err := fmt.Sscan(harness.ReadFile(t, path), &ran)
		harness.Check(t, err)
		total += time.Duration(ran)
	}
	return total
}
