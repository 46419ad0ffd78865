package main

import (
	"cmp"
	"context"
	"fmt"
	"io"
	"math"
	"math/rand/v2"
	"os/exec"
	"slices"
	"text/tabwriter"
	"time"
)

// warmUpRounds fill the page cache, and are not counted.
const warmUpRounds = 3

// A contender does the job once in each call of run, which is what is timed.
type contender struct {
	name string
	run  func() error
	// after, if not nil, clears up what run has left.
	after func() error
	// took, if not nil, is where run leaves the time that counts in place of its own.
	took *time.Duration
	// baseline, if not empty, heads a column that compares the others with this one.
	baseline string
	// every, if not zero, has a slow contender run only in one of so many rounds.
	every int
}

func (c contender) asBaseline(heading string) contender {
	c.baseline = heading
	return c
}

// A result is a contender's times, sorted.
type result struct {
	contender
	times []time.Duration
}

// interleave draws the order anew for each round, because the kernel destroys
// namespaces after their process has gone, at the expense of whoever runs next.
// Each run follows a pause of rest.
func interleave(ctx context.Context, contenders []contender, rounds int, rest time.Duration) ([]result, error) {
	results := make([]result, len(contenders))
	for round := -warmUpRounds; round < rounds; round++ {
		for _, i := range rand.Perm(len(contenders)) {
			c := contenders[i]
			if err := ctx.Err(); err != nil {
				return nil, err
			}
			if round > 0 && round%max(c.every, 1) != 0 {
				continue
			}
			time.Sleep(rest)
			began := time.Now()
			err := c.run()
			if took := time.Since(began); round >= 0 {
				results[i] = result{c, append(results[i].times, *cmp.Or(c.took, &took))}
			}
			if err == nil && c.after != nil {
				err = c.after()
			}
			if err != nil {
				return nil, fmt.Errorf("%s: %w", c.name, err)
			}
		}
	}
	for _, r := range results {
		slices.Sort(r.times)
	}
	return results, nil
}

// millis returns a percentile by the nearest rank.
func (r result) millis(p float64) float64 {
	return r.times[int(math.Ceil(p*float64(len(r.times))/100))-1].Seconds() * 1000
}

// tabulate compares medians with those of the baselines, or else with the first.
func tabulate(out io.Writer, results []result) error {
	baselines := slices.DeleteFunc(slices.Clone(results), func(r result) bool { return r.baseline == "" })
	if len(baselines) == 0 {
		baselines = []result{{contender{baseline: "first"}, results[0].times}}
	}
	text := "\tmedian\tp99"
	for _, b := range baselines {
		text += "\t/ " + b.baseline
	}
	for _, r := range results {
		text += fmt.Sprintf("\n%s\t%.2f ms\t%.2f ms", r.name, r.millis(50), r.millis(99))
		for _, b := range baselines {
			text += fmt.Sprintf("\t%.3g", r.millis(50)/b.millis(50))
		}
	}
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	_, _ = fmt.Fprintln(table, text) // Flush reports any failure
	return table.Flush()
}

// program is a contender that runs a fresh command, which must succeed.
func program(name string, command func() *exec.Cmd) contender {
	return contender{name: name, run: func() error { return succeed(command()) }}
}

func succeed(cmd *exec.Cmd) error {
	if out, err := cmd.CombinedOutput(); err != nil {
		return fmt.Errorf("%s: %w\n%s", cmd.Path, err, out)
	}
	return nil
}
