package schedule

import (
	"encoding/json"
	"errors"
	"fmt"
	"os"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/cordon/cordon/internal/model/errdefs"
)

func TestANewScheduleWaitsForItsNextSlotAndWakesNobodyBefore(t *testing.T) {
	inBed(t, func(t *testing.T, b *bed) {
		key := b.add(1, "noon", "0 12 * * *")
		if b.starts().step("2026-01-06T11:59Z").starts(); b.clock.rung != 0 {
			t.Errorf("the alarm rang %d times with nothing due", b.clock.rung)
		}
		b.step("2026-01-06T12:00Z").starts("noon").end("noon", Outcome{}).starts()
		if info := b.info(key); info.Next != at("2026-01-07T12:00Z") || info.newest().Slot != at("2026-01-06T12:00Z") {
			t.Errorf("%+v", info)
		}
	})
}

func TestMissedSlotsRunOnce(t *testing.T) {
	inBed(t, func(_ *testing.T, b *bed) {
		b.add(1, "a", "@hourly")
		b.step("2026-01-09T08:30Z").starts("a").end("a", Outcome{}).starts()
		b = b.crash("2026-01-09T08:59Z").starts()
		b = b.crash("2026-02-01T10:10Z").starts("a").end("a", Outcome{}).starts()
		b.step("2026-02-01T10:59Z").starts().step("2026-02-01T11:00Z").starts("a")
	})
}

func TestAClockSetBackRepeatsNoSlotUnlessItWasFarOut(t *testing.T) {
	inBed(t, func(_ *testing.T, b *bed) {
		b.add(1, "a", "@hourly")
		b.step("2026-01-05T13:00Z").starts("a").step("2026-01-05T11:30Z").end("a", Outcome{})
		b.step("2026-01-05T13:00Z").starts().step("2026-01-05T14:00Z").starts("a").end("a", Outcome{})
		b.step("2031-01-01T00:00Z").starts("a").end("a", Outcome{})
		b.step("2026-01-05T14:30Z").starts().step("2026-01-05T15:00Z").starts("a").end("a", Outcome{})
		b.crash("2020-01-01T00:30Z").starts().step("2020-01-01T01:00Z").starts("a")
	})
}

func TestAClockThatIsPutRightAfterABootRunsOnlyWhatWasMissed(t *testing.T) {
	inBed(t, func(_ *testing.T, b *bed) {
		b.add(1, "daily", "@daily")
		b.add(1, "hourly", "@hourly")
		b.crash("2020-01-01T00:30Z").starts().step("2026-01-05T13:30Z").starts("hourly").step("2026-01-06T00:00Z").starts("daily")
	})
}

func TestARunIsNeverOverlapped(t *testing.T) {
	inBed(t, func(t *testing.T, b *bed) {
		key := b.add(1, "a", "@hourly")
		run, _, err := b.RunNow(t.Context(), key, false)
		check(t, err)
		b.starts("a").step("2026-01-05T13:00Z").starts()
		_, _, err = b.RunNow(t.Context(), key, false)
		wantReason(t, err, errdefs.ScheduleRunning)

		b = b.crash("2026-01-05T14:30Z").starts("resumed:" + run.ID)
		_, _, err = b.RunNow(t.Context(), key, false)
		wantReason(t, err, errdefs.ScheduleRunning)
		b.step("2026-01-05T15:10Z").starts().end("a", Outcome{ExitCode: 3, Ended: at("2026-01-05T15:10Z")}).starts()
		if runs := b.info(key).Runs; len(runs) != 1 || runs[0].ExitCode != 3 || !runs[0].Slot.IsZero() {
			t.Errorf("%+v", runs)
		}
		b.step("2026-01-05T16:00Z").starts("a").step("2026-01-05T18:30Z").end("a", Outcome{}).starts()
	})
}

func TestSlotsAfterARunThatEndedInAnOutageCountAsMissed(t *testing.T) {
	for _, outcome := range []Outcome{{Ended: at("2026-01-05T13:05Z")}, {Err: errors.New("lost")}} {
		inBed(t, func(_ *testing.T, b *bed) {
			key := b.add(1, "a", "@hourly")
			id := b.step("2026-01-05T13:00Z").info(key).newest().ID
			b.crash("2026-01-05T17:30Z").starts("resumed:"+id).end("a", outcome).starts("a").end("a", Outcome{}).starts()
		})
	}
}

