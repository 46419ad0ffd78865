package cli

import (
	"encoding/json"
	"fmt"
	"slices"
	"strings"
	"testing"

	"google.golang.org/protobuf/proto"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/specfile"
)

func TestAWorkloadsTextCannotDriveTheTerminal(t *testing.T) {
	const hostile = "é\x1b[2J\r\u009b\u202e\x7f"
	var out strings.Builder
	(&app{stderr: &out}).sayf("%s", hostile+"\xff\n")
	if want := `supctl: é\x1b[2J\r\u009b\u202e\x7f\xff\n` + "\n"; out.String() != want {
		t.Errorf("got %q, want %q", out.String(), want)
	}
	if err := commandTable([]*cordonv1.CommandInfo{{Argv: client.Argv(hostile)}}).writeTo(&out); err != nil {
		t.Fatal(err)
	}
	var encoded strings.Builder
	if err := writeJSON(&encoded, &cordonv1.Result{Message: hostile}); err != nil {
		t.Fatal(err)
	}
	if all := out.String() + encoded.String(); strings.ContainsAny(all, "\x1b\r\u009b\u202e\x7f") {
		t.Errorf("a control character got through: %q", all)
	}
	var back struct{ Message string }
	if err := json.Unmarshal([]byte(encoded.String()), &back); err != nil || back.Message != hostile {
		t.Errorf("the JSON reads back as %q, %v", back.Message, err)
	}
}

func TestJSONHasZeroCountersAndFixedSpacing(t *testing.T) {
	var out strings.Builder
	err := writeJSONLine(&out, &cordonv1.HostCounters{Host: "a.test", TxBytes: 5})
	want := `{"host":"a.test","txBytes":"5","rxBytes":"0","txPackets":"0","rxPackets":"0","quotaUsedBytes":"0"}` + "\n"
	if err != nil || out.String() != want {
		t.Errorf("got %s, %v", out.String(), err)
	}
}

func TestRefusalsAreGroupedAndComeWithTheirRemedy(t *testing.T) {
	const notAllowed = cordonv1.EventReason_EVENT_REASON_NOT_ALLOWED
	denials := []*cordonv1.Denial{
		{Host: "b.test", Reason: notAllowed, SuggestedRule: "b.test"},
		{Host: "mirror.test", Port: 80, Reason: cordonv1.EventReason_EVENT_REASON_ADDRESS_GUARD, Message: "it is private", SuggestedPrivate: "10.77.0.10"},
		{Host: "b.test", Port: 443, Reason: notAllowed, SuggestedRule: "b.test"},
		{Host: "2001:db8::1", Port: 7, Protocol: "udp", Reason: notAllowed, SuggestedRule: "[2001:db8::1]:7/udp"},
	}
	refused := []string{
		"refused b.test, b.test:443: no rule allows it",
		"refused mirror.test:80: it is private",
		"refused [2001:db8::1]:7/udp: no rule allows it",
	}
	for ended, remedy := range map[bool][]string{
		true:  {"to allow, add: --allow b.test --allow '[2001:db8::1]:7/udp' --allow-private 10.77.0.10", "for a spec file, run: supctl suggest dev"},
		false: {"to allow, run: supctl allow dev b.test '[2001:db8::1]:7/udp' --private 10.77.0.10"},
	} {
		got := explainDenials(denials, remedies{supctl: "supctl", sandbox: "dev", ended: ended})
		if want := slices.Concat(refused, remedy); !slices.Equal(got, want) {
			t.Errorf("got  %q\nwant %q", got, want)
		}
	}
}

func TestAFloodOfRefusalsIsCapped(t *testing.T) {
	var denials []*cordonv1.Denial
	for i := range 256 {
		denials = append(denials, &cordonv1.Denial{Host: fmt.Sprintf("h%d.test", i/8), Port: uint32(i + 1)})
	}
	got := explainDenials(denials, remedies{supctl: "supctl", sandbox: "dev"})
	if len(got) != maxExplained+1 || !strings.Contains(got[0], "and 4 more") || !strings.HasPrefix(got[maxExplained], "refused 22 more") {
		t.Errorf("got %q", got)
	}
}

func TestALimitThatWasMetIsNamed(t *testing.T) {
	limits := &cordonv1.Limits{MemoryBytes: 64 << 20, Pids: 32}
	for want, result := range map[string]*cordonv1.Result{
		"":                      {Outcome: cordonv1.Outcome_OUTCOME_EXITED, ExitCode: 1},
		"timed out (--timeout)": {Outcome: cordonv1.Outcome_OUTCOME_TIMED_OUT},
		"killed by SIGSEGV":     {Outcome: cordonv1.Outcome_OUTCOME_SIGNALED, Signal: 11},
		"out of memory: the command reached the memory limit of 64MiB (--memory)": {
			Outcome: cordonv1.Outcome_OUTCOME_OUT_OF_MEMORY, Usage: &cordonv1.Usage{OomKills: 1},
		},
		"the limit of 32 processes (--pids) refused 3 forks": {
			Outcome: cordonv1.Outcome_OUTCOME_EXITED, Usage: &cordonv1.Usage{PidLimitHits: 3},
		},
	} {
		if got := strings.Join(explainEnd(result, limits), "\n"); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}

func TestASuggestionIsASpecFile(t *testing.T) {
	for _, network := range []*cordonv1.Network{
		{},
		{Allow: []string{"*.a.test", "[2001:db8::7]:443", "no"}, AllowPrivate: []string{"fd00::/8"}},
	} {
		spec, err := specfile.Parse([]byte(suggestedSpec(network)), "/")
		if err != nil || !proto.Equal(spec.GetNetwork(), network) {
			t.Errorf("%v reads back as %v, %v", network, spec, err)
		}
	}
}
