// Command bench times Cordon against its peers, in a world with no uplink. It
// needs root. It reports, and passes no judgement: timings belong to a machine.
package main

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"testing"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
)

// measurements are run in this order. Each has a file of its own.
func measurements() []measurement {
	return append([]measurement{
		startup(),
		manyCommands(),
		execAgainstRunc(),
		commandsAtOnce(),
		stdoutRate(),
		egressLaunch(),
		egressRulesByName(),
		egressRulesByAddress(),
		egressRulesByNewName(),
		egressConnect(),
		egressDownload(),
		routeFirstByte(),
		largeFile(),
		smallFiles(),
	}, gitLaunches()...)
}

// A measurement compares ways of doing one job.
type measurement struct {
	name  string
	about string
	// rounds is how often each contender runs, unless -rounds says otherwise.
	rounds int
	// prepare sets up what the contenders need. The first is the one that the
	// others are compared with.
	prepare func(t testing.TB) []contender
}

// A contender does the job once in each call of run, which is what is timed.
type contender struct {
	name string
	run  func() error
}

func main() {
	serveAsProbe()
	only := flag.String("run", "", "run only the measurements whose names match this `pattern`")
	rounds := flag.Int("rounds", 0, "how often each contender runs (default: the measurement's own)")
	flag.Parse()
	pattern, err := regexp.Compile(*only)
	if err != nil || *rounds < 0 || flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	var chosen []measurement
	for _, m := range measurements() {
		if *rounds > 0 {
			m.rounds = *rounds
		}
		if pattern.MatchString(m.name) {
			chosen = append(chosen, m)
		}
	}
	if len(chosen) == 0 {
		fmt.Fprintf(os.Stderr, "bench: no measurement matches %q\n", *only)
		os.Exit(2)
	}

	harness.Program("bench", func(t testing.TB) {
		describeMachine(t)
		for _, m := range chosen {
			fmt.Printf("\n%s: %s (%d rounds)\n", m.name, m.about, m.rounds)
			contenders := m.prepare(t)
			times, err := interleave(t.Context(), contenders, m.rounds)
			harness.Check(t, err)
			harness.Check(t, tabulate(os.Stdout, contenders, times))
		}
	})
}

func describeMachine(t testing.TB) {
	var name unix.Utsname
	harness.Check(t, unix.Uname(&name))
	var load float64
	_, err := fmt.Sscan(harness.ReadFile(t, "/proc/loadavg"), &load)
	harness.Check(t, err)
	fmt.Printf("Linux %s, %s, %d cores, load %.1f\n", unix.ByteSliceToString(name.Release[:]), runtime.GOARCH, runtime.NumCPU(), load)
}
