package schedule

import (
	"slices"
	"strings"
	"testing"
	"time"
)

func at(text string) time.Time {
	t, err := time.Parse("2006-01-02T15:04Z07:00", text)
	if err != nil {
		panic(err)
	}
	return t.UTC()
}

func TestSlotsFollowTheZoneThroughDaylightSaving(t *testing.T) {
	for _, c := range []struct{ what, cron, zone, after, slots string }{
		{"a slot is after the instant, never at it", "0 3 * * *", "UTC", "2026-01-01T03:00Z", "2026-01-02T03:00Z"},
		{"a skipped time runs at the jump", "30 2 * * *", "Europe/Berlin", "2026-03-28T00:00Z", "2026-03-28T02:30+01:00 2026-03-29T03:00+02:00 2026-03-30T02:30+02:00"},
		{"several skipped times run once", "0,30 2,3 * * *", "Europe/Berlin", "2026-03-29T00:00Z", "2026-03-29T03:00+02:00 2026-03-29T03:30+02:00"},
		{"a repeated time runs once", "30 2 * * *", "Europe/Berlin", "2026-10-24T12:00Z", "2026-10-25T02:30+02:00 2026-10-26T02:30+01:00"},
		{"nor does it run if added in between", "30 2 * * *", "Europe/Berlin", "2026-10-25T02:10+01:00", "2026-10-26T02:30+01:00"},
		{"hourly in spring", "30 * * * *", "Europe/Berlin", "2026-03-29T00:00Z", "2026-03-29T01:30+01:00 2026-03-29T03:30+02:00"},
		{"hourly in autumn", "30 * * * *", "Europe/Berlin", "2026-10-25T00:00Z", "2026-10-25T02:30+02:00 2026-10-25T02:30+01:00 2026-10-25T03:30+01:00"},
		{"midnight is skipped", "@daily", "America/Santiago", "2024-09-07T12:00Z", "2024-09-08T01:00-03:00 2024-09-09T00:00-03:00"},
		{"half an hour is skipped", "15 2 * * *", "Australia/Lord_Howe", "2026-10-03T12:00Z", "2026-10-04T02:30+11:00 2026-10-05T02:15+11:00"},
		{"a day is skipped", "0 12 * * *", "Pacific/Apia", "2011-12-29T13:00-10:00", "2011-12-31T00:00+14:00 2011-12-31T12:00+14:00"},
		{"the end of a leap year", "0 12 * * *", "Europe/Berlin", "2040-12-30T13:00Z", "2040-12-31T12:00+01:00 2041-01-01T12:00+01:00"},
		{"eight years without a leap day", "0 0 29 2 *", "Europe/Berlin", "2096-03-01T00:00Z", "2104-02-29T00:00+01:00"},
		{"either day field counts", "0 0 13 * FRI", "UTC", "2026-01-08T00:00Z", "2026-01-09T00:00Z 2026-01-13T00:00Z 2026-01-16T00:00Z"},
		{"also if one has a step", "0 0 */10 * FRI", "UTC", "2026-01-08T00:00Z", "2026-01-09T00:00Z 2026-01-11T00:00Z"},
		{"7 is Sunday", " 0  0\t* * 7\r\n", "UTC", "2026-01-01T00:00Z", "2026-01-04T00:00Z"},
	} {
		times, err := new(zones).timetable(c.cron, c.zone)
		check(t, err)
		slot := at(c.after)
		for want := range strings.FieldsSeq(c.slots) {
			if slot = times.next(slot); !slot.Equal(at(want)) {
				t.Errorf("%s: got %v, want %s", c.what, slot.In(times.zone), want)
			}
		}
	}
}

// The model watches a wall clock for a year, and knows nothing of periods or offsets.
func TestSlotsAreThoseThatSomebodyWatchingTheClockWouldPick(t *testing.T) {
	const step = 15 * time.Minute
	from, to := at("2040-01-10T00:00Z"), at("2041-01-10T00:00Z")
	for _, zone := range []string{"America/New_York", "Europe/Dublin", "America/Havana", "Australia/Lord_Howe", "Asia/Kathmandu", "Africa/Casablanca"} {
		for cron, matches := range map[string]func(time.Time) bool{
			"15 * * * *":     func(r time.Time) bool { return r.Minute() == 15 },
			"*/30 0-2 * * *": func(r time.Time) bool { return r.Minute()%30 == 0 && r.Hour() <= 2 },
			"45 1 * * sun":   func(r time.Time) bool { return r.Minute() == 45 && r.Hour() == 1 && r.Weekday() == time.Sunday },
		} {
			times, err := new(zones).timetable(cron, zone)
			check(t, err)
			var got, want []time.Time
			highest := times.readingAt(from)
			for now := from.Add(step); now.Before(to); now = now.Add(step) {
				reading, due := times.readingAt(now), false
				for highest.Before(reading) {
					highest = highest.Add(step)
					due = due || matches(highest)
				}
				if cron == "15 * * * *" {
					due = matches(reading)
				}
				if due {
					want = append(want, now)
				}
			}
			for slot := times.next(from); slot.Before(to); slot = times.next(slot) {
				got = append(got, slot)
			}
			if len(want) < 52 || !slices.EqualFunc(got, want, time.Time.Equal) {
				t.Errorf("%q in %s: the %d slots are not the model's %d", cron, zone, len(got), len(want))
			}
		}
	}
}

func TestBadExpressionsAndZonesAreRefusedAndQuoted(t *testing.T) {
	for _, cron := range []string{
		"", "0 3 * *", "0 0 3 * * *", "60 * * * *", "* 24 * * *", "*/0 * * * *", "0 0 30 2 *", "0 0 * * noday", ", * * * *", "0 0 , * *",
		"@every 1m", "@reboot", "@triggered", "TZ=UTC 0 3 * * *", "TZ=UTC", "H * * * *", "0 0 L * *", "0 0 15W * *", "0 0 * * 5#2", "0 0 * * 5L",
	} {
		if _, err := new(zones).timetable(cron, "UTC"); err == nil || !strings.Contains(err.Error(), `cron: "`+cron+`"`) || strings.Contains(err.Error(), "option") {
			t.Errorf("%q: %v", cron, err)
		}
	}
	if _, err := new(zones).timetable(strings.Repeat("1,", 200)+"1 * * * *", "UTC"); err == nil {
		t.Error("an expression of 400 bytes is accepted")
	}
	for _, zone := range []string{"", "Mars/Olympus", "Local", "localtime", "Europe", "Europe//Berlin", "/etc/localtime", "Etc/../UTC", "+02:00"} {
		if _, err := new(zones).timetable("@daily", zone); err == nil || !strings.Contains(err.Error(), `time_zone: "`+zone+`"`) {
			t.Errorf("%q: %v", zone, err)
		}
	}
}

func FuzzAnAcceptedExpressionAlwaysHasALaterSlot(f *testing.F) {
	for _, cron := range []string{"0 3 * * *", "*/7 22-2 29 feb 1-5", "@weekly", "? ? 31 * ?"} {
		f.Add(cron, uint32(1774746000))
	}
	var known zones
	f.Fuzz(func(t *testing.T, cron string, seconds uint32) {
		if times, err := known.timetable(cron, "Europe/Berlin"); err == nil {
			if after := time.Unix(int64(seconds), 0); !times.next(after).After(after) {
				t.Errorf("%q after %v: %v", cron, after, times.next(after))
			}
		}
	})
}
