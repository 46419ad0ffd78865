package eventstore

import (
	"fmt"
	"slices"
	"testing"
	"time"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/process/keeper"
)

func TestKeptLogGoesOnWithItsSequencesTalliesAndMarks(t *testing.T) {
	dir := t.TempDir()
	open := func() (*events.Log, *keeper.Keeper) {
		k, err := keeper.Open(dir, keeper.Options{})
		if err != nil {
			t.Fatal(err)
		}
		log := events.NewLog(time.Now, new(events.Signal))
		if err := Restore(log, k.Bucket("log")); err != nil {
			t.Fatal(err)
		}
		return log, k
	}
	refusal := func(n int) events.Event { return events.Event{Type: events.Refused, Host: fmt.Sprint(n, ".test")} }
	first, k := open()
	for n := range events.Capacity + 10 {
		first.Record(refusal(n))
		first.Flush()
	}
	mark, denials := first.Mark(), first.Denials(nil)
	before, _ := first.Since(0)
	k.Leave()

	next, k := open()
	defer k.Close()
	same := func(a, b events.Event) bool {
		return a.Type == b.Type && a.Sequence == b.Sequence && a.Host == b.Host && a.Count == b.Count && a.Time.Equal(b.Time)
	}
	if after, _ := next.Since(0); !slices.EqualFunc(after, before, same) || !slices.EqualFunc(next.Denials(nil), denials, same) {
		t.Fatalf("%d events and %d denials came back as %d and %d, or changed", len(before), len(denials), len(after), len(next.Denials(nil)))
	}
	next.Record(refusal(events.Capacity))
	if news, _ := next.Since(events.Capacity + 10); len(news) != 1 || news[0].Sequence != events.Capacity+11 {
		t.Errorf("the new events are %v", news)
	}
	if since := next.Denials(mark); len(since) != 1 || since[0].Count != 1 {
		t.Errorf("since the mark: %v", since)
	}
}
