package quota

import (
	"context"
	"errors"
	"slices"
	"testing"
	"testing/synctest"
	"time"
)

func mustWait(t *testing.T, q *Queue, request Request) *Slot {
	t.Helper()
	slot, err := q.Wait(t.Context(), request)
	if err != nil {
		t.Fatal(err)
	}
	return slot
}

func TestQueueAdmitsInOrderAndForgetsWhoeverLeft(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var q Queue
		first := mustWait(t, &q, Request{Limit: 1})
		leaving, leave := context.WithCancel(t.Context())
		var order []int
		for i, ctx := range []context.Context{t.Context(), leaving, t.Context(), t.Context()} {
			go func() {
				if slot, err := q.Wait(ctx, Request{Limit: 1}); err == nil {
					order = append(order, i)
					slot.Release()
				}
			}()
			synctest.Wait()
		}
		mustWait(t, &q, Request{UID: 1, Limit: 1}).Release()
		mustWait(t, &q, Request{Kind: 1, Limit: 1}).Release()
		leave()
		if synctest.Wait(); len(order) > 0 {
			t.Fatalf("%v got past the limit", order)
		}
		first.Release()
		if synctest.Wait(); !slices.Equal(order, []int{0, 2, 3}) || len(q.byUID) > 0 {
			t.Fatalf("the order was %v, and %d lines are left", order, len(q.byUID))
		}
	})
}

func TestQueueGivesUpOnlyBehindCallsThatAllWaitForTheirClients(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var q Queue
		request := Request{Limit: 2, Patience: time.Minute}
		stuck, working := mustWait(t, &q, request), mustWait(t, &q, request)
		stuck.Blocked()
		time.AfterFunc(time.Hour+time.Second, func() { working.Blocked() })
		began := time.Now()
		_, err := q.Wait(t.Context(), request)
		if waited := time.Since(began); !errors.Is(err, ErrStalled) || waited != time.Hour+time.Second+time.Minute {
			t.Fatalf("after %v: %v", waited, err)
		}
	})
}
