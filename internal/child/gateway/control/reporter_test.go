package control

import (
	"fmt"
	"strings"
	"testing"

	"github.com/cordon/cordon/internal/model/gatewaymsg"
	"github.com/cordon/cordon/internal/model/policy"
)

func FuzzTextIsMadePrintableAndShort(f *testing.F) {
	f.Add("a\x1b[2J\xff")
	f.Add(strings.Repeat("\xff", 300))
	f.Fuzz(func(t *testing.T, text string) {
		if got := printable(text); len(got) > gatewaymsg.MaxText || strings.ContainsFunc(got, func(c rune) bool { return c < ' ' || c > '~' }) {
			t.Fatalf("got %q", got)
		}
	})
}

func TestAFloodOfHostsIsFoldedIntoOneBatch(t *testing.T) {
	r := NewClient(0).Reports
	r.supervisor.current.Store(&Session{})
	kinds := []gatewaymsg.Kind{gatewaymsg.LookedUp, gatewaymsg.Connected, gatewaymsg.UpstreamFailed, gatewaymsg.RefusedHostQuota, gatewaymsg.RefusedTotalQuota, gatewaymsg.RefusedFlows}
	for i := range 1000 {
		for _, kind := range kinds {
			r.Queue(gatewaymsg.Occurrence{Kind: kind, Target: policy.Target{Name: fmt.Sprintf("n%d.test", i)}})
		}
	}
	total := 0
	for _, report := range r.pending {
		total += int(report.Count)
	}
	if len(r.pending) > gatewaymsg.MaxReports || total != 1000*len(kinds) {
		t.Errorf("%d reports stand for %d occurrences", len(r.pending), total)
	}
}
