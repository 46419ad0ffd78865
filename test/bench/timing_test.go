package main

import (
	"errors"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func TestTableShowsEachContendersOwnMedianTailAndRatio(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		// After the warm-up, its calls take 100 steps, then 99, and so on down to 1.
		countdown := func(name string, step time.Duration) contender {
			left := 100 + warmUpRounds
			return contender{name: name, run: func() error {
				time.Sleep(time.Duration(left) * step)
				left--
				return nil
			}}
		}
		contenders := []contender{countdown("fast", time.Millisecond), countdown("slow", 3*time.Millisecond)}
		times, err := interleave(t.Context(), contenders, 100, time.Second)
		var table strings.Builder
		if err := errors.Join(err, tabulate(&table, times)); err != nil {
			t.Fatal(err)
		}
		const want = "fast 50.00 ms 99.00 ms 1 slow 150.00 ms 297.00 ms 3"
		if got := strings.Join(strings.Fields(table.String()), " "); !strings.HasSuffix(got, want) {
			t.Errorf("got %q, want it to end with %q", got, want)
		}
	})
}

func TestFailedRunIsAnErrorAndNotATime(t *testing.T) {
	broken := errors.New("broken")
	if _, err := interleave(t.Context(), []contender{{name: "a", run: func() error { return broken }}}, 1, 0); !errors.Is(err, broken) {
		t.Errorf("got %v", err)
	}
}
