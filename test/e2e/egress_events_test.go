package e2e

import (
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"syscall"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
	"github.com/cordon/cordon/test/world"
)

func egressDecodeEvents(t *testing.T, lines string) (all []*cordonv1.Event) {
	t.Helper()
	for line := range strings.Lines(lines) {
		all = append(all, harness.Decode[cordonv1.Event](t, line))
	}
	return all
}

// egressWantAccountedFor wants every sequence number after a cursor to be an event
// or within a gap, in order of time. It returns the number of gaps.
func egressWantAccountedFor(t *testing.T, all []*cordonv1.Event, cursor uint64) (gaps int) {
	t.Helper()
	if len(all) == 0 {
		t.Fatal("there are no events")
	}
	for i, e := range all {
		if cursor++; e.GetType() == egressGap {
			cursor, gaps = cursor+e.GetCount()-1, gaps+1
		}
		if e.GetSequence() != cursor {
			t.Fatalf("want sequence %d, but got %v", cursor, e)
		}
		if i > 0 && !e.GetTime().AsTime().After(all[i-1].GetTime().AsTime()) {
			t.Fatalf("%v is no later than %v", e, all[i-1])
		}
	}
	return gaps
}

// overflowEvents makes several times as many events as a sandbox keeps. Traffic
// would be folded, so they are changes of policy.
func (b egressBox) overflowEvents(times int) {
	b.t.Helper()
	api := b.user.Stub()
	for i := range times * events.Capacity / 2 {
		rule := []string{fmt.Sprintf("n%d.wild.test", i)}
		for _, change := range []*cordonv1.UpdatePolicyRequest{{Sandbox: b.ID, Allow: rule}, {Sandbox: b.ID, Revoke: rule}} {
			_, err := api.UpdatePolicy(b.t.Context(), change)
			harness.Check(b.t, err)
		}
	}
}

func TestEgressEventsTellTheWholeStoryWithReasonsRulesAndLabels(t *testing.T) {
	box := egressLaunch(t, harness.Start(t).Caller, "--allow", "*.wild.test:443", "--deny", "b.test", "--label", "job=42")
	watcher := box.Background("events", "-f", "-o", "json")
	box.reaches("https://x.wild.test/")
	box.refuses("b.test", egressDenyRule, "http://b.test/")
	box.refuses(world.ServerC, egressNotAllowed, "http://"+world.ServerC)
	box.Supctl("allow", "c.test").OK()
	box.Teardown()

	all := egressDecodeEvents(t, watcher.Wait().OK())
	egressEqual(t, "gaps", egressWantAccountedFor(t, all, 0), 0)
	var story []string
	for _, e := range all {
		if e.GetLabels()["job"] != "42" || e.GetSandboxId() != box.ID {
			t.Errorf("want the sandbox's id and labels on %v", e)
		}
		line := fmt.Sprint(e.GetType(), " ", e.GetReason(), " ", e.GetHost(), " ", e.GetPort(), " ", e.GetAddress(), " ", e.GetRule())
		line = strings.NewReplacer("EVENT_TYPE_", "", "EVENT_REASON_UNSPECIFIED", "", "EVENT_REASON_", "", " 0 ", " ").Replace(line)
		if e.GetCommandId() == "" {
			story = append(story, strings.Join(strings.Fields(line), " "))
		}
	}
	// A client asks for both families of address, which may or may not be folded.
	egressEqualList(t, "events", egressFirstOfEach(story),
		"LAUNCHED",
		"LOOKUP x.wild.test *.wild.test:443",
		"CONNECTED x.wild.test 443 "+world.ServerA+" *.wild.test:443",
		"REFUSED DENY_RULE b.test b.test",
		"REFUSED NOT_ALLOWED "+world.ServerC+" 80",
		"POLICY_CHANGED GRANTED c.test",
		"ENDED TORN_DOWN")
}

func egressFirstOfEach(lines []string) (distinct []string) {
	for _, line := range lines {
		if !slices.Contains(distinct, line) {
			distinct = append(distinct, line)
		}
	}
	return distinct
}

func TestEgressWatcherResumesFromACursorAndIsToldOfAGap(t *testing.T) {
	box := egressLaunch(t, harness.Start(t).Caller, "--allow", "a.test")
	box.reaches("http://a.test/")
	cursor := uint64(len(box.Events()))
	resume := func() []*cordonv1.Event {
		return egressDecodeEvents(t, box.Supctl("events", "--after", fmt.Sprint(cursor), "-o", "json").OK())
	}
	egressEqual(t, "events after the last", len(resume()), 0)
	box.reaches("https://a.test/")
	egressEqual(t, "gaps", egressWantAccountedFor(t, resume(), cursor), 0)

	box.overflowEvents(1)
	late := resume()
	egressEqual(t, "gaps", egressWantAccountedFor(t, late, cursor), 1)
	egressEqual(t, "events that are kept", len(late)-1, events.Capacity)
	box.Supctl("events").WantOutHas(" gap ", "no longer kept")
}

