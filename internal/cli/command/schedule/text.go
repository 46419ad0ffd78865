package schedule

import (
	"errors"
	"fmt"
	"io"
	"maps"
	"slices"
	"strings"
	"time"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/explain"
	"github.com/cordon/cordon/internal/cli/output"
	"github.com/cordon/cordon/internal/cli/session"
	"github.com/cordon/cordon/internal/cli/specfile"
)

func scheduleTable(schedules []*cordonv1.Schedule, namesOnly bool) *output.Table {
	var t output.Table
	if !namesOnly {
		t.Row("NAME", "OWNER", "CRON", "ZONE", "NEXT", "LAST", "OUTCOME")
	}
	for _, s := range schedules {
		switch runs := s.GetRuns(); {
		case namesOnly:
			t.Row(s.GetName())
		case len(runs) == 0:
			t.Row(s.GetName(), s.GetOwnerUid(), s.GetCron(), s.GetTimeZone(), nextSlot(s), "", "")
		default:
			last := runs[len(runs)-1]
			t.Row(s.GetName(), s.GetOwnerUid(), s.GetCron(), s.GetTimeZone(), nextSlot(s), output.Age(last.GetStartTime())+" ago", runOutcome(last))
		}
	}
	return &t
}

func nextSlot(s *cordonv1.Schedule) string {
	if !s.GetEnabled() {
		return "disabled"
	}
	if s.GetNextTime() == nil {
		return ""
	}
	return inZone(s.GetNextTime().AsTime(), s.GetTimeZone())
}

func runOutcome(run *cordonv1.ScheduleRun) string {
	if run.GetError() == "" && run.GetExitCode() != 0 {
		return fmt.Sprintf("failed with %d", run.GetExitCode())
	}
	return output.EnumName(run.GetState())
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
	heading := fmt.Sprintf("run %d, started %s, ", run.GetNumber(), output.LocalTime(run.GetStartTime()))
	if run.GetEndTime() == nil {
		return heading + "is under way; --wait shows its output when it has ended"
	}
	return heading + runOutcome(run) + " after " + runLength(run)
}

func writeSchedule(w io.Writer, s *cordonv1.Schedule) error {
	spec, command := s.GetJob().GetSpec(), s.GetJob().GetCommand()
	var argv, files []string
	for _, arg := range command.GetArgv() {
		argv = append(argv, output.ShellQuote(string(arg)))
	}
	for name, file := range s.GetJob().GetEnvFromFiles() {
		files = append(files, name+" from "+file)
	}
	slices.Sort(files)

	var fields, runs output.Table
	fields.Field("Name:", s.GetName())
	fields.Field("Owner:", fmt.Sprint("uid ", s.GetOwnerUid()))
	fields.Field("When:", s.GetCron()+" in "+s.GetTimeZone())
	fields.Field("Next:", nextSlot(s))
	fields.Field("Command:", strings.Join(argv, " "))
	if timeout := command.GetTimeout(); timeout != nil {
		fields.Field("Timeout:", timeout.AsDuration().String())
	}
	fields.Field("Workspace:", spec.GetWorkspace().GetSource())
	fields.Field("Allow:", spec.GetNetwork().GetAllow()...)
	fields.Field("Routes:", output.Routes(spec.GetRoutes())...)
	fields.Field("Secrets:", output.Secrets(spec.GetSecrets(), nil)...)
	fields.Field("Variables:", append(slices.Sorted(maps.Keys(spec.GetEnv())), files...)...)
	if err := fields.Print(w); err != nil || len(s.GetRuns()) == 0 {
		return err
	}
	runs.Row("RUN", "BY", "STARTED", "TOOK", "OUTCOME", "ERROR")
	for _, run := range s.GetRuns() {
		runs.Row(run.GetNumber(), output.Choose(run.GetSlotTime() == nil, "request", "clock"), output.LocalTime(run.GetStartTime()), runLength(run), runOutcome(run), run.GetError())
	}
	_, err := io.WriteString(w, "\n")
	return errors.Join(err, runs.Print(w))
}

// showRun replays a run's output, and explains its end as supctl run would have.
func showRun(sess *session.Session, run *cordonv1.ScheduleRun, asJSON bool) error {
	if asJSON {
		return output.WriteJSON(sess.Stdout, run)
	}
	report := run.GetReport()
	if err := errors.Join(replay(sess, "stdout", report.GetStdout(), sess.Stdout), replay(sess, "stderr", report.GetStderr(), sess.Stderr)); err != nil {
		return err
	}
	sess.SayAll(report.GetNotices())
	sess.SayAll(explain.End(report.GetResult(), nil))
	sess.SayAll(explain.Denials(report.GetCounters().GetDenials(), explain.Remedies{Ended: true, Unlisted: "`supctl schedule logs -o json`"}))
	if run.GetError() != "" {
		sess.Sayf("%s", run.GetError())
	} else if report == nil && run.GetEndTime() != nil {
		sess.Sayf("the run's report is lost; the supervisor's log says why")
	}
	return nil
}

func replay(sess *session.Session, stream string, tail *cordonv1.Output, to io.Writer) error {
	if tail.GetDropped() > 0 {
		sess.Sayf("only the last %s of %s is kept", specfile.FormatSize(uint64(len(tail.GetData()))), stream)
	}
	_, err := to.Write(tail.GetData())
	return err
}
