package e2e

import (
	"errors"
	"fmt"
	"maps"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/timestamppb"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
)

const paused = cordonv1.SandboxState_SANDBOX_STATE_PAUSED

func getRecord(t *testing.T, s *harness.Supervisor, box harness.Sandbox) *cordonv1.Sandbox {
	t.Helper()
	record, err := s.Client().Sandbox(box.ID).Get(harness.Context(t))
	harness.Check(t, err)
	return record
}

func TestLabelsAnnotationsAndLifetimeCanChangeInEveryStateAndLast(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--keep", "--disk", "8MiB", "--label", "first=1", "--annotation", "token=hush-hush", "--max-age", "9h")
	want := func(step int) {
		t.Helper()
		record, value := getRecord(t, s, box), fmt.Sprint(step)
		spec := record.GetSpec()
		if !maps.Equal(record.GetLabels(), map[string]string{"step": value}) || !maps.Equal(spec.GetAnnotations(), map[string]string{"token": "hush-hush", "step": value}) ||
			spec.GetLifetime().GetEndTime().AsTime().Year() != 2100+step || spec.GetLifetime().GetMaxAge().AsDuration() != 9*time.Hour {
			t.Fatalf("after step %d: %v", step, record)
		}
		if listed := s.List("--label", "step="+value); len(listed) != 1 || listed[0].GetSpec().GetAnnotations()["step"] != value {
			t.Fatalf("after step %d, the list has %v", step, listed)
		}
	}
	for step, c := range []struct {
		before string
		after  func()
	}{
		{"resume", func() { crashAndRestart(s) }},
		{"pause", func() { s.PowerOff(); s.Restart() }},
		{"stop", func() { crashAndRestart(s); box.Supctl("start").OK() }},
	} {
		box.Supctl(c.before).OK()
		entry := fmt.Sprint("step=", step)
		box.Supctl("update", "--label", entry, "--remove-label", "first", "--annotation", entry, "--end-time", fmt.Sprint(2100+step, "-06-01T00:00:00Z")).OK()
		want(step)
		c.after()
		want(step)
	}
	box.Supctl("inspect").WantCode(0).WantNowhere("hush-hush")
	box.Supctl("events", "-o", "json").WantCode(0).WantNowhere("hush-hush")
	if !strings.Contains(box.Supctl("inspect").OK(), "step token") || !strings.Contains(box.Supctl("inspect", "-o", "json").OK(), "hush-hush") || strings.Contains(s.Log(), "hush-hush") {
		t.Error("want the keys in the text, and the values in the JSON alone")
	}

	handle, ctx := s.Client().Sandbox(box.ID), harness.Context(t)
	large := func(n int) *cordonv1.UpdateSandboxRequest {
		return &cordonv1.UpdateSandboxRequest{Lifetime: &cordonv1.Lifetime{}, Metadata: &cordonv1.MetadataChange{Annotations: map[string]string{"large": strings.Repeat("x", n)}}}
	}
	if _, err := handle.Update(ctx, large(256<<10)); !errors.Is(err, client.ErrInvalidArgument) {
		t.Errorf("too much gave %v", err)
	}
	s.As(harness.Bob).Supctl("update", box.ID, "--label", "step=mine").WantCode(125).WantErr("no sandbox")
	want(2)

	end := timestamppb.New(time.Now().Add(time.Hour))
	forks, err := handle.Fork(ctx, &cordonv1.ForkRequest{Lifetime: &cordonv1.Lifetime{EndTime: end}, Metadata: &cordonv1.MetadataChange{Annotations: map[string]string{"step": "fork"}}})
	harness.Check(t, err)
	if spec := forks[0].GetSpec(); !maps.Equal(spec.GetAnnotations(), map[string]string{"token": "hush-hush", "step": "fork"}) || !spec.GetLifetime().GetEndTime().AsTime().Equal(end.AsTime()) {
		t.Errorf("the fork has %v", spec)
	}
	_, err = handle.Update(ctx, large(255<<10))
	harness.Check(t, err)
	box.Teardown()
	box.Supctl("update", "--label", "late=1").WantCode(125).WantErr("has ended")
}

func TestEndTimeEndsStopsTearsDownOrPausesASandbox(t *testing.T) {
	s := harness.Start(t, harness.Survivable())
	launch := func(flags ...string) harness.Sandbox {
		return s.Launch(append(flags, "--keep", "--disk", "8MiB", "--end-time", "1h")...)
	}
	plain, stops, goes, pauses := s.Launch("--end-time", "1h"), launch(), launch("--end-action", "teardown"), launch("--end-action", "pause")
	leftPaused, leftStopped, extended := launch("--end-action", "teardown"), launch("--end-action", "teardown"), launch("--end-action", "teardown")
	leftPaused.Supctl("pause").OK()
	leftStopped.Supctl("stop").OK()
	for _, box := range []harness.Sandbox{leftPaused, leftStopped, plain, stops, goes, pauses} {
		box.Supctl("update", "--end-time", "1s").OK()
	}
	extended.Supctl("update", "--end-time", "2h").OK()
	crashAndRestart(s)

	wantEnded(t, plain, cordonv1.EventReason_EVENT_REASON_END_TIME)
	awaitState(t, s.Caller, stops, stopped)
	wantEndedSaying(t, goes, cordonv1.EventReason_EVENT_REASON_TORN_DOWN, "end time")
	awaitState(t, s.Caller, pauses, paused)
	awaitState(t, s.Caller, leftPaused, paused)
	awaitState(t, s.Caller, leftStopped, stopped)
	extended.Sh("true").OK()

	pauses.Supctl("resume").WantCode(125).WantErr("end time", "supctl update "+pauses.ID)
	pauses.Supctl("fork").WantCode(125).WantErr("end time")
	stops.Supctl("start").WantCode(125).WantErr("end time")
	pauses.Supctl("update", "--no-end").OK()
	pauses.Supctl("resume").OK()
	pauses.Sh("true").OK()
	_, err := s.Client().Sandbox(stops.ID).Start(harness.Context(t), &cordonv1.StartSandboxRequest{Lifetime: &cordonv1.Lifetime{
		EndTime: timestamppb.Now(), EndAction: cordonv1.EndAction_END_ACTION_PAUSE,
	}})
	harness.Check(t, err)
	awaitState(t, s.Caller, stops, paused)

	// A power cut stops them all, and only the one that was running is still to be torn down.
	s.PowerOff()
	s.Restart()
	extended.Supctl("update", "--end-time", "0s").OK()
	wantEndedSaying(t, extended, cordonv1.EventReason_EVENT_REASON_TORN_DOWN, "end time")
	wantKeptDirs(t, s, 4)
}

func TestRequestDigestDecidesWhetherALaunchIsARepeat(t *testing.T) {
	c, ctx := harness.Start(t).Client(), harness.Context(t)
	launch := func(seed, digest string) (*client.Sandbox, error) {
		return c.Launch(ctx, &cordonv1.Spec{Annotations: map[string]string{"seed": seed}}, client.RequestID("once"), client.RequestDigest(digest))
	}
	first, err := launch("1", "a")
	harness.Check(t, err)
	if again, err := launch("2", "a"); err != nil || again.ID() != first.ID() {
		t.Errorf("a repeat gave %v, %v", again, err)
	}
	if _, err := launch("1", "b"); !errors.Is(err, client.ErrAlreadyExists) {
		t.Errorf("another request gave %v", err)
	}
}
