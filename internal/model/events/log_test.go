package events

import (
	"fmt"
	"strings"
	"testing"
	"testing/synctest"
	"time"
)

func newTestLog() *Log { return NewLog(time.Now, &Signal{}) }

func all(l *Log) []Event {
	events, _ := l.Since(0)
	return events
}

func total(events []Event) (n uint64) {
	for _, e := range events {
		n += e.Count
	}
	return n
}

func TestTimeAndSequenceRiseEvenIfTheClockStepsBack(t *testing.T) {
	now := time.Unix(1_000_000, 0)
	l := NewLog(func() time.Time { return now }, &Signal{})
	for _, step := range []time.Duration{0, 0, -time.Hour, time.Minute, 2 * time.Hour} {
		now = now.Add(step)
		l.Record(Event{Type: PolicyChanged})
	}
	events := all(l)
	for i := 1; i < len(events); i++ {
		if events[i].Sequence != events[i-1].Sequence+1 || !events[i].Time.After(events[i-1].Time) {
			t.Errorf("event %d is %d at %v, after %d at %v", i, events[i].Sequence, events[i].Time, events[i-1].Sequence, events[i-1].Time)
		}
	}
	if len(events) != 5 || !events[4].Time.Equal(now) {
		t.Errorf("once the clock has caught up, events should carry its time: %+v", events)
	}
}

func TestAWatcherIsToldExactlyWhatItMissed(t *testing.T) {
	l := newTestLog()
	for range Capacity + 50 {
		l.Record(Event{Type: CommandStarted})
	}
	events, _ := l.Since(20)
	if gap := events[0]; gap.Type != Gap || gap.Count != 30 || gap.Sequence != 50 || !gap.Time.Before(events[1].Time) {
		t.Fatalf("gap = %+v, want 30 events up to sequence 50", gap)
	}
	for i, e := range events[1:] {
		if e.Sequence != uint64(51+i) {
			t.Fatalf("event %d has sequence %d", i, e.Sequence)
		}
	}
	if events, _ := l.Since(50); len(events) != Capacity || events[0].Type == Gap {
		t.Errorf("a cursor at the oldest kept event got %d events, first %v", len(events), events[0].Type)
	}
	if events, _ := l.Since(1 << 60); len(events) != 0 {
		t.Errorf("a cursor past the end got %d events", len(events))
	}
}

func TestRepeatsAreFoldedIntoACountAtTheEndOfTheWindow(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newTestLog()
		for range 5000 {
			l.Record(Event{Type: Refused, Host: "b.test", Reason: NotAllowed})
		}
		if events := all(l); len(events) != 1 || events[0].Count != 1 {
			t.Fatalf("the first refusal should be reported at once, alone: %+v", events)
		}
		<-l.Changed()
		if events := all(l); len(events) != 2 || events[1].Count != 4999 || events[1].Host != "b.test" {
			t.Fatalf("the repeats should follow as one event: %+v", events)
		}
	})
}

func TestAFloodOfDifferentHostsIsCountedWithoutFillingTheLog(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		l := newTestLog()
		for i := range 10000 {
			l.Record(Event{Type: Refused, Host: fmt.Sprintf("%d.test", i), Reason: NotAllowed})
		}
		l.Flush()
		if events := all(l); len(events) != maxDistinct+1 || total(events) != 10000 {
			t.Errorf("%d events stand for %d refusals, want %d for 10000", len(events), total(events), maxDistinct+1)
		}
		if denials := l.Denials(nil); len(denials) != MaxTallies || denials[MaxTallies-1].Host != "9999.test" {
			t.Errorf("want the %d newest denials, got %d", MaxTallies, len(denials))
		}
	})
}

func TestFoldedRepeatsComeBeforeTheLastEvent(t *testing.T) {
	l := newTestLog()
	l.Record(Event{Type: Connected, Host: "a.test"})
	l.Record(Event{Type: Connected, Host: "a.test"})
	l.Record(Event{Type: Ended})
	l.Record(Event{Type: Connected, Host: "late.test"})
	if events, closed := l.Since(0); !closed || len(events) != 3 || events[2].Type != Ended {
		t.Errorf("closed = %v, events = %+v", closed, events)
	}
}

func TestDenialsSinceAMarkCountOnlyWhatFollowed(t *testing.T) {
	l := newTestLog()
	refuse := func(host string, count uint64) { l.Record(Event{Type: Refused, Host: host, Count: count}) }
	refuse("old.test", 3)
	refuse("both.test", 2)
	mark := l.Mark()
	refuse("new.test", 1)
	refuse("both.test", 5)
	var got []string
	for _, e := range l.Denials(mark) {
		got = append(got, fmt.Sprint(e.Host, "=", e.Count))
	}
	if want := "both.test=5 new.test=1"; strings.Join(got, " ") != want {
		t.Errorf("got %v, want %s", got, want)
	}
	if n := total(l.Denials(nil)); n != 11 {
		t.Errorf("since launch: %d refusals, want 11", n)
	}
}

func TestAWorkloadsTextCannotDriveATerminalOrForgeALine(t *testing.T) {
	l := newTestLog()
	l.Record(Event{Type: Refused, Host: "a\x1b[2J\n\u202e\xff.test", Message: strings.Repeat("x", 5000)})
	e := all(l)[0]
	if want := `a\x1b[2J\n\u202e\ufffd.test`; e.Host != want {
		t.Errorf("host = %s, want %s", e.Host, want)
	}
	if len(e.Message) > maxText+3 {
		t.Errorf("a message of %d bytes was kept", len(e.Message))
	}
}
