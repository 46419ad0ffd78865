package metrics

import (
	"context"
	"maps"
	"os"
	"runtime"
	"runtime/metrics"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/metricsmsg"
	"github.com/cordon/cordon/internal/model/version"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox"
	"github.com/cordon/cordon/internal/sandbox/watch"
)

const (
	// readTimeout bounds the wait for gateways, which their users can stop.
	readTimeout = 2 * time.Second
	readers     = 8
)

// collector sums up what all sandboxes have done since it was made.
type collector struct {
	manager *sandbox.Manager
	since   time.Time

	mu sync.Mutex
	// sums holds the snapshot's counters, and none of its gauges.
	sums metricsmsg.Snapshot
	// counted is how much of each sandbox's traffic is in sums already.
	counted map[string]metricsmsg.Traffic
}

func everyone() caller.Identity { return caller.Identity{Admin: true} }

func newCollector(ctx context.Context, manager *sandbox.Manager) *collector {
	c := &collector{
		manager: manager, since: time.Now(), counted: map[string]metricsmsg.Traffic{},
		sums: metricsmsg.Snapshot{Events: map[events.Type]uint64{}, Refusals: map[events.Reason]uint64{}, Ended: map[events.Reason]uint64{}},
	}
	c.readTraffic(ctx, manager.List(everyone()))
	return c
}

// watch counts events until ctx ends.
func (c *collector) watch(ctx context.Context) {
	_ = watch.Run(ctx, c.manager, watch.Request{Viewer: everyone(), Follow: ctx.Done()}, func(e watch.Event) error {
		if !e.Time.Before(c.since) {
			c.count(ctx, e)
		}
		return nil
	})
}

func (c *collector) count(ctx context.Context, e watch.Event) {
	var box *sandbox.Sandbox
	if e.Type == events.Launched || e.Type == events.Ended {
		// A trial launch has been forgotten by now, and is only counted.
		box, _ = c.manager.Find(everyone(), e.SandboxID)
	}
	if box != nil && e.Type == events.Ended {
		// The manager may drop the sandbox before the next snapshot.
		c.readTraffic(ctx, []*sandbox.Sandbox{box})
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.sums.Events[e.Type] += e.Count
	switch {
	case e.Type == events.Refused:
		c.sums.Refusals[e.Reason] += e.Count
	case e.Type == events.Launched && box != nil:
		c.sums.Launches.Observe(e.Time.Sub(box.Info().Created))
	case e.Type == events.Ended:
		c.sums.Ended[e.Reason]++
		c.forgetGone()
	}
}

// forgetGone now and then drops the traffic of sandboxes that the manager no longer lists.
// Other ended ones stay, since a snapshot may be reading one that has just ended. The caller holds mu.
func (c *collector) forgetGone() {
	const every = 64
	if c.sums.Events[events.Ended]%every != 0 {
		return
	}
	kept := map[string]metricsmsg.Traffic{}
	for _, box := range c.manager.List(everyone()) {
		id := box.Info().ID
		if counted, ok := c.counted[id]; ok {
			kept[id] = counted
		}
	}
	c.counted = kept
}

// readTraffic adds the new traffic of boxes to the sums. What cannot be read now is added by a later read.
func (c *collector) readTraffic(ctx context.Context, boxes []*sandbox.Sandbox) {
	ctx, cancel := context.WithTimeout(ctx, readTimeout)
	defer cancel()
	var reads errgroup.Group
	reads.SetLimit(readers)
	for _, box := range boxes {
		reads.Go(func() error {
			if info := box.Info(); info.State != sandbox.Starting {
				if counters, err := box.Counters(ctx); err == nil || len(counters.Hosts) > 0 {
					c.addTraffic(info.ID, info.Created, counters)
				}
			}
			return nil
		})
	}
	_ = reads.Wait()
}

func (c *collector) addTraffic(id string, created time.Time, counters sandbox.Counters) {
	var now metricsmsg.Traffic
	for _, host := range counters.Hosts {
		now.Sent += host.TxBytes
		now.Received += host.RxBytes
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	before, known := c.counted[id]
	// A sandbox older than the collector starts from its first reading, or its past would
	// show as a burst. That reading can come late, if its adoption is slow.
	if !known && created.Before(c.since) {
		before = now
	}
	now = metricsmsg.Traffic{Sent: max(now.Sent, before.Sent), Received: max(now.Received, before.Received)}
	c.sums.Traffic.Sent += now.Sent - before.Sent
	c.sums.Traffic.Received += now.Received - before.Received
	c.counted[id] = now
}

func (c *collector) snapshot(ctx context.Context) metricsmsg.Snapshot {
	states := map[sandbox.State]uint64{}
	var live []*sandbox.Sandbox
	for _, box := range c.manager.List(everyone()) {
		if state := box.Info().State; state < sandbox.Ended {
			states[state]++
			live = append(live, box)
		}
	}
	c.readTraffic(ctx, live)

	c.mu.Lock()
	s := c.sums
	s.Events, s.Refusals, s.Ended = maps.Clone(s.Events), maps.Clone(s.Refusals), maps.Clone(s.Ended)
	c.mu.Unlock()
	s.Version = version.String()
	s.Starting, s.Running, s.Paused, s.Ending = states[sandbox.Starting], states[sandbox.Running], states[sandbox.Paused], states[sandbox.Ending]
	if usage, err := c.manager.TotalUsage(); err == nil {
		s.Usage = &metricsmsg.Usage{UserCPU: usage.UserCPU, SystemCPU: usage.SystemCPU, MemoryBytes: usage.MemoryBytes}
	}
	// A leak in the supervisor would show in these.
	heap := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
	metrics.Read(heap)
	open, _ := os.ReadDir("/proc/self/fd")
	s.Goroutines, s.HeapBytes, s.OpenFDs = uint64(runtime.NumGoroutine()), heap[0].Value.Uint64(), uint64(len(open)) //nolint:gosec // A count is positive.
	return s
}
