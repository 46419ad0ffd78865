package lifetime

import (
	"context"
	"testing"
	"testing/synctest"
	"time"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/spec"
	"github.com/cordon/cordon/internal/sandbox/lifeline"
)

func watch(t *testing.T, l spec.Lifetime) (w *Watch, after func(time.Duration, events.Reason)) {
	ends := make(chan events.Reason, 8)
	w = &Watch{Lifetime: l, End: func(reason events.Reason, _ string) { ends <- reason }, SaveIdleSince: func(time.Time) {}}
	t.Cleanup(w.Stop)
	return w, func(wait time.Duration, want events.Reason) {
		t.Helper()
		time.Sleep(wait)
		synctest.Wait()
		var got events.Reason
		if len(ends) > 0 {
			got = <-ends
		}
		if got != want {
			t.Errorf("it has ended for %q, want %q", got, want)
		}
	}
}

func TestIdleTimeoutCountsFromTheEndOfTheLastCommand(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, after := watch(t, spec.Lifetime{IdleTimeout: time.Minute})
		w.Start(time.Now(), time.Time{})
		done := w.MarkBusy()
		after(time.Hour, "")
		done()
		after(59*time.Second, "")
		after(time.Second, events.Idle)
	})
}

func TestAgeAndIdlenessGoOnAcrossARestart(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		w, after := watch(t, spec.Lifetime{MaxAge: time.Hour, IdleTimeout: time.Minute})
		w.Start(time.Now().Add(-59*time.Minute), time.Now().Add(-50*time.Second))
		after(10*time.Second, events.Idle)
		after(50*time.Second, events.MaxAge)
	})
}

func TestAdoptedSandboxEndsUnlessItsClientReturnsInTime(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		absent, afterAbsent := watch(t, spec.Lifetime{EndsWithClient: true})
		back, afterBack := watch(t, spec.Lifetime{EndsWithClient: true})
		absent.AwaitClient(lifeline.NewSet(t.Context(), nil), time.Minute)
		back.AwaitClient(lifeline.NewSet(t.Context(), nil), time.Minute)
		client, hangUp := context.WithCancel(t.Context())
		back.Retie(client)
		afterAbsent(time.Minute, events.ClientGone)
		afterBack(0, "")
		hangUp()
		afterBack(0, events.ClientGone)
	})
}
