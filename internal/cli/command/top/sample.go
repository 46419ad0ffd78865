package top

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"slices"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cordon/cordon/client"
	cordonv1 "github.com/cordon/cordon/gen/cordon/v1"
	"github.com/cordon/cordon/internal/cli/output"
)

// sampler takes samples, and remembers the last in order to give rates.
type sampler struct {
	client   *client.Client
	interval time.Duration
	labels   map[string]string
	// ids is empty for every sandbox.
	ids  []string
	last map[string]*reading
}

// sample is the state of all watched sandboxes at one time, and what -o json prints.
type sample struct {
	Time      time.Time  `json:"time"`
	Sandboxes []*reading `json:"sandboxes"`
}

// reading is one sandbox's part of a sample.
type reading struct {
	Sandbox json.Marshaler `json:"sandbox"`
	// Usage and Counters are null while they cannot be read.
	Usage      json.Marshaler `json:"usage"`
	Counters   json.Marshaler `json:"counters"`
	CPUPercent float64        `json:"cpuPercent"`
	// Rates has an entry for each of the hosts in Counters.
	Rates []hostRate `json:"rates"`

	record   *cordonv1.Sandbox
	usage    *cordonv1.Usage
	counters *cordonv1.Counters
	read     time.Time
}

type hostRate struct {
	Host string  `json:"host"`
	Tx   float64 `json:"txBytesPerSecond"`
	Rx   float64 `json:"rxBytesPerSecond"`
}

func (t *sampler) sample(ctx context.Context) (sample, error) {
	now := sample{Time: time.Now(), Sandboxes: []*reading{}}
	records, err := t.client.List(ctx, &cordonv1.ListRequest{Labels: t.labels})
	if err != nil {
		return now, err
	}
	var reads errgroup.Group
	reads.SetLimit(maxReaders)
	next := map[string]*reading{}
	for _, record := range records {
		if record.GetEndTime() != nil || len(t.ids) > 0 && !slices.Contains(t.ids, record.GetId()) {
			continue
		}
		s := &reading{record: record, Sandbox: output.Proto(record), Rates: []hostRate{}}
		next[record.GetId()], now.Sandboxes = s, append(now.Sandboxes, s)
		reads.Go(func() error { return s.measure(ctx, t.client.Sandbox(record.GetId()), t.last[record.GetId()]) })
	}
	if err := reads.Wait(); err != nil {
		return now, err
	}
	t.last = next
	slices.SortStableFunc(now.Sandboxes, func(a, b *reading) int { return cmp.Compare(b.CPUPercent, a.CPUPercent) })
	return now, nil
}

// measure reads a sandbox's usage and counters. It fails only if the supervisor is
// unreachable, so that a sandbox that is ending or stuck does not hide the others.
func (s *reading) measure(ctx context.Context, sandbox *client.Sandbox, before *reading) (err error) {
	if s.record.GetState() == cordonv1.SandboxState_SANDBOX_STATE_STARTING {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	s.usage, err = sandbox.Usage(ctx)
	if s.read = time.Now(); err == nil {
		s.counters, err = sandbox.Counters(ctx)
	}
	if errors.Is(err, client.ErrUnreachable) {
		return err
	}
	s.Usage, s.Counters = output.Proto(s.usage), output.Proto(s.counters)
	if before == nil || before.counters == nil {
		// With nothing to compare with, the rates are those of its whole life.
		before = &reading{read: s.record.GetCreateTime().AsTime()}
	}
	s.compare(before)
	return nil
}

// compare computes the rates since an earlier reading.
func (s *reading) compare(before *reading) {
	seconds := max(s.read.Sub(before.read), time.Millisecond).Seconds()
	rate := func(now, then uint64) float64 { return float64(now-min(now, then)) / seconds }
	cpu := func(u *cordonv1.Usage) uint64 {
		return uint64(u.GetUserCpu().AsDuration() + u.GetSystemCpu().AsDuration())
	}
	s.CPUPercent = 100 * rate(cpu(s.usage), cpu(before.usage)) / float64(time.Second)
	earlier := map[string]*cordonv1.HostCounters{}
	for _, h := range before.counters.GetHosts() {
		earlier[h.GetHost()] = h
	}
	for _, h := range s.counters.GetHosts() {
		then := earlier[h.GetHost()]
		s.Rates = append(s.Rates, hostRate{h.GetHost(), rate(h.GetTxBytes(), then.GetTxBytes()), rate(h.GetRxBytes(), then.GetRxBytes())})
	}
}
