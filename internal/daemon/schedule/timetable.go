package schedule

import (
	"errors"
	"fmt"
	"path"
	"strings"
	"sync"
	"time"
	_ "time/tzdata" // for hosts that have no zone files

	cron "github.com/netresearch/go-cron"

	"github.com/cordon/cordon/internal/model/errdefs"
)

const (
	maxCronBytes = 256
	maxZoneBytes = 64
	// searchYears spans the longest wait for a 29 February.
	searchYears = 9
	everyHour   = 1<<24 - 1
)

// timetable is a cron expression in a time zone.
type timetable struct {
	// readings matches local wall-clock times, written as if they were UTC.
	// The library thus
	// never meets a change of offset, and what happens at one is decided in next.
	readings *cron.SpecSchedule
	zone     *time.Location
}

// zones shares each zone's table among its schedules.
type zones struct{ byName sync.Map }

func (z *zones) load(name string) (*time.Location, bool) {
	if zone, ok := z.byName.Load(name); ok {
		return zone.(*time.Location), true
	}
	// LoadLocation uses the name as a path. Names in lower case, and Local, are not zones.
	if name == "" || len(name) > maxZoneBytes || name[0] < 'A' || name[0] > 'Z' || name == "Local" || path.Clean(name) != name {
		return nil, false
	}
	zone, err := time.LoadLocation(name)
	if err == nil {
		z.byName.Store(name, zone)
	}
	return zone, err == nil
}

func (z *zones) timetable(expression, zoneName string) (t timetable, _ error) {
	var problems errdefs.Problems
	var err error
	if t.readings, err = parseCron(expression); err != nil {
		problems.Addf("cron", "%.80q: %w", expression, err)
	}
	var known bool
	if t.zone, known = z.load(zoneName); !known {
		problems.Addf("time_zone", "%.80q is not a time zone; give a name such as Europe/Berlin or UTC", zoneName)
	}
	return t, problems.Err()
}

func parseCron(expression string) (*cron.SpecSchedule, error) {
	const form = `want five fields (minute, hour, day of the month, month, day of the week), as in "0 3 * * *"`
	fields := strings.Fields(expression)
	switch {
	case len(expression) > maxCronBytes:
		return nil, fmt.Errorf("%d bytes; at most %d", len(expression), maxCronBytes)
	case strings.Contains(expression, "="):
		return nil, fmt.Errorf("the time zone is given separately; %s", form)
	case len(fields) != 5 && (len(fields) != 1 || fields[0][0] != '@'):
		return nil, fmt.Errorf("%s, not %d", form, len(fields))
	}
	parser := cron.MustNewParser(cron.Minute | cron.Hour | cron.Dom | cron.Month | cron.Dow | cron.DowOrDom | cron.Descriptor)
	parsed, err := parser.WithMaxSearchYears(searchYears).Parse(strings.Join(fields, " "))
	if err != nil && strings.Contains(err.Error(), "option") {
		// The library names a switch of its own, which no caller can set.
		return nil, errors.New("the forms L, W, H and # are not supported; a field takes *, numbers, names, lists, ranges and steps")
	} else if err != nil {
		return nil, err
	}
	readings, ok := parsed.(*cron.SpecSchedule)
	if !ok {
		return nil, fmt.Errorf("it names no times; %s", form)
	}
	readings.Location = time.UTC
	// An empty list such as "," parses, and the search for it would take long.
	if min(readings.Minute, readings.Hour) == 0 || readings.Next(time.Unix(0, 0)).IsZero() {
		return nil, fmt.Errorf("there is no such time; %s", form)
	}
	return readings, nil
}

// next returns the first slot after an instant.
//
// An expression that names every hour goes by what the clock shows, so it keeps
// its rhythm when the clocks change. Any other runs once for each time that it
// names: at the jump if that time is skipped, and the first time if it is repeated.
func (t timetable) next(after time.Time) time.Time {
	hourly := t.readings.Hour&everyHour == everyHour
	reading := t.readingAt(after)
	if began, _ := after.In(t.zone).ZoneBounds(); !hourly && !began.IsZero() {
		reading = later(reading, t.readingAt(began.Add(-time.Second)))
	}
	// Each turn looks at one period in which the offset stays the same.
	for from := after; ; {
		match := t.readings.Next(reading)
		if match.IsZero() {
			return match
		}
		slot, until := match.Add(from.Sub(t.readingAt(from))), t.periodEnd(from)
		if until.IsZero() || slot.Before(until) {
			return later(slot, from).UTC()
		}
		if from = until; hourly {
			reading = t.readingAt(from).Add(-time.Second)
		}
	}
}

func (t timetable) readingAt(instant time.Time) time.Time {
	_, offset := instant.In(t.zone).Zone()
	return instant.Add(time.Duration(offset) * time.Second).UTC()
}

// periodEnd returns when the offset may next change, or zero if it never does.
func (t timetable) periodEnd(from time.Time) time.Time {
	_, end := from.In(t.zone).ZoneBounds()
	// Where a rule stands in for a zone's table, package time ends leap years a day early.
	if !end.IsZero() && !end.After(from) {
		return end.Add(24 * time.Hour)
	}
	return end
}

func later(a, b time.Time) time.Time {
	if a.After(b) {
		return a
	}
	return b
}