func TestAFailureIsRecordedAndDisturbsNothing(t *testing.T) {
	inBed(t, func(t *testing.T, b *bed) {
		bad, good := b.add(1, "bad", "@hourly"), b.add(1, "good", "@hourly")
		b.step("2026-01-05T13:00Z").starts("bad", "good")
		b.end("bad", Outcome{Err: errors.New("what" + strings.Repeat("é", 4000) + "why")}).end("good", Outcome{}).starts()
		run := b.info(bad).newest()
		if run.ExitCode != 125 || len(run.Error) > maxErrorBytes || !strings.HasSuffix(run.Error, "why") || b.info(good).newest().ExitCode != 0 {
			t.Errorf("%+v", run)
		}
		b.step("2026-01-05T14:00Z").starts("bad", "good")
	})
}

func TestEnablingMakesUpForNothing(t *testing.T) {
	inBed(t, func(t *testing.T, b *bed) {
		key := b.add(1, "a", "@hourly")
		check(t, b.SetEnabled(key, false))
		b = b.step("2026-01-05T13:00Z").starts().crash("2026-01-05T14:00Z").starts()
		_, _, err := b.RunNow(t.Context(), key, false)
		check(t, err)
		b.starts("a").end("a", Outcome{}).step("2026-01-05T16:30Z")
		check(t, b.SetEnabled(key, true))
		b.starts().step("2026-01-05T17:00Z").starts("a")
	})
}

func TestTheOperatorSwitchesSchedulesOffAndLimitsTheirNumber(t *testing.T) {
	inBed(t, func(t *testing.T, b *bed) {
		key := b.add(1, "a", "@hourly")
		b.SetLimits(Limits{Off: true})
		b.step("2026-01-05T15:30Z").starts()
		_, err := b.Add(definition(2, "a", "@daily"))
		wantReason(t, err, errdefs.PolicyConflict)
		_, _, err = b.RunNow(t.Context(), key, false)
		wantReason(t, err, errdefs.PolicyConflict)

		b.SetLimits(Limits{PerOwner: 1, Running: 1, RunningPerOwner: 1})
		b.starts("a")
		_, err = b.Add(definition(1, "b", "@daily"))
		wantReason(t, err, errdefs.QuotaExceeded)
		_, err = b.Add(definition(1, "a", "@daily"))
		wantReason(t, err, errdefs.AlreadyExists)
		b.add(2, "a", "@daily")
	})
}

func TestOwnersTakeTurnsAndWaitingRunsSurviveARestart(t *testing.T) {
	inBed(t, func(t *testing.T, b *bed) {
		b.SetLimits(Limits{PerOwner: 9, Running: 1, RunningPerOwner: 1})
		for _, name := range []string{"a1", "a2", "a3", "a4", "a5"} {
			b.add(1, name, "0 13 * * *")
		}
		b.add(2, "b1", "1 13 * * *")
		b.step("2026-01-05T13:00Z").starts("a1").step("2026-01-05T13:01Z").starts()
		b.end("a1", Outcome{}).starts("a2").end("a2", Outcome{}).starts("b1")
		check(t, b.SetEnabled(Key{1, "a3"}, false))
		b.SetLimits(Limits{PerOwner: 9, Running: 9, RunningPerOwner: 1})
		id := b.starts("a4").end("b1", Outcome{}).starts().info(Key{1, "a4"}).newest().ID
		b.crash("2026-01-05T13:05Z").starts("a5", "resumed:"+id)
	})
}

func TestRunsThatOneOwnerAsksForKeepNoOtherWaiting(t *testing.T) {
	inBed(t, func(t *testing.T, b *bed) {
		b.SetLimits(Limits{PerOwner: 9, Running: 1, RunningPerOwner: 1})
		for _, name := range []string{"a1", "a2"} {
			_, _, err := b.RunNow(t.Context(), b.add(1, name, "@yearly"), false)
			check(t, err)
		}
		b.add(2, "b1", "@hourly")
		b.starts("a1", "a2").step("2026-01-05T13:00Z").starts("b1")
	})
}

