package metrics

import (
	"context"
	"os"
	"runtime"
	"runtime/metrics"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/version"
	"github.com/cordon/cordon/internal/process/caller"
	"github.com/cordon/cordon/internal/sandbox"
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

	mu                      sync.Mutex
	events, refusals, ended series
	launches                *histogram
	total                   traffic
	// counted is how much of each sandbox's traffic total has.
	counted map[string]traffic
}

type traffic struct{ sent, received uint64 }

func everyone() caller.Identity { return caller.Identity{Admin: true} }

// newCollector starts the series that alerts watch at zero, so that their first
// occurrence shows as an increase.
func newCollector(ctx context.Context, manager *sandbox.Manager) *collector {
	c := &collector{
		manager: manager, since: time.Now(), counted: map[string]traffic{},
		events:   zeros("type", events.Launched, events.Ended, events.CommandStarted, events.Refused, events.UpstreamFailed, events.GatewayDied, events.Gap),
		refusals: zeros("reason", events.NotAllowed, events.DenyRule, events.OperatorDenied, events.AddressGuard, events.NameOnWire, events.QuotaReached),
		ended:    zeros("reason", events.TornDown, events.InitDied, events.LaunchFailed),
		launches: newHistogram(0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10),
	}
	c.readTraffic(ctx, manager.List(everyone()))
	return c
}

func enumLabel[T ~string](name string, value T) string {
	return label(name, strings.ToLower(string(value)))
}

func zeros[T ~string](name string, values ...T) series {
	s := series{}
	for _, value := range values {
		s[enumLabel(name, value)] = 0
	}
	return s
}

// watch counts events until ctx ends.
func (c *collector) watch(ctx context.Context) {
	_ = c.manager.Watch(ctx, sandbox.Watch{Viewer: everyone(), Follow: ctx.Done()}, func(e sandbox.Event) error {
		if !e.Time.Before(c.since) {
			c.count(ctx, e)
		}
		return nil
	})
}

func (c *collector) count(ctx context.Context, e sandbox.Event) {
	var box *sandbox.Sandbox
	if e.Type == events.Launched || e.Type == events.Ended {
		// A trial launch has been forgotten by now, and is only counted.
		box, _ = c.manager.Find(everyone(), e.SandboxID)
	}
	if box != nil && e.Type == events.Ended {
		// Its record may make way for others before the next scrape.
		c.readTraffic(ctx, []*sandbox.Sandbox{box})
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	c.events[enumLabel("type", e.Type)] += float64(e.Count)
	switch {
	case e.Type == events.Refused:
		c.refusals[enumLabel("reason", e.Reason)] += float64(e.Count)
	case e.Type == events.Launched && box != nil:
		c.launches.observe(e.Time.Sub(box.Info().Created).Seconds())
	case e.Type == events.Ended:
		c.ended[enumLabel("reason", e.Reason)]++
		c.forgetGone()
	}
}

// forgetGone drops the sandboxes that are off the record. The others stay, since
// a scrape may be reading one that has just ended.
func (c *collector) forgetGone() {
	const slack = 64
	if int(c.events[enumLabel("type", events.Ended)])%slack != 0 {
		return
	}
	kept := map[string]traffic{}
	for _, box := range c.manager.List(everyone()) {
		id := box.Info().ID
		if counted, ok := c.counted[id]; ok {
			kept[id] = counted
		}
	}
	c.counted = kept
}

// readTraffic adds what is new. What cannot be read now is added by a later read.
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
	var now traffic
	for _, host := range counters.Hosts {
		now.sent += host.TxBytes
		now.received += host.RxBytes
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	before, known := c.counted[id]
	// An older sandbox's past would show as a burst, and one can be adopted long after the start.
	if !known && created.Before(c.since) {
		before = now
	}
	now = traffic{max(now.sent, before.sent), max(now.received, before.received)}
	c.total.sent += now.sent - before.sent
	c.total.received += now.received - before.received
	c.counted[id] = now
}

// scrape returns the page. No label on it comes from a caller or a workload.
func (c *collector) scrape(ctx context.Context) (p page) {
	names := map[sandbox.State]string{sandbox.Starting: "starting", sandbox.Running: "running", sandbox.Paused: "paused", sandbox.Ending: "ending"}
	states := series{}
	for _, name := range names {
		states[label("state", name)] = 0
	}
	var live []*sandbox.Sandbox
	for _, box := range c.manager.List(everyone()) {
		if name, ok := names[box.Info().State]; ok {
			states[label("state", name)]++
			live = append(live, box)
		}
	}
	c.readTraffic(ctx, live)

	p.family("cordon_build_info", "gauge", "The supervisor's version.", series{label("version", version.String()): 1})
	p.family("cordon_sandboxes", "gauge", "Sandboxes that have not ended.", states)
	if usage, err := c.manager.TotalUsage(); err == nil {
		p.family("cordon_sandbox_cpu_seconds_total", "counter", "Processor time of all sandboxes, with their inits and gateways.",
			series{label("mode", "user"): usage.UserCPU.Seconds(), label("mode", "system"): usage.SystemCPU.Seconds()})
		p.family("cordon_sandbox_memory_bytes", "gauge", "Memory charged to all sandboxes, page cache included.", series{"": float64(usage.MemoryBytes)})
	}
	p.process()

	c.mu.Lock()
	defer c.mu.Unlock()
	p.family("cordon_events_total", "counter", "Events. The type gap counts those that were missed.", c.events)
	p.family("cordon_refusals_total", "counter", "Refused lookups, connections and datagrams.", c.refusals)
	p.family("cordon_sandboxes_ended_total", "counter", "Sandboxes that have ended or failed to launch.", c.ended)
	p.histogram("cordon_launch_duration_seconds", "Time from a launch's acceptance until its sandbox runs.", c.launches)
	p.family("cordon_network_bytes_total", "counter", "Traffic between sandboxes and allowed hosts.",
		series{label("direction", "sent"): float64(c.total.sent), label("direction", "received"): float64(c.total.received)})
	return p
}

// process adds the figures in which a leak in the supervisor would show.
func (p *page) process() {
	heap := []metrics.Sample{{Name: "/memory/classes/heap/objects:bytes"}}
	metrics.Read(heap)
	p.family("go_goroutines", "gauge", "The supervisor's goroutines.", series{"": float64(runtime.NumGoroutine())})
	p.family("go_memstats_heap_alloc_bytes", "gauge", "The supervisor's heap in use.", series{"": float64(heap[0].Value.Uint64())})
	if open, err := os.ReadDir("/proc/self/fd"); err == nil {
		p.family("process_open_fds", "gauge", "The supervisor's open descriptors.", series{"": float64(len(open))})
	}
}
