package top

import (
	"fmt"
	"strings"
	"testing"
	"time"

	"google.golang.org/protobuf/types/known/durationpb"

	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
)

func newReading(second int64, cpu time.Duration, hosts ...*cordonv1.HostCounters) *reading {
	return &reading{
		read:     time.Unix(second, 0),
		usage:    &cordonv1.Usage{UserCpu: durationpb.New(cpu / 2), SystemCpu: durationpb.New(cpu / 2)},
		counters: &cordonv1.Counters{Hosts: hosts},
	}
}

func TestTopsRatesAreOverTheIntervalAndNeverNegative(t *testing.T) {
	before := newReading(10, time.Second, &cordonv1.HostCounters{Host: "b.test", TxBytes: 100, RxBytes: 900})
	now := newReading(12, 4*time.Second, &cordonv1.HostCounters{Host: "a.test", RxBytes: 50}, &cordonv1.HostCounters{Host: "b.test", TxBytes: 300})
	now.compare(before)
	if got := fmt.Sprint(now.CPUPercent, now.Rates); got != "150 [{a.test 0 25} {b.test 100 0}]" {
		t.Errorf("got %s", got)
	}
}

func TestTopFitsTheScreenAndStillShowsEveryTable(t *testing.T) {
	var sample sample
	for i := range 100 {
		box := newReading(1, 0, &cordonv1.HostCounters{Host: "a.test"})
		box.record = &cordonv1.Sandbox{Name: fmt.Sprint("box", i)}
		box.compare(newReading(0, 0))
		sample.Sandboxes = append(sample.Sandboxes, box)
	}
	sample.Sandboxes[99].counters.Denials = []*cordonv1.Denial{{Host: "evil\x1b[2J.test", Count: 1}}
	text := sample.text(24)
	if strings.Count(text, "\n") != 24 || !strings.Contains(text, "a.test") || !strings.Contains(text, `evil\x1b[2J.test`) || !strings.Contains(text, "and 93 more") {
		t.Errorf("in 24 lines:\n%s", text)
	}
	if whole := sample.text(0); strings.Count(whole, "box99") != 3 || strings.Contains(whole, "more") {
		t.Errorf("with no bound:\n%s", whole)
	}
}
