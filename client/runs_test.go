package client

import (
	"errors"
	"os"
	"path/filepath"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

func must(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

// reachesHost reports whether a run's commands run on the host, and checks that
// its report says the same.
func reachesHost(t *testing.T, runs *Runs, key RunKey) bool {
	t.Helper()
	executor, report := runs.Lookup(t.Context(), key)
	mark := filepath.Join(t.TempDir(), "ran")
	err := executor.Command(t.Context(), "touch", mark).Run()
	_, missing := os.Stat(mark)
	switch status := report.GetStatus(); {
	case missing == nil && err == nil && status == cordonv1.IsolationStatus_ISOLATION_STATUS_NONE:
	case missing != nil && errors.Is(err, ErrIsolationUnknown) && status == cordonv1.IsolationStatus_ISOLATION_STATUS_UNKNOWN && report.GetReason() != 0:
	default:
		t.Errorf("%+v: the report is %v, but the command gave %v and left %v", key, report, err, missing)
	}
	return missing == nil
}

func TestOnlyARunBoundToTheHostReachesIt(t *testing.T) {
	var runs Runs
	unreachable := newClient(t, filepath.Join(t.TempDir(), "s")).Sandbox("dev")
	must(t, runs.Bind(RunKey{"confined", "chat"}, unreachable))
	must(t, runs.BindHost(RunKey{"host", "chat"}))
	must(t, runs.BindHost(RunKey{Run: "alone"}))
	for key, want := range map[RunKey]bool{
		{"host", "chat"}: true, {Run: "host"}: true, {Conversation: "chat"}: true,
		{"confined", "chat"}: false, {"stranger", "chat"}: false, {"host", "other"}: false, {}: false,
	} {
		if got := reachesHost(t, &runs, key); got != want {
			t.Errorf("%+v reaches the host: %v", key, got)
		}
	}
}

func TestReleasingAnOldRunLeavesTheNewerOne(t *testing.T) {
	var runs Runs
	must(t, runs.BindHost(RunKey{"old", "chat"}))
	must(t, runs.BindHost(RunKey{"new", "chat"}))
	runs.Release("old")
	runs.Release("old")
	if reachesHost(t, &runs, RunKey{Run: "old"}) || !reachesHost(t, &runs, RunKey{Run: "new"}) || !reachesHost(t, &runs, RunKey{Conversation: "chat"}) {
		t.Error("the release reached the wrong run")
	}
}

func TestAConversationNeverFallsBackToAnOlderRun(t *testing.T) {
	var runs Runs
	must(t, runs.BindHost(RunKey{"old", "chat"}))
	must(t, runs.Bind(RunKey{"new", "chat"}, newClient(t, filepath.Join(t.TempDir(), "s")).Sandbox("dev")))
	runs.Release("new")
	if reachesHost(t, &runs, RunKey{Conversation: "chat"}) {
		t.Error("the conversation fell back to the host")
	}
}

func TestABindingCannotBeReplacedOrLeftEmpty(t *testing.T) {
	var runs Runs
	must(t, runs.Bind(RunKey{Run: "a"}, newClient(t, filepath.Join(t.TempDir(), "s")).Sandbox("dev")))
	if err := runs.BindHost(RunKey{Run: "a"}); !errors.Is(err, ErrAlreadyExists) {
		t.Errorf("binding again: %v", err)
	}
	if err := runs.Bind(RunKey{Run: "b"}, nil); !errors.Is(err, ErrInvalidArgument) {
		t.Errorf("binding to no sandbox: %v", err)
	}
	if err := runs.BindHost(RunKey{}); !errors.Is(err, ErrInvalidArgument) {
		t.Errorf("binding no run: %v", err)
	}
}

func TestAnExecutorRefusesOnceItsRunIsReleased(t *testing.T) {
	var runs Runs
	must(t, runs.BindHost(RunKey{Run: "a"}))
	released, _ := runs.Lookup(t.Context(), RunKey{Run: "a"})
	runs.Release("a")
	for _, executor := range []*Executor{released, {}} {
		if err := executor.Command(t.Context(), "true").Run(); !errors.Is(err, ErrIsolationUnknown) {
			t.Errorf("got %v", err)
		}
	}
}
