package main

import (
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

// interleave returns each contender's times, sorted. The order is drawn anew for
// each round, because the kernel destroys namespaces after their process has gone,
// at the expense of whoever runs next.
func interleave(ctx context.Context, contenders []contender, rounds int) ([][]time.Duration, error) {
	times := make([][]time.Duration, len(contenders))
	for round := -warmUpRounds; round < rounds; round++ {
		for _, i := range rand.Perm(len(contenders)) {
			if err := ctx.Err(); err != nil {
				return nil, err
			}
			began := time.Now()
			if err := contenders[i].run(); err != nil {
				return nil, fmt.Errorf("%s: %w", contenders[i].name, err)
			}
			if round >= 0 {
				times[i] = append(times[i], time.Since(began))
			}
		}
	}
	for _, series := range times {
		slices.Sort(series)
	}
	return times, nil
}

// percentile uses the nearest rank.
func percentile(sorted []time.Duration, p float64) time.Duration {
	return sorted[int(math.Ceil(p*float64(len(sorted))/100))-1]
}

func tabulate(out io.Writer, contenders []contender, times [][]time.Duration) error {
	table := tabwriter.NewWriter(out, 0, 0, 3, ' ', 0)
	_, _ = fmt.Fprintln(table, "\tmedian\tp99\tmedian / first") // Flush reports any failure
	for i, c := range contenders {
		median := percentile(times[i], 50)
		_, _ = fmt.Fprintf(table, "%s\t%.2f ms\t%.2f ms\t%.2f\n", c.name,
			median.Seconds()*1000, percentile(times[i], 99).Seconds()*1000, float64(median)/float64(percentile(times[0], 50)))
	}
	return table.Flush()
}

// program is a contender that runs a fresh command, which must succeed.
func program(name string, command func() *exec.Cmd) contender {
	return contender{name, func() error {
		if out, err := command().CombinedOutput(); err != nil {
			return fmt.Errorf("%w\n%s", err, out)
		}
		return nil
	}}
}
