package explain

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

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
		got := Denials(denials, Remedies{Supctl: "supctl", Sandbox: "dev", Ended: ended})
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
	got := Denials(denials, Remedies{Supctl: "supctl", Sandbox: "dev"})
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
		if got := strings.Join(End(result, limits), "\n"); got != want {
			t.Errorf("got %q, want %q", got, want)
		}
	}
}
