//go:build faults

package e2e

import (
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// The faults that can strike at a point. A power cut is a kill that the keeper does not survive either.
const (
	faultFail     = "fail"
	faultKill     = "kill"
	faultPowerCut = "power cut"
)

const (
	// writeUnsynced leaves files that only the disk's filesystem knows of, and a process that a freeze would block.
	writeUnsynced = `set -e; head -c 300K /dev/urandom >data; echo home >~/f; md5sum data ~/f >sums
		setsid sh -c 'for n in $(seq 6000); do echo $n >~/tick; sleep 0.01; done' >/dev/null 2>&1 &`
	checkAndWrite = `set -e; md5sum --quiet -c sums; if test -e ~/commit; then git rev-parse HEAD | cmp - ~/commit; fi
		echo more | tee new >~/new; sync new ~/new`
)

// keptOperation is a call on a kept sandbox, to be struck at each of its fault points.
type keptOperation struct {
	// points has, for each fault, the phases that it strikes in.
	points map[string][]string
	// inRepository is the fault, if any, for which the workspace is a host's repository, copy-on-write, with a commit that waits.
	inRepository string
	// flags are further ones for the launch.
	flags []string
	// prepare, unless nil, brings a running sandbox to where the call starts from.
	prepare func(box harness.Sandbox)
	call    func(s *harness.Supervisor, box harness.Sandbox) harness.Result
	// check runs once a supervisor is back. It leaves no sandbox or snapshot. fault is empty if none has struck.
	check func(t *testing.T, s *harness.Supervisor, box harness.Sandbox, fault string, result harness.Result)
}

func (op keptOperation) run(t *testing.T) {
	t.Parallel()
	for fault, phases := range op.points {
		t.Run(fault, func(t *testing.T) { op.strike(t, fault, phases, fault == op.inRepository) })
	}
}

// strike tries the operation without a fault, which shows its points, and then with the fault at each of those in the phases.
func (op keptOperation) strike(t *testing.T, fault string, phases []string, inRepository bool) {
	t.Parallel()
	control := harness.TempDir(t, harness.Root)
	s := harness.Start(t, harness.Environment("CORDON_FAULTS="+control))
	s.Caller = s.Env("CORDON_RECONNECT=0")
	// Only a supervisor thaws a disk, and until then its writers cannot be killed.
	t.Cleanup(func() {
		if s.Ended() {
			crashAndRestart(s)
		}
	})
	flags, write := []string{"--name", "dev", "--keep", "--disk", "16MiB", "--allow", "a.test"}, writeUnsynced
	if flags = append(flags, op.flags...); inRepository {
		flags = append(flags, "--workspace", newGitShell(t, s.Caller, "repo w").dir+"/w", "--git", "sync", "--cow")
		write = gitCommit + "; git rev-parse HEAD >~/commit; " + write
	}
	before := s.Footprint()

	try := func(fault, point string) (reached []string) {
		t.Log(fault, point)
		box := s.Launch(flags...)
		box.Sh(write).OK()
		if op.prepare != nil {
			op.prepare(box)
		}
		trigger := fmt.Sprintf("%s/%s %s", control, strings.Replace(fault, faultPowerCut, faultKill, 1), point)
		if harness.Check(t, os.Remove(control+"/trace")); fault != "" {
			harness.WriteFile(t, harness.Root, trigger, "")
		}
		result := op.call(s, box)
		reached = strings.Split(harness.ReadFile(t, control+"/trace"), "\n")
		if harness.Exists(trigger) {
			t.Fatalf("%s was never reached: %v", point, result)
		}
		if fault == faultKill || fault == faultPowerCut {
			testenv.Eventually(t, "the supervisor to die", s.Ended)
			if fault == faultPowerCut {
				s.PowerOff()
			}
			crashAndRestart(s)
		}
		op.check(t, s, box, fault, result)
		if inRepository {
			box.Supctl("discard").OK()
		}
		s.AwaitFootprint(before)
		awaitLoopDevices(t, s, 0)
		if wantKeptDirs(t, s, 0); t.Failed() {
			t.FailNow()
		}
		return reached
	}
	reached := try("", "")
	slices.Sort(reached)
	reached = slices.Compact(reached)
	for _, phase := range phases {
		points := slices.DeleteFunc(slices.Clone(reached), func(point string) bool { return !strings.HasPrefix(point, phase+": ") })
		if len(points) == 0 {
			t.Fatalf("the phase %s is not among %q", phase, reached)
		}
		for _, point := range points {
			try(fault, point)
		}
	}
}

// wantWholeAndEnd starts a sandbox unless it runs, checks that it has its files and can write, and tears it down.
func wantWholeAndEnd(box harness.Sandbox) {
	box.Supctl("start").OK()
	box.Sh(checkAndWrite).OK()
	box.Teardown()
}

// wantStruck checks that a call has reported its fault, or has worked without one.
func wantStruck(fault string, result harness.Result) {
	switch fault {
	case "":
		result.OK()
	case faultFail:
		result.WantCode(125).WantErr("injected fault")
	default:
		result.WantCode(125)
	}
}

// wantUndisturbed checks that a sandbox that was being copied still runs, unless the power has gone.
func wantUndisturbed(t *testing.T, s *harness.Supervisor, box harness.Sandbox, fault string) {
	t.Helper()
	if fault == faultPowerCut {
		awaitState(t, s.Caller, box, stopped)
		box.Supctl("start").OK()
	} else {
		box.Sh(`rm -f ~/tick; until test -e ~/tick; do sleep 0.01; done`).OK()
	}
}

func TestSnapshotStruckAtAnyStepIsAbsentAndCanBeRepeated(t *testing.T) {
	phases := []string{"snapshot"}
	save := func(s *harness.Supervisor, box harness.Sandbox) harness.Result {
		return s.Supctl("snapshot", "save", box.ID, "ready")
	}
	keptOperation{
		points: map[string][]string{faultFail: phases, faultKill: phases, faultPowerCut: phases},
		call:   save,
		check: func(t *testing.T, s *harness.Supervisor, box harness.Sandbox, fault string, result harness.Result) {
			wantStruck(fault, result)
			wantUndisturbed(t, s, box, fault)
			// Every point comes before the record is written.
			if fault != "" {
				wantKeptDirs(t, s, 1)
				s.Sh("true", "--from", "ready").WantCode(125).WantErr("no snapshot")
				save(s, box).OK()
			}
			wantWholeAndEnd(box)
			s.Sh(checkAndWrite, "--from", "ready").OK()
			s.Supctl("snapshot", "rm", "ready").OK()
		},
	}.run(t)
}

func TestForkStruckAtAnyStepLeavesOnlyForksThatWork(t *testing.T) {
	phases := []string{"snapshot", "fork"}
	keptOperation{
		points: map[string][]string{faultFail: phases, faultKill: append(phases, "launch")},
		call: func(_ *harness.Supervisor, box harness.Sandbox) harness.Result {
			return box.Supctl("fork", "-n", "2")
		},
		check: func(t *testing.T, s *harness.Supervisor, box harness.Sandbox, fault string, result harness.Result) {
			wantStruck(fault, result)
			wantUndisturbed(t, s, box, fault)
			wantWholeAndEnd(box)
			var forks []*cordonv1.Sandbox
			testenv.Eventually(t, "the launches that were cut short to be undone", func() bool {
				forks = s.List()
				return !slices.ContainsFunc(forks, func(f *cordonv1.Sandbox) bool { return f.GetState() != running && f.GetState() != stopped })
			})
			if fault == "" && len(forks) != 2 || fault == faultFail && len(forks) > 0 {
				t.Errorf("the forks are %v", forks)
			}
			for _, fork := range forks {
				wantWholeAndEnd(s.Sandbox(fork.GetId()))
			}
		},
	}.run(t)
}

func TestStopStruckAtAnyStepKeepsTheFiles(t *testing.T) {
	keptOperation{
		points:       map[string][]string{faultFail: {"stop", "undo"}, faultKill: {"stop", "undo", "end", "destroy"}, faultPowerCut: {"stop"}},
		inRepository: faultKill,
		call:         func(_ *harness.Supervisor, box harness.Sandbox) harness.Result { return box.Supctl("stop") },
		check: func(t *testing.T, s *harness.Supervisor, box harness.Sandbox, fault string, result harness.Result) {
			// A sandbox stops even if its disk cannot be closed.
			if fault != faultFail || result.Code != 0 {
				wantStruck(fault, result)
			}
			box.Supctl("stop").OK()
			awaitState(t, s.Caller, box, stopped)
			awaitLoopDevices(t, s, 0)
			wantWholeAndEnd(box)
		},
	}.run(t)
}

func TestStartStruckAtAnyStepKeepsTheFiles(t *testing.T) {
	phases := []string{"launch"}
	keptOperation{
		points:       map[string][]string{faultFail: phases, faultKill: phases},
		inRepository: faultFail,
		prepare:      func(box harness.Sandbox) { box.Supctl("stop").OK() },
		call:         func(_ *harness.Supervisor, box harness.Sandbox) harness.Result { return box.Supctl("start") },
		check: func(t *testing.T, s *harness.Supervisor, box harness.Sandbox, fault string, result harness.Result) {
			if wantStruck(fault, result); fault == faultFail {
				awaitState(t, s.Caller, box, stopped)
				awaitLoopDevices(t, s, 0)
			}
			wantWholeAndEnd(box)
		},
	}.run(t)
}

func TestTeardownOfAKeptSandboxStruckAtAnyStepLeavesNothing(t *testing.T) {
	keptOperation{
		points: map[string][]string{faultFail: {"undo"}, faultKill: {"undo", "end", "destroy"}},
		call:   func(_ *harness.Supervisor, box harness.Sandbox) harness.Result { return box.Supctl("teardown") },
		check: func(t *testing.T, _ *harness.Supervisor, box harness.Sandbox, fault string, result harness.Result) {
			if wantStruck(fault, result); fault == faultFail {
				box.Teardown()
			}
			box.AwaitEvent(cordonv1.EventType_EVENT_TYPE_ENDED, "")
			wantEnded(t, box, cordonv1.EventReason_EVENT_REASON_TORN_DOWN)
		},
	}.run(t)
}

func TestUnderGVisorAKillAtAnyStepOfAStopOrAStartKeepsTheProcesses(t *testing.T) {
	harness.Runsc(t)
	t.Parallel()
	check := func(_ *testing.T, _ *harness.Supervisor, box harness.Sandbox, fault string, result harness.Result) {
		wantStruck(fault, result)
		box.Supctl("start").OK()
		box.Sh("cat /dev/shm/memory").WantOut("kept\n")
		box.Supctl("stop", "--files-only").OK()
		box.Supctl("start").OK()
		box.Sh("test ! -e /dev/shm/memory").OK()
		wantWholeAndEnd(box)
	}
	for verb, phases := range map[string][]string{"stop": {"stop", "undo"}, "start": {"launch"}} {
		t.Run(verb, keptOperation{
			points: map[string][]string{faultKill: phases}, flags: []string{"--isolation", "gvisor"}, check: check,
			prepare: func(box harness.Sandbox) {
				if box.Sh("echo kept >/dev/shm/memory").OK(); verb == "start" {
					box.Supctl("stop").OK()
				}
			},
			call: func(_ *harness.Supervisor, box harness.Sandbox) harness.Result { return box.Supctl(verb) },
		}.run)
	}
}
