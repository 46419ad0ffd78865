package e2e

import (
	"fmt"
	"os"
	"regexp"
	"strconv"
	"strings"
	"syscall"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/testenv"
)

// metricsServer returns the pid of the process that shares the supervisor's metrics listener.
func metricsServer(t *testing.T, s *harness.Supervisor) int {
	t.Helper()
	for line := range strings.Lines(s.As(harness.Root).Host("ss", "-Hltnp").OK()) {
		for _, match := range regexp.MustCompile(`pid=(\d+),`).FindAllStringSubmatch(line, -1) {
			if pid, _ := strconv.Atoi(match[1]); pid != s.PID() && strings.Contains(line, fmt.Sprintf("pid=%d,", s.PID())) {
				return pid
			}
		}
	}
	t.Fatal("no child has the metrics listener")
	return 0
}

func TestMetricsAreServedByAConfinedChildThatIsReplacedAndEndsWithTheSupervisor(t *testing.T) {
	s := harness.Start(t, harness.Config(metricsOn))
	url := metricsURL(t, s)
	const launched = `cordon_events_total{type="launched"}`
	s.Sh("true").OK()
	awaitMetric(t, url, launched, 1)

	first := metricsServer(t, s)
	status, err := os.ReadFile(fmt.Sprintf("/proc/%d/status", first))
	harness.Check(t, err)
	for _, want := range []string{"Uid:\t65520\t65520\t65520", "CapPrm:\t0000000000000000", "NoNewPrivs:\t1", "Seccomp:\t2"} {
		if !strings.Contains(string(status), want) {
			t.Errorf("the child's status lacks %q:\n%s", want, status)
		}
	}
	if files, err := os.ReadDir(fmt.Sprintf("/proc/%d/root", first)); err != nil || len(files) > 0 {
		t.Errorf("the child's root holds %v: %v", files, err)
	}

	harness.Check(t, syscall.Kill(first, syscall.SIGKILL))
	testenv.Eventually(t, "the child to be missed", func() bool { return strings.Contains(s.Log(), "starting another") })
	if _, samples := scrapeMetrics(t, url); samples[launched] != 1 {
		t.Errorf("the next child serves %v", samples)
	}

	second := metricsServer(t, s)
	crashAndRestart(s)
	testenv.Eventually(t, "the child to end", func() bool {
		command, _ := os.ReadFile(fmt.Sprintf("/proc/%d/cmdline", second))
		return len(command) == 0
	})
}
