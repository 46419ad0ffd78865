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

func TestSnapshotsLabelsAndAnnotationsCanChangeAndTravelThroughARegistry(t *testing.T) {
	reference := harness.StartRegistry(t, "registry.wild.test") + "/team/labelled:v1"
	from, to, ctx := imageSupervisor(t, ""), imageSupervisor(t, ""), harness.Context(t)
	box, large := from.Launch("--disk", "8MiB", "--label", "own=1"), strings.Repeat("\x01", 255<<10)
	from.Supctl("snapshot", "save", box.ID, "bad", "--label", "a b=1").WantCode(125).WantErr("labels")
	from.Supctl("snapshot", "save", box.ID, "plain").OK()
	from.Supctl("snapshot", "save", box.ID, "ready", "--label", "team=a", "--label", "draft=1", "--annotation", "note=x").OK()
	from.Supctl("snapshot", "update", "ready", "--remove-label", "draft").OK()
	from.As(harness.Bob).Supctl("snapshot", "update", "ready", "--label", "team=b").WantCode(125).WantErr("no snapshot")
	_, err := from.Client().UpdateSnapshot(ctx, "ready", &cordonv1.MetadataChange{Annotations: map[string]string{"large": large}})
	harness.Check(t, err)
	from.Restart()
	from.Supctl("snapshot", "push", "ready", reference).OK()
	to.Supctl("snapshot", "pull", reference, "ready", "--label", "team=b").OK()
	for team, s := range map[string]*harness.Supervisor{"a": from, "b": to} {
		labels := map[string]string{"team": team}
		found, err := s.Client().Snapshots(ctx, &cordonv1.ListSnapshotsRequest{Labels: labels})
		if err != nil || len(found) != 1 || !maps.Equal(found[0].GetLabels(), labels) || !maps.Equal(found[0].GetAnnotations(), map[string]string{"note": "x", "large": large}) {
			t.Errorf("team %s has %.300v: %v", team, fmt.Sprint(found), err)
		}
		s.Sh("true", "--from", "ready").OK()
	}
}

func TestVolumeCanBeMadeBeforeItsFirstUseAndFoundByLabel(t *testing.T) {
	s := harness.Start(t)
	for _, c := range []harness.Caller{s.Caller, s.As(harness.Root)} {
		c.Supctl("volume", "create", "data", "16MiB", "--label", "team=a").OK()
		c.Supctl("volume", "create", "other", "8MiB").OK()
		c.Supctl("volume", "create", "data").WantCode(125).WantErr("already")
		c.Supctl("volume", "create", "../up").WantCode(125).WantErr("name")
		c.Sh("echo kept >/data/f", "--volume", "data:/data").OK()
		c.Sh("cat /data/f", "--volume", "data:/data").WantOut("kept\n")
		found := harness.JSON[cordonv1.ListVolumesResponse](c.Supctl("volume", "ls", "--label", "team=a", "-o", "json")).GetVolumes()
		if len(found) != 1 || found[0].GetName() != "data" || found[0].GetSizeBytes() != 16<<20 || !found[0].GetFixedSize() {
			t.Errorf("found %v", found)
		}
	}
}

func TestUsageCountsTheDiskAndThePageCache(t *testing.T) {
	box := harness.Start(t).Launch("--disk", "64MiB")
	box.Sh("head -c 20M /dev/urandom >f; head -c 20M /dev/urandom >/dev/shm/f; sync f").OK()
	u := harness.JSON[cordonv1.Usage](box.Supctl("stats", "-o", "json"))
	if u.GetDiskUsedBytes()>>20 != 20 || u.GetDiskTotalBytes()>>20 < 50 || u.GetDiskTotalBytes()>>20 > 64 || u.GetPageCacheBytes() == 0 || u.GetPageCacheBytes() > u.GetMemoryBytes()-19<<20 {
		t.Errorf("got %v", u)
	}
}