func TestASlotThatWaitedWhileTheClockWasSetBackRunsOnce(t *testing.T) {
	inBed(t, func(_ *testing.T, b *bed) {
		b.SetLimits(Limits{PerOwner: 9, Running: 1, RunningPerOwner: 1})
		b.add(1, "a", "@hourly")
		b.add(1, "b", "@hourly")
		b.step("2026-01-05T13:00Z").starts("a").step("2026-01-05T12:50Z").end("a", Outcome{}).starts("b").end("b", Outcome{})
		b.step("2026-01-05T13:00Z").starts()
	})
}

func TestTenThousandDueAtOnceStartOnlyAsFastAsOthersEnd(t *testing.T) {
	inBed(t, func(t *testing.T, b *bed) {
		b.SetLimits(Limits{Running: 16, RunningPerOwner: 4})
		// Past the store, whose syncs would be all that the test did.
		b.mu.Lock()
		for i := range 10_000 {
			d := definition(uint32(i%100), fmt.Sprint("s", i), "@daily")
			times, err := b.timetableOf(d)
			check(t, errors.Join(err, os.MkdirAll(b.store.dirOf(d.key()), 0o700)))
			b.plan(b.enter(Record{Version: version, Definition: d, Settled: b.clock.Now()}, times))
		}
		b.mu.Unlock()
		b.step("2026-01-06T00:00Z")
		for ended := range 100 {
			if len(b.started) != 16+ended {
				t.Fatalf("%d have started and %d ended", len(b.started), ended)
			}
			b.end(b.started[ended], Outcome{})
		}
		for uid := range uint32(100) {
			if !slices.ContainsFunc(b.List(&uid), func(i Info) bool { return len(i.Runs) > 0 }) {
				t.Errorf("uid %d has had no turn", uid)
			}
		}
	})
}

func TestRunNowWaitsAndOnlyTheLatestRunsAreKept(t *testing.T) {
	inBed(t, func(t *testing.T, b *bed) {
		key := b.add(1, "a", "@yearly")
		for i := 1; i <= KeptRuns+2; i++ {
			go func() {
				if run, report, err := b.RunNow(t.Context(), key, true); err != nil || run.ExitCode != i || string(report) != fmt.Sprint(i) {
					t.Errorf("%+v, %s, %v", run, report, err)
				}
			}()
			b.end("a", Outcome{ExitCode: i, Report: json.RawMessage(fmt.Sprint(i))})
		}
		_, _, err := b.GetRun(t.Context(), key, 2, false)
		wantReason(t, err, errdefs.ScheduleNotFound)
		if _, report, err := b.GetRun(t.Context(), key, 3, true); err != nil || string(report) != "3" {
			t.Errorf("%s, %v", report, err)
		}
		if files, _ := os.ReadDir(b.store.dirOf(key)); len(files) != KeptRuns+1 {
			t.Errorf("on disk: %v", files)
		}
	})
}

func TestRemovalEndsTheRunAndLeavesOtherOwnersAlone(t *testing.T) {
	inBed(t, func(t *testing.T, b *bed) {
		b.SetLimits(Limits{PerOwner: 9, Running: 9, RunningPerOwner: 1})
		b.add(1, "a", "@hourly")
		b.add(1, "b", "@hourly")
		b.add(2, "a", "@daily")
		b.step("2026-01-05T13:00Z").starts("a")
		if names, err := b.Purge(t.Context(), 1); err != nil || !slices.Equal(names, []string{"a", "b"}) {
			t.Fatalf("%v, %v", names, err)
		}
		wantReason(t, b.starts().Remove(Key{1, "a"}), errdefs.ScheduleNotFound)
		if left := b.crash("2026-01-05T15:00Z").starts().List(nil); len(left) != 1 || left[0].Owner.UID != 2 {
			t.Errorf("%+v", left)
		}
	})
}

func TestTheSystemClockRingsAtItsAlarm(t *testing.T) {
	clock, err := NewSystemClock()
	check(t, err)
	defer clock.Close()
	for _, ahead := range []time.Duration{20 * time.Millisecond, -time.Hour} {
		alarm := clock.Now().Add(ahead)
		clock.SetAlarm(alarm)
		select {
		case <-clock.Rings():
			if now := clock.Now(); now.Before(alarm) {
				t.Errorf("it rang at %v, before %v", now, alarm)
			}
		case <-time.After(time.Minute):
			t.Fatalf("an alarm %v ahead did not ring", ahead)
		}
	}
}
