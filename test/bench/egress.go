package main

import (
	"fmt"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
	"github.com/cordon/cordon/test/world"
)

const (
	fewRules, manyRules = 10, 10_000
	// connectionsPerRound makes the message that starts a round a negligible part of it.
	connectionsPerRound = 100
	// namesPerRound keeps a run at the few hundred names that a real job has.
	namesPerRound = 10
	downloadMiB   = 256
	// usualTTL is in seconds.
	usualTTL = 60
)

func egressLaunch() measurement {
	return measurement{
		name:   "egress-launch",
		about:  "supctl run -f FILE -- true, by the number of rules in the file",
		rounds: 30,
		prepare: func(t testing.TB) (contenders []contender) {
			s := harness.Start(t)
			for _, n := range []int{fewRules, manyRules} {
				file := specWithRules(t, n)
				contenders = append(contenders, program(fmt.Sprint(n, " rules"), func() *exec.Cmd {
					return s.Command(harness.Binary(t, "supctl"), "run", "-f", file, "--", "true")
				}))
			}
			return contenders
		},
	}
}

func egressRulesByName() measurement {
	return byRuleCount("egress-rules-name", "lookups of one name, each with a new connection and a GET",
		probeJob{Host: "a.test", Count: connectionsPerRound})
}

func egressRulesByAddress() measurement {
	return byRuleCount("egress-rules-address", "new connections to a literal address, each with a GET",
		probeJob{Host: world.ServerA, Count: connectionsPerRound})
}

func egressRulesByNewName() measurement {
	return byRuleCount("egress-rules-new-name", "lookups of a name not seen before, each with a new connection and a GET",
		probeJob{Host: "wild.test", NewNames: true, Count: namesPerRound})
}

func byRuleCount(name, about string, job probeJob) measurement {
	return measurement{
		name:   name,
		about:  fmt.Sprint(job.Count, " ", about),
		rounds: 50,
		prepare: func(t testing.TB) (contenders []contender) {
			s := harness.Start(t)
			for _, n := range []int{fewRules, manyRules} {
				contenders = append(contenders, job.inSandbox(t, fmt.Sprint(n, " rules"), s, "-f", specWithRules(t, n)))
			}
			return contenders
		},
	}
}

func egressConnect() measurement {
	return againstDirect("egress-connect", fmt.Sprint(connectionsPerRound, " new connections to a name that was looked up before, each with a GET"), 50,
		probeJob{Host: "a.test", LookUpOnce: true, Count: connectionsPerRound})
}

func egressDownload() measurement {
	return againstDirect("egress-download", fmt.Sprintf("download %d MiB over plain HTTP", downloadMiB), 20,
		probeJob{Host: "a.test", LookUpOnce: true, Count: 1, MiB: downloadMiB})
}

func againstDirect(name, about string, rounds int, job probeJob) measurement {
	return measurement{
		name:   name,
		about:  about,
		rounds: rounds,
		prepare: func(t testing.TB) []contender {
			s := harness.Start(t)
			// The direct client looks the name up once, which a TTL lets the gateway do too.
			t.Cleanup(s.World.SetCacheable(job.Host, usualTTL, world.ServerA))
			contenders := []contender{job.onHost(t, "direct", s).asBaseline("direct"), job.inSandbox(t, "through the gateway", s, usualFlags()...)}
			if job.Count > 1 {
				job.Host = "b.test"
				contenders = append(contenders, job.inSandbox(t, "the same, with a TTL of 0", s, "--allow", job.Host))
			}
			job.Host = world.ServerA
			return append(contenders, job.throughSlirp(t, s).asBaseline("slirp4netns"))
		},
	}
}

// specWithRules returns a file with n rules, of every kind in equal parts. Those
// that the probes need come last, where a search through the list would end. No two
// address rules are adjacent, so each is an entry of its own in the firewall.
func specWithRules(t testing.TB, n int) string {
	needed := []string{"a.test", "*.wild.test", world.ServerA}
	var rules []string
	for i := range n - len(needed) {
		kinds := []string{
			fmt.Sprintf("n%d.filler.test", i),
			fmt.Sprintf("*.w%d.filler.test:443", i),
			fmt.Sprintf("198.51.100.%d:%d", i%251, 1+2*i),
			fmt.Sprintf("[2001:db8:1::%x]:443", i),
		}
		rules = append(rules, kinds[i%len(kinds)])
	}
	text := "network:\n  allow:\n    - '" + strings.Join(append(rules, needed...), "'\n    - '") + "'\n"
	return filepath.Join(harness.TempDir(t, harness.Alice, harness.File{Name: "spec.yaml", Content: text}), "spec.yaml")
}
