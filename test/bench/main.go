// Command bench times Cordon against its peers, in a world with no uplink. It
// needs root. It reports, and passes no judgement: timings belong to a machine.
package main

import (
	"flag"
	"fmt"
	"os"
	"regexp"
	"runtime"
	"slices"
	"testing"
	"time"

	"golang.org/x/sys/unix"

	"github.com/cordon/cordon/test/harness"
)

// measurements are run in this order. Each has a file of its own.
func measurements(srtPrefix string) []measurement {
	return append([]measurement{
		startup(srtPrefix),
		steps("steps-warm", ""),
		steps("steps-cold", noSpares),
		pieces(),
		undoPoints(),
		agentStart(),
		sustained(),
		crowded(),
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
		routeFirstByte(), secretFirstByte(), secretConnect(), secretDownload(),
		largeFile(),
		smallFiles(),
		idleSchedules(),
	}, slices.Concat(wholeRuns(), gitLaunches(), guardCosts(), keptCosts(), gVisorCosts())...)
}

// A measurement compares ways of doing one job.
type measurement struct {
	name  string
	about string
	// rounds is how often each contender runs, unless -rounds says otherwise.
	rounds int
	// rest is the pause before each run.
	rest time.Duration
	// charted is the one that -chart draws.
	charted bool
	// prepare sets up what the contenders need.
	prepare func(t testing.TB) []contender
}

func main() {
	serveAsProbe()
	only := flag.String("run", "", "run only the measurements whose names match this `pattern`")
	rounds := flag.Int("rounds", 0, "how often each contender runs (default: the measurement's own)")
	srtPrefix := flag.String("srt", "", "the absolute path of a `directory` in which npm has installed sandbox-runtime")
	chartFile := flag.String("chart", "", "draw the start-up times in the SVG `file` at this absolute path")
	flag.Parse()
	pattern, err := regexp.Compile(*only)
	if err != nil || *rounds < 0 || flag.NArg() > 0 {
		flag.Usage()
		os.Exit(2)
	}
	var chosen []measurement
	for _, m := range measurements(*srtPrefix) {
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
			harness.Scope(t, func(t testing.TB) {
				results, err := interleave(t.Context(), m.prepare(t), m.rounds, m.rest)
				harness.Check(t, err)
				harness.Check(t, tabulate(os.Stdout, results))
				if m.charted && *chartFile != "" {
					harness.Check(t, os.WriteFile(*chartFile, []byte(chart(m.about, results)), 0o644))
				}
			})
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
