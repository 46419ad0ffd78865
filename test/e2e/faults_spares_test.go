//go:build faults

package e2e

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// eachFaultPoint finds the points by tracing one life, which begins with a spare.
func eachFaultPoint(t *testing.T, phase string, try func(s *harness.Supervisor, arm func(fault string))) {
	t.Helper()
	t.Parallel()
	control := harness.TempDir(t, harness.Root)
	s := harness.Start(t, harness.Environment("CORDON_FAULTS="+control), harness.Config("spares: 1"), harness.Survivable())
	s.Caller = s.Env("CORDON_RECONNECT=0")
	before := s.Footprint()
	launchFromSpare(t, s, s.Caller, "--allow", "a.test").Teardown()
	points := map[string]bool{}
	for line := range strings.Lines(harness.ReadFile(t, control+"/trace")) {
		if strings.HasPrefix(line, phase+": ") {
			points[strings.TrimSpace(line)] = true
		}
	}
	if len(points) < 4 {
		t.Fatalf("the only points are %v", points)
	}
	for point := range points {
		t.Log(point)
		s.Spares()
		try(s, func(fault string) {
			harness.WriteFile(t, harness.Root, fmt.Sprintf("%s/%s %s", control, fault, point), "")
		})
		s.AwaitFootprint(before)
	}
}

func TestLaunchFromASpareThatFailsAtAnyStepLeavesNothing(t *testing.T) {
	eachFaultPoint(t, "launch", func(s *harness.Supervisor, arm func(string)) {
		arm("fail")
		s.Supctl("launch", "--allow", "a.test").WantCode(125).WantErr("injected fault")
	})
}

func TestSpareThatFailsAtAnyStepLeavesNothingAndFailsNoLaunch(t *testing.T) {
	eachFaultPoint(t, "spare", func(s *harness.Supervisor, arm func(string)) {
		idle := s.Footprint()
		arm("fail")
		s.Run("--", "true").OK()
		testenv.Eventually(t, "the failure to be logged", func() bool { return strings.Contains(s.Log(), "injected fault") })
		s.Run("--", "true").OK()
		if now := s.Footprint(); now.Processes != idle.Processes-1 || now.Cgroups >= idle.Cgroups {
			t.Errorf("with one spare fewer, %+v became %+v", idle, now)
		}
		s.Restart()
	})
}

func TestSpareCutShortAtAnyStepIsRemovedByTheNextSupervisor(t *testing.T) {
	eachFaultPoint(t, "spare", func(s *harness.Supervisor, arm func(string)) {
		arm("kill")
		s.Run("--", "true")
		testenv.Eventually(t, "the supervisor to die", s.Ended)
		crashAndRestart(s)
		for _, box := range s.List() {
			s.Sandbox(box.GetId()).Teardown()
		}
	})
}
