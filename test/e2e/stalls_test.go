package e2e

import (
	"context"
	"fmt"
	"os"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/grpc/codes"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

func TestAStalledKeeperHoldsUpNoLookup(t *testing.T) {
	harness.NativeOnly(t, harness.HostsView)
	t.Parallel()
	s := harness.Start(t, harness.Config("spares: 0"))
	bob, root := s.As(harness.Bob), s.As(harness.Root)
	alices, bobs := s.Launch("--idle-timeout", "1h"), bob.Launch()
	keeper := s.Keeper()
	harness.Check(t, syscall.Kill(keeper, syscall.SIGSTOP))
	defer syscall.Kill(keeper, syscall.SIGCONT) //nolint:errcheck // The teardown shows whether it runs.

	// Its entry is more than the keeper's socket holds.
	large := s.Background("launch", "--name", "large", "--env", "A="+strings.Repeat("a", 120_000), "--env", "B="+strings.Repeat("b", 120_000),
		"--env", "C="+strings.Repeat("c", 120_000), "--env", "D="+strings.Repeat("d", 120_000))
	testenv.Eventually(t, "the launch to be listed", func() bool { return len(s.List()) == 2 })
	// This one waits for the keeper with its sandbox's lock held.
	pause := alices.Background("pause")
	testenv.Eventually(t, "the sandbox to freeze", func() bool {
		return slices.ContainsFunc(s.Cgroups(), func(dir string) bool {
			events, _ := os.ReadFile(dir + "/cgroup.events")
			return strings.Contains(string(events), "frozen 1")
		})
	})
	bobs.Supctl("inspect").OK()
	if mine, all := len(bob.List()), len(root.List()); mine != 1 || all != 3 {
		t.Errorf("Bob sees %d sandboxes, and root %d", mine, all)
	}
	if large.Ended() || pause.Ended() || strings.Contains(s.Log(), "lost the keeper") {
		t.Fatal("the lookups did not answer while the keeper was stalled")
	}
	harness.Check(t, syscall.Kill(keeper, syscall.SIGCONT))
	large.Wait().OK()
	pause.Wait().OK()
}

func TestAStuckTeardownAnswersInTimeAndFinishesByItself(t *testing.T) {
	t.Parallel()
	s := harness.Start(t, harness.Survivable("--teardown-timeout", "500ms"))
	box, root := s.Launch(), s.As(harness.Root)
	// An init cannot exit until every process in its namespace has been reaped, and
	// this one's parent is outside and stopped.
	parent := root.Spawn(root.Command("nsenter", "--pid", "--target", fmt.Sprint(s.Helper(box, "init")), "sh", "-c", "echo in; exec sleep 600"))
	parent.AwaitOut("in")
	parent.Signal(syscall.SIGSTOP)
	testenv.Eventually(t, "the parent to stop", func() bool { return strings.HasPrefix(harness.ProcStatus(t, parent.PID())["State"], "T") })

	ctx, cancel := context.WithTimeout(t.Context(), 20*time.Second)
	defer cancel()
	_, err := s.Stub().Teardown(ctx, &cordonv1.TeardownRequest{Sandbox: box.ID})
	harness.Refusal{Code: codes.Internal, Reason: "TEARDOWN_INCOMPLETE", Says: "after 500ms, it is still waiting to"}.Check(t, err)
	record := s.StateDir + "/sandboxes/" + box.ID + ".json"
	if state := s.List()[0].GetState(); state != cordonv1.SandboxState_SANDBOX_STATE_ENDING || !harness.Exists(record) {
		t.Errorf("it is %v, and has a record: %v", state, harness.Exists(record))
	}
	// The next supervisor remembers it.
	s.Kill()
	s.Restart()
	// It goes by the cgroup, which on some kernels is empty as soon as init has begun to exit.
	if again := box.Supctl("teardown"); again.Code != 0 {
		again.WantCode(125).WantErr("is not removed yet")
	} else if slices.ContainsFunc(s.Cgroups(), func(dir string) bool {
		procs, _ := os.ReadFile(dir + "/cgroup.procs")
		return strings.Contains(dir, box.ID) && len(procs) > 0
	}) {
		t.Error("the teardown has ended, and the sandbox still has processes")
	}

	parent.Signal(syscall.SIGCONT)
	wantEnded(t, box, cordonv1.EventReason_EVENT_REASON_TORN_DOWN)
	if harness.Exists(record) {
		t.Error("its record is left")
	}
}
