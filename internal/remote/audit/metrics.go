package audit

import (
	"cmp"
	"context"
	"net/http"
	"strconv"
	"time"

	"github.com/prometheus/client_golang/prometheus"
	"github.com/prometheus/client_golang/prometheus/collectors"
	"github.com/prometheus/client_golang/prometheus/promhttp"

	"github.com/cordon/cordon/internal/remote/node"
	"github.com/cordon/cordon/internal/remote/web"
)

// Metrics counts requests and sandboxes. No label's value is of a client's choosing.
type Metrics struct {
	registry *prometheus.Registry
	requests *prometheus.CounterVec
	seconds  *prometheus.HistogramVec
}

// NewMetrics returns the metrics of a node.
func NewMetrics(n *node.Node) *Metrics {
	m := &Metrics{
		registry: prometheus.NewRegistry(),
		requests: prometheus.NewCounterVec(prometheus.CounterOpts{
			Name: "cordon_api_requests_total", Help: "Requests that have ended.",
		}, []string{"key", "route", "status"}),
		seconds: prometheus.NewHistogramVec(prometheus.HistogramOpts{
			Name: "cordon_api_request_duration_seconds", Help: "How long requests took, streams included.", Buckets: prometheus.ExponentialBuckets(0.001, 4, 9),
		}, []string{"route"}),
	}
	m.registry.MustRegister(m.requests, m.seconds, collectors.NewProcessCollector(collectors.ProcessCollectorOpts{}), sandboxCollector{
		n, prometheus.NewDesc("cordon_api_sandboxes", "Sandboxes on this node.", []string{"key", "state"}, nil),
	})
	return m
}

// Record counts a request.
func (m *Metrics) Record(r *http.Request, note *web.Note, took time.Duration) {
	route := cmp.Or(note.Route, r.Pattern, "other")
	m.requests.WithLabelValues(note.Key, route, strconv.Itoa(note.Status)).Inc()
	m.seconds.WithLabelValues(route).Observe(took.Seconds())
}

// Handler serves /metrics.
func (m *Metrics) Handler() http.Handler {
	mux := http.NewServeMux()
	mux.Handle("GET /metrics", promhttp.HandlerFor(m.registry, promhttp.HandlerOpts{MaxRequestsInFlight: 4}))
	return mux
}

type sandboxCollector struct {
	node *node.Node
	desc *prometheus.Desc
}

func (c sandboxCollector) Describe(out chan<- *prometheus.Desc) { out <- c.desc }

func (c sandboxCollector) Collect(out chan<- prometheus.Metric) {
	sandboxes, err := c.node.All(context.Background())
	if err != nil {
		out <- prometheus.NewInvalidMetric(c.desc, err)
		return
	}
	counts := map[[2]string]float64{}
	for _, sandbox := range sandboxes {
		counts[[2]string{sandbox.Info.GetLabels()[node.KeyLabel], sandbox.State()}]++
	}
	for labels, count := range counts {
		out <- prometheus.MustNewConstMetric(c.desc, prometheus.GaugeValue, count, labels[:]...)
	}
}
