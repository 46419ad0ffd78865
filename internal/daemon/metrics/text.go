package metrics

import (
	"fmt"
	"maps"
	"slices"
	"strconv"
)

// contentType is that of Prometheus' text format. It is written here because the
// client library initialises itself at every start, whether or not metrics are on.
const contentType = "text/plain; version=0.0.4; charset=utf-8"

// page is a response in that format.
type page []byte

// series maps a sample's labels, as made by label, to its value.
type series map[string]float64

// label is for values from a fixed set, whose Go quoting is also Prometheus'.
func label(name, value string) string { return name + "=" + strconv.Quote(value) }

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

func (p *page) histogram(name, help string, h *histogram) {
	p.family(name, "histogram", help, nil)
	for i, bound := range h.bounds {
		p.sample(name+"_bucket", label("le", fmt.Sprint(bound)), h.within[i])
	}
	p.sample(name+"_bucket", label("le", "+Inf"), h.count)
	p.sample(name+"_sum", "", h.sum)
	p.sample(name+"_count", "", h.count)
}

type histogram struct {
	// within counts the observations up to each bound.
	bounds, within []float64
	sum, count     float64
}

func newHistogram(bounds ...float64) *histogram {
	return &histogram{bounds: bounds, within: make([]float64, len(bounds))}
}

func (h *histogram) observe(value float64) {
	for i, bound := range h.bounds {
		if value <= bound {
			h.within[i]++
		}
	}
	h.sum += value
	h.count++
}