func TestEgressFloodIsFoldedIntoExactCounts(t *testing.T) {
	const flood = 2000
	s := harness.Start(t)
	for name, script := range map[string]string{
		"one name":    `query('b.test')`,
		"many names":  `query(f'n{i}.wild.test')`,
		"one address": `count('` + world.ServerC + `', 1)`,
	} {
		t.Run(name, func(t *testing.T) {
			box := egressLaunch(t, s.Caller, "--allow", "a.test")
			watcher := box.Background("events", "-f", "-o", "json")
			began := time.Now()
			r := box.python(fmt.Sprintf("for i in range(%d): %s", flood, script)).WantCode(0)
			seconds := uint64(time.Since(began)/time.Second) + 1
			if lines := strings.Count(r.Stderr, "\n"); lines == 0 || lines > 20 {
				t.Errorf("want a short account of the refusals, but %s", r)
			}
			box.Teardown()
			var refusals, total uint64
			for _, e := range egressDecodeEvents(t, watcher.Wait().OK()) {
				if e.GetType() == egressRefused {
					refusals, total = refusals+1, total+e.GetCount()
				}
			}
			egressEqual(t, "refusals counted", total, flood)
			// Each second has an event for 128 destinations at most, and one for the rest.
			most := (seconds + 1) * (128 + 1)
			if name != "many names" {
				most = (seconds + 1) * 2
			}
			if refusals > most {
				t.Errorf("%d refusals in %d s made %d events, want at most %d", flood, seconds, refusals, most)
			}
			if refusals >= flood {
				if name == "many names" && (seconds-1)*128 >= flood {
					testenv.Unavailable(t, "the counts are exact, but %d names in %d s are too few a second to be folded", flood, seconds)
				}
				t.Errorf("%d refusals made %d events", flood, refusals)
			}
		})
	}
}

func TestEgressStalledWatcherHoldsNothingUp(t *testing.T) {
	// Large labels make a few events enough to fill every buffer on the way.
	flags := []string{"--allow", "a.test"}
	for i := range 32 {
		flags = append(flags, "--label", fmt.Sprintf("k%d=%s", i, strings.Repeat("v", 250)))
	}
	box := egressLaunch(t, harness.Start(t).Caller, flags...)
	watcher := box.Background("events", "-f", "-o", "json")
	watcher.AwaitOut("LAUNCHED")
	watcher.Signal(syscall.SIGSTOP)
	box.overflowEvents(2)
	box.reaches("http://a.test/")
	box.refuses("b.test", egressNotAllowed, "http://b.test/")
	box.Teardown()

	watcher.Signal(syscall.SIGCONT)
	all := egressDecodeEvents(t, watcher.Wait().OK())
	egressEqual(t, "the watcher fell behind", egressWantAccountedFor(t, all, 0) > 0, true)
	egressEqual(t, "the last event", all[len(all)-1].GetType(), cordonv1.EventType_EVENT_TYPE_ENDED)
}

func TestEgressTextFromAWorkloadIsEscapedEverywhere(t *testing.T) {
	audit := filepath.Join(harness.TempDir(t, harness.Root), "audit.jsonl")
	s := harness.Start(t, harness.Config("audit_log: "+audit))
	box := egressLaunch(t, s.Caller, "--allow", "a.test")
	run := box.python(`
query('dnsmark\x1b[2J\r\nforged\x9b.test')
with socket.create_connection(('a.test', 80)) as s:
    try:
        s.send(b'GET / HTTP/1.1\r\nHost: httpmark\x1b[2J\x9b\xe2\x80\xae\r\n\r\n')
        s.recv(1)
    except ConnectionError:
        pass
`).WantCode(0)
	shown := map[string]string{
		"exec":           run.Stderr,
		"events":         box.Supctl("events").OK(),
		"events as JSON": box.Supctl("events", "-o", "json").OK(),
		"counters":       box.Supctl("counters").OK(),
	}
	suggestion := box.Supctl("suggest")
	s.Stop()
	shown["the audit file"] = harness.ReadFile(t, audit)
	for place, text := range shown {
		if !strings.Contains(text, "dnsmark") {
			t.Errorf("%s does not show the refused name:\n%s", place, text)
		}
	}
	shown["suggest"], shown["the log"] = suggestion.OK()+suggestion.Stderr, s.Log()
	for place, text := range shown {
		if strings.Contains(text, "\nforged") || strings.ContainsFunc(text, func(r rune) bool { return r != '\n' && (r < ' ' || r > '~') }) {
			t.Errorf("%s has the workload's bytes unescaped: %q", place, text)
		}
	}
}

func TestEgressAuditFileHasEveryUsersEventsAndIsReopenedOnReload(t *testing.T) {
	audit := filepath.Join(harness.TempDir(t, harness.Root), "audit.jsonl")
	config := "audit_log: " + audit
	s := harness.Start(t, harness.Config(config))
	for _, user := range []harness.User{harness.Alice, harness.Bob} {
		box := egressLaunch(t, s.As(user), "--allow", "a.test", "--label", fmt.Sprint("uid=", user.UID))
		box.reaches("http://a.test/")
		box.refuses("b.test", egressNotAllowed, "http://b.test/")
		box.Teardown()
		// The file has the API's words, which supctl would replace with its own.
		var want []*cordonv1.Event
		for event, err := range s.As(user).Client().Sandbox(box.ID).Events(harness.Context(t), client.EventOptions{}) {
			harness.Check(t, err)
			want = append(want, event)
		}
		testenv.Eventually(t, "the last event in the audit file", func() bool {
			text := harness.ReadFile(t, audit)
			return strings.Contains(text, "EVENT_TYPE_ENDED") && strings.HasSuffix(text, "\n")
		})
		got := egressDecodeEvents(t, harness.ReadFile(t, audit))
		if !slices.EqualFunc(got, want, func(a, b *cordonv1.Event) bool { return proto.Equal(a, b) }) {
			t.Errorf("the audit file has\n%v\nwhere the owner sees\n%v", got, want)
		}
		s.As(user).Host("cat", audit).WantFailure().WantErr("Permission denied")

		harness.Check(t, os.Rename(audit, audit+".1"))
		s.Reload(config)
	}
}
