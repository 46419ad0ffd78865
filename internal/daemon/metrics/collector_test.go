package metrics

import (
	"testing"
	"time"

	"github.com/cordon/cordon/internal/egress"
	"github.com/cordon/cordon/internal/model/metricsmsg"
	"github.com/cordon/cordon/internal/sandbox"
)

func TestTrafficFromBeforeTheCollectorIsNotCountedHoweverLateItIsRead(t *testing.T) {
	c := &collector{since: time.Now(), counted: map[string]metricsmsg.Traffic{}}
	for _, step := range []struct {
		id         string
		age        time.Duration
		sent, want uint64
	}{
		{"adopted", time.Hour, 1000, 0},
		{"adopted", time.Hour, 1010, 10},
		{"new", -time.Second, 5, 15},
		{"new", -time.Second, 5, 15},
	} {
		c.addTraffic(step.id, c.since.Add(-step.age), sandbox.Counters{Counters: egress.Counters{Hosts: []egress.HostCounters{{TxBytes: step.sent}}}})
		if c.sums.Traffic.Sent != step.want {
			t.Fatalf("after %+v the total is %d", step, c.sums.Traffic.Sent)
		}
	}
}
