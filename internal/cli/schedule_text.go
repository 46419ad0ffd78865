package cli

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/specfile"
)

func scheduleTable(schedules []*cordonv1.Schedule, namesOnly bool) *table {
	var t table
	if !namesOnly {
		t.row("NAME", "OWNER", "CRON", "ZONE", "NEXT", "LAST", "OUTCOME")
	}
	for _, s := range schedules {
		switch runs := s.GetRuns(); {
		case namesOnly:
			t.row(s.GetName())
		case len(runs) == 0:
			t.row(s.GetName(), s.GetOwnerUid(), s.GetCron(), s.GetTimeZone(), nextSlot(s), "", "")
		default:
			last := runs[len(runs)-1]
			t.row(s.GetName(), s.GetOwnerUid(), s.GetCron(), s.GetTimeZone(), nextSlot(s), age(last.GetStartTime())+" ago", runOutcome(last))
		}
	}
	return &t
}

func nextSlot(s *cordonv1.Schedule) string {
	if !s.GetEnabled() {
		return "disabled"
	}
	return localTime(s.GetNextTime())
}

func runOutcome(run *cordonv1.ScheduleRun) string {
	if run.GetError() == "" && run.GetExitCode() != 0 {
		return fmt.Sprintf("failed with %d", run.GetExitCode())
	}
	return enumName(run.GetState())
}

func runLength(run *cordonv1.ScheduleRun) string {
	if run.GetEndTime() == nil {
		return ""
	}
	length := run.GetEndTime().AsTime().Sub(run.GetStartTime().AsTime())
	if length >= time.Minute {
		return length.Round(time.Second).String()
	}
	return length.Round(time.Millisecond).String()
}

func runHeading(run *cordonv1.ScheduleRun) string {
	heading := fmt.Sprintf("run %d, started %s, ", run.GetNumber(), localTime(run.GetStartTime()))
	if run.GetEndTime() == nil {
		return heading + "is under way; --wait shows its output when it has ended"
	}
	return heading + runOutcome(run) + " after " + runLength(run)
}

func writeSchedule(w io.Writer, s *cordonv1.Schedule) error {
	spec, command := s.GetJob().GetSpec(), s.GetJob().GetCommand()
	var argv, files []string
	for _, arg := range command.GetArgv() {
		argv = append(argv, shellQuote(string(arg)))
	}
	for name, file := range s.GetJob().GetEnvFromFiles() {
		files = append(files, name+" from "+file)
	}
	slices.Sort(files)

	var fields, runs table
	fields.field("Name:", s.GetName())
	fields.field("Owner:", fmt.Sprint("uid ", s.GetOwnerUid()))
	fields.field("When:", s.GetCron()+" in "+s.GetTimeZone())
	fields.field("Next:", nextSlot(s))
	fields.field("Command:", strings.Join(argv, " "))
	if timeout := command.GetTimeout(); timeout != nil {
		fields.field("Timeout:", timeout.AsDuration().String())
	}
	fields.field("Workspace:", spec.GetWorkspace().GetSource())
	fields.field("Allow:", spec.GetNetwork().GetAllow()...)
	fields.field("Routes:", describeRoutes(spec.GetRoutes())...)
	fields.field("Variables:", append(slices.Sorted(maps.Keys(spec.GetEnv())), files...)...)
	if err := fields.writeTo(w); err != nil || len(s.GetRuns()) == 0 {
		return err
	}
	runs.row("RUN", "BY", "STARTED", "TOOK", "OUTCOME", "ERROR")
	for _, run := range s.GetRuns() {
		runs.row(run.GetNumber(), choose(run.GetSlotTime() == nil, "request", "clock"), localTime(run.GetStartTime()), runLength(run), runOutcome(run), run.GetError())
	}
	_, err := io.WriteString(w, "\n")
	return errors.Join(err, runs.writeTo(w))
}

// showRun replays a run's output, and explains its end as supctl run would have.
func (a *app) showRun(run *cordonv1.ScheduleRun, asJSON bool) error {
	if asJSON {
		return writeJSON(a.stdout, run)
	}
	report := run.GetReport()
	if err := errors.Join(a.replay("stdout", report.GetStdout(), a.stdout), a.replay("stderr", report.GetStderr(), a.stderr)); err != nil {
		return err
	}
	a.sayAll(report.GetNotices())
	a.sayAll(explainEnd(report.GetResult(), nil))
	a.sayAll(explainDenials(report.GetCounters().GetDenials(), remedies{ended: true, unlisted: "`supctl schedule logs -o json`"}))
	if run.GetError() != "" {
		a.sayf("%s", run.GetError())
	} else if report == nil && run.GetEndTime() != nil {
		a.sayf("the run's report is lost; the supervisor's log says why")
	}
	return nil
}

func (a *app) replay(stream string, tail *cordonv1.Output, to io.Writer) error {
	if tail.GetDropped() > 0 {
		a.sayf("only the last %s of %s is kept", specfile.FormatSize(uint64(len(tail.GetData()))), stream)
	}
	_, err := to.Write(tail.GetData())
	return err
}
