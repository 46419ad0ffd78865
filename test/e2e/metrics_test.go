package e2e

import (
	"fmt"
	"io"
	"net"
	"net/http"
	"regexp"
	"strconv"
	"strings"
	"testing"

	"github.com/prometheus/common/expfmt"
	"github.com/prometheus/common/model"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

const metricsOn = "metrics: {listen: 127.0.0.1:0}"

// metricsURL waits for the supervisor to say where it listens.
func metricsURL(t *testing.T, s *harness.Supervisor) string {
	t.Helper()
	url := regexp.MustCompile(`http://\S+/metrics`)
	testenv.Eventually(t, "metrics to be on", func() bool { return url.MatchString(s.Log()) })
	return url.FindString(s.Log())
}

func scrapeMetrics(t *testing.T, url string) (page string, samples map[string]float64) {
	t.Helper()
	resp, err := http.Get(url)
	harness.Check(t, err)
	defer resp.Body.Close()
	body, err := io.ReadAll(resp.Body)
	harness.Check(t, err)
	samples = map[string]float64{}
	for line := range strings.Lines(string(body)) {
		if name, value, _ := strings.Cut(strings.TrimSpace(line), " "); name != "#" {
			samples[name], err = strconv.ParseFloat(value, 64)
			harness.Check(t, err)
		}
	}
	return string(body), samples
}

func awaitMetric(t *testing.T, url, name string, want float64) (page string, samples map[string]float64) {
	t.Helper()
	testenv.Eventually(t, fmt.Sprint(name, " to be ", want), func() bool {
		page, samples = scrapeMetrics(t, url)
		return samples[name] == want
	})
	return page, samples
}

func TestMetricsSumUpLiveAndEndedSandboxesAndNameNothing(t *testing.T) {
	s := harness.Start(t, harness.Config(metricsOn))
	url := metricsURL(t, s)
	s.Sh("curl -sSo /dev/null http://a.test/mb/2", "--allow", "a.test").OK()
	box := s.Launch("--name", "merger", "--label", "client=acme", "--allow", "a.test")
	box.Sh("curl -sSo /dev/null http://a.test/mb/3; curl -s http://192.0.2.11/; true").OK()
	const received = `cordon_network_bytes_total{direction="received"}`

	page, live := awaitMetric(t, url, `cordon_refusals_total{reason="not_allowed"}`, 1)
	for name, bounds := range map[string][2]float64{
		`cordon_sandboxes{state="running"}`:                {1, 1},
		`cordon_events_total{type="launched"}`:             {2, 2},
		`cordon_sandboxes_ended_total{reason="torn_down"}`: {1, 1},
		`cordon_launch_duration_seconds_count`:             {2, 2},
		`cordon_launch_duration_seconds_sum`:               {0.001, 120},
		`cordon_sandbox_cpu_seconds_total{mode="user"}`:    {0.001, 120},
		`cordon_sandbox_memory_bytes`:                      {1 << 10, 1 << 30},
		received:                                           {5 << 20, 5.2 * (1 << 20)},
	} {
		if live[name] < bounds[0] || live[name] > bounds[1] {
			t.Errorf("%s is %v, want it within %v", name, live[name], bounds)
		}
	}
	for _, private := range []string{"a.test", "192.0.2", "merger", "acme", box.ID, `"41001"`} {
		if strings.Contains(page, private) {
			t.Errorf("the metrics give away %s:\n%s", private, page)
		}
	}

	box.Teardown()
	_, ended := awaitMetric(t, url, `cordon_sandboxes_ended_total{reason="torn_down"}`, 2)
	if more := ended[received] - live[received]; more < 0 || more > 1<<10 || ended[`cordon_sandboxes{state="running"}`] != 0 {
		t.Errorf("a teardown took the metrics from %v to %v", live, ended)
	}
	parser := expfmt.NewTextParser(model.LegacyValidation)
	families, err := parser.TextToMetricFamilies(strings.NewReader(page))
	if err != nil || families["cordon_launch_duration_seconds"].GetMetric()[0].GetHistogram().GetSampleCount() != 2 {
		t.Errorf("Prometheus' parser makes %v of the page: %v", families, err)
	}
}

func TestMetricsAreOffUntilTheConfigAsksForThem(t *testing.T) {
	s := harness.Start(t)
	listens := func() bool {
		return strings.Contains(s.As(harness.Root).Host("ss", "-Hltnp").OK(), fmt.Sprintf("pid=%d,", s.PID()))
	}
	if listens() {
		t.Error("the supervisor listens on TCP by default")
	}
	if s.TryReload("metrics: {listen: 9787}") || !strings.Contains(s.Log(), "127.0.0.1:9787") {
		t.Error("a bare port was not refused with an example")
	}

	squatter, err := net.Listen("tcp", "127.0.0.1:0")
	harness.Check(t, err)
	config := fmt.Sprintf("metrics: {listen: %s}", squatter.Addr())
	s.Reload(config)
	testenv.Eventually(t, "a complaint", func() bool { return strings.Contains(s.Log(), "address already in use") })
	s.Sh("true").OK()

	harness.Check(t, squatter.Close())
	s.Reload(config)
	if _, samples := scrapeMetrics(t, metricsURL(t, s)); !listens() || samples["process_open_fds"] == 0 {
		t.Errorf("once on, the metrics are %v", samples)
	}
	s.Reload("{}")
	testenv.Eventually(t, "the port to close", func() bool { return !listens() })
}

func TestMetricsOnEveryIPv4AddressAreNotOnIPv6(t *testing.T) {
	for address, onIPv6 := range map[string]bool{"0.0.0.0": false, "[::]": true} {
		s := harness.Start(t, harness.Config(`metrics: {listen: "`+address+`:0"}`))
		url := metricsURL(t, s)
		rest := url[strings.LastIndex(url, ":"):]
		scrapeMetrics(t, "http://127.0.0.1"+rest)
		if r := s.Host("curl", "-sS", "http://[::1]"+rest); (r.Code == 0) != onIPv6 {
			t.Errorf("listening on %s, over IPv6: %s", address, r)
		}
	}
}
