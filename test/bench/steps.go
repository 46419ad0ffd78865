package main

import (
	"fmt"
	"regexp"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/cordon/cordon/test/harness"
)

// steps is a profile of a launch and a teardown, from the supervisor's debug log.
func steps(name, config string) measurement {
	return measurement{
		name: name, about: "where Launch, Exec and Teardown spend their time", rounds: 100, rest: settle,
		prepare: func(t testing.TB) []contender {
			s := harness.Start(t, harness.Config(config), harness.Flags("--log-level", "debug"))
			t.Cleanup(func() { printSteps(s.Log()) })
			return []contender{launchAndExec(t, "Launch + Exec", s)}
		},
	}
}

func printSteps(log string) {
	var names []string
	micros := map[string][]int{}
	for _, line := range regexp.MustCompile(`the steps of a (\w+)" .* microseconds="(.*)"`).FindAllStringSubmatch(log, -1) {
		for lap := range strings.SplitSeq(line[2], ", ") {
			i := strings.LastIndexByte(lap, ' ')
			name := line[1] + ": " + lap[:i]
			if micros[name] == nil {
				names = append(names, name)
			}
			took, _ := strconv.Atoi(lap[i+1:]) // The supervisor prints a number there.
			micros[name] = append(micros[name], took)
		}
	}
	for _, name := range names {
		slices.Sort(micros[name])
		if median := micros[name][len(micros[name])/2]; median >= 10 {
			fmt.Printf("%6d µs  %s\n", median, name)
		}
	}
}
