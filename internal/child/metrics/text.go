package metrics

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
	"strings"

	"github.com/cordon/cordon/internal/model/events"
	"github.com/cordon/cordon/internal/model/metricsmsg"
)

// contentType is the media type of Prometheus' text format. This file writes the format by hand,
// because the client library initialises itself at every start, whether or not metrics are on.
const contentType = "text/plain; version=0.0.4; charset=utf-8"

// page is a response body in Prometheus' text format.
type page []byte

// series maps a sample's labels, as made by label, to its value.
type series map[string]float64

// label formats a label. The values come from a fixed set, whose Go quoting is also Prometheus'.
func label(name, value string) string { return name + "=" + strconv.Quote(value) }

// counts returns a series with a sample for each key, which is the value of the label name. The
// watched keys are reported even at zero, so that an alert sees their first occurrence as an increase.
func counts[Key ~string](name string, counted map[Key]uint64, watched ...Key) series {
	s := series{}
	for _, key := range slices.AppendSeq(watched, maps.Keys(counted)) {
		s[label(name, strings.ToLower(string(key)))] = float64(counted[key])
	}
	return s
}

func single(value uint64) series { return series{"": float64(value)} }

func format(s metricsmsg.Snapshot) (p page) {
	p.family("cordon_build_info", "gauge", "The supervisor's version.", series{label("version", s.Version): 1})
	p.family("cordon_sandboxes", "gauge", "Sandboxes that have not ended.",
		counts("state", map[string]uint64{"starting": s.Starting, "running": s.Running, "paused": s.Paused, "ending": s.Ending}))
	if s.Usage != nil {
		p.family("cordon_sandbox_cpu_seconds_total", "counter", "Processor time of all sandboxes, with their inits and gateways.",
			series{label("mode", "user"): s.Usage.UserCPU.Seconds(), label("mode", "system"): s.Usage.SystemCPU.Seconds()})
		p.family("cordon_sandbox_memory_bytes", "gauge", "Memory charged to all sandboxes, page cache included.", single(s.Usage.MemoryBytes))
	}
	p.family("go_goroutines", "gauge", "The supervisor's goroutines.", single(s.Goroutines))
	p.family("go_memstats_heap_alloc_bytes", "gauge", "The supervisor's heap in use.", single(s.HeapBytes))
	if s.OpenFDs > 0 {
		p.family("process_open_fds", "gauge", "The supervisor's open descriptors.", single(s.OpenFDs))
	}
	p.family("cordon_events_total", "counter", "Events. The type gap counts those that were missed.",
		counts("type", s.Events, events.Launched, events.Ended, events.CommandStarted, events.Refused, events.UpstreamFailed, events.GatewayDied, events.Gap))
	p.family("cordon_refusals_total", "counter", "Refused lookups, connections and datagrams.",
		counts("reason", s.Refusals, events.NotAllowed, events.DenyRule, events.OperatorDenied, events.AddressGuard, events.NameOnWire, events.QuotaReached))
	p.family("cordon_sandboxes_ended_total", "counter", "Sandboxes that have ended or failed to launch.",
		counts("reason", s.Ended, events.TornDown, events.InitDied, events.LaunchFailed))
	p.histogram("cordon_launch_duration_seconds", "Time from a launch's acceptance until its sandbox runs.", s.Launches)
	p.family("cordon_network_bytes_total", "counter", "Traffic between sandboxes and allowed hosts.",
		counts("direction", map[string]uint64{"sent": s.Traffic.Sent, "received": s.Traffic.Received}))
	return p
}

func (p *page) family(name, kind, help string, samples series) {
	*p = fmt.Appendf(*p, "# HELP %s %s\n# TYPE %[1]s %[3]s\n", name, help, kind)
	for _, labels := range slices.Sorted(maps.Keys(samples)) {
		p.sample(name, labels, samples[labels])
	}
}

func (p *page) sample(name, labels string, value float64) {
	if labels != "" {
		name += "{" + labels + "}"
	}
	*p = fmt.Appendf(*p, "%s %s\n", name, strconv.FormatFloat(value, 'f', -1, 64))
}

func (p *page) histogram(name, help string, h metricsmsg.Launches) {
	p.family(name, "histogram", help, nil)
	for i, bound := range metricsmsg.LaunchBounds() {
		p.sample(name+"_bucket", label("le", fmt.Sprint(bound)), float64(h.Within[i]))
	}
	p.sample(name+"_bucket", label("le", "+Inf"), float64(h.Count))
	p.sample(name+"_sum", "", h.Seconds)
	p.sample(name+"_count", "", float64(h.Count))
}
