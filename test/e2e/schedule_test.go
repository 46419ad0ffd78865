package e2e

import (
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"regexp"
	"slices"
	"strings"
	"testing"
	"time"

	"google.golang.org/grpc/codes"
	"google.golang.org/protobuf/encoding/protowire"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// scheduleRarely has no slot while a test runs, but for one minute in four years.
const scheduleRarely = "17 4 29 2 *"

// scheduleAdd adds a schedule that runs a shell script.
func scheduleAdd(c harness.Caller, name, script string, flags ...string) harness.Result {
	return c.Supctl(slices.Concat([]string{"schedule", "add", name, "--cron", scheduleRarely}, flags, []string{"--", "sh", "-c", script})...)
}

func scheduleRuns(c harness.Caller, name string) []*cordonv1.ScheduleRun {
	return harness.JSON[cordonv1.Schedule](c.Supctl("schedule", "inspect", name, "-o", "json")).GetRuns()
}

func scheduleFile(s *harness.Supervisor, name string) string {
	return filepath.Join(s.StateDir, "schedules", fmt.Sprint(harness.Alice.UID), name, "schedule.json")
}

// scheduleBackdate makes it as if the supervisor, which is not running, had been down for years.
func scheduleBackdate(t *testing.T, s *harness.Supervisor, name string) {
	t.Helper()
	text := regexp.MustCompile(`"settled_time":"\d+`).ReplaceAllString(harness.ReadFile(t, scheduleFile(s, name)), `"settled_time":"2001`)
	harness.Check(t, os.WriteFile(scheduleFile(s, name), []byte(text), 0o600))
}

func scheduleAwaitFile(t *testing.T, path string) {
	t.Helper()
	testenv.Eventually(t, "a run to make "+path, func() bool { return harness.Exists(path) })
}

// scheduleZoneFile describes a time zone that is always so many seconds ahead of UTC.
func scheduleZoneFile(offset int) string {
	const header, noTransitions, oneType, name = "TZif", 32, "\x00\x00\x00\x01\x00\x00\x00\x04", "\x00\x00TST\x00"
	return header + strings.Repeat("\x00", noTransitions) + oneType + string([]byte{0, 0, 0, byte(offset)}) + name
}

func TestScheduleRunsAsItsOwnerWhenTheClockReachesItsSlot(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	t.Parallel()
	zones := harness.TempDir(t, harness.Root)
	s := harness.Start(t, harness.Environment("ZONEINFO="+zones))
	dir := s.TempDir()
	scheduleAdd(s.Caller, "later", "true", "--tz", "Asia/Kathmandu").WantErr("first runs at", "04:17:00+05:45")

	// The clock is the real one, in a zone whose next minute begins within two seconds.
	added := time.Now()
	second := (added.Second() + 2) % 60
	harness.WriteFile(t, harness.Root, zones+"/Soon", scheduleZoneFile(60-second))
	scheduleAdd(s.Caller, "tick", "echo tick; touch ran", "--cron", "* * * * *", "--tz", "Soon", "--workspace", dir).OK()
	// On a machine that is too slow for that slot, there is another.
	s.Spawn(s.Command("sh", "-c", "until test -e $0/ran; do sleep 0.1; done", dir)).WaitFor(time.Minute + testenv.Patience).OK()
	harness.WantOwner(t, dir+"/ran", harness.Alice)
	s.Supctl("schedule", "logs", "tick", "--run", "1", "--wait").WantOut("tick\n").WantErr("succeeded")
	run := scheduleRuns(s.Caller, "tick")[0]
	if slot := run.GetSlotTime().AsTime(); slot.Before(added) || slot.Second() != second || run.GetStartTime().AsTime().Before(slot) {
		t.Errorf("added at %v, it ran as %v", added, run)
	}
}

func TestScheduleRecordsOutcomeCountersAndTheTailOfItsOutput(t *testing.T) {
	s := harness.Start(t)
	scheduleAdd(s.Caller, "job", "seq 500000; curl -s http://a.test/ >&2; curl -s http://b.test/; exit 3", "--allow", "a.test").OK()
	s.Supctl("schedule", "logs", "job").WantCode(125).WantErr("has not run yet")
	ran := s.Supctl("schedule", "run", "job").WantCode(3).WantErr("a.test / via", "only the last 32KiB of stdout", "refused b.test", "--allow b.test")
	if len(ran.Stdout) != 32<<10 || !strings.HasSuffix(ran.Stdout, "\n500000\n") {
		t.Errorf("stdout has %d bytes", len(ran.Stdout))
	}
	s.Supctl("ls", "-q").WantOut("")

	s.Restart()
	s.Supctl("schedule", "logs", "job").WantOut(ran.Stdout).WantErr("run 1", "failed with 3")
	report := harness.JSON[cordonv1.ScheduleRun](s.Supctl("schedule", "logs", "job", "-o", "json")).GetReport()
	if hosts := report.GetCounters().GetHosts(); len(hosts) != 1 || hosts[0].GetRxBytes() == 0 || report.GetResult().GetExitCode() != 3 {
		t.Errorf("%v, %v", report.GetCounters(), report.GetResult())
	}
	s.Supctl("schedule", "ls").WantOutHas("job", "failed with 3", "-02-")

	s.Supctl("schedule", "add", "missing", "--cron", scheduleRarely, "--", "no-such-program").OK()
	s.Supctl("schedule", "run", "missing").WantCode(127).WantErr("no-such-program")
}

func TestScheduleThatCouldNotRunIsRefusedWhenAdded(t *testing.T) {
	s := harness.Start(t, harness.Config("network: {ceiling: {rules: [a.test]}}"))
	for says, flags := range map[string][]string{
		`"0 25 * * *"`:            {"--cron", "0 25 * * *"},
		`"0 0 31 2 *"`:            {"--cron", "0 0 31 2 *"},
		`"Europe/Berlim"`:         {"--tz", "Europe/Berlim"},
		"goes in quotes":          {"--cron", "0", "3"},
		"/no/such/dir":            {"--workspace", "/no/such/dir"},
		"b.test":                  {"--allow", "b.test"},
		"only root":               {"--user", "0"},
		"cordon/run is set":       {"--label", "cordon/run=x"},
		"at most 262144":          {"--env", "A=" + strings.Repeat("a", 100_000), "--env", "B=" + strings.Repeat("b", 100_000), "--env", "C=" + strings.Repeat("c", 100_000)},
		"--env-from-file KEY=":    {"--env", "KEY"},
		"GH_TOKEN is named like":  {"--env", "GH_TOKEN=" + routeSecret},
		"name=api,file=FILE":      {"--route", "name=api,url=https://a.test,env=KEY"},
		"routes[0].secret.file":   {"--route", "name=api,url=https://a.test,file=/no/such/key"},
		"routes[0].ca_file":       {"--route", "name=api,url=https://a.test,file=/etc/hosts,ca=/no/such/ca"},
		"spec.image.source":       {"--image", "/no/such/image"},
		"/no/such/broker":         {"--broker", "unix:/no/such/broker/socket"},
		"shadow: permission deni": {"--env-from-file", "A=/etc/shadow"},
	} {
		scheduleAdd(routeCaller(s), "job", "true", flags...).WantCode(125).WantErr(says).WantNowhere(routeSecret)
	}
	scheduleAdd(s.Caller, "../job", "true").WantCode(125).WantErr(`"../job"`)
	s.Supctl("schedule", "ls", "-q").WantOut("")
	scheduleAdd(s.Caller, "job", "true", "--allow", "a.test", "--timeout", "25h").WantCode(0).WantErr("killed after 24h")
	scheduleAdd(s.Caller, "job", "true").WantCode(125).WantErr("you have a schedule named")
}

func TestScheduleServiceIsBehindTheSameChecksAsTheOther(t *testing.T) {
	s, ctx := harness.Start(t), harness.Context(t)
	stub := cordonv1.NewScheduleServiceClient(s.Conn())
	add := func(spec *cordonv1.Spec) error {
		_, err := stub.AddSchedule(ctx, &cordonv1.AddScheduleRequest{Name: "job", Cron: scheduleRarely, Job: &cordonv1.ScheduleJob{
			Spec: spec, Command: &cordonv1.Command{Argv: [][]byte{[]byte("sleep"), []byte("600")}},
		}})
		return err
	}
	newer := &cordonv1.Spec{}
	newer.ProtoReflect().SetUnknown(protowire.AppendVarint(protowire.AppendTag(nil, 999, protowire.VarintType), 1))
	harness.Refusal{Code: codes.InvalidArgument, Reason: "UNKNOWN_FIELD", Field: "job.spec"}.Check(t, add(newer))
	harness.Refusal{Code: codes.InvalidArgument, Reason: "INVALID_ARGUMENT", Field: "spec.routes[0].secret", Says: "stores no secret"}.
		Check(t, add(&cordonv1.Spec{Routes: []*cordonv1.Route{{Name: "api", Url: "https://a.test", Secret: client.SecretValue(routeSecret)}}}))
	_, err := stub.AddSchedule(ctx, &cordonv1.AddScheduleRequest{})
	harness.Refusal{Code: codes.InvalidArgument, Reason: "INVALID_ARGUMENT", Field: "command.argv"}.Check(t, err)
	_, err = stub.RunSchedule(ctx, &cordonv1.RunScheduleRequest{})
	harness.Refusal{Code: codes.InvalidArgument, Reason: "INVALID_ARGUMENT", Field: "schedule.name"}.Check(t, err)
	harness.Check(t, add(nil))

	supctl := harness.Binary(t, "supctl")
	s.Run("--mount", supctl+":/mnt/supctl", "--mount", s.Socket+":/mnt/socket:rw", "--", "/mnt/supctl", "--socket", "/mnt/socket", "schedule", "ls").
		WantCode(125).WantErr("no calls from inside a sandbox")

	s.Reload("per_caller: {calls: 1}")
	waited := make(chan *cordonv1.RunScheduleResponse)
	go func() {
		resp, _ := stub.RunSchedule(ctx, &cordonv1.RunScheduleRequest{Schedule: &cordonv1.ScheduleRef{Name: "job"}})
		waited <- resp
	}()
	testenv.Eventually(t, "the run to start", func() bool { return s.Running("sleep 600") == 1 })
	s.Supctl("schedule", "ls").WantCode(125).WantErr("per_caller.calls")
	s.As(harness.Root).Supctl("schedule", "rm", "job", "--owner", fmt.Sprint(harness.Alice.UID)).OK()
	if run := (<-waited).GetRun(); run.GetError() != "its schedule was removed" || s.Running("sleep 600") != 0 {
		t.Errorf("after its removal, the run is %v", run)
	}
}

func TestSchedulesArePrivateButForTheOperator(t *testing.T) {
	s := harness.Start(t)
	bob, root, alice := s.As(harness.Bob), s.As(harness.Root), fmt.Sprint(harness.Alice.UID)
	scheduleAdd(s.Caller, "job", "id -u").OK()
	bob.Supctl("schedule", "ls", "-q").WantOut("")
	for _, verb := range []string{"inspect", "run", "logs", "enable", "disable", "rm"} {
		bob.Supctl("schedule", verb, "job").WantCode(125).WantErr("has no schedule")
		bob.Supctl("schedule", verb, "job", "--owner", alice).WantCode(125).WantErr("only an admin")
	}
	bob.Supctl("schedule", "ls", "--owner", alice).WantCode(125).WantErr("only an admin")
	bob.Supctl("schedule", "rm", "--all", "--owner", alice).WantCode(125).WantErr("only an admin")
	scheduleAdd(bob, "job", "echo bob").OK()
	bob.Supctl("schedule", "run", "job").WantOut("bob\n")

	root.Supctl("schedule", "ls", "-q").WantOut("job\njob\n")
	root.Supctl("schedule", "run", "job", "--owner", alice).WantOut(alice + "\n")
	root.Supctl("schedule", "rm", "--all", "--owner", alice).WantOut("job\n")
	if _, err := s.Client().Schedule("job").Run(harness.Context(t)); !errors.Is(err, client.ErrScheduleNotFound) {
		t.Errorf("after its removal: %v", err)
	}
	bob.Supctl("__complete", "schedule", "run", "").WantOutHas("job\n")
}

func TestScheduleIsHeldToThePolicyAsItStandsAtEachRun(t *testing.T) {
	s := harness.Start(t)
	scheduleAdd(s.Caller, "job", "curl -sS http://a.test/", "--allow", "a.test").OK()
	scheduleAdd(s.Caller, "slow", "sleep 600", "--timeout", "1h").OK()
	s.Reload("network: {ceiling: {rules: [b.test]}}\nper_caller: {schedules: 2}\nschedules: {max_run_time: 100ms}")
	s.Supctl("schedule", "run", "job").WantCode(125).WantErr("a.test")
	s.Supctl("schedule", "run", "slow").WantCode(124)
	scheduleAdd(s.Caller, "third", "true").WantCode(125).WantErr("per_caller.schedules")

	s.Reload("schedules: {enabled: false}")
	s.Supctl("schedule", "run", "job").WantCode(125).WantErr("switched schedules off")
	scheduleAdd(s.Caller, "third", "true").WantCode(125).WantErr("switched schedules off")
	s.Supctl("schedule", "ls").WantOutHas("job").WantErr("switched schedules off")
	if s.TryReload("schedules: {max_running: 0}") {
		t.Error("a config under which nothing could run is accepted")
	}
	s.Reload("")
	s.Supctl("schedule", "run", "job").WantOutHas("a.test / via")
}

func TestSchedulesPagesExamplesWork(t *testing.T) {
	harness.NativeOnly(t, harness.WritesHost)
	testenv.RequireTool(t, "make")
	s, page := harness.Start(t), harness.ReadPage(t, "docs/schedules.md")
	s.Reload(page.Block("yaml", "max_running"))
	dir := s.TempDir(
		harness.File{Name: "Makefile", Content: "report:\n\t@echo reported; test ! -e hang || { touch hung; sleep 600; }\n"},
		harness.File{Name: "triage.sh", Content: "#!/bin/sh\necho $MODE ${#TRACKER_TOKEN}; curl -sS $CORDON_BROKER_URL/model/v1\n"})
	home := s.TempDir(harness.File{Name: "model.key", Content: routeSecret}, harness.File{Name: "tracker.token", Content: "0123456789\n"})
	user := s.In(dir).Env("HOME=" + home)
	user.Script(page.Block("sh", "add nightly")).WantCode(0).WantOutHas("reported\nNAME", "Europe/Berlin", "succeeded\nreported\n")

	harness.WriteFile(t, harness.Alice, dir+"/hang", "")
	waiting := user.Background("schedule", "run", "nightly")
	scheduleAwaitFile(t, dir+"/hung")
	user.Script(page.Block("sh", "teardown")).OK()
	waiting.Wait().WantCode(137).WantOutHas("reported").WantErr("torn down")

	user.Script(strings.Replace(page.Block("sh", "add triage"), "header=", "ca="+s.World.CAFile+",header=", 1)).
		WantCode(0).WantOutHas("disabled", "TRACKER_TOKEN from "+home)
	user.Supctl("schedule", "run", "triage").WantOut("quiet 10\na.test /v1 via 192.0.2.10\n")
	s.As(harness.Root).Script(page.Block("sh", "--owner")).WantCode(0).WantOutHas("nightly\ntriage\n")
	page.WantAllUsed()
}
