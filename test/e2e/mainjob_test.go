package e2e

import (
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func TestUnprivilegedUserRunsAConfinedCommandWithAnAllowlistAndABroker(t *testing.T) {
	testenv.RequireTool(t, "curl")
	s := harness.Start(t)
	project := s.TempDir()
	harness.ServeUnix(t, harness.Alice, filepath.Join(project, "broker.sock"), harness.Says("broker"))
	const run = "supctl run --workspace . --allow a.test --broker unix:broker.sock --memory 512MiB -- "
	shell := func(command string) harness.Result { return s.In(project).Host("sh", "-c", run+command) }

	shell("curl http://a.test/").WantOut("a.test / via " + world.ServerA + "\n")
	shell("curl http://127.0.0.1:8787/v1").WantOut("broker /v1\n")
	shell("curl http://b.test/").WantCode(6).WantErr("refused b.test", "--allow b.test")
	if left := s.List(); len(left) > 0 {
		t.Errorf("run left %v", left)
	}
}

func TestCountersAreByHostAndDirectionAndSurviveTeardown(t *testing.T) {
	const mebibyte = 1 << 20
	s := harness.Start(t)
	box := s.Launch("--allow", "a.test", "--allow", "b.test")
	// The two names share one server.
	box.Sh("curl -sSf -o /dev/null http://a.test/mb/4").OK()
	box.Sh("head -c 2M /dev/zero | curl -sSf --data-binary @- http://b.test/").OK()
	box.Sh("curl -sS http://" + world.ServerC + "/").WantCode(7)

	ended, err := s.Stub().Teardown(harness.Context(t), &cordonv1.TeardownRequest{Sandbox: box.ID})
	harness.Check(t, err)
	for source, counters := range map[string]*cordonv1.Counters{"Teardown": ended.GetCounters(), "supctl counters": box.Counters()} {
		a, b := harness.HostCounters(counters, "a.test"), harness.HostCounters(counters, "b.test")
		for _, c := range []struct {
			what             string
			got, least, most uint64
		}{
			{"bytes from a.test", a.GetRxBytes(), 4 * mebibyte, 5 * mebibyte},
			{"bytes to a.test", a.GetTxBytes(), 1, mebibyte / 4},
			{"bytes to b.test", b.GetTxBytes(), 2 * mebibyte, 3 * mebibyte},
			{"bytes from b.test", b.GetRxBytes(), 1, mebibyte / 4},
			{"packets from a.test", a.GetRxPackets(), 2, a.GetRxBytes() / 40},
			{"packets to b.test", b.GetTxPackets(), 2, b.GetTxBytes() / 40},
			{"refused packets", counters.GetRefusedPackets(), 1, 5},
			{"refused bytes", counters.GetRefusedBytes(), 40, 500},
		} {
			if c.got < c.least || c.got > c.most {
				t.Errorf("%s: %d %s, want %d to %d", source, c.got, c.what, c.least, c.most)
			}
		}
	}
	box.Supctl("counters").WantOutHas("a.test", "b.test")
}

func TestWildcardAllowsSubdomainsAndNothingElse(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--allow", "*.wild.test")
	box.Sh("curl -sS http://x.y.wild.test/").WantOut("x.y.wild.test / via " + world.ServerA + "\n")
	box.Sh("curl -sS http://wild.test/").WantCode(6).WantErr("supctl allow " + box.ID + " wild.test")
}

func TestAllowedNameCannotLeadToAPrivateAddressUnlessGranted(t *testing.T) {
	s := harness.Start(t)
	const fetch = "curl -sS http://mirror.test/"
	s.Sh(fetch, "--allow", "mirror.test").WantFailure().WantErr("--allow-private " + world.ServerPrivate)
	s.Sh(fetch, "--allow", "mirror.test", "--allow-private", world.ServerPrivate).WantOut("mirror.test / via " + world.ServerPrivate + "\n")
}

func TestSandboxWithNoRuleHasOnlyLoopback(t *testing.T) {
	harness.NativeOnly(t, harness.AlwaysALink)
	s := harness.Start(t)
	const interfaces = `sed -n 's/^ *\([a-z0-9]*\):.*/\1/p' /proc/net/dev`
	s.Sh(interfaces).WantOut("lo\n")
	s.Sh(interfaces, "--allow", "a.test").WantOut("lo\neth0\n")
}

func TestSandboxIsFoundByIDNameAndLabel(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--name", "dev", "--label", "team=red")
	other := s.Launch("--label", "team=blue")
	box.Sh("echo kept >file").OK()

	s.Sandbox("dev").Exec("cat", "file").WantOut("kept\n")
	s.Supctl("ls", "-q").WantOut(box.ID + "\n" + other.ID + "\n")
	s.Supctl("ls", "-q", "--label", "team=blue").WantOut(other.ID + "\n")
	if got := box.Inspect().Sandbox; got.GetName() != "dev" || got.GetLabels()["team"] != "red" {
		t.Errorf("inspect shows %v", got)
	}
}

func TestTeardownCanBeRepeatedAndFreesTheName(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--name", "dev")
	s.Supctl("launch", "--name", "dev").WantCode(125).WantErr("spec.name")
	box.Teardown()
	box.Teardown()
	box.Exec("true").WantCode(125)
	s.Launch("--name", "dev").Exec("true").OK()
}

func TestFollowedEventsTellASandboxsLifeInOrder(t *testing.T) {
	s := harness.Start(t)
	box := s.Launch("--allow", "a.test", "--label", "run=7")
	watcher := box.Background("events", "-f", "-o", "json")
	watcher.AwaitOut("EVENT_TYPE_LAUNCHED")
	box.Sh("curl -sS http://a.test/; curl -s http://b.test/").WantCode(6)
	watcher.AwaitOut("EVENT_TYPE_REFUSED")
	box.Teardown()

	var story []string
	for line := range strings.Lines(watcher.Wait().OK()) {
		e := harness.Decode[cordonv1.Event](t, line)
		story = append(story, strings.TrimSpace(strings.TrimPrefix(e.GetType().String(), "EVENT_TYPE_")+" "+e.GetHost()))
		if e.GetSequence() != uint64(len(story)) || e.GetLabels()["run"] != "7" {
			t.Errorf("event %d is %v", len(story), e)
		}
	}
	rest := story
	for _, want := range []string{"LAUNCHED", "COMMAND_STARTED", "CONNECTED a.test", "REFUSED b.test", "ENDED"} {
		i := slices.Index(rest, want)
		if i < 0 {
			t.Fatalf("%q is missing or out of order in %q", want, story)
		}
		rest = rest[i+1:]
	}
}

func TestReportSaysHowTheCommandEndedAndWhatItUsed(t *testing.T) {
	s := harness.Start(t)
	path := filepath.Join(s.TempDir(), "report.json")
	const script = "dd if=/dev/zero of=/dev/null bs=32M count=8; curl -s http://a.test/; curl -s http://b.test/; exit 3"
	s.Sh(script, "--allow", "a.test", "--report", path).WantCode(3)

	report := harness.ReadReport(t, path)
	result, usage := report.Result, report.Result.GetUsage()
	if report.ExitCode != 3 || result.GetOutcome() != cordonv1.Outcome_OUTCOME_EXITED || result.GetExitCode() != 3 {
		t.Errorf("exit code %d, result %v", report.ExitCode, result)
	}
	if usage.GetPeakMemoryBytes() < 32<<20 || usage.GetUserCpu().AsDuration()+usage.GetSystemCpu().AsDuration() <= 0 {
		t.Errorf("usage %v, want 32 MiB or more and some CPU time", usage)
	}
	if denials := result.GetDenials(); len(denials) != 1 || denials[0].GetHost() != "b.test" {
		t.Errorf("denials %v, want b.test", denials)
	}
	if harness.HostCounters(report.Counters, "a.test").GetRxBytes() == 0 {
		t.Errorf("counters %v, want bytes from a.test", report.Counters)
	}
}

func TestMountsAreReadOnlyUnlessMarkedAndTheSystemAlwaysIs(t *testing.T) {
	s := harness.Start(t)
	readable, writable := s.TempDir(harness.File{Name: "in", Content: "data\n"}), s.TempDir()
	box := s.Launch("--mount", readable+":/ro", "--mount", writable+":/rw:rw")
	box.Sh("cp /ro/in /rw/out").OK()
	if got := harness.ReadFile(t, filepath.Join(writable, "out")); got != "data\n" {
		t.Errorf("the host has %q", got)
	}
	for _, path := range []string{"/ro/new", "/usr/new", "/etc/new"} {
		box.Exec("touch", path).WantFailure().WantErr("Read-only file system")
	}
}

func TestSandboxesShareNoPrivateFile(t *testing.T) {
	s := harness.Start(t)
	files := `/workspace/f "$HOME/f" /dev/shm/f /run/f /tmp/` + filepath.Base(s.World.Dir) + "-f"
	count := "ls " + files + " | wc -l"
	first := s.Launch()
	first.Sh("touch " + files).OK()
	first.Sh(count).WantOut("5\n")
	s.Sh(count).WantOut("0\n")
	if _, err := os.Stat(s.World.Dir + "-f"); err == nil {
		t.Error("a file in the sandbox's /tmp is in the host's")
	}
}
